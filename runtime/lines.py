"""Decode the lines of a file, keeping the output aligned with them."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from specdec.engines.errors import InputError, SpecDecError
from specdec.runtime.decoder import Decoder
from specdec.runtime.result import Result
from specdec.runtime.text.files import Line


def decode_lines(decoder: Decoder, lines: Iterable[Line], **options: Any) -> Iterator[Result | None]:
    """A result for each line, None for a blank one. An error names its line, and comes after the earlier results."""
    pending: deque[tuple[int, str]] = deque()  # for each text that has been read: the blank lines before it, its place
    blanks = 0

    def texts() -> Iterator[str]:
        nonlocal blanks
        for line in lines:
            if line.text:
                pending.append((blanks, line.place))
                blanks = 0
                yield line.text
            else:
                blanks += 1

    results = decoder.generate_iter(texts(), **options)
    try:
        for result in results:
            yield from (None for _ in range(pending.popleft()[0]))
            yield result
    except SpecDecError as error:
        yield from (None for _ in range(pending[0][0] if pending else blanks))
        if not pending:  # the file's own error, which names its line already
            raise
        kind = InputError if isinstance(error, InputError) else SpecDecError
        raise kind(f"{pending[0][1]}: {error}") from None
    finally:
        results.close()
    yield from (None for _ in range(blanks))
