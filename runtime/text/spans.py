"""Find the spans of a text that a translation must not change: markup, and characters that the vocabulary lacks.

Each span is replaced by a *mark*, a single private-use character. The marked text can then be split anywhere without
cutting a span, and a mark's code point tells what kind of span it stands for.
"""

import html
import re
import unicodedata
from collections import Counter
from enum import IntEnum

import regex

from specdec.engines.errors import InputError
from specdec.runtime.text.sources import is_blank
from specdec.runtime.text.tokenizer import Tokenizer

MAX_SPANS = 20_000  # different spans of one kind in a text


class Kind(IntEnum):
    """What a span is to its sentence. The value is the code point of the kind's first mark."""

    WORD = 0xF0000  # takes the place of a word: a placeholder, code, a path, a URL
    SYMBOL = WORD + MAX_SPANS  # the sentence is complete without it: an emoji, a bullet
    OPENING = SYMBOL + MAX_SPANS  # an inline tag, such as <b>
    CLOSING = OPENING + MAX_SPANS
    BLOCK = CLOSING + MAX_SPANS  # ends a sentence: <p>, <br>, a block of code


def marks(*kinds: Kind) -> str:
    """Get the marks of these kinds, as ranges for a character class."""
    return "".join(f"{chr(kind)}-{chr(kind + MAX_SPANS - 1)}" for kind in kinds)


def kind_of(mark: str) -> Kind:
    return Kind(ord(mark) - (ord(mark) - Kind.WORD) % MAX_SPANS)


ANY_MARK = re.compile(f"[{marks(*Kind)}]")

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff\uff00-\uffef"  # scripts without spaces between words
UNSPACED = re.compile(f"[{_UNSPACED}]")

# One character of a URL or a path. Punctuation at the end belongs to the sentence, and so does an unpaired bracket.
_PLAIN = rf"""[^\s<>"'`()\[\].,;:!?*“”„‘’«»…—{_UNSPACED}\uac00-\ud7af]"""
_IN_ADDRESS = rf"(?:{_PLAIN}|(?<=[/=\\])\w++|\([^\s()<>]*+\)|\[\w*+\]|[.,;:!?'*]++(?={_PLAIN}))"
_FOLDER = r"""[^\s\\:<>"]++(?:\ [^\s\\:<>",]++(?<!\.)){0,3}\\"""  # of a Windows path, whose names may hold spaces
_NAME = r"[A-Za-z0-9_.@+-]"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})*+\}"  # nested up to four deep
# The commonest endings of host names and file names. None is a word, which could follow a stop without its space.
_SUFFIX = "com|org|net|edu|gov|io|eu|fr|uk|ch|txt|pdf|csv|json|ya?ml|xml|html?|py|js|md|exe|zip|docx?|xlsx?|png|jpe?g"
BARE_NAME = re.compile(rf"(?<![A-Za-z0-9_.-])(?:[A-Za-z0-9_-]++\.)+(?:{_SUFFIX})(?![A-Za-z0-9_])")

