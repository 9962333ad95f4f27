"""The Decoder: a bundle, loaded and ready for requests."""

import os
import weakref
from collections.abc import Callable, Generator, Mapping
from functools import partial
from operator import length_hint
from types import MappingProxyType, TracebackType
from typing import Any, Literal, NoReturn, Self, Unpack, overload

from specdec.engines.backends.choice import first_working
from specdec.engines.bundle import Bundle
from specdec.engines.errors import InputError, NotPicklableError, SpecDecError
from specdec.runtime.assembly import open_loop
from specdec.runtime.calls import Calls
from specdec.runtime.intake import Intake
from specdec.runtime.manifest_checks import check_tokenizer, checked_defaults, with_end_token
from specdec.runtime.option_types import RequestOptions, ScoreOptions
from specdec.runtime.resolve import bundle_defaults, given_defaults
from specdec.runtime.result import Result, Score
from specdec.runtime.scheduling.cores import SharedCores
from specdec.runtime.scheduling.scheduler import Scheduler, Status
from specdec.runtime.speech.audio import Audio
from specdec.runtime.speech.options import TranscribeOptions, with_any_defaults
from specdec.runtime.speech.streams import AsyncSegmentStream, SegmentStream
from specdec.runtime.speech.transcript import Transcript
from specdec.runtime.streams import AsyncStream, Stream
from specdec.runtime.text.sources import TextOrIds
from specdec.runtime.text.tokenized import Sources
from specdec.runtime.text.tokenizer import Tokenizer

# Characters or ids, in a source or an option. Up to here preparing a request is quicker than handing it to a thread.
_LIGHT = 1024


