"""SRT and WebVTT. A cue is one text. Everything else is written back as it was, so no number, time or setting changes.

Subtitle libraries are not used, because they renumber cues, and drop notes, styles and settings.
"""

import html
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from specdec.engines.errors import InputError
from specdec.runtime.records.lines import MAX_LINE_LENGTH, NOT_UNICODE, Characters, has_bad_bytes, split_lines
from specdec.runtime.records.record import Record, RecordWriter, make_record
from specdec.runtime.speech.formats import inert_in_srt
from specdec.runtime.text.spans import UNSPACED

SUBTITLES = ("srt", "vtt")

_TIME = r"(?:(\d+):)?(\d\d?):(\d\d?)(?:[,.](\d{1,3}))?"
_TIMING = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}(?!\S)")
SRT_START = re.compile(rf"\ufeff?\s*\d+\s*[\r\n]{_TIMING.pattern}")
VTT_START = re.compile(r"\ufeff?WEBVTT(?!\S)")
_BROKEN_TIMING = re.compile(r"\s*\d+:\s?\d+[:.,;]\s?\d[^<>]*>.*\d:")
_OTHER_BLOCK = re.compile(r"(?:NOTE|STYLE|REGION)(?!\S)")
_MARKUP = r"<[^<>]*>|\{\\[^{}]*\}"
_NEW_SPEAKER = re.compile(rf"(?:{_MARKUP})*(?:[-–—♪♫]|<v[ .]|&gt;&gt;|>>|[A-Z][A-Z\d .'-]+:)")  # or a new lyric
_SOUND = re.compile(rf"(?:{_MARKUP}|[- ])*(?:\[[^\[\]]*\]|\([^()]*\))(?:{_MARKUP})*")  # such as [door slams]
_ENCLOSED = re.compile(r"(<([ibu])>)((?:(?!</?\2>).)*)(</\2>)")
_WORD = re.compile(rf"(?:{_MARKUP}|[^ ])+")
_SHARED_TAG = re.compile(r"</?[ibu]>")  # what both formats understand


class _Cue(NamedTuple):
    """A record's `original`."""

    head: str  # its number or name, and its timing, as they were written
    timing: re.Match[str]
    lines: list[str]  # of its text
    tags: tuple[str, str]  # around each line, if all its lines have the same
    tail: str  # the blank lines and notes up to the next cue


class SubtitleFile:
    def __init__(self, characters: Characters, name: str, kind: str) -> None:
        self.format = kind
        self._name = name
        self._byte_order_mark = "" if characters.is_utf8 else "\ufeff"  # players misread UTF-8 without it
        self._lines = _read_all(characters.chunks, name)
        self._timings = [index for index, line in enumerate(self._lines) if _TIMING.match(line)]
        self._starts = [*map(self._cue_start, self._timings), len(self._lines)]
        self._header = "".join(self._lines[: self._starts[0]])
        if self._header.strip() and not VTT_START.match(self._header.lstrip()):
            raise InputError(
                f"{name} does not start with a cue, or with WEBVTT. Remove what is before the first cue. "
                "If each line is a text, pass --format text."
            )
        for number, line in enumerate(self._lines, 1):
            if has_bad_bytes(line):
                raise InputError(f"{name}, line {number}: {NOT_UNICODE}")
            if _BROKEN_TIMING.match(line[:100]) and not _TIMING.match(line):
                raise InputError(f"{name}, line {number}: write a cue's times like 00:00:01,000 --> 00:00:04,000.")

    def __iter__(self) -> Iterator[Record]:
        for start, timing, end in zip(self._starts, self._timings, self._starts[1:], strict=False):
            text_end = self._text_end(timing + 1, end)
            lines = [line.strip() for line in self._lines[timing + 1 : text_end] if line.strip()]
            inner, tags = _without_shared_tags(lines)
            times = _TIMING.match(self._lines[timing])
            assert times is not None
            cue = _Cue("".join(self._lines[start : timing + 1]), times, lines, tags, "".join(self._lines[text_end:end]))
            text = "\n".join(map(_joined, _utterances(inner)))
            yield make_record(f"{self._name}, line {timing + 2}", text, original=cue)

    def writer(self, guard_formulas: bool) -> RecordWriter:
        raise InputError("Subtitles have no fields, so no output field can be added. Leave out --output-field.")

    def cue_writer(self, kind: str) -> RecordWriter:
        """Make a writer for the same cues with other texts, in this file's format or in the other one."""
        if kind == self.format:
            return _CueWriter(self._byte_order_mark + self._header)
        return _ConvertingWriter(kind)

    def _cue_start(self, timing: int) -> int:
        """Include the line above the timing if it is the cue's number, or its name in WebVTT."""
        above = self._lines[timing - 1].strip() if timing else ""
        follows_blank = timing < 2 or not self._lines[timing - 2].strip()
        is_name = self.format == "vtt" and follows_blank and not VTT_START.match(above)
        return timing - 1 if above.isdecimal() or (above and is_name) else timing

    def _text_end(self, start: int, end: int) -> int:
        """Text after a blank line still belongs to the cue, unless it is one of WebVTT's other blocks."""
        last = start
        for index in range(start, end):
            if self.format == "vtt" and index > last and _OTHER_BLOCK.match(self._lines[index]):
                break
            if self._lines[index].strip():
                last = index + 1
        return last


