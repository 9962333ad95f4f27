"""Open an input file in whichever format it has. Memory does not grow with the file."""

import io
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, Literal

from specdec.engines.errors import InputError
from specdec.runtime.records.characters import read_characters
from specdec.runtime.records.delimited import DELIMITERS, DelimitedFile
from specdec.runtime.records.json_files import JsonFile
from specdec.runtime.records.plain import PlainLines
from specdec.runtime.records.record import Fields, Record, RecordFile
from specdec.runtime.text.sources import is_blank

Format = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet"]

_BY_SUFFIX: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
_STRING = r'\s*+"(?:[^"\\]|\\.)*+"\s*+'
# An object, alone or in an array; an opening bracket on a line of its own; or an array of strings.
_JSON_START = re.compile(rf"\s*+((\[\s*)?\{{{_STRING}:|[\[{{\s]+$|\[{_STRING}((,{_STRING})?\]\s*$|,{_STRING}[,\]]))")
# Nothing but names between delimiters, and one of them is text. No sentence looks like that.
_HEADER_WITH_TEXT = re.compile(r'(?i)(?=.*[,;\t])("?\w*+"?[,;\t])*"?text"?([,;\t]"?\w*+"?)*+\s*$')
_MOST_BLANK_LINES = 1 << 16  # that are kept while the first text is looked for


def format_of_name(path: str) -> Format:
    return _BY_SUFFIX.get(Path(path.lower().removesuffix(".gz")).suffix, "auto")


@contextmanager
def open_records(path: str, kind: Format, fields: Fields) -> Iterator[RecordFile]:
    """A file, or standard input for "-". It reads as much as it needs to know the format and the columns."""
    if kind == "text" and fields.any_named:
        raise InputError("Plain text has no fields. Leave out --format text, or the flags that name fields.")
    name = "standard input" if path == "-" else path
    with ExitStack() as stack:
        buffered = io.BufferedReader(_open_raw(path, stack))
        stack.callback(buffered.detach)  # left attached, it would close standard input
        if kind in ("auto", "parquet") and buffered.seekable() and _is_parquet(buffered, path, kind):
            from specdec.runtime.records.parquet import ParquetTable

            yield ParquetTable(buffered, name, fields)
            return
        characters = read_characters(buffered, name, stack)
        opening = _up_to_the_first_text(characters.chunks)
        chunks = chain(opening, characters.chunks)
        if kind == "auto":
            kind = _guess(format_of_name(path), opening[-1] if opening else "", fields)
        if kind in DELIMITERS:
            yield DelimitedFile(characters._replace(chunks=chunks), name, fields, kind)
        elif kind in ("json", "jsonl"):
            yield JsonFile(chunks, name, fields, is_array=kind == "json")
        elif kind == "text":
            yield PlainLines(chunks, name)
        else:
            raise InputError(f"{name} is not a Parquet file that can be read in place. Check it, or its --format.")


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("Standard input is closed. Name a file with -i.")
    return sys.stdin.buffer


def _open_raw(path: str, stack: ExitStack) -> Any:
    """Without a buffer, so that a pipe gives its lines as they come."""
    if path == "-":
        return getattr(standard_input(), "raw", sys.stdin.buffer)
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder. Name one file in it.")
    try:
        return stack.enter_context(Path(path).open("rb", buffering=0))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _is_parquet(buffered: io.BufferedReader, path: str, kind: Format) -> bool:
    named = kind == "parquet" or path.lower().endswith(".parquet")
    return named or buffered.peek().startswith(b"PAR1\x15")


def _up_to_the_first_text(chunks: Iterator[str]) -> list[str]:
    opening = []
    for chunk in islice(chunks, _MOST_BLANK_LINES):
        opening.append(chunk)
        if not is_blank(chunk):
            break
    return opening


def _guess(by_name: Format, first_line: str, fields: Fields) -> Format:
    if by_name in ("json", "jsonl") or (
        by_name == "auto" and not is_blank(first_line) and _JSON_START.match(first_line)
    ):
        return "json" if first_line.lstrip().startswith("[") else "jsonl"
    if by_name != "auto":
        return by_name
    return "csv" if fields.any_named or _HEADER_WITH_TEXT.match(first_line) else "text"


@contextmanager
def open_lines(path: str, kind: Format = "auto", field: str | None = None) -> Iterator[Iterator[Record]]:
    """For commands that only read: a bad record raises InputError in its turn."""
    with open_records(path, kind, Fields(field)) as records:
        yield _sound(records)


def _sound(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        if record.problem is not None:
            raise InputError(f"{record.place}: {record.problem}")
        yield record


def read_lines(path: str, kind: Format = "auto", limit: int | None = None, field: str | None = None) -> list[Record]:
    """The first `limit` records that are not blank, for commands that need some and must read them more than once."""
    with open_lines(path, kind, field) as lines:
        found = list(islice((line for line in lines if line.text), limit))
    if not found:
        raise InputError(f"{'Standard input' if path == '-' else path} holds no text. Put one text on each line.")
    return found


def read_with_references(
    path: str, kind: Format, limit: int | None, references: str | None, field: str | None = None
) -> list[Record]:
    """As `read_lines`, with each text's reference taken from the same line of another file."""
    if references is None:
        return read_lines(path, kind, limit, field)
    found: list[Record] = []
    with open_lines(path, kind, field) as lines, open_lines(references) as wanted:
        for line, reference in zip_longest(lines, wanted):
            if line is None or reference is None:
                if (line or reference).text:
                    raise InputError(f"{(line or reference).place} has no partner. Give one reference for each line.")
            elif line.text and len(found) != limit:
                found.append(line._replace(reference=reference.text))
    if not found:
        raise InputError(f"{path} holds no text. Put one text on each line.")
    return found