# No part of this pattern scans past the next place where it could start, so its time is linear. It is compiled on
# first use, which takes 10 ms. A brace is doubled in it, since it is an f-string.
_MARKUP = rf"""(?xm)
    (?P<block>
        ^[ \t]*+(?P<fence>```|~~~)[^`\n]*+\n (?s:.*?) ^[ \t]*+(?P=fence)
      | <(?P<raw>pre|script|style)\b (?s:(?!<(?P=raw)\b).)*? </(?P=raw)>
      | <![A-Za-z][^<>]*+> | <\?[^<>]*+>
    )
  | (?P<symbol>  <!--(?s:(?!<!--).)*?--> | \{{\\[^{{}}]*+\}} | <\d[\d:.]*\.\d+>        # comments, subtitles' codes
      | \\[nrt]                                                                        # an escaped line break or tab
    )
  | <(?P<code>code|kbd|samp|var|tt)\b (?s:(?!<(?P=code)\b).)*? </(?P=code)>
  | (?<![\w`]) (?!`\ ) (?P<ticks>`{{1,3}}) (?:[^`\n]|(?!(?P=ticks))`)++ (?P=ticks)
  | (?P<tag>
        <(?P<slash>/?) (?P<name>[A-Za-z][\w:-]*+|\d{{1,3}}(?=/?>)) (?:\.[\w.-]++)?
        (?: [\s/] (?:"[^"<]*+"|[^<>])*+ )? >
    )
  | (?P<link_start> !?\[ (?=[^\[\]\n]*+\]\([^\s()]) )                                  # Markdown's [text](target)
  | (?P<link_end> \]\( (?:[^\s()]|\([^\s()]*+\))++ (?:\ "[^"\n]*+")? \) )
  | (?P<entity> &(?:[A-Za-z][A-Za-z0-9]{{1,31}}|\#\d{{1,7}}|\#x[0-9A-Fa-f]{{1,6}}); )

  | \{{\{{\{{?[^{{}}]*+\}}\}}\}}? | \{{%[^{{}}]*+\}} | <%[^<>]*+> | \[\[\w++\]\]       # templates' placeholders
  | (?=\{{\s*+\w++\s*+,) {_BRACES}                                                     # ICU's plural and select
  | [$%\#]? \{{ [^\s{{}}]*+ (?:\ [^\s{{}}]*+){{0,4}}+ \}}                              # up to five words in braces
  | (?<![\d%]) %(?:\d++\$|\([\w.]++\))? [-+\#0]?\d*+(?:\.\d++)?                        # %s, %1$d, %(name).2f
    (?: (?:ll?|hh?|z)?[diu] | [sfxXegcrv@] | (?<=\$)t[A-Za-z] ) (?![A-Za-z])
  | (?<![\d%]) (?: %[A-Za-z_]\w*+% | %\d\b ) | %%                                      # %NAME%, %1
  | (?<![\w$]) \$[A-Za-z_]\w++\$?                                                      # $name

  | (?<![A-Za-z0-9+.-]) (?:[A-Za-z][A-Za-z0-9+.-]*+://|mailto:|www\.) {_IN_ADDRESS}++  # https://example.org
  | (?<!{_NAME}) [A-Za-z0-9_.+-]++@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++                # help@example.org
  | (?<![\w.-]) (?:[A-Za-z0-9-]++\.)++ (?<=[A-Za-z0-9]{{2}}\.)                         # example.de/help
    [a-z]{{2,}}(?::\d++)?/ {_IN_ADDRESS}++
  | (?<![A-Za-z0-9\\]) (?:[A-Za-z]:\\|\\\\) (?:{_FOLDER})*+ {_IN_ADDRESS}*+            # C:\Users
  | (?<![A-Za-z0-9/.)\]]) (?:~|\.{{1,2}}|[A-Za-z]:)?/(?=[A-Za-z_.{{$]) {_IN_ADDRESS}++ # /etc, ~/notes
  | (?<![\w./-]) (?:[A-Za-z0-9_.-]++/)++ [\w-]*+(?:\.[A-Za-z][A-Za-z0-9]*+)++          # src/main.py
  | (?<![\w./-]) (?=[A-Za-z][A-Za-z/]*?(?:[A-Za-z]{{6}}|[0-9_]))                       # home/documents/2024,
    (?:[A-Za-z0-9_-]++/){{2,}}+ [\w-]*+                                                # but not yes/no/maybe
  | (?<![\w.-]) [\w.-]*+ (?:\\[^\Wnrt][\w-]*+(?:\.\w++)*+)++                           # docs\index
  | {BARE_NAME.pattern}                                                                # example.com, notes.txt
  | [\U000f0000-\U0010ffff]                                                            # would be taken for a mark
"""
# Every match of _MARKUP has a match of this pattern, which is much quicker to rule out.
_MAY_HAVE_MARKUP = re.compile(r"[`<{%$&/\\@\U000f0000-\U0010ffff]|\]\(|\[\[|www\.|\.[a-z]{2}|~~~")
_BLOCK_TAGS = {
    *("address", "article", "aside", "blockquote", "body", "br", "caption", "dd", "details", "div", "dl", "dt"),
    *("fieldset", "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4", "h5", "h6", "head", "header"),
    *("hr", "html", "legend", "li", "main", "meta", "nav", "ol", "option", "p", "section", "select", "summary"),
    *("table", "tbody", "td", "tfoot", "th", "thead", "title", "tr", "ul"),
}
_SUBTITLE_TAGS = {"b", "c", "font", "i", "u", "v"}  # a cue may leave these open

_GRAPHEME = regex.compile(r"\p{Regional_Indicator}{1,2}|\X")  # on a run of flags, \X alone takes quadratic time
# Of a script with capitals, a whole word is kept. Of any other, and of symbols, one grapheme with its digits is.
_UNIT = regex.compile(
    rf"""
      (?P<word> (?:\d[.,](?=\d)|[\p{{Cased}}\p{{N}}]\p{{M}}*+)++ )
    | (?P<grapheme> (?![{marks(*Kind)}])(?:{_GRAPHEME.pattern}) )
      (?: (?<![\s\p{{P}}]) \d++(?:[.,]\d++)*+ (?![\p{{L}}\p{{N}}]) )?
    """,
    regex.VERBOSE,
)
_IS_SYMBOL = regex.compile(r"[\p{So}\p{Extended_Pictographic}•‣]")
_APOSTROPHE = re.compile(r"(?<=\w)’(?=\w)")


