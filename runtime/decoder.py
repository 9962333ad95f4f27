"""The Decoder: a bundle, loaded and ready for requests."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from operator import length_hint
from types import MappingProxyType, TracebackType
from typing import Any, Literal, NoReturn, Self, Unpack, overload

from specdec.engines.backends.choice import first_working
from specdec.engines.bundle import Bundle
from specdec.engines.errors import InputError, NotPicklableError, SpecDecError
from specdec.runtime.calls import Call
from specdec.runtime.opening import open_batch
from specdec.runtime.options import bundle_defaults, check_options, merge_options, resolve_options
from specdec.runtime.options.resolve import beams_for, given_defaults
from specdec.runtime.options.schema import RequestOptions, ScoreOptions, TranscribeOptions
from specdec.runtime.recordings import collect_outcomes, transcribe_together
from specdec.runtime.requests import TaskFactory
from specdec.runtime.result import Result, Score, Transcript, TranscriptUpdate
from specdec.runtime.scheduling.cores import SharedCores
from specdec.runtime.scheduling.process import delaying_exit
from specdec.runtime.scheduling.scheduler import Scheduler, Status
from specdec.runtime.speech.audio import Audio
from specdec.runtime.speech.transcription import Batching
from specdec.runtime.streams import AsyncSegmentStream, AsyncStream, SegmentStream, Stream
from specdec.runtime.text.sources import Sources, TextOrIds
from specdec.runtime.text.tokenizer import Tokenizer

# Up to this many characters or ids, tokenizing on the event loop is faster than handing the work to a thread.
_LIGHT_SIZE = 1024
# `generate_iter` reads up to this many batches ahead, to keep the batch full while a long output holds up the order.
_BATCHES_AHEAD = 4
# On a CPU, a call decodes this many windows together by default. More would take memory, and save next to no time.
_CPU_WINDOWS = 8


class Decoder:
    """Decodes text or speech with a bundle that `specdec-export` wrote.

    Threads and coroutines may share one Decoder. Their requests are decoded together, by continuous batching.
    `help(RequestOptions)` and `help(TranscribeOptions)` list the options that its methods take.

    Args:
        bundle: The bundle's folder.
        device: "cpu", "cuda" or "cuda:N". "auto" takes a GPU if one is usable, and warns of one that is not.
        threads: The number of CPU threads. The default is the physical cores that the process may use.
        backend: The back end's name, such as "native-cpu" or "tensorrt". "auto" takes the fastest that works.
        max_batch_size: The most requests that decode together. The default is the bundle's limit, and on a CPU at most
            what fits in 1 GiB of KV cache. Each beam counts as one, and the checkpoint's own beams always get room.
        max_queue: The most calls that may wait for a place in the batch. One more raises OverloadedError.
        warm_up: On a GPU, capture the usual CUDA graphs at load, so that no request waits. It takes up to a minute.
        defaults: Options that hold wherever a call does not give them.
        cores: A SharedCores. Decoders that are given the same one take turns on the CPU.

    Attributes:
        device: The device that it runs on.
        backend: The back end that it runs on.
        max_batch_size: The most requests that decode together.
        defaults: The bundle's default options, overridden by the Decoder's own.
        manifest: The bundle's manifest.
        tokenizer: The bundle's tokenizer, or None if it has none.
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
        opened = Bundle.open(bundle)
        self.manifest = manifest = opened.manifest
        own_defaults = check_options(given_defaults(defaults), manifest.speech)
        resolve_options(manifest, own_defaults)  # so that bad defaults raise before the model is loaded
        all_defaults = merge_options(manifest, bundle_defaults(manifest), own_defaults)
        self.defaults: Mapping[str, Any] = MappingProxyType(all_defaults)
        uses_checkpoint_beams = all_defaults.get("num_beams") == manifest.default_beams
        if uses_checkpoint_beams and type(max_batch_size) is int and max_batch_size > 0:
            max_batch_size = max(max_batch_size, manifest.default_beams)  # each beam takes a slot
        with ExitStack() as on_failure:
            with delaying_exit(), opened.loading():
                open_on = partial(open_batch, opened, warm_up=warm_up)
                self._batch = first_working(opened, device, backend, threads, max_batch_size, open_on)
                on_failure.callback(self._batch.close)
                running = self._batch.verifier.slots.backend
                if running.is_gpu:
                    batching = Batching(running.slots, manifest.limits.encoder_windows)
                else:
                    batching = Batching(max_batch_size or _CPU_WINDOWS, starts_alone=True)  # each encoding takes long
                self.tokenizer = Tokenizer.of(opened)  # after the graphs, whose loading is the peak in memory
                self._tasks = TaskFactory(opened, self.tokenizer, all_defaults, running.slots, batching)
            if own_defaults:
                self._tasks.options({})  # checks that the default beams fit in the batch
            on_failure.pop_all()
        self.device = running.device
        self.backend = running.name
        self.max_batch_size = running.slots
        self._scheduler = Scheduler(self._batch, max_queue, cores)
        # A forgotten Decoder frees its GPU memory too.
        weakref.finalize(self, self._scheduler.close, wait=False).atexit = False

    @property
    def status(self) -> Status:
        """The slots in use, the calls that wait, and whether the Decoder is healthy."""
        return self._scheduler.status

    def watch_steps(self, observer: Callable[[int], object] | None) -> None:
        """Call `observer` with the batch size before each step, on the thread that runs it. Pass None to remove it."""
        self._scheduler.watch_steps(observer)

    def step_seconds(self, width: float, batch: int = 1) -> float:
        """Estimate the time of a verifier pass over `batch` requests with `width` tokens each."""
        return self._batch.planner.costs.seconds(batch, width)

    def require_room(self) -> None:
        """Raise OverloadedError if the queue is full. A server can ask this before it parses a request."""
        self._scheduler.require_room()

    def generate(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> Result:
        """Decode one source, which is a text or its token ids."""
        return Call(self._scheduler).run_one(partial(self._tasks.text_task, source, options))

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
        """Decode several sources, and return their results in order. Every source is checked before any is decoded.

        A source may carry its own options: `{"text": "...", "num_beams": 4}`. With `return_exceptions`, a source that
        fails has its error in the list, and the others are still decoded.
        """
        return Call(self._scheduler).run_batch(partial(self._tasks.text_tasks, sources, options), return_exceptions)

    async def agenerate(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> Result:
        """Like `generate`, without blocking the event loop. Cancelling the coroutine stops the decoding."""
        new_task = partial(self._tasks.text_task, source, options)
        return await Call(self._scheduler, is_async=True).run_one_async(new_task, _is_light(source, options))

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
        """Like `generate_batch`, without blocking the event loop."""
        inputs = partial(self._tasks.text_tasks, sources, options)
        return await Call(self._scheduler, is_async=True).run_batch_async(inputs, return_exceptions)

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

        A source that fails raises in its turn. With `return_exceptions`, its error is yielded and decoding goes on.
        A source's `timeout` counts only its own share of the decoding, and not the time that it waits for its turn.
        """
        is_one_at_a_time = self.max_batch_size <= beams_for(self.manifest, self.defaults, options)
        read_ahead = 0 if is_one_at_a_time else _BATCHES_AHEAD * self.max_batch_size
        return Call(self._scheduler).run_in_order(
            self._tasks.text_tasks(sources, options), return_exceptions, read_ahead
        )

    def stream(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> Stream[Result, str]:
        """Yield the output's text piece by piece, as it is verified. The pieces join to `generate(...).text`."""
        return Stream(self._scheduler, partial(self._tasks.text_task, source, options)).start()

    def astream(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> AsyncStream[Result, str]:
        """Like `stream`, for `async for`. It tokenizes the source before it returns."""
        return AsyncStream(self._scheduler, partial(self._tasks.text_task, source, options)).start()

    def score(self, source: TextOrIds, target: TextOrIds, **options: Unpack[ScoreOptions]) -> Score:
        """Get the model's log-probability of each token of `target`, the end token included."""
        return Call(self._scheduler).run_one(partial(self._tasks.score_task, source, target, options))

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
        """Score each source with its target. The order and `return_exceptions` are as in `generate_batch`."""
        return Call(self._scheduler).run_batch(
            partial(self._tasks.score_tasks, sources, targets, options), return_exceptions
        )

    def transcribe(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> Transcript:
        """Transcribe one recording. Pass a path, a binary file, bytes, or float samples at 16 kHz."""
        return Call(self._scheduler).run_one(self._tasks.transcriber(options)(audio).read)

    @overload
    def transcribe_batch(
        self,
        recordings: Iterable[Audio],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[TranscribeOptions],
    ) -> list[Transcript]: ...

    @overload
    def transcribe_batch(
        self, recordings: Iterable[Audio], *, return_exceptions: bool, **options: Unpack[TranscribeOptions]
    ) -> list[Transcript | SpecDecError]: ...

    def transcribe_batch(
        self, recordings: Iterable[Audio], *, return_exceptions: bool = False, **options: Unpack[TranscribeOptions]
    ) -> list[Any]:
        """Transcribe several recordings together, and return their transcripts in order.

        Only a few recordings are open at once, so a bad one raises only when it is reached. With `return_exceptions`,
        a recording that fails has its error in the list, and the others are still transcribed.
        """
        return collect_outcomes(self.transcribe_batch_iter(recordings, **options), return_exceptions)

    def transcribe_batch_iter(
        self, recordings: Iterable[Audio], **options: Unpack[TranscribeOptions]
    ) -> Generator[TranscriptUpdate, None, None]:
        """Transcribe any number of recordings together in bounded memory, and yield news of each as it comes.

        A recording's last update has its transcript or its error. A short recording may finish before an earlier one.
        """
        return transcribe_together(self._scheduler, self._tasks.transcription_tasks(recordings, options))

    async def atranscribe(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> Transcript:
        """Like `transcribe`, without blocking the event loop. Cancelling the coroutine stops the work."""
        async with self.atranscribe_iter(audio, **options) as segments:
            return await segments.finish()

    def transcribe_iter(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> SegmentStream:
        """Yield a recording's segments as each window is finished. After the last, the stream has the `transcript`."""
        return SegmentStream(self._scheduler, self._tasks.transcriber(options, is_stream=True)(audio).read).start()

    def atranscribe_iter(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> AsyncSegmentStream:
        """Like `transcribe_iter`, for `async for`. The recording is read in a thread, when the stream is first used."""
        return AsyncSegmentStream(self._scheduler, partial(self._tasks.transcriber(options, is_stream=True), audio))

    def tokenize(self, source: TextOrIds, **options: Unpack[RequestOptions]) -> list[int]:
        """Get the ids that the encoder would read for an unsplit source, with the prefix and the special tokens."""
        return self._tasks.tokenize(source, options)

    def close(self) -> None:
        """Refuse new calls, finish those that were accepted, and free everything.

        A long stream that is still being read keeps the model in memory until it ends or is closed.
        """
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
    return isinstance(source, str | list) and sum(map(length_hint, (source, *options.values()))) <= _LIGHT_SIZE
