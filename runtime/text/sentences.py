"""Split a text into sentences and the gaps between them. The sentencex library has each language's rules."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.runtime.options import Options
from specdec.runtime.options.resolve import splitting_language
from specdec.runtime.text.sources import BLANK
from specdec.runtime.text.tokenizer import checked_text

MAX_CHARACTERS = 1_000_000
MAX_SENTENCES = 50_000

# A line is split this many characters at a time, because sentencex takes quadratic time on Chinese.
_WINDOW = 2048
_CONTEXT = 256  # extra characters that sentencex sees on each side of a window
_MIN_WRAP_WIDTH = 30  # characters; shorter lines are more likely items of a list
# Footnote marks, quotation marks and brackets. An apostrophe inside a word does not count.
_ENCLOSING = re.compile(r"""\[\d+\]|["“”„«»‹›「」『』()（）\[\]]|(?<!\w)['‘’]|['‘’](?!\w)""")


class SplitText(NamedTuple):
    sentences: list[str]
    gaps: list[str]  # before each sentence, and after the last


def language_to_split(manifest: Manifest, options: Options) -> str:
    """Choose whose rules to use. The fallback is English, which suits most languages apart from abbreviations."""
    code = options.split_lang or options.source_lang or (manifest.tokenizer and manifest.tokenizer.language)
    with suppress(InputError):  # a model may have codes that are not standard
        return splitting_language(code.removesuffix("_XX")) if code else "en"
    return "en"


def split_sentences(text: str, language: str) -> SplitText:
    """A line break always ends a sentence. A piece without a letter, such as a list's "1.", is part of a gap."""
    if len(text) > MAX_CHARACTERS:
        raise _too_large(f"{len(text):,} characters, over the limit of {MAX_CHARACTERS:,}")
    split = SplitText([], [])
    gap: list[str] = []
    for line in checked_text(text).splitlines(keepends=True):
        for piece in _pieces(line, language) if _has_letters(line) else [line]:
            if not _has_letters(piece):
                gap.append(piece)
                continue
            if len(split.sentences) == MAX_SENTENCES:
                raise _too_large(f"more sentences than the limit of {MAX_SENTENCES:,}")
            start = _leading_blanks(piece)
            end = len(piece) - _leading_blanks(piece[::-1])
            split.gaps.append("".join(gap) + piece[:start])
            split.sentences.append(piece[start:end])
            gap = [piece[end:]]
    split.gaps.append("".join(gap))
    return split


def has_several_sentences(text: str) -> bool:
    """Judge by the text's start, with English rules. A truncated source may still hold an unchecked surrogate."""
    return len(split_sentences(text[:_WINDOW].encode(errors="replace").decode(), "en").sentences) > 1


def seems_wrapped(text: str) -> bool:
    """Look near the text's start for a long line that ends mid-sentence, followed by a line in lower case."""
    lines = [line.strip() for line in text[:_WINDOW].splitlines()]
    return any(
        len(line) >= _MIN_WRAP_WIDTH and (line[-1].isalpha() or line[-1] == ",") and following[:1].islower()
        for line, following in pairwise(lines)
    )


def joint(before: str, gap: str) -> str:
    """Get the separator after a sentence's output. A Chinese source has no space there, but English needs one."""
    if gap or not before or before[-1].isspace() or unicodedata.east_asian_width(before[-1]) in "WF":
        return gap
    return " "


def _pieces(line: str, language: str) -> Iterator[str]:
    """Split a line into pieces that join back to it.

    sentencex never splits inside quotes or brackets, and a model would drop all but the first sentence there. So
    sentencex gets the line with spaces in place of those marks.
    """
    import sentencex  # 4 MB that other requests need not load

    bare = _ENCLOSING.sub(lambda marks: " " * len(marks[0]), line)
    start = 0  # of the current piece
    for first in range(0, len(line), _WINDOW):
        last = first + _WINDOW
        shown_from = max(first - _CONTEXT, 0)
        for found in sentencex.get_sentence_boundaries(language, bare[shown_from : last + _CONTEXT])[:-1]:
            end = shown_from + found["end_index"]
            cut = _cut_position(line, bare, end) if first <= end < last else None
            if cut is not None and cut > start:
                yield line[start:cut]
                start = cut
    yield line[start:]


def _cut_position(line: str, bare: str, end: int) -> int | None:
    """Find where to cut, so that closing marks stay with their sentence and opening marks go to the next."""
    stop = end
    while stop > 0 and bare[stop - 1].isspace():
        stop -= 1
    between = line[stop:end]
    if between.strip() and line[end : end + 1].islower():  # as in: "Why?" she asked.
        return None
    closing = re.match(r"(?:\s»(?=\s)|\S)*", between)  # French puts a space before »
    assert closing is not None
    if closing.end() < len(between):
        return stop + closing.end()
    return stop + len(between.rstrip("“‘「『(（["))  # a script without spaces


def _leading_blanks(text: str) -> int:
    found = BLANK.match(text)
    assert found is not None
    return found.end()


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _too_large(size: str) -> InputError:
    return InputError(f"The text has {size} for splitting. Send it in parts.")
