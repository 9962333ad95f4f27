"""Decode the lines of a file, keeping the output aligned with them."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

from specdec.engines.errors import InputError, SpecDecError
from specdec.runtime.decoder import Decoder
from specdec.runtime.result import Result
from specdec.runtime.text.files import Line


class _Pending(NamedTuple):
    """A text that has been read, and whose result has not yet come."""

    blanks_before: int
    place: str


def decode_lines(decoder: Decoder, lines: Iterable[Line], **options: Any) -> Iterator[Result | None]:
    """A result for each line, None for a blank one. An error names its line, and comes after the earlier results."""
    pending: deque[_Pending] = deque()
    blanks = 0  # since the last text

    def texts() -> Iterator[str]:
        nonlocal blanks
        for line in lines:
            if line.text:
                pending.append(_Pending(blanks, line.place))
                blanks = 0
                yield line.text
            else:
                blanks += 1

    results = decoder.generate_iter(texts(), **options)
    try:
        for result in results:
            yield from repeat(None, pending.popleft().blanks_before)
            yield result
    except SpecDecError as error:
        yield from repeat(None, pending[0].blanks_before if pending else blanks)
        if not pending:  # the file's own error, which names its line already
            raise
        kind = InputError if isinstance(error, InputError) else SpecDecError
        raise kind(f"{pending[0].place}: {error}") from None
    finally:
        results.close()
    yield from repeat(None, blanks)
