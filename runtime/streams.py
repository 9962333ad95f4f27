"""A request's text, piece by piece as it is verified. The pieces join to the result's text."""

from collections.abc import Callable
from typing import Self

from specdec.runtime.loop.request import Caller
from specdec.runtime.result import Result
from specdec.runtime.scheduling.scheduler import Scheduler
from specdec.runtime.tasks import Task


class _StreamBase:
    """Closing a stream, or dropping it, frees its slots. `result` is set once the output is whole.

    It follows the task's requests one after another, while they all decode together.
    """

    def __init__(self, scheduler: Scheduler, caller: Caller, task: Task, finish: Callable[[Task], Result]) -> None:
        self.result: Result | None = None
        self._scheduler = scheduler
        self._caller = caller
        self._task = task
        self._finish = finish
        self._index = 0  # of the request that it follows
        self._seen = 0  # tokens of that request
        self._start = 0  # characters before that request's
        self._sent = 0  # characters
        self._over = False

    def close(self) -> None:
        self._over = True
        self._scheduler.cancel(self._caller)

    __del__ = close

    def _moved(self) -> Callable[[], bool]:
        if not self._task.requests:
            return lambda: True
        # It must not refer to the stream, or waiting would keep a dropped stream alive.
        request, seen = self._task.requests[self._index], self._seen
        return lambda: request.done or len(request.search.settled_ids()) > seen

    def _new_text(self) -> str:
        if self._over:
            return ""
        requests = self._task.requests
        if not requests:
            return self._rest()
        request = requests[self._index]
        if not request.done:
            ids = request.search.settled_ids()
            self._seen = len(ids)
            return self._unsent(self._task.streamed_text(self._index, ids, finished=False))
        if request is requests[-1] or not request.search.outputs:
            return self._rest()
        piece = self._unsent(self._task.streamed_text(self._index, request.search.outputs[0].token_ids, finished=True))
        self._index += 1
        self._seen = 0
        self._start = self._sent
        return piece

    def _unsent(self, text: str) -> str:
        piece = text[self._sent - self._start :]
        self._sent += len(piece)
        return piece

    def _rest(self) -> str:
        self._over = True
        self.result = self._finish(self._task)
        return self.result.text[self._sent :]


class Stream(_StreamBase):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while not self._over:
                self._scheduler.run_until(self._moved(), self._caller)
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
