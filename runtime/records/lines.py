"""Decode a file's bytes into characters and lines, a chunk at a time. Plain text is one record per line."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TextIO, cast

from specdec.engines.errors import InputError
from specdec.runtime.records.record import Record, RecordWriter, make_record

MAX_LINE_LENGTH = 1 << 24  # characters; far beyond any model's limit, but an endless line must not fill memory
CHUNK = 1 << 16  # characters
NOT_UNICODE = (
    "this is not UTF-8 or UTF-16 text, or --encoding is wrong. Save the file as UTF-8, or name the input's encoding, "
    "such as --encoding cp1252 for Excel's plain CSV in a Western European language."
)

_UNDECODED = re.compile("[\udc80-\udcff\0]")
_GZIP = b"\x1f\x8b"

# Binary formats by their first bytes. For these, the advice to save the file as UTF-8 would not help.
_NOT_TEXT = {
    b"BZh[1-9]1AY": "compressed with bzip2. Decompress it first: bzip2 -dc FILE | specdec ... -i -",
    b"\xfd7zXZ": "compressed with xz. Decompress it first: xz -dc FILE | specdec ... -i -",
    b"[(]\xb5/\xfd": "compressed with zstd. Decompress it first: zstd -dc FILE | specdec ... -i -",
    b"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or an office document. Unpack it, or save it as CSV or as text",
    b"PAR1\x15": "a Parquet table, which cannot be read through a pipe or gzip. Name the table's own file with -i",
    b"%PDF-": "a PDF. Extract its text, with one text on each line",
}

# Bytes that cannot be decoded become a lone surrogate, so that the error can name their line.
codecs.register_error("specdec-mark", lambda error: ("\udc80", cast(UnicodeDecodeError, error).end))


class Characters(NamedTuple):
    chunks: Iterator[str]  # a line feed can only be a chunk's last character
    is_utf8: bool  # UTF-8 without a byte-order mark
    start: str  # as much of the beginning as could be read without waiting


def read_characters(buffered: io.BufferedReader, name: str, encoding: str | None, stack: ExitStack) -> Characters:
    """Detect gzip, and without an `encoding`, tell UTF-8 from UTF-16. `stack` closes what this opens."""
    binary: io.BufferedReader | gzip.GzipFile = buffered
    start = buffered.peek()  # only once, because at a terminal each peek would wait for its own Ctrl-D
    if start.startswith(_GZIP):
        binary = stack.enter_context(gzip.GzipFile(fileobj=buffered))
        with _gzip_errors(name):
            start = binary.peek(8)
    for pattern, problem in _NOT_TEXT.items():
        if re.match(pattern, start):
            raise InputError(f"{name} is {problem}.")
    detected = json.detect_encoding(start)
    if detected in ("utf-8-sig", "utf-16", "utf-32"):  # a byte-order mark leaves no doubt
        encoding = detected
    try:
        text = io.TextIOWrapper(binary, encoding or detected, "specdec-mark", newline="\n")
    except (LookupError, ValueError):
        raise InputError(f"Unknown encoding {encoding!r:.40}. Give a name such as cp1252 or shift_jis.") from None
    stack.callback(text.detach)
    is_utf8 = detected == codecs.lookup(text.encoding).name == "utf-8"
    return Characters(_chunks(text, name), is_utf8, start[:256].decode(detected, "replace"))


def _chunks(text: TextIO, name: str) -> Iterator[str]:
    try:
        with _gzip_errors(name):
            while chunk := text.readline(CHUNK):
                yield chunk
    except UnicodeError as error:  # as for UTF-16 without its byte-order mark
        raise InputError(f"{name} cannot be read as {text.encoding} ({error}). Check --encoding.") from None


@contextmanager
def _gzip_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{name} is a gzip file that is damaged or cut short ({error}). Copy it again.") from None


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Yield the lines with their endings, as `wc -l` counts them, so that a stray carriage return shifts no output.

    A carriage return ends a line only in a file that has no line feeds.
    """
    ending = None
    rest = ""
    number = 0
    for piece in _up_to_line_feeds(chunks):
        ending = ending or ("\n" if piece.endswith("\n") else "\r")
        *lines, rest = (rest + piece).split(ending)
        for line in lines:
            number += 1
            yield _checked(line, name, number) + ending
        _checked(rest, name, number + 1)
    if rest:
        yield _checked(rest, name, number + 1)


def _up_to_line_feeds(chunks: Iterable[str]) -> Iterator[str]:
    """Join chunks until they end in a line feed, or are longer than a line may be."""
    parts: list[str] = []
    size = 0
    for chunk in chunks:
        parts.append(chunk)
        size += len(chunk)
        if chunk.endswith("\n") or size > MAX_LINE_LENGTH:
            yield "".join(parts)
            parts = []
            size = 0
    if parts:
        yield "".join(parts)


def _checked(line: str, name: str, number: int) -> str:
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(
            f"{name}, line {number}: the line is over {MAX_LINE_LENGTH:,} characters long. Put one text on each line."
        )
    return line.removeprefix("\ufeff")  # files joined with cat keep their byte-order marks


def has_bad_bytes(text: str) -> bool:
    return _UNDECODED.search(text) is not None


@dataclass
class PlainLines:
    """A file with one text on each line."""

    chunks: Iterable[str]
    name: str
    format = "text"

    def __iter__(self) -> Iterator[Record]:
        for number, line in enumerate(split_lines(self.chunks, self.name), 1):
            place = f"{self.name}, line {number}"
            if has_bad_bytes(line):
                yield Record(place, "", problem=NOT_UNICODE)
            else:
                yield make_record(place, line.rstrip("\r\n"))

    def writer(self, guard_formulas: bool) -> RecordWriter:
        raise InputError("Plain text has no fields, so no output field can be added. Leave out --output-field.")
