"""Split a text into the sentences to decode, and what lies between them. sentencex knows each language's rules."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from specdec.engines.errors import InputError
from specdec.runtime.text.sources import leading_blanks
from specdec.runtime.text.tokenizer import checked_text

MOST_CHARACTERS = 1_000_000
MOST_SENTENCES = 50_000

# Characters of a line that are split at a time. On Chinese, sentencex's time grows with the square of their number.
_STRETCH = 2048
_CONTEXT = 256  # more that it sees on either side
_NARROWEST_WRAP = 30  # characters; shorter lines are more likely a list's
# Footnote marks, quotation marks and brackets. An apostrophe inside a word is neither.
_ENCLOSING = re.compile(r"""\[\d+\]|["“”„«»‹›「」『』()（）\[\]]|(?<!\w)['‘’]|['‘’](?!\w)""")


class SplitText(NamedTuple):
    sentences: list[str]
    gaps: list[str]  # before each sentence, and after the last


def split_sentences(text: str, language: str) -> SplitText:
    """A line break always ends a sentence. A piece without a letter, such as a list's "1.", is part of a gap."""
    if len(text) > MOST_CHARACTERS:
        raise _too_large(f"{len(text):,} characters, over the limit of {MOST_CHARACTERS:,}")
    split = SplitText([], [])
    gap: list[str] = []
    for line in checked_text(text).splitlines(keepends=True):
        for piece in _pieces(line, language) if _has_letters(line) else [line]:
            if not _has_letters(piece):
                gap.append(piece)
                continue
            if len(split.sentences) == MOST_SENTENCES:
                raise _too_large(f"more sentences than the limit of {MOST_SENTENCES:,}")
            start = leading_blanks(piece)
            end = len(piece) - leading_blanks(piece[::-1])
            split.gaps.append("".join(gap) + piece[:start])
            split.sentences.append(piece[start:end])
            gap = [piece[end:]]
    split.gaps.append("".join(gap))
    return split


def has_several_sentences(text: str) -> bool:
    """Judged by its start, and by the rules of English. Truncation may have left a surrogate there unseen."""
    return len(split_sentences(text[:_STRETCH].encode(errors="replace").decode(), "en").sentences) > 1


def seems_wrapped(text: str) -> bool:
    """Whether, near its start, a long line stops at a word and the next goes on in lower case."""
    lines = [line.strip() for line in text[:_STRETCH].splitlines()]
    return any(
        len(line) >= _NARROWEST_WRAP and (line[-1].isalpha() or line[-1] == ",") and following[:1].islower()
        for line, following in pairwise(lines)
    )


def joint(before: str, gap: str) -> str:
    """What follows one sentence's output, before the next. Chinese has no space there, and English needs one."""
    if gap or not before or before[-1].isspace() or unicodedata.east_asian_width(before[-1]) in "WF":
        return gap
    return " "


def _pieces(line: str, language: str) -> Iterator[str]:
    """They join to the line.

    sentencex keeps a quotation or a bracket whole, and a model would drop all but its first sentence. So it is shown
    spaces in place of those marks.
    """
    import sentencex  # 4 MB that other requests need not load

    bare = _ENCLOSING.sub(lambda marks: " " * len(marks[0]), line)
    start = 0  # of the piece that is not yet over
    for first in range(0, len(line), _STRETCH):
        last = first + _STRETCH
        shown_from = max(first - _CONTEXT, 0)
        for found in sentencex.get_sentence_boundaries(language, bare[shown_from : last + _CONTEXT])[:-1]:
            end = shown_from + found["end_index"]
            cut = _among_the_marks(line, bare, end) if first <= end < last else None
            if cut is not None and cut > start:
                yield line[start:cut]
                start = cut
    yield line[start:]


def _among_the_marks(line: str, bare: str, end: int) -> int | None:
    """Where to cut, so that closing marks stay with their sentence and opening ones go to the next."""
    stop = end
    while stop > 0 and bare[stop - 1].isspace():
        stop -= 1
    between = line[stop:end]
    if between.strip() and line[end : end + 1].islower():  # as in: "Why?" she asked.
        return None
    closing = re.match(r"(?:\s»(?=\s)|\S)*", between)  # French sets its mark apart
    assert closing is not None
    if closing.end() < len(between):
        return stop + closing.end()
    return stop + len(between.rstrip("“‘「『(（["))  # a script without spaces


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _too_large(size: str) -> InputError:
    return InputError(f"The text has {size} for one that is split. Send it in parts.")
