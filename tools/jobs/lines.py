"""The output when the records are not written back: a line for each."""

import json
from typing import Any

from specdec.runtime.records.delimited import CellWriter
from specdec.runtime.records.record import Record


class LineWriter:
    opening = ""
    closing = ""
    convert = None

    def __init__(self, as_json: bool, keeps_breaks: bool = False, cells: CellWriter | None = None) -> None:
        """With `cells`, the lines are a table of one column."""
        self._as_json = as_json
        self._keeps_breaks = keeps_breaks
        self._cells = cells

    def row(self, number: int, record: Record, output: Any, error: str | None) -> str:
        if self._as_json:
            return json.dumps(output if error is None else {"text": "", "error": error}, ensure_ascii=False) + "\n"
        text = output or ""
        if not self._keeps_breaks:
            text = " ".join(text.splitlines())  # a line break would shift every later line
        return (text if self._cells is None else self._cells.output_cell(text) or '""') + "\n"
