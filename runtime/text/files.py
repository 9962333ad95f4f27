"""Read input files: a text a line, or JSON Lines with a `text` field. One line is in memory at a time."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from itertools import chain, zip_longest
from pathlib import Path
from typing import Literal, NamedTuple, cast

from specdec.engines.errors import InputError

Format = Literal["auto", "text", "jsonl"]

_LONGEST_LINE = 1 << 24  # characters; far beyond any model's limit, so that one endless line cannot fill memory
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_UNDECODED = re.compile("[\udc80-\udcff\0]")


class Line(NamedTuple):
    place: str  # such as "articles.jsonl, line 7", for messages
    text: str  # empty for a blank line
    reference: str | None = None


@contextmanager
def open_lines(path: str, kind: Format = "auto") -> Iterator[Iterator[Line]]:
    """The lines of a file, or of standard input for "-". A bad line raises InputError in its turn."""
    if kind == "auto" and Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json"):
        kind = "jsonl"
    if path == "-":
        yield _parse(_split(_decode(cast(BufferedIOBase, sys.stdin.buffer))), "standard input", kind)
        return
    try:
        file = Path(path).open("rb")  # noqa: SIM115 (closed below; errors of the caller's block are not ours to name)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    with file:
        yield _parse(_split(_decode(file)), path, kind)


def _decode(file: BufferedIOBase) -> Iterator[str]:
    """Text as it arrives. What cannot be decoded becomes a lone surrogate, so that its line can be named."""
    head = file.read1(1 << 16)
    while len(head) < 4 and not head.endswith(b"\n") and (more := file.read1(4)):
        head += more
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head.count(0) > len(head) // 4:  # UTF-16 without a mark
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    decoder = codecs.getincrementaldecoder(encoding)("specdec-mark")
    for chunk in chain([head], iter(lambda: file.read1(1 << 16), b"")):
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


codecs.register_error("specdec-mark", lambda error: ("\udc80", cast(UnicodeDecodeError, error).end))


def _split(chunks: Iterator[str]) -> Iterator[str]:
    """Split as `wc -l` counts. A lone carriage return ends a line only in a file that has no line feeds."""
    ending, rest = None, ""
    for chunk in chain(chunks, [None]):
        rest += chunk or ""
        if ending is None and "\n" in rest:
            ending = "\n"
        elif ending is None and "\r" in rest and (chunk is None or len(rest) > 1 << 16):
            ending = "\r"
        if ending is not None:
            *lines, rest = rest.split(ending)
            yield from (line.rstrip("\r") for line in lines)
        if len(rest) > _LONGEST_LINE:
            break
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
        if not line.strip():
            yield Line(place, "")
            continue
        if kind == "auto":
            kind = "jsonl" if _JSON_START.match(line) else "text"
        yield _record(place, line) if kind == "jsonl" else Line(place, line)


def _record(place: str, line: str) -> Line:
    expected = 'Each line must be like {"text": "..."}; for plain text, pass --format text.'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: this is not valid JSON ({getattr(error, 'msg', 'too deep')}). {expected}") from None
    if not isinstance(record, dict) or not isinstance(text := record.get("text"), str):
        raise InputError(f'{place}: there is no "text" string. {expected}')
    reference = record.get("reference")
    return Line(place, text if text.strip() else "", reference if isinstance(reference, str) else None)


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
