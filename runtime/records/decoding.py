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


def decode_records(
    decoder: Decoder, records: Iterable[Record], options: Mapping[str, Any]
) -> Generator[tuple[Record, Result | SpecDecError | None], None, None]:
    """Yield each record with its result, its error, or None if it is blank. An error in reading the file is raised."""
    pending: deque[Record] = deque()

    def sources() -> Iterator[TextOrIds]:
        """Yield blank and bad records too, so that they count towards the Decoder's limit on reading ahead."""
        for record in records:
            pending.append(record)
            yield {**record.options, "text": record.text} if record.options else record.text

    with closing(decoder.generate_iter(sources(), return_exceptions=True, **options)) as outcomes:
        for outcome in outcomes:
            if not pending:
                assert isinstance(outcome, InputError)
                raise outcome
            record = pending.popleft()
            if record.problem is not None:
                yield record, InputError(record.problem)
            else:
                yield record, outcome if record.text else None


def decode_lines(decoder: Decoder, lines: Iterable[Record], **options: Any) -> Iterator[Result | None]:
    """Yield each line's result, or None if it is blank. An error names its line, and is raised in its turn."""
    with closing(decode_records(decoder, lines, options)) as outcomes:
        for record, outcome in outcomes:
            if isinstance(outcome, SpecDecError):
                raise placed(record, outcome)
            yield outcome


def placed(record: Record, error: SpecDecError) -> SpecDecError:
    """Make an error whose message starts with the record's file and line."""
    if not isinstance(error, InputError):
        return SpecDecError(f"{record.place}: {error}")
    named = InputError(f"{record.place}: {error}")
    named.is_too_long = error.is_too_long
    return named
