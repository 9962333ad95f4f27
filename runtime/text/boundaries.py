"""Find where a text's sentences end.

The rules follow Unicode's (UAX #29), with each language's abbreviations from the yasbd library. Where the characters
alone cannot tell, as in "Add 2 tbsp. of sugar" and "it has shipped. thank you", a boundary is *doubtful*. The text is
not cut there, unless its translation turns out to lack one side. The text may hold the marks of spans.py.
"""

import re
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import NamedTuple

import regex

from specdec.runtime.text.spans import ANY_MARK, UNSPACED, Kind, marks


class Verdict(Enum):
    NEVER = 0
    DOUBTFUL = 1
    SURE = 2


class Boundary(NamedTuple):
    position: int
    is_sure: bool


_STOPS = r"\p{Sentence_Terminal}…។៕།"  # older versions of Unicode lack Khmer's, and all lack Tibetan's
STOP = regex.compile(rf"[{_STOPS}]++")
_QUOTES = "\"'“”„‘’«»‹›「」『』"
_CANDIDATE = regex.compile(
    rf"""
    (?P<stop> [{_STOPS}]++ | ;(?<=\p{{Greek}};) )
    (?P<closing>
        (?: \[\d++\] | [{_QUOTES})\]*_{marks(Kind.CLOSING)}] | \s»(?=\s) )++ (?=\s)  # French puts a space before »
      | [”’»」』）)\]{marks(Kind.CLOSING)}]*+  # without a space after it, any other mark opens the next sentence
    )
    (?= (?P<space>\s*+) (?P<opening>[^\w{marks(Kind.WORD)}]{{0,16}}+) (?P<word>[\w{marks(Kind.WORD)}]{{0,40}}+) )
    """,
    regex.VERBOSE,
)
_WORD_BEFORE = regex.compile(r"(?r)(?:\w[\w.]{0,20})?")  # matched backwards from the stop
_LIST_NUMBER = re.compile(r"\s++\d{1,3}[.)]\s")
_ORDINAL = re.compile(r"\d{1,3}|\d+000|[IVXL]+|\d\d?\.\d\d?")
_LABEL = re.compile(r"[A-Z]\d*|[IVXL]+")  # as in "Dept. B" and "Vol. II"
# People also end a sentence with an emoji, an emoticon or a tab, and no stop.
_PAUSE = regex.compile(
    r"(?: \p{Emoji_Presentation} | \ufe0f | (?<=\s)[:;]-?[()DP] ) (?=\ ++\p{Lu}) | (?<=\S) (?=\t++\p{Lu})",
    regex.VERBOSE,
)
# Abbreviations that need no list: single letters as in "U.S.", words without a vowel as in "Mgr.", Spanish "EE. UU."
_LOOKS_ABBREVIATED = regex.compile(
    r"""(?![\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}])
    (?: (?:\p{L}{1,2}\.)*\p{L} | (?:\p{L}\.)+\p{L}{2} | [B-DF-HJ-NP-TV-Z][b-df-hj-np-tv-xz]{1,3} | ([A-Z])\1 )""",
    regex.VERBOSE,
)
_CONTEXT = 60  # characters
# yasbd's list of the words that start an English sentence lacks these.
_MORE_ENGLISH_STARTERS = {
    *("According", "After", "All", "Also", "Although", "And", "Are", "As", "At", "Because", "Before", "Both", "But"),
    *("By", "Can", "Each", "Every", "For", "From", "Her", "Here", "His", "If", "In", "Is", "Its", "Many", "Most", "My"),
    *("Not", "Now", "On", "Once", "Our", "Please", "Since", "So", "Some", "Thank", "Thanks", "Their", "To", "While"),
    *("With", "Yes", "Yet", "Your"),
}
_MAX_UNLISTED = 4  # in a language without a list, any word of up to this many letters may be an abbreviation
# These languages write an ordinal with a full stop: "im 19. Jahrhundert".
_DOTTED_ORDINALS = {
    *("bs", "cs", "da", "de", "et", "eu", "fi", "fo", "hr", "hu", "is", "lb", "lv", "nb", "nn", "no", "pl", "sk"),
    *("sl", "sr", "tr"),
}