class Decoder:
    """Decodes with a bundle that `specdec-export` wrote. docs/python.md lists the request options.

    `threads` defaults to the cores that the process may use. `max_batch_size` caps how many requests decode
    together, and so the memory for caches; `max_queue` caps how many calls may wait for a place among them.
    On a GPU, `warm_up` spends up to a minute now so that no request waits for a new shape of step.
    `defaults` are request options that hold wherever a call does not give them.
    Decoders that are given the same `cores` take turns on the CPU.
    Threads and coroutines may share one Decoder.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        device: str = "auto",
        threads: int | None = None,
        *,
        backend: str = "auto",
        max_batch_size: int | None = None,
        max_queue: int = 256,
        warm_up: bool = False,
        defaults: RequestOptions | TranscribeOptions | Mapping[str, Any] | None = None,
        cores: SharedCores | None = None,
    ) -> None:
        if type(max_queue) is not int or max_queue < 0:
            raise InputError(f"Bad option max_queue={max_queue!r}. Expected a whole number from 0.")
        opened = with_end_token(Bundle.open(bundle))
        self.manifest = opened.manifest
        bundle_options = checked_defaults(opened)
        with_own_defaults = with_any_defaults(opened.manifest, given_defaults(defaults))
        of_speech = with_own_defaults.speech.defaults if with_own_defaults.speech else {}
        self.defaults: Mapping[str, Any] = MappingProxyType(bundle_defaults(with_own_defaults) | of_speech)
        put_to_work = partial(open_loop, opened, warm_up=warm_up)
        self._loop = first_working(opened, device, backend, threads, max_batch_size, put_to_work)
        running = self._loop.verifier.slots.backend
        self.device = running.device
        self.backend = running.name
        self.max_batch_size = running.slots
        try:
            self.tokenizer = Tokenizer.of(opened)  # after the graphs, whose loading is the peak in memory
            check_tokenizer(opened, self.tokenizer, bundle_options)
            self._intake = Intake(with_own_defaults, self.tokenizer, self.max_batch_size)
            if defaults:
                self._intake.check_defaults()
        except BaseException:
            self._loop.close()
            raise
        self._scheduler = Scheduler(self._loop, max_queue, cores)
        self._calls = Calls(self._scheduler, self._intake.result, self.max_batch_size)
        # A forgotten Decoder frees its GPU memory too.
        weakref.finalize(self, self._scheduler.close, wait=False).atexit = False

    @property
    def status(self) -> Status:
        return self._scheduler.status

    def watch_steps(self, observer: Callable[[int], object] | None) -> None:
        """Call `observer` with the batch size before each step, on the thread that runs it."""
        self._scheduler.watch_steps(observer)

    def step_seconds(self, width: float, batch: int = 1) -> float:
        """What `draft_length="auto"` now expects a verifier pass of `width` tokens a request to take."""
        return self._loop.planner.costs.seconds(batch, width)

    def require_room(self) -> None:
        """Raise OverloadedError if a call would now be refused, for a server to ask before it parses a request."""
        self._scheduler.require_room()

    def generate(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> Result:
        """Decode one text, or one source's token ids."""
        return self._calls.one(partial(self._intake.to_generate, [source], options))

    @overload
    def generate_batch(
        self, sources: Sources, *, return_exceptions: Literal[False] = False, **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    @overload
    def generate_batch(
        self, sources: Sources, *, return_exceptions: bool, **options: Unpack[RequestOptions]
    ) -> list[Result | SpecDecError]: ...

    def generate_batch(
        self, sources: Sources, *, return_exceptions: bool = False, **options: Unpack[RequestOptions]
    ) -> list[Any]:
        """Decode many, and return the results in the order given. Every source is checked before any is decoded.

        A source may carry options of its own: `{"text": "...", "num_beams": 4}`. With `return_exceptions`, one that
        fails has its error in the list, and the rest go on.
        """
        return self._calls.batch(partial(self._intake.to_generate, sources, options), return_exceptions)

    async def agenerate(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> Result:
        """`generate`, without blocking the event loop. Cancelling the task frees the slot."""
        new_tasks = partial(self._intake.to_generate, [source], options)
        return await self._calls.one_async(new_tasks, is_light=_is_light(source, options))

    @overload
    async def agenerate_batch(
        self, sources: Sources, *, return_exceptions: Literal[False] = False, **options: Unpack[RequestOptions]
    ) -> list[Result]: ...

    @overload
    async def agenerate_batch(
        self, sources: Sources, *, return_exceptions: bool, **options: Unpack[RequestOptions]
    ) -> list[Result | SpecDecError]: ...

    async def agenerate_batch(
        self, sources: Sources, *, return_exceptions: bool = False, **options: Unpack[RequestOptions]
    ) -> list[Any]:
        return await self._calls.batch_async(partial(self._intake.to_generate, sources, options), return_exceptions)

    @overload
    def generate_iter(
        self, sources: Sources, *, return_exceptions: Literal[False] = False, **options: Unpack[RequestOptions]
    ) -> Generator[Result, None, None]: ...

    @overload
    def generate_iter(
        self, sources: Sources, *, return_exceptions: bool, **options: Unpack[RequestOptions]
    ) -> Generator[Result | SpecDecError, None, None]: ...

    def generate_iter(
        self, sources: Sources, *, return_exceptions: bool = False, **options: Unpack[RequestOptions]
    ) -> Generator[Result | SpecDecError, None, None]:
        """Decode any number of sources in bounded memory, and yield the results in order.

        A source that fails raises in its turn. With `return_exceptions` its error is yielded, and the rest go on.
        """
        return self._calls.in_order(self._intake.to_generate(sources, options), return_exceptions)

    def stream(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> Stream:
        """Verified text as it comes. The pieces join to `generate(...).text`."""
        return self._calls.stream(Stream, partial(self._intake.to_generate, [source], options))

    def astream(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> AsyncStream:
        """`stream`, for `async for`. It tokenizes the source before it returns."""
        return self._calls.stream(AsyncStream, partial(self._intake.to_generate, [source], options))

    def score(self, source: TextOrIds, target: TextOrIds, **options: Unpack[ScoreOptions]) -> Score:
        """The model's own log-probability of each token of `target`, the end token included."""
        return Score.of(self._calls.one(partial(self._intake.to_score, [source], [target], options)))

    @overload
    def score_batch(
        self,
        sources: Sources,
        targets: Sources,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ScoreOptions],
    ) -> list[Score]: ...

    @overload
    def score_batch(
        self, sources: Sources, targets: Sources, *, return_exceptions: bool, **options: Unpack[ScoreOptions]
    ) -> list[Score | SpecDecError]: ...

    def score_batch(
        self, sources: Sources, targets: Sources, *, return_exceptions: bool = False, **options: Unpack[ScoreOptions]
    ) -> list[Any]:
        """`score` for each source and its target, as `generate_batch` is to `generate`."""
        outcomes = self._calls.batch(partial(self._intake.to_score, sources, targets, options), return_exceptions)
        return [Score.of(outcome) if isinstance(outcome, Result) else outcome for outcome in outcomes]

    def transcribe(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> Transcript:
        """Transcribe a path, a binary file, or float samples at 16 kHz, with a speech model."""
        return self.transcribe_iter(audio, **options).to_the_end()

    async def atranscribe(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> Transcript:
        """`transcribe`, without blocking the event loop. Cancelling the task frees the slot."""
        return await self.atranscribe_iter(audio, **options).to_the_end()

    def transcribe_iter(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> SegmentStream:
        """The segments, as each window is finished. After the last, the stream has the `transcript`."""
        return SegmentStream(self._scheduler, self._intake.to_transcribe(audio, options))

    def atranscribe_iter(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> AsyncSegmentStream:
        """`transcribe_iter`, for `async for`."""
        return AsyncSegmentStream(self._scheduler, self._intake.to_transcribe(audio, options))

    def tokenize(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> list[int]:
        """The ids that the encoder would read for a source in one piece, prefix and special tokens included."""
        return self._intake.tokenize(source, options)

    def close(self) -> None:
        """Refuse new requests, finish those that were accepted, and free everything."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(
            "A Decoder cannot be pickled, since it holds threads and device memory. "
            "Pass the bundle's path instead, and open a Decoder in each process."
        )


def _is_light(source: TextOrIds, options: Mapping[str, Any]) -> bool:
    return isinstance(source, str | list) and sum(map(length_hint, (source, *options.values()))) <= _LIGHT
