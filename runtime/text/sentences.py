"""Split a text into sentences and the gaps between them, and a sentence into smaller parts.

A gap is copied to the output as it is. The text may hold the marks of spans.py.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from specdec.engines.errors import InputCode, InputError
from specdec.runtime.text.boundaries import STOP, find_boundaries
from specdec.runtime.text.sources import BLANK
from specdec.runtime.text.spans import ANY_MARK, Kind, kind_of, marks

MAX_CHARACTERS = 1_000_000
MAX_SENTENCES = 50_000

_MIN_WRAP_WIDTH = 30  # characters; shorter lines are more likely items of a list
_WRAP_SEARCH = 2048  # characters
_LINE_BREAK = r"\n\r\v\f\x1c-\x1e\x85\u2028\u2029"
_LINE = re.compile(rf"[^{_LINE_BREAK}{marks(Kind.BLOCK)}]++")
_PARAGRAPH = re.compile(r"(?:[^\S\n]*+\S[^\n]*+\n?)++")
_ITEM = re.compile(r"\s*+(?:[-–—*•#>|]|(?:\d{1,3}|[a-z])[.)]\s)")  # a line that starts like this continues no sentence
_NOT_WORDS = Kind.SYMBOL, Kind.OPENING, Kind.CLOSING, Kind.BLOCK
# Blanks, symbols and tags. At the ends of a sentence they need no translation.
_DECORATION = re.compile(rf"(?:{BLANK.pattern}[{marks(*_NOT_WORDS)}])*+{BLANK.pattern}")
_ELLIPSIS = re.compile(r"(?:\.\.\.|…)(?=\w)")  # a model may copy "...Keep going", and not translate it
# A list's bullet, a Markdown heading or quotation, or the dash before a speaker. A model would often drop it.
_LINE_MARKER = re.compile(rf"[\s{marks(Kind.OPENING)}]*+(?:(?:(?:[-–—*+•]|#++|>++|\d{{1,3}}\))\s++)++|[-–—](?=[A-Z]))")
_TAG = re.compile(f"[{marks(Kind.OPENING, Kind.CLOSING)}]")
_SPAN_AND_PUNCTUATION = re.compile(rf"{ANY_MARK.pattern}[\s.,;:!?)\]]*+")
# Where to cut a sentence that is too long, from the best place to the worst.
_CLAUSE_ENDS = [re.compile(each) for each in (r"[.?!…]\s", r"[;:]\s|[；：]|\s[—–-]\s|—", r",\s|[，、،]", r"\s")]


class SplitText(NamedTuple):
    sentences: list[str]
    gaps: list[str]  # before each sentence, and after the last


def split_sentences(text: str, language: str) -> SplitText:
    """Split at line breaks, at block tags, and where a sentence surely ends."""

    def cuts() -> Iterator[int]:
        for line in _LINE.finditer(text):
            yield line.start()
            if marker := _LINE_MARKER.match(text, line.start(), line.end()):
                yield marker.end()
            yield from (line.start() + each.position for each in find_boundaries(line[0], language) if each.is_sure)
            yield line.end()

    return cut_at(text, cuts())


def split_where_doubtful(sentence: str, language: str) -> SplitText:
    return cut_at(sentence, [each.position for each in find_boundaries(sentence, language)])


def split_around_spans(sentence: str) -> SplitText:
    return cut_at(sentence, [end for found in _SPAN_AND_PUNCTUATION.finditer(sentence) for end in found.span()])


def split_into_clauses(sentence: str, fits: Callable[[str], bool]) -> SplitText:
    """Halve a sentence at the best place near its middle, again and again until every part `fits`."""

    def cuts(start: int, end: int) -> Iterator[int]:
        if end - start < 2 or fits(sentence[start:end]):
            return
        middle = (start + end) // 2
        margin = (end - start) // 5
        for pattern in _CLAUSE_ENDS:
            if found := [each.end() for each in pattern.finditer(sentence, start + margin, end - margin - 1)]:
                middle = min(found, key=lambda position: abs(position - (start + end) // 2))
                break
        yield from cuts(start, middle)
        yield middle
        yield from cuts(middle, end)

    return cut_at(sentence, cuts(0, len(sentence)))


def split_further(split: SplitText, split_one: Callable[[str], SplitText]) -> SplitText:
    """Replace each sentence with its parts."""
    finer = SplitText([], split.gaps[:1])
    for sentence, gap in zip(split.sentences, split.gaps[1:], strict=True):
        parts = split_one(sentence)
        finer.gaps[-1] += parts.gaps[0]
        finer.sentences.extend(parts.sentences)
        finer.gaps.extend(parts.gaps[1:])
        finer.gaps[-1] += gap
    return finer


def unsplit(text: str) -> SplitText:
    return SplitText([text], ["", ""])


def cut_at(text: str, positions: Iterable[int]) -> SplitText:
    """A piece without a letter, such as a list's "1." or a tag on its own, is no sentence, and joins a gap."""
    split = SplitText([], [])
    gap_start = 0
    for start, end in pairwise(chain([0], positions, [len(text)])):
        piece = text[start:end]
        if any(map(str.isalpha, piece)):
            if len(split.sentences) == MAX_SENTENCES:
                raise too_large(f"more sentences than the limit of {MAX_SENTENCES:,}")
            first, last = _without_decoration(piece)
            split.gaps.append(text[gap_start : start + first])
            split.sentences.append(piece[first:last])
            gap_start = start + last
    split.gaps.append(text[gap_start:])
    return split


