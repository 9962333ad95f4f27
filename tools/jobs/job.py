"""Decode records in order, and count what their user should hear of."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from msgspec.structs import replace

from specdec.runtime import Decoder, DeviceError, Result, SpecDecError, Stats
from specdec.runtime.records.decoding import decode_records, placed
from specdec.runtime.records.record import Record, RecordWriter
from specdec.tools.jobs.destination import Destination
from specdec.tools.jobs.journal import Tally

log = logging.getLogger("specdec")

_BLANK = Result("", [], "eos", False, Stats())


@dataclass(frozen=True)
class Job:
    decoder: Decoder
    options: Mapping[str, Any]
    show: Callable[[Result], Any]  # what is written of a result
    writer: RecordWriter
    skips_errors: bool

    def run(self, records: Iterable[Record], destination: Destination, advance: Callable[[], object]) -> None:
        """From the first record that the destination does not hold yet."""
        if destination.is_finished:
            return
        remaining = islice(records, destination.tally.rows, None)
        with closing(decode_records(self.decoder, remaining, self.options)) as outcomes:
            for record, outcome in outcomes:
                number = destination.tally.rows
                if not isinstance(outcome, SpecDecError):
                    row = self.writer.row(number, record, self.show(outcome or _BLANK), None)
                elif self.skips_errors and _is_the_rows_fault(outcome):
                    log.warning("Skipped %s", placed(record, outcome))
                    row = self.writer.row(number, record, None, str(outcome))
                else:
                    raise placed(record, outcome)
                destination.add(row, _counted(destination.tally, outcome))
                advance()


def _is_the_rows_fault(error: SpecDecError) -> bool:
    """A step that fails takes sound rows with it. Those are for a resumed job to decode, and not to be marked."""
    return not isinstance(error, DeviceError) or error.is_about_one_source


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
