"""Decode the records of a file, keeping the output aligned with them."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from specdec.engines.errors import InputError, SpecDecError
from specdec.runtime.decoder import Decoder
from specdec.runtime.records.record import Record
from specdec.runtime.result import Result
from specdec.runtime.text.sources import TextOrIds

_MAX_PENDING_BYTES = 32 << 20  # in the records that have been read ahead


def decode_records(
    decoder: Decoder, records: Iterable[Record], options: Mapping[str, Any]
) -> Generator[tuple[Record, Result | SpecDecError | None], None, None]:
    """Yield each record with its result, its error, or None if it is blank. An error in reading the file is raised."""
    unread = iter(records)
    pending: deque[Record] = deque()
    pending_bytes = 0
    has_more = True

    def sources() -> Iterator[TextOrIds]:
        """Stop early if the pending records take too much memory. The next `generate_iter` call then takes the rest.

        Blank and bad records are yielded too, so that they count towards the Decoder's limit on reading ahead.
        """
        nonlocal pending_bytes, has_more
        has_more = False
        for record in unread:
            pending.append(record)
            pending_bytes += record.bytes_held
            yield {**record.options, "text": record.text} if record.options else record.text
            if pending_bytes > _MAX_PENDING_BYTES:
                has_more = True
                return

    while has_more:
        with closing(decoder.generate_iter(sources(), return_exceptions=True, **options)) as outcomes:
            for outcome in outcomes:
                if not pending:
                    assert isinstance(outcome, InputError)
                    raise outcome
                record = pending.popleft()
                pending_bytes -= record.bytes_held
                if record.problem is not None:
                    yield record, InputError(record.problem)
                else:
                    yield record, outcome if record.text else None


def decode_lines(decoder: Decoder, lines: Iterable[Record], **options: Any) -> Iterator[Result | None]:
    """Yield each line's result, or None if it is blank. An error names its line, and is raised in its turn."""
    with closing(decode_records(decoder, lines, options)) as outcomes:
        for record, outcome in outcomes:
            if isinstance(outcome, SpecDecError):
                raise outcome.prefixed(record.place)
            yield outcome
