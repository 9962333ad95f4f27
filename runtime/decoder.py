"""The Decoder: a bundle, loaded and ready for requests."""

import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from operator import length_hint
from time import monotonic
from types import TracebackType
from typing import Any, Literal, NoReturn, Self, TypeVar, overload

from specdec.engines.backends.choice import first_working
from specdec.engines.bundle import Bundle
from specdec.engines.errors import InputError, NotPicklableError, SpecDecError
from specdec.runtime.assembly import open_loop
from specdec.runtime.loop.request import Caller, Request, timeout_error
from specdec.runtime.manifest_checks import check_tokenizer, checked_defaults, with_end_token
from specdec.runtime.request_maker import RequestMaker, result_of
from specdec.runtime.resolve import resolve_options
from specdec.runtime.result import Result
from specdec.runtime.scheduling.scheduler import Scheduler, Status
from specdec.runtime.streams import AsyncStream, Stream
from specdec.runtime.text.sources import TextOrIds, starts_with_prefix
from specdec.runtime.text.tokenized import Sources, each_source
from specdec.runtime.text.tokenizer import Tokenizer

log = logging.getLogger("specdec")

# generate_iter reads this many batches ahead, so that slots stay busy while one long output holds up the order.
_BATCHES_AHEAD = 4
# Characters or ids, in a source or an option. Up to here preparing a request is quicker than handing it to a thread.
_LIGHT = 1024

AnyStream = TypeVar("AnyStream", Stream, AsyncStream)


