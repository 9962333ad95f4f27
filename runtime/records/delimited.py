"""CSV and TSV. A row is written back as its original text with cells added, so no value or quote changes."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from specdec.engines.errors import InputError
from specdec.runtime.records.lines import MAX_LINE_LENGTH, NOT_UNICODE, Characters, has_bad_bytes, split_lines
from specdec.runtime.records.record import Fields, Record, RecordWriter, make_record, matching_names

log = logging.getLogger("specdec")

# Each format's possible delimiters, the likeliest first.
DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|", "tsv-unquoted": "\t"}

_HEADER_SEARCH_LINES = 64
_HEADER_SEARCH_CHARACTERS = 1 << 20  # the search ends with the line that passes this
_NO_HEADER = (
    " If that row is a title, remove the lines above the header. If it has no header, add one. "
    "If each line is a text, pass --format text, and name no field."
)
_BAD_QUOTES = (
    "a quoted cell is not closed, or continues after its closing quote. Put the whole cell in quotes, and double any "
    "quotes inside it. For tab-separated text in which quotes mean nothing, pass --format tsv-unquoted."
)
_FORMULA = re.compile(r"\s*+[=+\-@＝＋－＠](?![\d.,]*+\Z)|[\t\r]")  # a plain number is not a formula


class _ReadRow(NamedTuple):
    cells: list[str] | None  # None if its quotes are not valid
    written: str  # its text without the line ending
    lines: int


class _Row(NamedTuple):
    """A row's `original`."""

    written: str  # the row's text without its line ending
    width: int | None  # the number of its cells; None if cells cannot be appended to the text as it is


class _Header(NamedTuple):
    names: list[str]
    dialect: dict[str, Any]  # arguments of csv.reader
    start: int  # the index of its first line
    end: int  # the index after its last line
    titles: int  # the number of rows above it that are not empty


class _HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores are compared field by field, in this order."""

    has_text_column: bool
    heads_a_table: bool  # it has several columns, and most rows below it have the same number
    rows_as_wide: int  # below it


class DelimitedFile:
    def __init__(self, characters: Characters, name: str, fields: Fields, kind: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        self._name = name
        self._fields = fields
        self._byte_order_mark = "" if characters.is_utf8 else "\ufeff"  # Excel misreads UTF-8 without it
        # A table's rows may end in carriage returns while its cells hold line feeds.
        lines = (line for long in split_lines(characters.chunks, name) for line in io.StringIO(long, newline=""))
        first = _first_lines(lines)
        header = _find_header(first, DELIMITERS[kind], kind != "tsv-unquoted", fields.text_name, name)
        # A single column is read with a delimiter that its cells lack, and written with the format's usual one.
        self._delimiter = header.dialect["delimiter"] if len(header.names) > 1 else DELIMITERS[kind][0]
        self.format = "tsv" if kind == "csv" and self._delimiter == "\t" else kind
        self._header = header
        self._header_text = "".join(first[header.start : header.end])
        self._lines = chain(first[header.end :], lines)
        if has_bad_bytes(self._header_text):
            raise InputError(f"{name}, line {header.start + 1}: {NOT_UNICODE}")

        self._columns = fields.find_columns(header.names, name, _NO_HEADER)
        self._text_index = header.names.index(self._columns.text)
        fields.check_added_are_new(header.names, name)
        if header.titles:
            log.warning("The header of %s is on line %d. The lines above it are left out.", name, header.start + 1)

    def __iter__(self) -> Iterator[Record]:
        empty = first_empty = 0
        next_number = self._header.end + 1
        for cells, written, lines in _read_rows(self._lines, self._header.dialect):
            number, next_number = next_number, next_number + lines
            place = f"{self._name}, line {number}"
            if cells is None and lines > 1:  # the start of the next row is then unknown
                raise InputError(f"{place}: {_BAD_QUOTES}")
            if cells is None:
                yield Record(place, "", problem=_BAD_QUOTES, original=_Row(written, None))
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
        return _DelimitedWriter(self._byte_order_mark + header, self._header, self._fields, cells, ending)

    def _record(self, place: str, cells: list[str], written: str) -> Record:
        width = len(self._header.names)
        delimiter = self._header.dialect["delimiter"]
        if len(cells) > width and not "".join(cells[width:]).strip(" "):  # the row ends in spare delimiters
            written = written.rsplit(delimiter, len(cells) - width)[0]
            cells = cells[:width]
        original = _Row(written, len(cells) if len(cells) <= width and delimiter == self._delimiter else None)
        problem = None
        if has_bad_bytes(written):
            problem = NOT_UNICODE
        elif any(cell.strip() for cell in cells[width:]):
            problem = f"the row has {len(cells)} cells, and the header {width}. Quote cells that contain {delimiter!r}."
        elif len(cells) <= self._text_index:
            problem = f"the row ends after {len(cells)} of {width} cells. Add the rest, or quote any line break."
        if problem is not None:
            return Record(place, "", problem=problem, original=original)
        padded = cells + [""] * (width - len(cells))
        column_index = self._header.names.index
        reference = None if self._columns.reference is None else padded[column_index(self._columns.reference)]
        options = {option: padded[column_index(column)] for option, column in self._columns.options.items()}
        return make_record(place, cells[self._text_index], reference, options, original)


class CellWriter:
    def __init__(self, delimiter: str, quoted: bool, guard_formulas: bool) -> None:
        self.delimiter = delimiter
        self._quoted = quoted
        self._guard_formulas = guard_formulas
        self._has_warned = False

    def cell(self, text: str) -> str:
        if not self._quoted:
            return re.sub(r"[\t\r\n]+", " ", text)
        # A spreadsheet may split a CSV at any common delimiter, and find a formula after it. So quote them all.
        needs_quotes = re.search(r'[\t\r\n]|^[ "]' if self.delimiter == "\t" else r'[,;\t|"\r\n]|^ ', text)
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    def output_cell(self, output: Any) -> str:
        """Format an output. A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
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