class Spans:
    """One text's spans, by their marks.

    Attributes:
        marked: The text with a mark in place of each piece of markup.
    """

    def __init__(self, text: str, tokenizer: Tokenizer | None) -> None:
        """Without a `tokenizer`, nothing is protected."""
        self._texts: dict[str, str] = {}
        self._marks: dict[str, str] = {}
        self._counts: Counter[Kind] = Counter()
        self._tokenizer = tokenizer
        self.marked = text if tokenizer is None else self._mark_markup(text)

    def are_in(self, marked: str) -> bool:
        return bool(self._texts) and ANY_MARK.search(marked) is not None

    def restore(self, marked: str) -> str:
        """Put the spans back into a part of the marked text."""
        return ANY_MARK.sub(lambda mark: self._texts.get(mark[0], mark[0]), marked) if self._texts else marked

    def _mark(self, kind: Kind, span: str) -> str:
        if span not in self._marks:
            if self._counts[kind] == MAX_SPANS:
                raise InputError(
                    f"The text has over {MAX_SPANS:,} different placeholders, tags or unknown words. Send it in parts."
                )
            mark = chr(kind + self._counts[kind])
            self._counts[kind] += 1
            self._marks[span] = mark
            self._texts[mark] = span
        return self._marks[span]

    def _mark_markup(self, text: str) -> str:
        if not _MAY_HAVE_MARKUP.search(text):
            return text
        paired = _SUBTITLE_TAGS | {name.lower() for name in re.findall(r"</([\w:-]++)", text)}

        def mark(found: re.Match[str]) -> str:
            if found["entity"] and _is_part_of_a_word(found):  # a stand-in would tear "don&#39;t" apart
                return html.unescape(found[0])
            if found["tag"] and _is_prose(found, paired):
                return "<" + re.sub(_MARKUP, mark, found[0][1:])
            return self._mark(_kind_of_markup(found, paired), found[0])

        return re.sub(_MARKUP, mark, text)

    def mark_unknown(self, sentence: str) -> tuple[str, int]:
        """Mark what the vocabulary lacks, and count those words and symbols.

        This comes after splitting, which needs the real letters and punctuation.
        """
        tokenizer = self._tokenizer
        if tokenizer is None:
            return sentence, 0
        count = 0

        def is_lacking(characters: str) -> bool:
            return not ANY_MARK.match(characters) and not is_blank(characters) and tokenizer.lacks(characters)

        def mark(unit: regex.Match[str]) -> str:
            nonlocal count
            graphemes = _GRAPHEME.findall(unit["word"]) if unit["word"] else [unit["grapheme"]]
            lacking = "".join(filter(is_lacking, graphemes))
            if not lacking:
                return unit[0]
            count += 1
            is_symbol = unit[0] == unit["grapheme"] and _IS_SYMBOL.match(lacking)
            return self._mark(Kind.SYMBOL if is_symbol else Kind.WORD, unit[0])

        if not any(map(is_lacking, filter(tokenizer.lacks, set(sentence)))):
            return sentence, 0
        if tokenizer.lacks("’"):  # a stand-in would tear a word apart at its apostrophe
            sentence = _APOSTROPHE.sub("'", sentence)
        marked = _UNIT.sub(mark, sentence)
        return marked, count


def _is_part_of_a_word(entity: re.Match[str]) -> bool:
    character = html.unescape(entity[0])
    before = entity.string[entity.start() - 1 : entity.start()].isalpha()
    after = entity.string[entity.end() : entity.end() + 1].isalpha()
    return (before or after) if character.isalpha() else (before and after and character in "'’")


def _is_prose(tag: re.Match[str], paired: set[str]) -> bool:
    """Tell "x<y is small. Check that a>b" from a tag, which is short, closed later, or has an attribute's value."""
    name = tag["name"].lower()
    is_known = name in paired or name in _BLOCK_TAGS
    return not is_known and len(tag[0].split()) > 4 and not re.search(r"\s[\w:-]++=", tag[0])


def _kind_of_markup(found: re.Match[str], paired: set[str]) -> Kind:
    """`paired` holds the names of the tags that enclose text. Any other, such as <name>, acts as a word."""
    name = (found["name"] or "").lower()
    if found["block"] or name in _BLOCK_TAGS:
        return Kind.BLOCK
    if found["symbol"] or name == "img":
        return Kind.SYMBOL
    if found["entity"] and unicodedata.category(html.unescape(found[0])[0]).startswith(("P", "Z")):
        return Kind.SYMBOL  # punctuation or a space, which may stand between two sentences
    if found["slash"] or found["link_end"]:
        return Kind.CLOSING
    if found["link_start"] or (name in paired and not found[0].endswith("/>")):
        return Kind.OPENING
    return Kind.WORD
