"""Decode a file's records in order, write a row for each, and count them."""

import json
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from itertools import islice
from time import monotonic
from typing import Any

from msgspec.structs import replace

from specdec.runtime import Decoder, DeviceError, Result, SpecDecError, Stats
from specdec.runtime.records.decoding import decode_records, placed
from specdec.runtime.records.delimited import CellWriter
from specdec.runtime.records.files import Format, open_records
from specdec.runtime.records.record import Fields, Record, RecordWriter
from specdec.tools.jobs.destination import Destination
from specdec.tools.jobs.journal import Tally

log = logging.getLogger("specdec")

_BLANK = Result("", [], "eos", False, Stats())
_COUNTING_SHARE = 0.1  # of a job's time, until its rows are counted


def decode_into(
    destination: Destination,
    writer: RecordWriter,
    decoder: Decoder,
    records: Iterable[Record],
    options: Mapping[str, Any],
    present: Callable[[Result], Any],
    skip_errors: bool,
) -> Generator[None, None, None]:
    """Decode the records that `destination` does not hold yet, and yield after writing each."""
    if destination.is_finished:
        return
    with closing(decode_records(decoder, islice(records, destination.tally.rows, None), options)) as outcomes:
        for record, outcome in outcomes:
            number = destination.tally.rows
            # When a whole step fails, its rows are not at fault. They are left for a resumed job, and not skipped.
            step_failed = isinstance(outcome, DeviceError) and not outcome.is_about_one_source
            if not isinstance(outcome, SpecDecError):
                row = writer.row(number, record, present(outcome or _BLANK), None)
            elif skip_errors and not step_failed:
                log.warning("Skipped %s", placed(record, outcome))
                row = writer.row(number, record, None, str(outcome))
            else:
                raise placed(record, outcome)
            destination.add(row, _counted(destination.tally, outcome))
            yield


def count_gradually(path: str, kind: Format, fields: Fields) -> Generator[int | None, None, None]:
    """Count a file's records a little at a time, so that a huge file does not delay the job.

    Each `next` counts for a small share of the time since the last one. It gives None until the total is known. A
    thread would be simpler, but every decoding step would then wait for the GIL.
    """
    this_thread = threading.get_ident()

    def from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != this_thread

    total, deadline = 0, monotonic() + 0.05
    log.addFilter(from_other_thread)  # the job's own reader reports the file's warnings and errors
    try:
        with suppress(SpecDecError, OSError), open_records(path, kind, fields) as records:
            for _ in records:
                total += 1
                if (paused_at := monotonic()) > deadline:
                    log.removeFilter(from_other_thread)
                    yield None
                    log.addFilter(from_other_thread)
                    deadline = monotonic() + _COUNTING_SHARE * (monotonic() - paused_at)
    finally:
        log.removeFilter(from_other_thread)
    yield total


def _counted(tally: Tally, outcome: Result | SpecDecError | None) -> Tally:
    rows = tally.rows + 1
    if not isinstance(outcome, Result):
        return replace(tally, rows=rows, skipped=tally.skipped + (outcome is not None))
    return replace(
        tally,
        rows=rows,
        decoded=tally.decoded + 1,
        cut=tally.cut + outcome.truncated,
        stopped=tally.stopped + (outcome.finish_reason == "length"),
        with_unknown=tally.with_unknown + bool(outcome.unknown_tokens),
        first_unknown=tally.first_unknown or (rows if outcome.unknown_tokens else 0),
    )


class LineWriter:
    """Writes one line for each record. With `cells`, the lines form a table of one column."""

    opening = ""
    closing = ""
    convert = None

    def __init__(self, as_json: bool, keeps_breaks: bool = False, cells: CellWriter | None = None) -> None:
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
