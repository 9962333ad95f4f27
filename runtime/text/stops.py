"""The two kinds of stop string: transformers' `stop_strings`, and `stop_before`, which is OpenAI's `stop`."""

from collections.abc import Sequence

from specdec.runtime.options import Options
from specdec.runtime.text.tokenizer import Tokenizer


class StopStrings:
    """Matches stop strings in the raw spelling of the tokens, special tokens included. The output keeps the match."""

    def __init__(self, tokenizer: Tokenizer, strings: str | Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._strings = _listed(strings)
        # A token spells at least one byte. Look back one token more, since a text's first token loses its space.
        self._lookback = max(len(string.encode(errors="replace")) for string in self._strings) + 1

    def __call__(self, history: list[int]) -> bool:
        """Check whether a stop string ends within the last token."""
        recent = history[-self._lookback :]
        text = self._tokenizer.spelling(recent)
        present = [string for string in self._strings if string in text]
        if not present:
            return False
        known = len(self._tokenizer.spelling(recent[:-1]).rstrip("\ufffd"))  # without an incomplete character
        return any(string in text[max(known - len(string) + 1, 0) :] for string in present)


class StopBefore:
    """Matches stop strings in the output's text, and cuts the text before the first match."""

    def __init__(self, tokenizer: Tokenizer, strings: str | Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._strings = _listed(strings)

    def __call__(self, history: list[int]) -> bool:
        """Check whether the output contains a stop string that no later token can change."""
        text = self._tokenizer.settled(history[1:])
        return any(string in text for string in self._strings)

    def is_in(self, ids: Sequence[int]) -> bool:
        """Check whether a finished output contains a stop string."""
        text = self._tokenizer.decode(ids)
        return any(string in text for string in self._strings)

    def cut(self, text: str, finished: bool) -> str:
        """Cut before the first stop string. If the text is not `finished`, also hold back the possible start of one."""
        return _before_stops(text, self._strings, finished)


def cut_joined(text: str, options: Options) -> str | None:
    """Apply both kinds of stop to a text that was put together from parts. Return None if none matches."""
    ends = [text.find(string) for string in _listed(options.stop_before) if string in text]
    ends += [text.find(string) + len(string) for string in _listed(options.stop_strings) if string in text]
    return text[: min(ends)] if ends else None


def safe_to_stream(text: str, options: Options) -> str:
    """Get the start of an unfinished text that no stop string can remove, whatever text follows."""
    return _before_stops(text, _listed(options.stop_before) + _listed(options.stop_strings), finished=False)


def _before_stops(text: str, strings: list[str], finished: bool) -> str:
    end = min((text.find(string) for string in strings if string in text), default=len(text))
    if strings and not finished:
        for start in range(max(len(text) - max(map(len, strings)) + 1, 0), end):
            if any(string.startswith(text[start:]) for string in strings):
                return text[:start]
    return text[:end]


def _listed(strings: str | Sequence[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings)
