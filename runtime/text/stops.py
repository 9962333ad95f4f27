"""Stop strings, as transformers matches them: in what the tokens spell, and ending within the last token."""

from collections.abc import Sequence

from specdec.runtime.text.tokenizer import Tokenizer


class StopStrings:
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
