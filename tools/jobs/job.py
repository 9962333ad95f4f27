"""Decode a file's records in order, write a row for each, and count them."""

import json
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from time import monotonic
from typing import Any

from msgspec.structs import replace

from specdec.runtime import Decoder, DeviceError, InputError, Result, SpecDecError, Stats
from specdec.runtime.records.decoding import decode_records
from specdec.runtime.records.delimited import CellWriter
from specdec.runtime.records.files import Format, open_records
from specdec.runtime.records.record import Fields, Record, RecordWriter
from specdec.runtime.text.sentences import seems_wrapped
from specdec.tools.jobs.destination import BadRowError, Destination
from specdec.tools.jobs.journal import Tally

log = logging.getLogger("specdec")

_BLANK = Result("", [], "eos", False, Stats())
_NAMED_ROWS = 20  # for each kind of loss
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
            elif step_failed:
                raise outcome.prefixed(record.place)
            elif skip_errors:
                log.warning("Skipped %s", outcome.prefixed(record.place))
                row = writer.row(number, record, None, str(outcome))
            else:
                is_too_long = isinstance(outcome, InputError) and outcome.is_too_long
                raise BadRowError(f"{record.place}: {outcome}", is_too_long)
            destination.add(row, _counted(destination.tally, record, outcome))
            yield


def count_gradually(
    path: str, kind: Format, fields: Fields, encoding: str | None = None
) -> Generator[int | None, None, None]:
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
        with suppress(SpecDecError, OSError), open_records(path, kind, fields, encoding) as records:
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


def _counted(tally: Tally, record: Record, outcome: Result | SpecDecError | None) -> Tally:
    if not isinstance(outcome, Result):
        return replace(tally, rows=tally.rows + 1, skipped=tally.skipped + (outcome is not None))
    losses = {
        "cut": outcome.truncated,
        "stopped": outcome.finish_reason == "length",
        "with_unknown": outcome.unknown_tokens,
        "with_unknown_output": outcome.unknown_output_tokens,
    }
    counts = {name: getattr(tally, name) + 1 for name, happened in losses.items() if happened}
    place = record.place.rpartition(", ")[2]  # without the file's name
    places = {name: (*tally.places.get(name, ()), place)[:_NAMED_ROWS] for name in counts}
    return replace(tally, rows=tally.rows + 1, decoded=tally.decoded + 1, places=tally.places | places, **counts)


def report_losses(tally: Tally, source_limit: int) -> None:
    """Warn of each kind of loss, and name the rows."""
    headings = {
        "cut": f"Inputs that were truncated to {source_limit} tokens",
        "stopped": "Outputs that stopped at the length limit",
        "with_unknown": "Inputs with characters that the model cannot read",
        "with_unknown_output": "Outputs with a character that the model cannot write, shown as U+FFFD",
    }
    for name, heading in headings.items():
        if count := getattr(tally, name):
            places = tally.places.get(name, ())
            rest = [] if len(places) == count else [f"and {count - len(places)} more; --json shows all"]
            log.warning("%s: %d%s", heading, count, f" ({', '.join([*places, *rest])})" if places else "")


def warning_if_wrapped(records: Iterable[Record]) -> Iterator[Record]:
    """Pass a plain file's lines on, and warn once if a sentence seems to go on in the next line."""
    previous: Record | None = None
    has_warned = False
    for record in records:
        if previous is not None and not has_warned and seems_wrapped(f"{previous.text}\n{record.text}"):
            has_warned = True
            log.warning(
                "%s: the text seems to be wrapped to a width. Each line is decoded on its own, so its sentences are "
                "decoded in pieces. Join the lines of each paragraph first.",
                previous.place,
            )
        previous = record
        yield record


class LineWriter(RecordWriter):
    """Writes one line for each record. With `cells`, the lines form a table of one column."""

    def __init__(self, as_json: bool, keeps_breaks: bool = False, cells: CellWriter | None = None) -> None:
        self._as_json = as_json
        self._keeps_breaks = keeps_breaks
        self._cells = cells

    def row(self, number: int, record: Record, output: Any, error: str | None) -> str:
        text = output or ""
        if self._as_json:
            text = json.dumps(output if error is None else {"text": "", "error": error}, ensure_ascii=False)
        elif not self._keeps_breaks:
            text = " ".join(text.splitlines())  # a line break would shift every later line
        return (text if self._cells is None else self._cells.output_cell(text) or '""') + "\n"
