"""The streams that a Decoder returns: a call for one input, which gives its output in pieces as they are verified."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Self

from specdec.runtime.calls import Call, P, R, StreamedTask
from specdec.runtime.loop.request import closed_error
from specdec.runtime.result import Segment, Transcript
from specdec.runtime.scheduling.scheduler import Scheduler
from specdec.runtime.scheduling.threads import Ready, run_in_slices
from specdec.runtime.speech.transcription import Transcription


class _BaseStream(Generic[R, P]):
    _is_async = False

    def __init__(self, scheduler: Scheduler, new_task: Callable[[], StreamedTask[R, P]]) -> None:
        self.result: R | None = None
        self._call = Call(scheduler, self._is_async)
        self._new_task = new_task
        self._task: StreamedTask[R, P] | None = None
        self._pieces: deque[P] = deque()

    def start(self) -> Self:
        """Read the input, so that a bad input or a full queue raises now."""
        try:
            if self._reserve():
                self._begin(self._new_task())
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """Stop decoding, and free the stream's place in the batch. Dropping the stream does this too."""
        self._call.scheduler.cancel(self._call.caller)
        if self._task is not None:
            self._task.close()
        self._call.close()

    __del__ = close

    def _reserve(self) -> bool:
        """Take a place in the queue, unless the stream has already been started or closed."""
        is_new = self._task is None and not self._call.caller.cancelled
        if is_new:
            self._call.scheduler.reserve(self._call.caller)
        return is_new

    def _begin(self, task: StreamedTask[R, P]) -> None:
        self._task = task
        task.started = self._call.caller.arrived
        if not isinstance(task, Transcription):  # a recording's windows wait until the reader asks for segments
            self._call.submit([task])

    def _waits(self) -> Iterator[Ready]:
        """Yield the conditions to wait for, until there is a piece or the stream is over."""
        task = self._task
        caller = self._call.caller
        while task is not None and not self._pieces and not caller.cancelled:
            yield self._call.or_needs_requests(task.ready_check())
            if caller.cancelled:
                return
            pieces, self.result = task.new_pieces()
            self._pieces += pieces
            if self.result is not None:
                self.close()
            elif task.has_more and (not pieces or self._call.needs_requests()):
                self._call.submit([task])

    def _whole_result(self) -> R:
        if self.result is None:
            raise closed_error()
        return self.result


class Stream(_BaseStream[R, P]):
    """An iterator over pieces of output, as they are verified. After the last, `result` holds the whole result."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> P:
        try:
            for ready in self._waits():
                self._call.scheduler.run_until(ready, self._call.caller)
        except BaseException:
            self.close()
            raise
        if not self._pieces:
            raise StopIteration
        return self._pieces.popleft()

    def finish(self) -> R:
        """Skip the remaining pieces, and return the whole result."""
        for _ in self:
            pass
        return self._whole_result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_BaseStream[R, P]):
    """A `Stream` for `async for`."""

    _is_async = True

    async def astart(self) -> Self:
        """Like `start`, but read the input in a thread. Entering the stream or asking for a piece does this too."""
        try:
            if self._reserve():
                self._begin(await self._prepare())
        except BaseException:
            self.close()
            raise
        return self

    async def _prepare(self) -> StreamedTask[R, P]:
        from asyncio import to_thread

        return await to_thread(self._new_task)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> P:
        if self._task is None:
            await self.astart()
        try:
            for ready in self._waits():
                await self._call.scheduler.until(ready)
        except BaseException:
            self.close()
            raise
        if not self._pieces:
            raise StopAsyncIteration
        return self._pieces.popleft()

    async def finish(self) -> R:
        """Skip the remaining pieces, and return the whole result."""
        async for _ in self:
            pass
        return self._whole_result()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return await self.astart()

    async def __aexit__(self, *_: object) -> None:
        self.close()


class _TranscriptionInfo(_BaseStream[Transcript, Segment]):
    _task: Transcription | None

    @property
    def transcript(self) -> Transcript | None:
        """The whole transcript, after the last segment."""
        return self.result

    @property
    def duration(self) -> float:
        """The recording's length in seconds, once it has been read."""
        return 0.0 if self._task is None else self._task.duration

    @property
    def language(self) -> str | None:
        """The spoken language's code, once the first window with speech is finished."""
        return self._task.language.code if self._task and self._task.language else None


class SegmentStream(_TranscriptionInfo, Stream[Transcript, Segment]):
    """An iterator over a recording's segments, as each window is finished."""


class AsyncSegmentStream(_TranscriptionInfo, AsyncStream[Transcript, Segment]):
    """A `SegmentStream` for `async for`."""

    async def _prepare(self) -> Transcription:
        task = self._new_task()
        assert isinstance(task, Transcription)
        await run_in_slices(task.reading(), lambda: self._call.caller.cancelled)
        return task