class _DelimitedWriter(RecordWriter):
    def __init__(self, header_text: str, header: _Header, fields: Fields, cells: CellWriter, ending: str) -> None:
        self.opening = cells.delimiter.join([header_text, *map(cells.cell, fields.added)]) + ending
        self.add_error_column = self._with_error_column
        self._width = len(header.names)
        self._dialect = header.dialect
        self._with_errors = fields.error is not None
        self._cells = cells
        self._ending = ending

    def row(self, number: int, record: Record, output: Any, error: str | None) -> str:
        written, width = record.original
        own = [written]
        surplus: list[str] = []
        if width is None:
            own, surplus = self._reformat(written)
            width = len(own)
        added = [output, error] if self._with_errors else [output]
        # The extra cells of a row that is too wide go last, so that the added cells stay under their headers.
        row = [*own, *[""] * (self._width - width), *map(self._cells.output_cell, added), *surplus]
        return self._cells.delimiter.join(row) + self._ending

    def _with_error_column(self, earlier: Iterable[str]) -> Iterator[str]:
        """Add an empty cell to each row, and the new column's name to the header."""
        dialect = self._dialect | {"delimiter": self._cells.delimiter}
        yield self.opening
        lines = (line if number else line.removeprefix("\ufeff") for number, line in enumerate(earlier))
        for row in islice(_read_rows(lines, dialect), 1, None):
            yield row.written + self._cells.delimiter + self._ending

    def _reformat(self, written: str) -> tuple[list[str], list[str]]:
        """Format a row that cannot be copied as it is. Return its cells under the header, and those beyond it.

        This can make cells that a spreadsheet did not see in the input. For example, `"a,=1+1," b` has bad quotes, so
        it is split at its commas. Such new cells are guarded like outputs, so that none becomes a formula.
        """
        try:
            cells = next(csv.reader([written], strict=True, **self._dialect))
        except csv.Error:  # keep every character, the bad quotes too
            cells = written.split(self._dialect["delimiter"])
        # A spreadsheet ignores a quote that follows a space, so it may see several rows here.
        lines = io.StringIO(written, newline="").readlines()
        spreadsheet_rows = _filled_rows(lines, self._dialect | {"skipinitialspace": False})
        old_cells = {cell for row, _, _ in spreadsheet_rows for cell in row}
        kept = [*cells[: self._width], *filter(str.strip, cells[self._width :])]
        formatted = [self._cells.cell(each) if each in old_cells else self._cells.output_cell(each) for each in kept]
        return formatted[: self._width], formatted[self._width :]


def _first_lines(lines: Iterator[str]) -> list[str]:
    first: list[str] = []
    for line in islice(lines, _HEADER_SEARCH_LINES):
        first.append(line)
        if sum(map(len, first)) > _HEADER_SEARCH_CHARACTERS:
            break
    return first


def _read_rows(lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[_ReadRow]:
    taken: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(recorded_lines(), strict=True, **dialect)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        yield _ReadRow(cells, "".join(taken).rstrip("\r\n"), len(taken))
        taken.clear()


def _find_header(lines: Sequence[str], delimiters: str, quoted: bool, wanted: str, file: str) -> _Header:
    """Find the delimiter and the header, which may be below a title and may lack the `wanted` column."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    dialects = [{"delimiter": delimiter, "quoting": quoting} for delimiter in delimiters]
    candidates = [each for dialect in dialects for each in _header_candidates(lines, dialect, wanted)]
    if not candidates:
        raise InputError(f"{file} has no header in its first {_HEADER_SEARCH_LINES} lines. Add the column names.")
    _, best = max(candidates, key=lambda candidate: candidate[0])
    for score, other in candidates:
        if score.has_text_column and other.start < best.start:
            raise InputError(
                f"Line {other.start + 1} of {file} could be its header, and so could line {best.start + 1}. "
                "If the first is a title, remove it. If it is the header, put the cells below it in quotes."
            )
    return best


def _header_candidates(
    lines: Sequence[str], dialect: dict[str, Any], wanted: str
) -> Iterator[tuple[_HeaderScore, _Header]]:
    """Only a row that is fuller than all rows above it can be the header, so no record is mistaken for a title."""
    rows = _filled_rows(lines, dialect)
    fullest = 0
    for index, (cells, start, end) in enumerate(rows):
        later_cells = [cell for cell in cells[1:] if cell.strip()]  # pandas gives its first column no name
        if 1 + len(later_cells) <= fullest:
            continue
        fullest = 1 + len(later_cells)
        spaced = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)  # as in: id, text
        own_dialect: dict[str, Any] = dialect | {"skipinitialspace": spaced}
        names = next(csv.reader(lines[start:end], **own_dialect))
        below = rows[index + 1 :]
        as_wide = sum(len(other) == len(cells) for other, _, _ in below)
        score = _HeaderScore(
            bool(matching_names(wanted, names)), bool(later_cells) and 2 * as_wide > len(below), as_wide
        )
        yield score, _Header(names, own_dialect, start, end, titles=index)


def _filled_rows(lines: Sequence[str], dialect: dict[str, Any]) -> list[tuple[list[str], int, int]]:
    """Get the cells and the range of lines of each row that is not empty."""
    reader = csv.reader(lines, **dialect)
    rows = []
    start = 0
    with suppress(csv.Error):
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((cells, start, reader.line_num))
            start = reader.line_num
    return rows