# Thai and Lao have no stop, and put a space between sentences, but also between clauses and around names.
_THAI = "\u0e01-\u0e2e\u0e30-\u0e3a\u0e40-\u0e45\u0e47-\u0e4e\u0e81-\u0eae\u0eb0-\u0ec4\u0ec8-\u0ecd"
_THAI_SPACE = re.compile(rf"(?<=[{_THAI}ๆໆ]{{8}})(?=\ ++[{_THAI}]{{8}})")
_THAI_CLAUSE = re.compile(rf"(?<=[{_THAI}]{{15}})\ ++(?!และ|หรือ|ซึ่ง|ที่|เพราะ|เพื่อ|ว่า|จึง|ແລະ|ຫຼື|ເຊິ່ງ)[{_THAI}]{{15}}")


class _Words(NamedTuple):
    """A language's word lists. The abbreviations are in lower case, without their last full stop."""

    titles: frozenset[str]  # these lead on to another word: Dr., e.g., vs.
    references: frozenset[str]  # these come before a number: Fig., No., Jan.
    abbreviations: frozenset[str]  # all that may come before a capital inside a sentence
    starters: frozenset[str]  # words that have a capital only at the start of a sentence: The, However
    has_lists: bool  # False if the language has no lists, and these are the English ones


@cache
def _words_of(language: str) -> _Words:
    from yasbd.rules import get_supported_langs, load_rule  # takes 50 ms, and most single sentences never need it

    has_lists = language in get_supported_langs()
    rules = load_rule(language if has_lists else "en", ext_registry={})

    def lower(*lists: set[str]) -> frozenset[str]:
        return frozenset(word.lower().rstrip(".") for words in lists for word in words)

    titles = lower(rules.TITLE_ABBRVS, rules.INLINE_ONLY_ABBRVS)
    references = lower(rules.REFERENCE_ABBRVS, rules.DATE_ABBRVS)
    others = lower(rules.DOTTED_GEOPOL_ABBRVS, rules.CORP_ENTITY_ABBRVS)
    # Many of the references are also English words: "Open the app. Click Save."
    abbreviations = titles | others | (frozenset() if language == "en" else references)
    starters = rules.COMMON_SENT_STARTERS | (_MORE_ENGLISH_STARTERS if language == "en" else set())
    return _Words(titles, references, abbreviations, frozenset(starters), has_lists)


def find_boundaries(line: str, language: str) -> list[Boundary]:
    """Find the boundaries inside a line, in order. Closing quotes and tags stay with the sentence that they end."""
    boundaries = list(_after_stops(line, language))
    for found in _PAUSE.finditer(line):
        may_be_a_verb = any(map(_has_capital, _words_before(found)[-2:]))  # as in "We ❤️ New York"
        boundaries.append(Boundary(found.end(), _has_clause_on_each_side(found) and not may_be_a_verb))
    if not line.isascii():
        spaces = (found.start() for found in _THAI_SPACE.finditer(line))
        boundaries += [Boundary(at, _THAI_CLAUSE.match(line, at) is not None) for at in spaces]
    return sorted(boundaries)


def _after_stops(line: str, language: str) -> Iterator[Boundary]:
    for found in _CANDIDATE.finditer(line):
        if (found["opening"] or found["word"]) and (verdict := _judge(found, language)) is not Verdict.NEVER:
            yield Boundary(found.end(), verdict is Verdict.SURE)


def _judge(found: regex.Match[str], language: str) -> Verdict:
    stop, opening, after = found["stop"], found["opening"], found["word"]
    word_before = _WORD_BEFORE.match(found.string, 0, found.start())
    before = word_before[0] if word_before else ""
    if opening.startswith((*",;:、，", *".?!")) and not opening.startswith("..."):  # the sentence goes on
        return Verdict.NEVER
    if "។ល។" in found.string[max(found.start() - 2, 0) : found.end() + 2]:  # Khmer for "etc."
        return Verdict.NEVER
    words = _words_of(language)
    is_initial = len(after) == 1 and found.string.startswith(".", found.end("word"))
    starts_sentence = after in words.starters and not is_initial

    if stop.isascii() and not _is_separated(found):  # a URL, a dotted name, a number, or a forgotten space
        follows_word = before.isalpha() and before.islower()
        may_start = starts_sentence or (after.istitle() and _words_before(found)[-1:] == [before])
        return Verdict.DOUBTFUL if follows_word and may_start else Verdict.NEVER
    if stop == "．" and after[:1].isdigit() and before[-1:].isdigit():  # a decimal point of full width
        return Verdict.NEVER
    if any(quote in _QUOTES for quote in found["closing"]) and not any(quote in _QUOTES for quote in opening):
        # The verb that reports the quotation may follow: "Why?" she asked. "Stop!" Tom shouted. 「はい。」と言った。
        if after.islower():
            return Verdict.NEVER
        is_new_sentence = (starts_sentence and after != "I") or (stop == "." and _has_capital(after))
        if not is_new_sentence:
            return Verdict.DOUBTFUL
    if stop == ".":
        return _judge_full_stop(found, before, starts_sentence, language)
    if stop in ("...", "…"):
        return Verdict.SURE if found["space"] and _has_capital(after) and after != "I" else Verdict.DOUBTFUL
    if stop[-1] in "?!" and after.islower():
        return Verdict.NEVER if opening.startswith(("—", "–")) else Verdict.DOUBTFUL  # a dash leads to the speaker
    return Verdict.SURE