def _read_all(chunks: Iterable[str], name: str) -> list[str]:
    lines = []
    size = 0
    for line in split_lines(chunks, name):
        lines.append(line)
        size += len(line)
        if size > MAX_LINE_LENGTH:
            raise InputError(f"{name} has over {MAX_LINE_LENGTH:,} characters, the limit for subtitles. Split it.")
    return lines


def _without_shared_tags(lines: list[str]) -> tuple[list[str], tuple[str, str]]:
    """Take off the italics that each line has for itself, since they would end in the middle of a sentence."""
    enclosed = [found for line in lines if (found := _ENCLOSED.fullmatch(line))]
    if len(enclosed) == len(lines) > 1 and len({found[1] for found in enclosed}) == 1:
        return [found[3] for found in enclosed], (enclosed[0][1], enclosed[0][4])
    return lines, ("", "")


def _utterances(lines: list[str]) -> list[list[str]]:
    """Group a cue's lines. Each speaker, lyric or sound has a group of its own."""
    groups: list[list[str]] = []
    for line in lines:
        if not groups or _NEW_SPEAKER.match(line) or _SOUND.fullmatch(line) or _SOUND.fullmatch(groups[-1][-1]):
            groups.append([])
        groups[-1].append(line)
    return groups


def _joined(lines: list[str]) -> str:
    text = lines[0]
    for line in lines[1:]:
        is_unspaced = UNSPACED.match(text[-1:]) and UNSPACED.match(line)
        text += line if is_unspaced else f" {line}"
    return text


def _output_lines(cue: _Cue, output: str | None) -> list[str]:
    """Lay an output out like its source. A cue that failed keeps its source's text."""
    if output is None:
        return cue.lines
    lines = [line.strip() for line in re.sub("-+->", "->", output).splitlines() if line.strip()]  # or the cue would end
    counts = [len(cue.lines)] if len(lines) == 1 else list(map(len, _utterances(cue.lines)))
    if len(lines) == len(counts):
        lines = [part for line, count in zip(lines, counts, strict=True) for part in _balanced(line, count)]
    return [line.join(cue.tags) for line in lines]


def _balanced(text: str, count: int) -> list[str]:
    """Break a text at spaces into at most `count` lines of about the same width."""
    if count < 2:
        return [text]
    words = _WORD.findall(text)
    widths = [len(re.sub(_MARKUP, "", word)) + 1 for word in words]
    total = sum(widths)
    lines: list[list[str]] = [[] for _ in range(count)]
    position = 0
    for word, width in zip(words, widths, strict=True):
        lines[int(count * (position + width / 2) / total)].append(word)
        position += width
    return [" ".join(line) for line in lines if line]


class _CueWriter(RecordWriter):
    def __init__(self, opening: str) -> None:
        self.opening = opening

    def row(self, number: int, record: Record, output: str | None, error: str | None) -> str:
        cue: _Cue = record.original
        ending = cue.head[len(cue.head.rstrip("\r\n")) :]
        return cue.head + "".join(line + ending for line in _output_lines(cue, output)) + cue.tail


class _ConvertingWriter(RecordWriter):
    """Writes SRT's cues as WebVTT, or the reverse. Of the markup, only italics, bold and underlining carry over."""

    def __init__(self, kind: str) -> None:
        self._is_vtt = kind == "vtt"
        self.opening = "WEBVTT\n\n" if self._is_vtt else ""

    def row(self, number: int, record: Record, output: str | None, error: str | None) -> str:
        cue: _Cue = record.original
        name = cue.head.split()[0] if self._is_vtt and not _TIMING.match(cue.head) else number + 1
        times = cue.timing.groups("0")
        lines = filter(None, map(self._converted, _output_lines(cue, output)))
        return "\n".join([str(name), f"{self._clock(*times[:4])} --> {self._clock(*times[4:])}", *lines]) + "\n\n"

    def _clock(self, hours: str, minutes: str, seconds: str, fraction: str) -> str:
        return f"{hours:0>2}:{minutes:0>2}:{seconds:0>2}{'.' if self._is_vtt else ','}{fraction:0<3}"

    def _converted(self, line: str) -> str:
        parts = re.split(r"(</?[A-Za-z\d][^<>]*>|\{\\[^{}]*\})", line)  # text and markup, in turn
        parts[::2] = [self._text(part) for part in parts[::2]]
        parts[1::2] = [part if _SHARED_TAG.fullmatch(part) else "" for part in parts[1::2]]
        return "".join(parts).strip()

    def _text(self, text: str) -> str:
        plain = " ".join(html.unescape(text).splitlines())
        return html.escape(plain, quote=False) if self._is_vtt else inert_in_srt(plain)
