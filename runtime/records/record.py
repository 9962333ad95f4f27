"""The types that all file formats share, and how a record's fields are found by name."""

import math
import re
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple, Protocol

from specdec.engines.errors import InputError
from specdec.runtime.options import parse_options
from specdec.runtime.text.sources import is_blank

REFERENCE = "reference"  # the field with a text's expected output, for benchmarks
MISSING: Any = object()

Convert = Callable[[Path, BinaryIO], None]  # writes the final output from a temporary file of rows

_EMPTY: Mapping[str, Any] = MappingProxyType({})
_MAX_LISTED = 40


class Columns(NamedTuple):
    """The names of the columns that a command reads from a table."""

    text: str
    options: dict[str, str]  # by request option
    reference: str | None


class Fields(NamedTuple):
    """The names of the fields that a command reads and writes."""

    text: str | None = None  # None means "text"
    options: Mapping[str, str] = _EMPTY  # a request option -> the field that holds it
    output: str | None = None
    error: str | None = None  # for the error message of a row that failed
    reads_reference: bool = False

    @property
    def text_name(self) -> str:
        return "text" if self.text is None else self.text

    @property
    def added(self) -> list[str]:
        return [name for name in (self.output, self.error) if name is not None]

    @property
    def any_named(self) -> bool:
        return self.text is not None or self.output is not None or bool(self.options)

    def find_columns(self, names: list[str], file: str, advice: str = "") -> Columns:
        """Match the fields to a table's columns. `advice` is added to the error if the text's column is missing."""
        text = _find_column(self.text_name, names, file, f"--field.{advice}")
        options = {
            option: _find_column(field, names, file, f"--option-field {option}=NAME.")
            for option, field in self.options.items()
        }
        references = matching_names(REFERENCE, names) if self.reads_reference else []
        return Columns(text, options, next(iter(references), None))

    def check_added_are_new(self, names: Iterable[str], place: str) -> None:
        for name in self.added:
            if name in names:
                use = ", where --on-error skip would write its errors" if name == self.error else ""
                raise InputError(f"{place} already has a field {name!r}{use}. Choose another --output-field.")


class Record(NamedTuple):
    """One line, row or JSON value of an input file."""

    place: str  # such as "articles.jsonl, line 7", for messages
    text: str  # empty if the record is blank or has a problem
    reference: str | None = None
    options: Mapping[str, Any] = _EMPTY
    problem: str | None = None  # why it cannot be decoded; the records after it can still be read
    original: Any = None  # what the format needs to write the record back: None, or a tuple with its text

    @property
    def bytes_held(self) -> int:
        """Estimate the memory that the record keeps alive."""
        return sum(map(sys.getsizeof, (self.text, self.reference, *self.options.values(), *(self.original or ()))))


class RecordWriter(ABC):
    """Formats an output file: `opening`, a row for each record, and `closing`."""

    opening = ""
    closing = ""
    convert: Convert | None = None  # the final step for a format that cannot be written row by row
    # Rewrites a table's earlier lines with the error column added, when a job is resumed with --on-error skip.
    add_error_column: Callable[[Iterable[str]], Iterator[str]] | None = None

    @abstractmethod
    def row(self, number: int, record: Record, output: Any, error: str | None) -> str:
        """Format a row. `number` counts from 0. `output` is a text, a result as a dict, or None after an `error`."""


class RecordFile(Protocol):
    @property
    def format(self) -> str: ...

    def __iter__(self) -> Iterator[Record]:
        """Read the records, only once. Raise InputError if the start of the next record cannot be found."""

    def writer(self, guard_formulas: bool) -> RecordWriter:
        """Make a writer for the same records with the output added."""


def make_record(
    place: str, text: str, reference: Any = None, cells: Mapping[str, Any] = _EMPTY, original: Any = None
) -> Record:
    """`cells` holds the row's own options. If a cell is empty, the row uses the option's value for the whole file."""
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
    """Find the exact matches, or if there are none, the names that differ only in case and spacing."""
    candidates = list(names)
    exact = [name for name in candidates if name == wanted]
    return exact or [name for name in candidates if _normalized(name) == _normalized(wanted)]


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _find_column(wanted: str, names: list[str], file: str, flag: str) -> str:
    found = matching_names(wanted, names)
    if len(found) > 1:
        raise InputError(f"{file} has {len(found)} columns named {wanted!r}. Rename all but one.")
    if not found:
        raise InputError(f"{file} has no column {wanted!r}. Its columns are: {list_names(names)}. Name one with {flag}")
    return found[0]


def field_value(record: Any, wanted: str) -> Any:
    """Get a field's value, or MISSING. A name such as translation.en reaches into a nested object."""
    if not isinstance(record, dict):
        return MISSING
    if wanted in record:
        return record[wanted]
    if len(found := matching_names(wanted, record)) == 1:
        return record[found[0]]
    outer, dot, inner = wanted.partition(".")
    return field_value(field_value(record, outer), inner) if dot else MISSING


def list_names(names: list[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:_MAX_LISTED])
    return shown + (f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else "")
