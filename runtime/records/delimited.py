"""CSV and TSV. A row is written back as its own text with cells added, so no value and no quote changes."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from specdec.engines.errors import InputError
from specdec.runtime.records.characters import LONGEST_LINE, NOT_UNICODE, Characters, is_undecoded, split_lines
from specdec.runtime.records.header import LINES_INSPECTED, find_header
from specdec.runtime.records.record import (
    REFERENCE,
    Fields,
    Record,
    RecordWriter,
    make_record,
    matching_names,
    option_columns,
    require_new,
    the_column,
)

log = logging.getLogger("specdec")

# By format, the likeliest first.
DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|", "tsv-unquoted": "\t"}

_NO_HEADER = (
    " If those are a title's cells, remove the lines above the header. If it has no header, add one. "
    "If each line is a text, pass --format text, and name no field."
)
_QUOTES = (
    "a quoted cell is not closed, or goes on after its closing quote. Put the whole cell in quotes, and double those "
    "inside it. For tab-separated text in which quotes mean nothing, pass --format tsv-unquoted."
)
_FORMULA = re.compile(r"\s*+[=+\-@＝＋－＠](?![\d.,]*+\Z)|[\t\r]")  # and not a mere number


class _Cells(NamedTuple):
    """A row's `original`."""

    cells: list[str]
    written: str | None  # without its line end; None if cells cannot simply be added to it


