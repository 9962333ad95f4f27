"""Group timed words into subtitle cues, and break each cue into lines.

Each place between two words has a cost, which is lowest at the end of a sentence. Dynamic programming then finds the
cheapest breaks that keep within the limits. Times are whole milliseconds, so that rounding cannot break a limit.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from specdec.runtime.result import Segment
from specdec.runtime.speech.partition import cheapest_spans
from specdec.runtime.speech.words import LACKS_SPACES
from specdec.runtime.text.boundaries import find_boundaries

MAX_LINE_WIDTH = 42

_MIN_DURATION = 1000
_MAX_DURATION = 7000
_LONG_PAUSE = 1500  # no cue spans a pause of this length
_MIN_WORD_DURATION = 10  # a player would never show a cue that has no duration
_CUES_HELD_BACK = 2  # the words of the next segment may still change these

# The cost of a break. That of a sentence's end is negative, so that each sentence gets its own cue if it can.
_AT_SENTENCE_END = -2.5
_AT_DOUBTFUL_END = 0.0
_AT_PUNCTUATION = 1.0
_AT_PAUSE = 2.0
_AT_SPACE = 6.0
_AFTER_SHORT_WORD = 7.5  # in most languages an article or a preposition, which belongs to the next word
_WITHOUT_SPACE = 9.0  # this may be the middle of a word
_CLEAR_PAUSE = 400  # a shorter pause lowers the cost in proportion
# The other costs.
_EACH_CUE = 1.0
_TOO_BRIEF = 30.0
_ORPHAN = 10.0  # a cue that has only a scrap of a sentence
_EACH_LINE = 1000.0  # so that no line is added for the sake of a better break
_UNEVEN_LINES = 30.0

_SPACES = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")  # a line break would end a cue, and an escape would steer a terminal
_ZERO_WIDTH = regex.compile(r"[\p{Mn}\p{Me}\p{Cf}]")
_WIDE = regex.compile(r"[\p{East_Asian_Width=W}\p{East_Asian_Width=F}]")
_CHARACTER = regex.compile(r" ?\X")
_CLAUSE_END = regex.compile(r"(?:[,;:，、；：،؛…–—)）]|\.\.\.|--)[\p{Pe}\p{Pf}\"']*$")
_SHORT_WORD = regex.compile(r"\p{Cased}{1,3}\.?")
_JAPANESE_PHRASE_END = regex.compile(r"\p{Hiragana}[\p{Han}\p{Katakana}]")
# No line starts with closing punctuation, a small kana or a Thai vowel that follows its consonant, and so on.
_CLOSING = r"\p{Pe}\p{Terminal_Punctuation}…”%"
_STAYS_WITH_PREVIOUS = regex.compile(rf"[{_CLOSING}\p{{M}}\p{{lb=CJ}}\p{{lb=NS}}ะาำๆະາຳໆ་]| [{_CLOSING}»]+$")
_STAYS_WITH_NEXT = regex.compile(r"[\p{Ps}¿¡\p{Logical_Order_Exception}\u17d2\u1039]$|^[«“–—-]$")


class Cue(NamedTuple):
    start: int
    end: int
    lines: list[str]


class _Word(NamedTuple):
    """Text that is never broken."""

    space: str  # before it; "" in a script without spaces
    text: str
    start: int = 0
    end: int = 0


def on_one_line(text: str) -> str:
    return _SPACES.sub(" ", text).strip()


def display_width(text: str) -> int:
    """Count a wide East Asian character as two columns, and a combining mark as none."""
    if text.isascii():
        return len(text)
    visible = _ZERO_WIDTH.sub("", text)
    return len(visible) + len(_WIDE.findall(visible))


def cues_of(segments: Iterable[Segment], max_line_width: int, duration: float | None) -> Iterator[Cue]:
    """Yield the cues as the segments come. A segment without word times is one cue, with as many lines as it needs."""
    last_moment = sys.maxsize if duration is None else math.floor(round(1000 * duration, 3))
    pending = _PendingWords(max_line_width)
    for segment in segments:
        pending.language = segment.language or "en"
        if segment.words:
            for word in _timed_words(segment, pending.end, last_moment):
                if word.start - pending.end >= _LONG_PAUSE:
                    yield from pending.take_cues(until=word.start)
                pending.add(word)
            yield from pending.take_cues(until=last_moment, held_back=_CUES_HELD_BACK)
        elif text := on_one_line(segment.text):
            start, end = round(1000 * segment.start), round(1000 * segment.end)
            yield from pending.take_cues(until=max(start, pending.end))
            pending.end = pending.shown_until = end
            yield Cue(start, end, _wrap(text, max_line_width, pending.language))
    yield from pending.take_cues(until=last_moment)


class _PendingWords:
    """The words that are in no cue yet. There is no long pause between them."""

    def __init__(self, max_line_width: int) -> None:
        self.language = "en"
        self.end = 0  # of the last word
        self.shown_until = 0  # the end of the last cue
        self._max_line_width = max_line_width
        self._words: list[_Word] = []
        self._starts_sentence = True

    def add(self, word: _Word) -> None:
        _append(self._words, word, self._max_line_width)
        self.end = word.end

    def take_cues(self, until: int, held_back: int = 0) -> Iterator[Cue]:
        """Yield all cues but the last `held_back`. No cue lasts beyond the time `until`."""
        if not self._words:
            return
        words = self._words
        text = _Text(words, self._max_line_width, self.language)
        next_starts = [*(word.start for word in words), until]

        def cost(first: int, stop: int) -> float | None:
            is_too_long = words[stop - 1].end - words[first].start > _MAX_DURATION
            if stop > first + 1 and (is_too_long or not text.fits_two_lines(first, stop)):
                return None
            fill = min(text.width(first, stop) / (2 * self._max_line_width), 1)
            total = _EACH_CUE + text.break_costs[stop] + fill**2  # the square favours cues of equal length
            if (missing := _MIN_DURATION - (next_starts[stop] - words[first].start)) > 0:
                total += _TOO_BRIEF * (1 + missing / _MIN_DURATION)
            starts_sentence = text.is_sentence_end(first) if first else self._starts_sentence
            if not (starts_sentence and text.is_sentence_end(stop)):
                total += _ORPHAN * max(1 - 4 * fill, 0)
            return total

        spans = cheapest_spans(len(words), cost)
        for first, stop in spans[: max(len(spans) - held_back, 0)]:
            start = words[first].start
            end = min(max(words[stop - 1].end, start + _MIN_DURATION), start + _MAX_DURATION, next_starts[stop])
            start = min(start, max(end - _MIN_DURATION, self.shown_until))  # if there is no room after it
            self._words, self._starts_sentence, self.shown_until = words[stop:], text.is_sentence_end(stop), end
            yield Cue(start, end, text.lines(first, stop))


class _Text:
    """Measures a list of words. A span of it is `words[first:stop]`, and break `n` is the one before word `n`."""

    def __init__(self, words: Sequence[_Word], max_line_width: int, language: str) -> None:
        self._words = words
        self._max_line_width = max_line_width
        self._columns = [0, *accumulate(len(word.space) + display_width(word.text) for word in words)]
        self._line_stops = [self._line_stop(first) for first in range(len(words) + 1)]
        pieces = [word.space + word.text for word in words]
        sentence_ends = dict(find_boundaries("".join(pieces), language))
        places = zip(pairwise(words), accumulate(map(len, pieces)), strict=False)
        self.break_costs = [0.0, *(_break_cost(*pair, sentence_ends.get(position)) for pair, position in places), 0.0]

    def is_sentence_end(self, place: int) -> bool:
        return self.break_costs[place] <= _AT_DOUBTFUL_END

    def width(self, first: int, stop: int) -> int:
        return self._columns[stop] - self._columns[first] - len(self._words[first].space)

    def fits_two_lines(self, first: int, stop: int) -> bool:
        return stop <= self._line_stops[self._line_stops[first]]

    def lines(self, first: int, stop: int) -> list[str]:
        """Break a span into as few lines as it needs, of about equal width."""

        def cost(start: int, end: int) -> float | None:
            if first + end > self._line_stops[first + start]:
                return None
            fill = min(self.width(first + start, first + end) / self._max_line_width, 1)
            return _EACH_LINE + _UNEVEN_LINES * fill**2 + self.break_costs[first + end]

        words = self._words[first:stop]
        spans = cheapest_spans(len(words), cost)
        return ["".join(word.space + word.text for word in words[start:end]).lstrip() for start, end in spans]

    def _line_stop(self, first: int) -> int:
        """Find where the longest line from this word stops. A word that is too wide has a line to itself."""
        stop = min(first + 1, len(self._words))
        while stop < len(self._words) and self.width(first, stop + 1) <= self._max_line_width:
            stop += 1
        return stop


def _break_cost(before: _Word, after: _Word, is_sure_sentence_end: bool | None) -> float:
    if is_sure_sentence_end is not None:
        return _AT_SENTENCE_END if is_sure_sentence_end else _AT_DOUBTFUL_END
    if _CLAUSE_END.search(before.text):
        return _AT_PUNCTUATION
    if after.space:
        cost = _AFTER_SHORT_WORD if _SHORT_WORD.fullmatch(before.text) else _AT_SPACE
    else:
        cost = _AT_SPACE if _JAPANESE_PHRASE_END.match(before.text[-1] + after.text[0]) else _WITHOUT_SPACE
    return cost + (_AT_PAUSE - cost) * min((after.start - before.end) / _CLEAR_PAUSE, 1)


def _wrap(text: str, max_line_width: int, language: str) -> list[str]:
    words: list[_Word] = []
    for word in _whole_words((character, 0, 0) for character in _CHARACTER.findall(text)):
        _append(words, word, max_line_width)
    return _Text(words, max_line_width, language).lines(0, len(words))


def _timed_words(segment: Segment, earliest: int, latest: int) -> Iterator[_Word]:
    """Yield a segment's words, one after the other in time, and each with some duration."""
    words = _whole_words((each.word, round(1000 * each.start), round(1000 * each.end)) for each in segment.words or ())
    for index, word in enumerate(words):
        last_end = latest - _MIN_WORD_DURATION * (len(words) - 1 - index)  # leaves room for the other words
        start = max(min(word.start, last_end - _MIN_WORD_DURATION), earliest)
        earliest = min(max(min(word.end, last_end), start + _MIN_WORD_DURATION), latest)
        yield word._replace(start=start, end=earliest)


