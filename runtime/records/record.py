"""What every format of file gives, and how its fields are found by name."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple, Protocol

from specdec.engines.errors import InputError
from specdec.runtime.options import parse_options
from specdec.runtime.text.sources import is_blank

REFERENCE = "reference"  # the field that holds what a text's output should be, for benchmarks
MISSING: Any = object()

Convert = Callable[[Path, BinaryIO], None]  # makes the real output from a file of rows

_NONE: Mapping[str, Any] = MappingProxyType({})
_MOST_LISTED = 40


class Fields(NamedTuple):
    """Those that a command reads and writes."""

    text: str | None = None  # unless it is named, it is "text"
    options: Mapping[str, str] = _NONE  # a request option -> the field that holds it
    output: str | None = None
    error: str | None = None  # where a row that failed says why

    @property
    def text_name(self) -> str:
        return "text" if self.text is None else self.text

    @property
    def added(self) -> list[str]:
        return [name for name in (self.output, self.error) if name is not None]

    @property
    def any_named(self) -> bool:
        return self.text is not None or self.output is not None or bool(self.options)


class Record(NamedTuple):
    place: str  # such as "articles.jsonl, line 7", for messages
    text: str  # empty if it is blank, or has a problem
    reference: str | None = None
    options: Mapping[str, Any] = _NONE
    problem: str | None = None  # why it cannot be decoded; the records after it can still be read
    original: Any = None  # what its format needs to write it again


class RecordWriter(Protocol):
    """It words an output file: `opening`, a row for each record, and `closing`."""

    opening: str
    closing: str

    @property
    def convert(self) -> Convert | None:
        """For a format that cannot be written row by row."""

    def row(self, number: int, record: Record, output: Any, error: str | None) -> str:
        """`number` counts from 0. The `output` is a text or a whole result's dictionary, or None with an `error`."""


class RecordFile(Protocol):
    @property
    def format(self) -> str: ...

    def __iter__(self) -> Iterator[Record]:
        """Once only. It raises InputError where it cannot tell what the next record is."""

    def writer(self, guard_formulas: bool) -> RecordWriter:
        """For the same records with the output added."""


def make_record(
    place: str, text: str, reference: Any = None, cells: Mapping[str, Any] = _NONE, original: Any = None
) -> Record:
    """`cells` holds the row's own options. An empty one leaves its option as it is for the whole file."""
    filled = {name: cell for name, cell in cells.items() if not _is_empty(cell)}
    try:
        options = parse_options(filled)
    except InputError as error:
        return Record(place, "", problem=str(error), original=original)
    reference = reference if isinstance(reference, str) else None
    return Record(place, "" if is_blank(text) else text, reference, options, original=original)


def _is_empty(cell: Any) -> bool:
    return cell is MISSING or cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell))


def matching_names(wanted: str, names: Iterable[str]) -> list[str]:
    """Those spelt exactly so. If there are none, those that differ only in letter case and spacing."""
    candidates = list(names)
    return [name for name in candidates if name == wanted] or [
        name for name in candidates if _simplified(name) == _simplified(wanted)
    ]


def _simplified(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def the_column(wanted: str, names: list[str], file: str, flag: str, otherwise: str = "") -> str:
    """The one column that is `wanted`. `flag` is how the user names it, and `otherwise` is further advice."""
    found = matching_names(wanted, names)
    if len(found) > 1:
        raise InputError(f"{file} has {len(found)} columns named {wanted!r}. Rename all but one.")
    if not found:
        raise InputError(
            f"{file} has no column {wanted!r}. Its columns are: {listed(names)}. Name one with {flag}.{otherwise}"
        )
    return found[0]


def option_columns(fields: Fields, names: list[str], file: str) -> dict[str, str]:
    """By request option, the column that holds it."""
    return {
        option: the_column(field, names, file, f"--option-field {option}=NAME")
        for option, field in fields.options.items()
    }


def require_new(fields: Fields, names: Iterable[str], place: str) -> None:
    if taken := [name for name in fields.added if name in names]:
        raise InputError(
            f"{place} already has a field {taken[0]!r}, which would be lost. Choose another --output-field."
        )


def field_value(record: Any, wanted: str) -> Any:
    """MISSING if it has none. A name such as translation.en reaches into a nested object."""
    if not isinstance(record, dict):
        return MISSING
    if wanted in record:
        return record[wanted]
    if len(found := matching_names(wanted, record)) == 1:
        return record[found[0]]
    outer, dot, inner = wanted.partition(".")
    return field_value(field_value(record, outer), inner) if dot else MISSING


def field_names(record: Mapping[str, Any]) -> list[str]:
    """With those of the objects directly inside it."""
    names = []
    for name, value in record.items():
        names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) and value else [name]
    return names


def listed(names: list[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:_MOST_LISTED])
    return shown + (f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else "")
