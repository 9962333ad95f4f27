"""Group a segment's timed tokens into words, and correct the times of the words beside a pause."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

import regex

from specdec.runtime.speech.alignment import TimedToken
from specdec.runtime.text.spans import UNSPACED

# A character of a script that is written without spaces, or the wide punctuation of one.
LACKS_SPACES = regex.compile(rf"{UNSPACED.pattern}|[\p{{Han}}\p{{Tibetan}}]")

_OPENING = "\"'¿¡-"  # besides brackets and opening quotation marks
_SENTENCE_ENDS = tuple(".!?。！？")

# These count frames, of 10 ms each.
_MAX_USUAL_LENGTH = 70
_TOLERANCE = 50  # how far a word may reach out of the segment that Whisper gave it


@dataclass
class TimedWord:
    """A word whose times are in frames."""

    text: str
    start: int
    end: int
    probability: float


class _Unit(NamedTuple):
    """The fewest tokens that spell whole characters."""

    text: str
    tokens: Sequence[TimedToken]

    @property
    def is_spoken(self) -> bool:
        return any(unicodedata.category(character)[0] not in "PZC" for character in self.text)


def timed_words(
    text: str, tokens: Sequence[int], times: Sequence[TimedToken], text_of: Callable[[Sequence[int]], str]
) -> list[TimedWord]:
    """Cut a segment's text into words. Punctuation joins its neighbour, but adds nothing to that word's time."""
    groups: list[list[_Unit]] = []
    for unit in _units(text, tokens, times, text_of):
        if not groups or _starts_word(unit, groups[-1]):
            groups.append([])
        groups[-1].append(unit)
    if len(groups) > 1 and not any(unit.is_spoken for unit in groups[-1]):
        groups[-2:] = [groups[-2] + groups[-1]]

    words = []
    for units in groups:
        spoken = [unit for unit in units if unit.is_spoken] or units
        own = [token for unit in spoken for token in unit.tokens]
        probability = fmean(token.probability for token in own)
        words.append(TimedWord("".join(unit.text for unit in units), own[0].start, own[-1].end, probability))
    return words


def _units(
    text: str, tokens: Sequence[int], times: Sequence[TimedToken], text_of: Callable[[Sequence[int]], str]
) -> Iterator[_Unit]:
    first = 0
    done = 0  # characters
    for count in range(1, len(tokens) + 1):
        start = text if count == len(tokens) else text_of(tokens[:count])
        if count == len(tokens) or (done < len(start) < len(text) and text.startswith(start)):
            yield _Unit(start[done:], times[first:count])
            first = count
            done = len(start)


def _starts_word(unit: _Unit, word: list[_Unit]) -> bool:
    """Check whether a unit starts a new word after the units of `word`."""
    if not any(each.is_spoken for each in word):
        return False
    first = unit.text[:1]
    lacks_spaces = bool(LACKS_SPACES.search(word[-1].text[-1:] + first))
    if not unit.is_spoken:
        mark = unit.text.strip()[:1]
        opens = mark != "" and unicodedata.category(mark) in ("Ps", "Pi")
        if first.isspace():  # a space alone comes before a character of several tokens
            return opens or mark in _OPENING
        return opens and lacks_spaces
    if first.isspace():
        return True
    if unicodedata.category(first)[0] == "M":  # an accent or a vowel sign
        return False
    return lacks_spaces


def usual_length(words: Sequence[TimedWord]) -> int:
    """Get the median length of a window's words."""
    lengths = [word.end - word.start for word in words if word.end > word.start]
    return min(round(median(lengths)), _MAX_USUAL_LENGTH) if lengths else 0


def shorten_at_pauses(words: list[TimedWord], segment: range, usual: int, before: TimedWord | None) -> None:
    """Take pauses out of a segment's words, in place. The alignment gives every frame to a token, silent ones too.

    `segment` is where Whisper's timestamps put the segment, and `before` is the word before it in the same window.
    """
    longest = 2 * usual
    for previous, word in zip([before, *words], words, strict=False):
        if previous is not None and previous.text.endswith(_SENTENCE_ENDS):
            word.start = max(word.start, word.end - longest)

    first, last = words[0], words[-1]
    # After a long pause, the first word or the second has taken the silence.
    if first.end - (0 if before is None else before.end) > 2 * longest:
        second = words[1] if len(words) > 1 else first
        if second is not first and second.end - first.start > 2 * longest and second.end - second.start > longest:
            first.end = second.start = second.end - longest
            first.start = first.end - longest
        first.start = max(first.start, first.end - longest)
    # A word that reaches far out of its segment gives way to Whisper's own timestamps.
    if first.start + _TOLERANCE < segment.start < first.end:
        first.start = max(min(first.end - usual, segment.start), first.start)
    if last.start < segment.stop < last.end - _TOLERANCE:
        last.end = min(max(last.start + usual, segment.stop), last.end)