def _without_decoration(piece: str) -> tuple[int, int]:
    """Get the range without the blanks, symbols and tags at both ends. A tag whose partner is inside stays."""
    leading, trailing = _DECORATION.match(piece), _DECORATION.match(piece[::-1])  # reversed, to match at the end
    assert leading is not None and trailing is not None
    ellipsis = _ELLIPSIS.match(piece, leading.end())
    first, last = (ellipsis or leading).end(), len(piece) - trailing.end()
    start, end = first, last
    for opening, closing in tag_pairs(piece)[0]:
        if first <= opening < last or first <= closing < last:
            start, end = min(start, opening), max(end, closing + 1)
    return start, end


def tag_pairs(marked: str) -> tuple[list[tuple[int, int]], list[int]]:
    """Get the positions of the inline tags that form pairs, and of the others."""
    pairs, unopened, unclosed = [], [], []
    for tag in _TAG.finditer(marked):
        if kind_of(tag[0]) is Kind.OPENING:
            unclosed.append(tag.start())
        elif unclosed:
            pairs.append((unclosed.pop(), tag.start()))
        else:
            unopened.append(tag.start())
    return pairs, unopened + unclosed


def seems_wrapped(text: str) -> bool:
    """Look near the text's start for a long line that ends mid-sentence, followed by a line in lower case."""
    lines = text[:_WRAP_SEARCH].splitlines()
    return any(_may_go_on(line, following) and following.lstrip()[:1].islower() for line, following in pairwise(lines))


def unwrapped(text: str) -> str:
    """In each paragraph that seems wrapped, join the lines that break a sentence.

    Lines of a log or a chat also lack their stops, so a sentence must come to its stop before its lines are joined.
    """

    def join_lines(paragraph: re.Match[str]) -> str:
        if not seems_wrapped(paragraph[0]):
            return paragraph[0]
        lines = paragraph[0].split("\n")
        width = max(map(len, lines))
        pieces = lines[-1:]  # from the last line to the first
        has_stop = STOP.search(lines[-1]) is not None  # in `following`, or in the lines that are joined to it
        for following, line in pairwise(reversed(lines)):
            is_full = len(line) + len(following.lstrip().partition(" ")[0]) >= 0.8 * width  # unlike a heading
            if has_stop and is_full and _may_go_on(line, following):
                pieces[-1] = pieces[-1].lstrip()
                pieces.append(f"{line.rstrip()} ")
            else:
                pieces.append(f"{line}\n")
                has_stop = STOP.search(line) is not None
        return "".join(reversed(pieces))

    return _PARAGRAPH.sub(join_lines, text) if "\n" in text else text


def _may_go_on(line: str, following: str) -> bool:
    if line.rstrip("\r").endswith(("  ", "\\")):  # a line break in Markdown
        return False
    line = line.strip()
    if len(line) < _MIN_WRAP_WIDTH or not following.strip() or _ITEM.match(following):
        return False
    return not STOP.match(line.rstrip("\"'”’»)")[-1:]) and not line.endswith((":", ";"))


def too_large(size: str, code: InputCode = "invalid_value") -> InputError:
    return InputError(f"The text has {size} for splitting. Send it in parts.", code=code)
