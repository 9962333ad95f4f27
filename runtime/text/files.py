"""Read input files: a text a line, or JSON Lines with a `text` field. One line is in memory at a time."""

import codecs
import io
import json
import logging
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TextIO, cast

from specdec.engines.errors import InputError
from specdec.runtime.text.sources import is_blank

log = logging.getLogger("specdec")

Format = Literal["auto", "text", "jsonl"]

_LONGEST_LINE = 1 << 24  # characters; far beyond any model's limit, so that one endless line cannot fill memory
_STRING = r'\s*+"(?:[^"\\]|\\.)*+"\s*+'
# An object, alone or in an array; an opening bracket on a line of its own; or a whole array of strings.
_JSON_START = re.compile(rf"\s*+((\[\s*)?\{{{_STRING}:|[\[{{\s]+$|\[{_STRING}(,{_STRING})*+\]\s*$)")
_UNDECODED = re.compile("[\udc80-\udcff\0]")

# By their first bytes, the files for which "save it as UTF-8" would be no help.
_NOT_TEXT = {
    b"\x1f\x8b": "compressed with gzip. Decompress it first: gzip -dc FILE | specdec ... -i -",
    b"BZh[1-9]1AY": "compressed with bzip2. Decompress it first: bzip2 -dc FILE | specdec ... -i -",
    b"\xfd7zXZ": "compressed with xz. Decompress it first: xz -dc FILE | specdec ... -i -",
    b"[(]\xb5/\xfd": "compressed with zstd. Decompress it first: zstd -dc FILE | specdec ... -i -",
    b"PK\x03\x04": "a zip archive or an office document. Unpack it, or export its text with a text on each line",
    b"PAR1\x15": "a Parquet table. Export its texts as JSON Lines",
    b"%PDF-": "a PDF. Extract its text, with a text on each line",
}

# What cannot be decoded becomes a lone surrogate, so that its line can be named.
codecs.register_error("specdec-mark", lambda error: ("\udc80", cast(UnicodeDecodeError, error).end))


class Line(NamedTuple):
    place: str  # such as "articles.jsonl, line 7", for messages
    text: str  # empty for a blank line
    reference: str | None = None


@contextmanager
def open_lines(path: str, kind: Format = "auto") -> Iterator[Iterator[Line]]:
    """The lines of a file, or of standard input for "-". A bad line raises InputError in its turn."""
    if kind == "auto" and Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json"):
        kind = "jsonl"
    if kind == "auto" and Path(path).suffix.lower() in (".csv", ".tsv"):
        log.warning(
            "%s is read as a text a line, and not as a CSV table: its header and every column are decoded. "
            "Save the one column as a file of its own. To silence this, pass --format text.",
            path,
        )
    name = "standard input" if path == "-" else path
    with ExitStack() as stack:
        if path == "-":
            raw: Any = getattr(standard_input(), "raw", sys.stdin.buffer)  # which gives a pipe's lines as they come
        else:
            try:
                raw = stack.enter_context(Path(path).open("rb", buffering=0))
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        lines = stack.enter_context(closing(_decode(raw, name)))
        yield _parse(lines, name, kind)


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("Standard input is closed. Name a file with -i.")
    return sys.stdin.buffer


def _decode(raw: io.RawIOBase, name: str) -> Generator[str, None, None]:
    """Nothing is read until the first line is asked for, so a model loads while its user types."""
    with ExitStack() as stack:
        buffered = io.BufferedReader(raw)
        stack.callback(buffered.detach)  # left attached, the wrappers would close standard input
        start = buffered.peek()  # once: at a terminal, each would wait for its own Ctrl-D
        for pattern, problem in _NOT_TEXT.items():
            if re.match(pattern, start):
                raise InputError(f"{name} is {problem}.")
        text = io.TextIOWrapper(buffered, json.detect_encoding(start), "specdec-mark", newline="\n")
        stack.callback(text.detach)
        yield from _split(text)


def _split(text: TextIO) -> Iterator[str]:
    """Lines as `wc -l` counts them, so that a stray carriage return cannot shift the output against the input.

    Carriage returns end the lines only of a file that has no line feeds.
    """
    chunk = text.readline(_LONGEST_LINE)
    ending = "\n" if chunk.endswith("\n") else "\r"
    rest = ""
    while chunk and len(rest) <= _LONGEST_LINE:
        *lines, rest = (rest + chunk).split(ending)
        yield from (line.rstrip("\r") for line in lines)
        chunk = text.readline(_LONGEST_LINE)
    if rest:
        yield rest.rstrip("\r")


def _parse(lines: Iterator[str], name: str, kind: Format) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        place = f"{name}, line {number}"
        line = line.removeprefix("\ufeff")  # files joined with cat keep their marks
        if len(line) > _LONGEST_LINE:
            raise InputError(f"{place}: the line is over {_LONGEST_LINE:,} characters long. Put one text on each line.")
        if _UNDECODED.search(line):
            raise InputError(f"{place}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.")
        if is_blank(line):
            yield Line(place, "")
            continue
        if kind == "auto":
            kind = "jsonl" if _JSON_START.match(line) else "text"
        yield _record(place, line) if kind == "jsonl" else Line(place, line)


def _record(place: str, line: str) -> Line:
    expected = 'Each line must be like {"text": "..."}; for plain text, pass --format text.'
    if line.lstrip().startswith("[") or line.strip() == "{":
        raise InputError(f"{place}: this is a JSON array, or JSON over several lines. {expected}")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: this is not valid JSON ({getattr(error, 'msg', 'too deep')}). {expected}") from None
    if not isinstance(record, dict) or not isinstance(text := record.get("text"), str):
        raise InputError(f'{place}: there is no "text" string. {expected}')
    reference = record.get("reference")
    return Line(place, "" if is_blank(text) else text, reference if isinstance(reference, str) else None)


def read_lines(path: str, kind: Format = "auto", limit: int | None = None) -> list[Line]:
    """The first `limit` lines that are not blank, for commands that need some and must read them more than once."""
    found = []
    with open_lines(path, kind) as lines:
        for line in lines:
            if line.text:
                found.append(line)
            if len(found) == limit:
                break
    if not found:
        raise InputError(f"{'Standard input' if path == '-' else path} holds no text. Put one text on each line.")
    return found


def read_with_references(path: str, kind: Format, limit: int | None, references: str | None) -> list[Line]:
    """As `read_lines`, with each text's reference taken from the same line of another file."""
    if references is None:
        return read_lines(path, kind, limit)
    found: list[Line] = []
    with open_lines(path, kind) as lines, open_lines(references) as wanted:
        for line, reference in zip_longest(lines, wanted):
            if line is None or reference is None:
                if (line or reference).text:
                    raise InputError(f"{(line or reference).place} has no partner. Give one reference for each line.")
            elif line.text and len(found) != limit:
                found.append(line._replace(reference=reference.text))
    if not found:
        raise InputError(f"{path} holds no text. Put one text on each line.")
    return found
