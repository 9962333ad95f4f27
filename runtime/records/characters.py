"""From a file's bytes to its characters and lines, a piece at a time."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple, TextIO, cast

from specdec.engines.errors import InputError

LONGEST_LINE = 1 << 24  # characters; far beyond any model's limit, so that one endless line cannot fill memory
CHUNK = 1 << 16  # characters
NOT_UNICODE = "this is not UTF-8 or UTF-16 text. Save the file as UTF-8."

_UNDECODED = re.compile("[\udc80-\udcff\0]")
_GZIP = b"\x1f\x8b"

# By their first bytes, the files for which "save it as UTF-8" would be no help.
_NOT_TEXT = {
    b"BZh[1-9]1AY": "compressed with bzip2. Decompress it first: bzip2 -dc FILE | specdec ... -i -",
    b"\xfd7zXZ": "compressed with xz. Decompress it first: xz -dc FILE | specdec ... -i -",
    b"[(]\xb5/\xfd": "compressed with zstd. Decompress it first: zstd -dc FILE | specdec ... -i -",
    b"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or an office document. Unpack it, or save it as CSV or as text",
    b"PAR1\x15": "a Parquet table, which cannot be read through a pipe or gzip. Name the table's own file with -i",
    b"%PDF-": "a PDF. Extract its text, with a text on each line",
}

# What cannot be decoded becomes a lone surrogate, so that its line can be named.
codecs.register_error("specdec-mark", lambda error: ("\udc80", cast(UnicodeDecodeError, error).end))


class Characters(NamedTuple):
    chunks: Iterator[str]  # none goes past a line feed
    is_utf8: bool  # and has no byte-order mark


def read_characters(buffered: io.BufferedReader, name: str, stack: ExitStack) -> Characters:
    """`stack` owns what this opens, and leaves `buffered` open."""
    binary: io.BufferedReader | gzip.GzipFile = buffered
    start = buffered.peek()  # once: at a terminal, each would wait for its own Ctrl-D
    if start.startswith(_GZIP):
        binary = stack.enter_context(gzip.GzipFile(fileobj=buffered))
        try:
            start = binary.peek(8)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise _damaged(name, error) from None
    for pattern, problem in _NOT_TEXT.items():
        if re.match(pattern, start):
            raise InputError(f"{name} is {problem}.")
    encoding = json.detect_encoding(start)
    text = io.TextIOWrapper(binary, encoding, "specdec-mark", newline="\n")
    stack.callback(text.detach)
    return Characters(_chunks(text, name), encoding == "utf-8")


def _chunks(text: TextIO, name: str) -> Iterator[str]:
    try:
        while chunk := text.readline(CHUNK):
            yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise _damaged(name, error) from None


def _damaged(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is a gzip file that is damaged or cut short ({error}). Copy it again.")


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """With their ends, and as `wc -l` counts them, so that a stray carriage return cannot shift the output.

    Carriage returns end the lines only of a file that has no line feeds.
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
    """Or up to the limit of a line."""
    parts: list[str] = []
    size = 0
    for chunk in chunks:
        parts.append(chunk)
        size += len(chunk)
        if chunk.endswith("\n") or size > LONGEST_LINE:
            yield "".join(parts)
            parts = []
            size = 0
    if parts:
        yield "".join(parts)


def _checked(line: str, name: str, number: int) -> str:
    if len(line) > LONGEST_LINE:
        raise InputError(
            f"{name}, line {number}: the line is over {LONGEST_LINE:,} characters long. Put one text on each line."
        )
    return line.removeprefix("\ufeff")  # files joined with cat keep their marks


def is_undecoded(text: str) -> bool:
    return _UNDECODED.search(text) is not None
