"""Find a table's delimiter and its header, which a spreadsheet may have saved under a title."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from specdec.runtime.records.record import matching_names

LINES_INSPECTED = 64


class TableHeader(NamedTuple):
    names: list[str]
    dialect: dict[str, Any]  # arguments of csv.reader
    start: int  # its lines
    end: int
    titles: int  # rows above it that are not empty


def find_header(lines: Sequence[str], delimiters: str, quoted: bool, wanted: str) -> TableHeader | None:
    """The best of the rows that could be one: it names the `wanted` column, and the rows below it are as wide."""
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    dialects = [{"delimiter": delimiter, "quoting": quoting} for delimiter in delimiters]
    scored = [each for dialect in dialects for each in _candidates(lines, dialect, wanted)]
    return max(scored, key=lambda each: each[0])[1] if scored else None


def _candidates(
    lines: Sequence[str], dialect: dict[str, Any], wanted: str
) -> Iterator[tuple[tuple[bool, bool, int], TableHeader]]:
    """Only a row that reaches further right than all above it can be the header, so no record passes for a title."""
    rows = _filled_rows(lines, dialect)
    reach = 0
    for index, (cells, start, end) in enumerate(rows):
        filled = max(column for column, cell in enumerate(cells, 1) if cell.strip())
        if filled <= reach:
            continue
        reach = filled
        below = rows[index + 1 :]
        alike = sum(len(other) == len(cells) for other, _, _ in below)
        is_table = filled > 1 and 2 * alike > len(below)
        spaced = filled > 1 and all(cell.startswith(" ") for cell in cells[1:filled])  # as in: id, text
        own_dialect: dict[str, Any] = dialect | {"skipinitialspace": spaced}
        names = next(csv.reader(lines[start:end], **own_dialect))
        yield (bool(matching_names(wanted, names)), is_table, alike), TableHeader(names, own_dialect, start, end, index)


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
