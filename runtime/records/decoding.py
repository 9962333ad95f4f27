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
    """Each record with its result, its error, or None if it is blank. An error of the file itself is raised."""
    pending: deque[Record] = deque()

    def sources() -> Iterator[TextOrIds]:
        """Records with nothing to decode go too, so that the Decoder's limit on reading ahead counts them."""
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
    """A result for each, None for a blank one. An error names its line, and comes after the earlier results."""
    with closing(decode_records(decoder, lines, options)) as outcomes:
        for record, outcome in outcomes:
            if isinstance(outcome, SpecDecError):
                raise placed(record, outcome)
            yield outcome


def placed(record: Record, error: SpecDecError) -> SpecDecError:
    kind = InputError if isinstance(error, InputError) else SpecDecError
    return kind(f"{record.place}: {error}")
