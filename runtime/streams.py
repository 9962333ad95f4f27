"""A request's text, piece by piece as it is verified. The pieces join to the result's text."""

from collections.abc import Callable
from typing import Self

from specdec.runtime.loop.request import Request
from specdec.runtime.result import Result
from specdec.runtime.scheduling.scheduler import Scheduler
from specdec.runtime.text.tokenizer import Tokenizer


class _StreamBase:
    """Closing a stream, or dropping it, frees its slot. `result` is set once the output is whole."""

    def __init__(
        self, scheduler: Scheduler, request: Request, tokenizer: Tokenizer | None, finish: Callable[[Request], Result]
    ) -> None:
        self.result: Result | None = None
        self._scheduler = scheduler
        self._request = request
        self._tokenizer = tokenizer
        self._finish = finish
        self._seen = 0  # tokens
        self._sent = 0  # characters
        self._over = False

    def close(self) -> None:
        self._over = True
        self._scheduler.cancel(self._request.caller)

    __del__ = close

    def _moved(self) -> Callable[[], bool]:
        # It must not refer to the stream, or waiting would keep a dropped stream alive.
        request, seen = self._request, self._seen
        return lambda: request.done or len(request.search.settled_ids()) > seen

    def _new_text(self) -> str:
        if self._over:
            return ""
        if self._request.done:
            self._over = True
            self.result = self._finish(self._request)
            return self.result.text[self._sent :]
        output = self._request.search.settled_ids()
        self._seen = len(output)
        piece = (self._tokenizer.settled(output) if self._tokenizer else "")[self._sent :]
        self._sent += len(piece)
        return piece


class Stream(_StreamBase):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while not self._over:
                self._scheduler.run_until(self._moved(), self._request.caller)
                if piece := self._new_text():
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_StreamBase):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while not self._over:
                await self._scheduler.until(self._moved())
                if piece := self._new_text():
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
