"""Find a table's delimiter and its header, which a spreadsheet may have saved under a title."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from specdec.engines.errors import InputError
from specdec.runtime.records.record import matching_names

LINES_INSPECTED = 64


class TableHeader(NamedTuple):
    names: list[str]
    dialect: dict[str, Any]  # arguments of csv.reader
    start: int  # its lines
    end: int
    titles: int  # rows above it that are not empty


class _Merit(NamedTuple):
    """Of a row as the header. The earlier fields weigh more."""

    names_the_field: bool
    heads_a_table: bool  # it has several columns, as most rows below it have
    rows_as_wide: int  # below it


def find_header(lines: Sequence[str], delimiters: str, quoted: bool, wanted: str, file: str) -> TableHeader:
    """The likeliest row under any of the delimiters. It need not name the `wanted` column."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    dialects = [{"delimiter": delimiter, "quoting": quoting} for delimiter in delimiters]
    candidates = [each for dialect in dialects for each in _candidates(lines, dialect, wanted)]
    if not candidates:
        raise InputError(f"{file} has no header in its first {LINES_INSPECTED} lines. Add one that names the columns.")
    _, best = max(candidates, key=lambda candidate: candidate[0])
    for merit, other in candidates:
        if merit.names_the_field and other.start < best.start:
            raise InputError(
                f"Line {other.start + 1} of {file} could be its header, and so could line {best.start + 1}. "
                "If the first is a title, remove it. If it is the header, put the cells below it in quotes."
            )
    return best


def _candidates(lines: Sequence[str], dialect: dict[str, Any], wanted: str) -> Iterator[tuple[_Merit, TableHeader]]:
    """Only a row that is fuller than all above it can be the header, so that no record passes for a title."""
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
        merit = _Merit(bool(matching_names(wanted, names)), bool(later_cells) and 2 * as_wide > len(below), as_wide)
        yield merit, TableHeader(names, own_dialect, start, end, titles=index)


def _filled_rows(lines: Sequence[str], dialect: dict[str, Any]) -> list[tuple[list[str], int, int]]:
    """Each one's cells, and the lines that it spans."""
    reader = csv.reader(lines, **dialect)
    rows = []
    start = 0
    with suppress(csv.Error):
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((cells, start, reader.line_num))
            start = reader.line_num
    return rows
