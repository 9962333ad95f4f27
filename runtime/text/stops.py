"""The two ways to end an output at a text: transformers' `stop_strings`, and `stop_before`, which is OpenAI's."""

from collections.abc import Sequence

from specdec.runtime.text.tokenizer import Tokenizer


class StopStrings:
    """They are matched in what the tokens spell, special ones too, and must end within the last token."""

    def __init__(self, tokenizer: Tokenizer, strings: str | Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._strings = [strings] if isinstance(strings, str) else strings
        # A token spells at least a byte. One more goes in front, since a text's first token loses its space.
        self._reach = max(len(string.encode(errors="replace")) for string in self._strings) + 1

    def __call__(self, history: list[int]) -> bool:
        """Whether the last token completes one."""
        recent = history[-self._reach :]
        text = self._tokenizer.spelling(recent)
        present = [string for string in self._strings if string in text]
        if not present:
            return False
        known = len(self._tokenizer.spelling(recent[:-1]).rstrip("\ufffd"))  # less a character that is incomplete
        return any(string in text[max(known - len(string) + 1, 0) :] for string in present)


class StopBefore:
    """They are matched in the output's own text, which is cut where the first begins."""

    def __init__(self, tokenizer: Tokenizer, strings: str | Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._strings = [strings] if isinstance(strings, str) else strings
        self._longest = max(map(len, self._strings))

    def __call__(self, history: list[int]) -> bool:
        """Whether the output holds one, whatever tokens follow."""
        text = self._tokenizer.settled(history[1:])
        return any(string in text for string in self._strings)

    def is_in(self, ids: Sequence[int]) -> bool:
        """Whether a finished output holds one."""
        text = self._tokenizer.decode(ids)
        return any(string in text for string in self._strings)

    def cut(self, text: str, finished: bool) -> str:
        """A text that is not `finished` is also cut where one may be beginning."""
        end = min((text.find(string) for string in self._strings if string in text), default=len(text))
        if not finished:
            for start in range(max(len(text) - self._longest + 1, 0), end):
                if any(string.startswith(text[start:]) for string in self._strings):
                    return text[:start]
        return text[:end]