class DelimitedFile:
    def __init__(self, characters: Characters, name: str, fields: Fields, kind: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        self._name = name
        self._fields = fields
        self._mark = "" if characters.is_utf8 else "\ufeff"  # without which Excel misreads UTF-8
        # A table's rows may end in carriage returns while its cells hold line feeds.
        lines = (line for long in split_lines(characters.chunks, name) for line in io.StringIO(long, newline=""))
        first = list(islice(lines, LINES_INSPECTED))
        header = find_header(first, DELIMITERS[kind], kind != "tsv-unquoted", fields.text_name, name)
        # A lone column is read with any delimiter that its cells lack, and written with the usual one.
        self._delimiter = header.dialect["delimiter"] if len(header.names) > 1 else DELIMITERS[kind][0]
        self.format = "tsv" if kind == "csv" and self._delimiter == "\t" else kind
        self._header = header
        self._header_text = "".join(first[header.start : header.end])
        self._lines = chain(first[header.end :], lines)
        if is_undecoded(self._header_text):
            raise InputError(f"{name}, line {header.start + 1}: {NOT_UNICODE}")

        names = header.names
        self._text_column = names.index(the_column(fields.text_name, names, name, "--field", _NO_HEADER))
        self._option_columns = {
            option: names.index(column) for option, column in option_columns(fields, names, name).items()
        }
        self._reference_column = next(map(names.index, matching_names(REFERENCE, names)), None)
        require_new(fields, names, name)
        if header.titles:
            log.warning("The header of %s is on line %d. What is above it is left out.", name, header.start + 1)

    def __iter__(self) -> Iterator[Record]:
        empty = first_empty = 0
        for number, cells, written, is_sound in self._rows():
            place = f"{self._name}, line {number}"
            if not is_sound:
                yield Record(place, "", problem=_QUOTES, original=_Cells(cells, None))
            elif any(cell.strip() for cell in cells) or (written == '""' and len(self._header.names) == 1):
                yield self._record(place, cells, written)
            else:
                empty += 1
                first_empty = first_empty or number
        if empty:
            log.warning("Empty rows, which get no output: %d (the first is line %d)", empty, first_empty)

    def writer(self, guard_formulas: bool) -> RecordWriter:
        header = self._header_text.rstrip("\r\n")
        ending = self._header_text[len(header) :] or "\n"
        cells = CellWriter(self._delimiter, self.format != "tsv-unquoted", guard_formulas)
        return _DelimitedWriter(self._mark + header, len(self._header.names), self._fields, cells, ending)

    def _rows(self) -> Iterator[tuple[int, list[str], str, bool]]:
        """Each one's first line, its cells, its own text, and whether its quotes are sound."""
        taken: list[str] = []

        def taking() -> Iterator[str]:
            for line in self._lines:
                taken.append(line)
                yield line

        number = self._header.end + 1
        reader = csv.reader(taking(), strict=True, **self._header.dialect)
        while True:
            try:
                yield number, next(reader), "".join(taken).rstrip("\r\n"), True
            except StopIteration:
                return
            except csv.Error:
                if len(taken) > 1:  # then there is no telling where the next row starts
                    raise InputError(f"{self._name}, line {number}: {_QUOTES}") from None
                yield number, taken[0].rstrip("\r\n").split(self._header.dialect["delimiter"]), "", False
            number += len(taken)
            taken.clear()

    def _record(self, place: str, cells: list[str], written: str) -> Record:
        width = len(self._header.names)
        delimiter = self._header.dialect["delimiter"]
        original = _Cells(cells, written if len(cells) <= width and delimiter == self._delimiter else None)
        problem = None
        if is_undecoded(written):
            problem = NOT_UNICODE
        elif any(cell.strip() for cell in cells[width:]):
            problem = (
                f"the row has {len(cells)} cells, and the header {width}. Quote each cell that holds {delimiter!r}."
            )
        elif len(cells) <= self._text_column:
            problem = (
                f"the row ends after {len(cells)} of {width} cells. Fill it up, or quote a cell that has a line break."
            )
        if problem is not None:
            return Record(place, "", problem=problem, original=original)
        padded = cells + [""] * (width - len(cells))
        reference = None if self._reference_column is None else padded[self._reference_column]
        options = {option: padded[column] for option, column in self._option_columns.items()}
        return make_record(place, cells[self._text_column], reference, options, original)


class CellWriter:
    def __init__(self, delimiter: str, quoted: bool, guard_formulas: bool) -> None:
        self.delimiter = delimiter
        self._quoted = quoted
        self._guard_formulas = guard_formulas
        self._has_warned = False

    def cell(self, text: str) -> str:
        if not self._quoted:
            return re.sub(r"[\t\r\n]+", " ", text)
        # A spreadsheet may split a CSV at another delimiter than ours, and find a formula after it.
        needs_quotes = re.search(r'[\t\r\n]|^[ "]' if self.delimiter == "\t" else r'[,;\t|"\r\n]|^ ', text)
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    def output_cell(self, output: Any) -> str:
        """A spreadsheet runs a cell that starts like a formula, quoted or not. An apostrophe makes it text."""
        text = output if isinstance(output, str) else "" if output is None else json.dumps(output, ensure_ascii=False)
        if not self._guard_formulas or not _FORMULA.match(text if self._quoted else text.lstrip('"')):
            return self.cell(text)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "An output starts like a formula. Such cells get a ' in front, so that no spreadsheet runs them. "
                "For a file that only programs read, pass --no-formula-guard."
            )
        return self.cell(f"'{text}")


class _DelimitedWriter:
    closing = ""
    convert = None

    def __init__(self, header: str, width: int, fields: Fields, cells: CellWriter, ending: str) -> None:
        self.opening = cells.delimiter.join([header, *map(cells.cell, fields.added)]) + ending
        self._width = width
        self._with_errors = fields.error is not None
        self._cells = cells
        self._ending = ending

    def row(self, number: int, record: Record, output: Any, error: str | None) -> str:
        cells, written = record.original
        own = [written] if written is not None else map(self._cells.cell, cells[: self._width])
        padding = [""] * (self._width - len(cells))
        added = [output, error] if self._with_errors else [output]
        # A row that is too wide keeps its surplus, but after the added cells, which must stay under their names.
        surplus = [self._cells.cell(cell) for cell in cells[self._width :] if cell.strip()]
        return (
            self._cells.delimiter.join([*own, *padding, *map(self._cells.output_cell, added), *surplus]) + self._ending
        )
