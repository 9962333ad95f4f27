"""Replace a sentence's spans with stand-ins that a model copies, such as X1, and put them back into its output."""

import re
from collections import Counter
from typing import NamedTuple

from specdec.runtime.text.sentences import tag_pairs
from specdec.runtime.text.spans import ANY_MARK, UNSPACED, Kind, Spans, kind_of


class Style(NamedTuple):
    """How stand-ins are spelled. Except for the brackets, a stand-in is a stem and its own number."""

    stem: str
    number_stem: str  # for a span that stands for a number, so that the model does not read it as a name
    brackets: str = ""  # for the tags of a sentence that has one pair of them


# In the order in which they are tried, which is that of their BLEU with t5-small. The first gives X1, X2 and so on, and
# 731, 732 for numbers. Those digits are arbitrary: they make a number that a text is unlikely to have itself.
STYLES = (Style("X", "73", "[]"), Style("X", "X", "()"), Style("X", "X"), Style("ZQ", "ZQ"), Style("739", "739"))

_RUN = re.compile(rf"{ANY_MARK.pattern}(?:\s*+{ANY_MARK.pattern})*+")  # neighbouring spans share a stand-in
_FILLED_IN_ORDER = re.compile(r"%[^$(%]*[a-z@]|\{(?:[:!].*)?\}")  # such as %s and {}
_NUMBER = re.compile(  # such as %d, {count} and ≥10
    r"%.*[diuf]|[$%#]?\{+ ?(?:n|\w*(?:count|num|total|amount)\w*) ?\}+|[^\w%$]?[\d.,½¼¾]+", re.IGNORECASE
)


class _Run(NamedTuple):
    """The spans behind one stand-in.

    For "a <b>key</b>" the model gets "a X1 key X2". We added the space after X1, so its run has `joins_right`.
    """

    marks: str
    is_ordered: bool
    # Whether the model gets a space on that side, which must be taken out of its output again.
    joins_left: bool
    joins_right: bool
    # A German model reads "X1 password" as one noun, and writes "X1-Passwort". A tag takes no such hyphen.
    drops_hyphen: bool


class StandIns:
    """One way to show a marked sentence to the model.

    Attributes:
        source: The sentence with its stand-ins.
        spellings: The stand-ins.
        is_usable: False if the sentence has text of its own that looks like one of them.
    """

    def __init__(self, sentence: str, spans: Spans, style: Style) -> None:
        self._sentence = sentence
        self._spans = spans
        self._style = style
        self._brackets = _brackets_by_run(sentence, style.brackets)
        self._runs: dict[str, _Run] = {}  # by stand-in
        self.source = _RUN.sub(self._stand_in, sentence)
        self.spellings = list(self._runs)
        # Any number may follow a stem, so that a stand-in which the model has made up is found too.
        stems = [stem for stem in (style.stem, style.number_stem) if any(each.startswith(stem) for each in self._runs)]
        forms = [*map(re.escape, self._brackets.values()), *(rf"(?<![A-Za-z0-9]){stem}[0-9]+" for stem in stems)]
        self._pattern = re.compile(rf"(?P<left> ?)(?P<stand_in>{'|'.join(forms)})(?P<right>[ -]?)")
        self.is_usable = self._pattern.search(sentence) is None

    def hide(self, text: str) -> str:
        """Put the stand-ins into another text with some of these spans, such as the given start of the output."""
        for stand_in, run in self._runs.items():
            text = text.replace(self._spans.restore(run.marks), stand_in + " " * run.joins_right, 1)
        return text

    def restore(self, output: str) -> str | None:
        """Get the output with the spans back in it, or None if one is missing, repeated or out of place."""
        written = [found["stand_in"] for found in self._pattern.finditer(output)]
        if Counter(written) != Counter(self.spellings) or self._ordered(written) != self._ordered(self.spellings):
            return None
        marked = self._pattern.sub(self._marks_for, output)
        return self._spans.restore(marked) if _structure(marked) == _structure(self._sentence) else None

    def _stand_in(self, found: re.Match[str]) -> str:
        run = found[0]
        before = found.string[max(found.start() - 1, 0) : found.start()]
        after = found.string[found.end() : found.end() + 1]
        first, last = kind_of(run[0]), kind_of(run[-1])
        hugs_left = first is Kind.CLOSING and bool(before.strip())
        hugs_right = last is Kind.OPENING and bool(after.strip())
        texts = [self._spans.restore(mark) for mark in ANY_MARK.findall(run) if kind_of(mark) is Kind.WORD]
        stem = self._style.number_stem if texts and all(map(_NUMBER.fullmatch, texts)) else self._style.stem
        stand_in = self._brackets.get(run) or f"{stem}{len(self._runs) + 1}"
        self._runs[stand_in] = _Run(
            run,
            is_ordered=any(map(_FILLED_IN_ORDER.fullmatch, texts)),
            joins_left=hugs_left or (_is_spaced_word(before) and first is not Kind.OPENING),
            joins_right=hugs_right or (_is_spaced_word(after) and last is not Kind.CLOSING),
            drops_hyphen=hugs_right and after != "-",
        )
        if run in self._brackets:  # without the space, a tokenizer cuts the next word into meaningless pieces
            return f"{stand_in} " if hugs_right else stand_in
        # A stand-in must be a word of its own, or "<b>Save" would become "X1Save".
        left = " " if hugs_left or before.isalnum() else ""
        right = " " if hugs_right or after.isalnum() else ""
        return left + stand_in + right

    def _marks_for(self, found: re.Match[str]) -> str:
        run = self._runs[found["stand_in"]]
        is_added = run.drops_hyphen if found["right"] == "-" else run.joins_right
        right = "" if is_added else found["right"]
        return ("" if run.joins_left else found["left"]) + run.marks + right

    def _ordered(self, stand_ins: list[str]) -> list[str]:
        return [stand_in for stand_in in stand_ins if self._runs[stand_in].is_ordered]


def _brackets_by_run(sentence: str, brackets: str) -> dict[str, str]:
    """Brackets have no number, so they can only stand for a sentence's single pair of tags."""
    runs = [(run, set(map(kind_of, ANY_MARK.findall(run)))) for run in _RUN.findall(sentence)]
    tags = [(run, kinds) for run, kinds in runs if kinds & {Kind.OPENING, Kind.CLOSING}]
    if brackets and [kinds for _, kinds in tags] == [{Kind.OPENING}, {Kind.CLOSING}]:
        return {run: bracket for (run, _), bracket in zip(tags, brackets, strict=True)}
    return {}


def _is_spaced_word(character: str) -> bool:
    return character.isalnum() and not UNSPACED.match(character)


def _structure(marked: str) -> tuple[Counter[tuple[str, str, bool]], list[str]]:
    """Describe how the tags nest: each pair, with whether it encloses any text, and the other tags in order."""
    pairs, unpaired = tag_pairs(marked)
    described = Counter((marked[start], marked[end], any(map(str.isalnum, marked[start:end]))) for start, end in pairs)
    return described, [marked[position] for position in unpaired]