class Decoder:
    """Decodes with a bundle that `specdec-export` wrote. docs/python.md lists the request options.

    `threads` defaults to the cores that the process may use. `max_batch_size` caps how many requests decode
    together, and so the memory for caches; `max_queue` caps how many calls may wait for a place among them.
    On a GPU, `warm_up` spends up to a minute now so that no request waits for a new shape of step.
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
    ) -> None:
        if type(max_queue) is not int or max_queue < 0:
            raise InputError(f"Bad option max_queue={max_queue!r}. Expected a whole number from 0.")
        opened = with_end_token(Bundle.open(bundle))
        self.manifest = opened.manifest
        defaults = checked_defaults(opened)
        put_to_work = partial(open_loop, opened, warm_up=warm_up)
        self._loop = first_working(opened, device, backend, threads, max_batch_size, put_to_work)
        running = self._loop.verifier.slots.backend
        self.device = running.device
        self.backend = running.name
        self.max_batch_size = running.slots
        try:
            self.tokenizer = Tokenizer.of(opened)  # after the graphs, whose loading is the peak in memory
            check_tokenizer(opened, self.tokenizer, defaults)
        except BaseException:
            self._loop.close()
            raise
        self._scheduler = Scheduler(self._loop, max_queue)
        self._default_maker = RequestMaker(self.manifest, self.tokenizer, defaults)
        self._warned: set[str] = set()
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

    def generate(self, source: TextOrIds, **options: Any) -> Result:
        """Decode one text, or one source's token ids."""
        return self._decode([source], options, numbered=False)[0]

    def generate_batch(self, sources: Sources, **options: Any) -> list[Result]:
        """Decode many, and return the results in the order given. Every source is checked before any is decoded."""
        return self._decode(sources, options, numbered=True)

    async def agenerate(self, source: TextOrIds, **options: Any) -> Result:
        """`generate`, without blocking the event loop. Cancelling the task frees the slot."""
        return (await self._adecode([source], options, numbered=False))[0]

    async def agenerate_batch(self, sources: Sources, **options: Any) -> list[Result]:
        return await self._adecode(sources, options, numbered=True)

    @overload
    def generate_iter(
        self, sources: Sources, *, return_exceptions: Literal[False] = False, **options: Any
    ) -> Generator[Result, None, None]: ...

    @overload
    def generate_iter(
        self, sources: Sources, *, return_exceptions: bool, **options: Any
    ) -> Generator[Result | SpecDecError, None, None]: ...

    def generate_iter(
        self, sources: Sources, *, return_exceptions: bool = False, **options: Any
    ) -> Generator[Result | SpecDecError, None, None]:
        """Decode any number of sources in bounded memory, and yield the results in order.

        A source that fails raises in its turn. With `return_exceptions` its error is yielded, and the rest go on.
        """
        return self._in_order(iter(each_source(sources)), self._maker(options), return_exceptions)

    def stream(self, source: TextOrIds, **options: Any) -> Stream:
        """Verified text as it comes. The pieces join to `generate(...).text`."""
        return self._stream(Stream, source, options)

    def astream(self, source: TextOrIds, **options: Any) -> AsyncStream:
        """`stream`, for `async for`. It tokenizes the source before it returns."""
        return self._stream(AsyncStream, source, options)

    def tokenize(self, source: TextOrIds, **options: Any) -> list[int]:
        """The ids that the encoder would read for a source, prefix and special tokens included."""
        return list(self._maker(options).read(source).source.inputs)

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

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def _maker(self, given: dict[str, Any]) -> RequestMaker:
        if not given:
            return self._default_maker
        options = resolve_options(self.manifest, given)
        if options.num_beams > self.max_batch_size:
            raise InputError(
                f"num_beams={options.num_beams} needs a slot for each, and this Decoder has {self.max_batch_size}. "
                "Lower it, or raise max_batch_size."
            )
        if options.num_beams > 1:
            self._warn_once("Beam search runs without speculation, so it is slower than greedy decoding.")
        return RequestMaker(self.manifest, self.tokenizer, options)

    def _request(self, source: TextOrIds, maker: RequestMaker, caller: Caller) -> Request:
        request = maker.request(source)
        request.caller = caller
        if starts_with_prefix(source, maker.options.prefix):
            self._warn_once(
                "A text already starts with the prefix, so the model reads it twice. "
                'Leave it out of your texts, or pass prefix="" (--prefix "").'
            )
        return request

    def _prepare(self, sources: Sources, options: dict[str, Any], caller: Caller, numbered: bool) -> list[Request]:
        """Make a call's requests. If they are `numbered`, an error says which source it is about."""
        maker = self._maker(options)
        requests = []
        for index, source in enumerate(each_source(sources)):
            try:
                request = self._request(source, maker, caller)
            except InputError as error:
                raise (InputError(f"Source {index}: {error}") if numbered else error) from None
            request.arrived = caller.arrived
            requests.append(request)
            if caller.has_left:  # a coroutine, which was cancelled while this thread worked for it
                break
            if request.deadline <= monotonic():
                raise timeout_error(request.timeout)
        return requests

    def _decode(self, sources: Sources, options: dict[str, Any], numbered: bool) -> list[Result]:
        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            requests = self._prepare(sources, options, caller, numbered)
            self._scheduler.submit(caller, requests)
            return [self._wait_for(request) for request in requests]
        finally:
            caller.has_left = True

    async def _adecode(self, sources: Sources, options: dict[str, Any], numbered: bool) -> list[Result]:
        from asyncio import sleep, to_thread  # 7 MB that callers without coroutines need not load

        async def wait_for(request: Request) -> Result:
            await self._scheduler.until(lambda: request.done)
            if numbered:
                await sleep(0)  # many may be done already, and each takes a while to turn into text
            return self._result(request)

        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            prepare = partial(self._prepare, sources, options, caller, numbered)
            requests = prepare() if not numbered and _is_light(sources, options) else await to_thread(prepare)
            self._scheduler.submit(caller, requests)
            for request in requests:
                self._scheduler.run_in_background(request)
            return [await wait_for(request) for request in requests]
        finally:
            caller.has_left = True

    def _stream(self, kind: type[AnyStream], source: TextOrIds, options: dict[str, Any]) -> AnyStream:
        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            request = self._request(source, self._maker(options), caller)
            self._scheduler.submit(caller, [request])
            if kind is AsyncStream:
                self._scheduler.run_in_background(request)
            return kind(self._scheduler, request, self.tokenizer, self._result)
        except BaseException:
            caller.has_left = True
            raise

    def _in_order(
        self, sources: Iterator[TextOrIds], maker: RequestMaker, return_exceptions: bool
    ) -> Generator[Result | SpecDecError, None, None]:
        ahead = 1 if self.max_batch_size == 1 else _BATCHES_AHEAD * self.max_batch_size
        started: deque[Request | InputError] = deque()
        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            while True:
                while len(started) < ahead:
                    try:
                        request = self._request(next(sources), maker, caller)
                    except StopIteration:
                        break
                    except InputError as error:
                        started.append(error)
                        if not return_exceptions:
                            sources = iter(())
                    else:
                        self._scheduler.submit(caller, [request])
                        started.append(request)
                if not started:
                    return
                outcome = self._outcome(started.popleft())
                if isinstance(outcome, SpecDecError) and not return_exceptions:
                    raise outcome
                yield outcome
        finally:
            caller.has_left = True

    def _outcome(self, started: Request | InputError) -> Result | SpecDecError:
        try:
            return started if isinstance(started, InputError) else self._wait_for(started)
        except SpecDecError as error:
            return error

    def _wait_for(self, request: Request) -> Result:
        self._scheduler.run_until(lambda: request.done, request.caller)
        return self._result(request)

    def _result(self, request: Request) -> Result:
        return result_of(request, self.tokenizer)


def _is_light(sources: Sources, options: dict[str, Any]) -> bool:
    (source,) = sources
    return isinstance(source, str | list) and sum(map(length_hint, (source, *options.values()))) <= _LIGHT