def _whole_words(pieces: Iterable[tuple[str, int, int]]) -> list[_Word]:
    """Join the timed pieces that have no space between them, such as " well" and "-known", in scripts with spaces."""
    words: list[_Word] = []
    has_space = False
    for piece, start, end in pieces:
        spaced = _SPACES.sub(" ", piece)
        has_space |= spaced.startswith(" ")
        if not (text := spaced.strip()):
            continue
        if has_space or LACKS_SPACES.match(text) or (words and LACKS_SPACES.match(words[-1].text[-1])):
            words.append(_Word(" " * has_space, text, start, end))
        elif words:
            words[-1] = words[-1]._replace(text=words[-1].text + text, end=end)
        else:
            words.append(_Word(" ", text, start, end))  # or it would run into the last word of the previous segment
        has_space = spaced.endswith(" ")
    return words


def _append(words: list[_Word], word: _Word, max_line_width: int) -> None:
    """Add a word. Join it to the last one if no line should break between them, and the limits allow that."""
    if words and (_STAYS_WITH_PREVIOUS.match(word.space + word.text) or _STAYS_WITH_NEXT.search(words[-1].text)):
        joined = words[-1]._replace(text=words[-1].text + word.space + word.text, end=word.end)
        if display_width(joined.text) <= max_line_width and joined.end - joined.start <= _MAX_DURATION:
            words[-1] = joined
            return
    words.append(word)
