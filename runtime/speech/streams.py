"""A transcription's segments, as each window is finished."""

from collections import deque
from collections.abc import Callable
from typing import Self

from specdec.engines.errors import SpecDecError
from specdec.runtime.loop.request import Caller, Request
from specdec.runtime.scheduling.scheduler import Scheduler
from specdec.runtime.speech.transcript import Segment, Transcript
from specdec.runtime.speech.transcription import Transcription


class _Segments:
    """Closing it, or dropping it, frees its slots. It holds none between two windows.

    `transcript` is set once the recording is over.
    """

    def __init__(self, scheduler: Scheduler, new_transcription: Callable[[], Transcription]) -> None:
        self.transcript: Transcript | None = None
        self._scheduler = scheduler
        self._new_transcription = new_transcription
        self._transcription: Transcription | None = None
        self._caller = Caller()
        self._ready: deque[Segment] = deque()

    @property
    def duration(self) -> float:
        """Of the recording in seconds, once it has been read."""
        return 0.0 if self._transcription is None else self._transcription.duration

    @property
    def language(self) -> str | None:
        """Its code, once the first window with speech is finished."""
        found = self._transcription and self._transcription.language
        return found.code if found else None

    def close(self) -> None:
        self._scheduler.cancel(self._caller)
        if self._transcription is not None:
            self._transcription.close()

    __del__ = close

    def _submit_next(self, transcription: Transcription) -> Request | None:
        request = transcription.next_request()
        if request is None:
            self.transcript = transcription.transcript()
            self.close()
            return None
        if request.timeout is not None:  # which is for the whole recording
            request.arrived = self._caller.arrived
        request.caller = self._caller
        self._scheduler.submit(self._caller, [request])
        return request

    def _whole(self) -> Transcript:
        if self.transcript is None:
            raise SpecDecError("The transcription was closed before its end. Start it again.")
        return self.transcript

    def _take(self, transcription: Transcription, request: Request) -> None:
        if not self._caller.has_left:
            self._ready += transcription.finish(request)


class SegmentStream(_Segments):
    def __init__(self, scheduler: Scheduler, new_transcription: Callable[[], Transcription]) -> None:
        """It reads the recording now, so that a bad one raises here."""
        super().__init__(scheduler, new_transcription)
        try:
            scheduler.reserve(self._caller)
            self._transcription = new_transcription()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Segment:
        assert self._transcription is not None
        try:
            while not self._ready and not self._caller.has_left:
                if (request := self._submit_next(self._transcription)) is not None:
                    self._scheduler.run_until(lambda: request.done, self._caller)
                    self._take(self._transcription, request)
        except BaseException:
            self.close()
            raise
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def to_the_end(self) -> Transcript:
        for _ in self:
            pass
        return self._whole()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSegmentStream(_Segments):
    async def read(self) -> None:
        """Read the recording, in a thread. Asking for the first segment does this too."""
        from asyncio import to_thread

        try:
            if self._transcription is None and not self._caller.has_left:
                self._scheduler.reserve(self._caller)
                self._transcription = await to_thread(self._new_transcription)
        except BaseException:
            self.close()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Segment:
        await self.read()
        try:
            while self._transcription is not None and not self._ready and not self._caller.has_left:
                if (request := self._submit_next(self._transcription)) is not None:
                    self._scheduler.run_in_background(request)
                    await self._scheduler.until(lambda: request.done)
                    self._take(self._transcription, request)
        except BaseException:
            self.close()
            raise
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def to_the_end(self) -> Transcript:
        async for _ in self:
            pass
        return self._whole()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self.read()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