def _judge_full_stop(found: regex.Match[str], before: str, starts_sentence: bool, language: str) -> Verdict:
    after = found["word"]
    words = _words_of(language)
    lower = before.lower()
    if "\u0e00" <= before[-1:] <= "\u0eff":  # Thai and Lao use it only to abbreviate
        return Verdict.NEVER
    if language in _DOTTED_ORDINALS and _ORDINAL.fullmatch(before):  # "im 19. Jahrhundert", or "Es waren 25. Das ist"
        if starts_sentence:
            return Verdict.SURE
        return Verdict.DOUBTFUL if _has_capital(after) else Verdict.NEVER

    is_abbreviation = (
        not words.abbreviations.isdisjoint((lower, lower.removesuffix("s")))
        or _LOOKS_ABBREVIATED.fullmatch(before) is not None
    )
    if after.islower() or (after[:1].isdigit() and not _LIST_NUMBER.match(found.string, found.end())):
        if is_abbreviation or lower in words.references:  # "e.g. this", "Fig. 3"
            return Verdict.NEVER
        return Verdict.DOUBTFUL if before.isalpha() or after[:1].islower() else Verdict.SURE  # "max. 5", "2013. 25"
    if lower in words.titles and (not before.islower() or "." in before):  # in lower case, "pen" is a plain word
        ends_a_name = _has_capital("".join(_words_before(found)[-2:-1]))  # "Main St. Keep", unlike "in St. Louis"
        may_end = starts_sentence or (ends_a_name and _has_clause_on_each_side(found))
        return Verdict.DOUBTFUL if may_end else Verdict.NEVER
    is_label = _LABEL.fullmatch(after) is not None
    if lower in words.references and (ANY_MARK.match(after) or (is_label and _has_capital(before))):
        return Verdict.DOUBTFUL  # "No. {number}", "Fig. A"
    if starts_sentence:
        return Verdict.SURE
    is_short = before.isalpha() and len(before) <= _MAX_UNLISTED
    if is_abbreviation or (is_short and is_label):
        return Verdict.DOUBTFUL if _has_clause_on_each_side(found) else Verdict.NEVER
    if lower in words.references and _has_capital(before):  # "Univ. Hospital"
        return Verdict.DOUBTFUL
    return Verdict.DOUBTFUL if is_short and not words.has_lists and _has_capital(after) else Verdict.SURE


def _words_before(found: regex.Match[str]) -> list[str]:
    return found.string[max(found.start() - _CONTEXT, 0) : found.start()].split()


def _has_clause_on_each_side(found: regex.Match[str]) -> bool:
    """Tell "made in the U.S. Prices are high" from "U.S. Steel is hiring" and "at 6 a.m. Tuesday"."""
    after = found.string[found.end() : found.end() + _CONTEXT].split()
    return len(_words_before(found)) >= 3 and sum(not _has_capital(word) for word in after) >= 2


def _is_separated(found: regex.Match[str]) -> bool:
    """Check for a space or a tag after a stop, or for a script on both sides that needs neither."""
    if found["space"] or ANY_MARK.match(found["opening"]):
        return True
    return bool(UNSPACED.match(found["word"]) and UNSPACED.match(found.string, found.start() - 1))


def _has_capital(word: str) -> bool:
    return word != word.lower()
