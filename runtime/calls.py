"""Run a call's tasks through the scheduler: from a thread or a coroutine. streams.py reads a call piece by piece.

Text and speech use the same code. A call takes its place in the queue before it makes any task, and it cancels its
unfinished requests however it ends. It hands out requests a batch at a time, whenever fewer than a batch are waiting,
so its memory follows the work in progress.

A task `has_more` until it has made its last request, and the call keeps such tasks in `_continuing`. A call
`holds_back` if it could make more requests now, but the queue has enough. It then wakes when the queue runs low.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from time import monotonic
from typing import Any, Protocol, TypeVar

from specdec.engines.errors import InputError, RequestTimeoutError, SpecDecError
from specdec.runtime.loop.request import Caller, DecodingTime, Request, timeout_error
from specdec.runtime.scheduling.scheduler import Scheduler
from specdec.runtime.scheduling.threads import Ready

R = TypeVar("R", covariant=True)  # a task's result
P = TypeVar("P", covariant=True)  # a piece of it, in a stream


class Task(Protocol[R]):
    """The work for one input. It hands out requests, and makes a result of their outputs.

    A text in one piece has all its requests at once. A split text has a request for each sentence, and a recording
    has one for each window. They make their requests a few at a time.
    """

    started: float  # when its timeout began, by `time.monotonic`

    @property
    def requests(self) -> list[Request]:
        """The requests that it is working on."""

    @property
    def has_more(self) -> bool:
        """Whether `next_requests` must be called again."""

    def more_requests_check(self) -> Ready:
        """Get a check for whether the work in progress has moved on, so that `next_requests` must be called."""

    def next_requests(self, room: int) -> list[Request]:
        """Get the requests that can start now. Each is returned only once.

        `room` is how many requests the call wants. A task may exceed it to go on with work that it has begun.
        """

    def result(self) -> R:
        """Make the result once no request is left, or raise the error of one that failed."""

    def close(self) -> None:
        """Free what it holds besides its requests."""


class StreamedTask(Task[R], Protocol[R, P]):
    def ready_check(self) -> Ready:
        """Get a check for whether `new_pieces` may have something to return."""

    def new_pieces(self) -> tuple[Sequence[P], R | None]:
        """Get the output that is new since the last call, and after the last piece the result too."""


NewTask = Callable[[], Task[R]]  # makes one input's task, and raises InputError for a bad input
Inputs = Iterator[NewTask[R]]  # a call's inputs, read lazily
Prepared = Task[R] | SpecDecError  # an input's task, or the reason why it has none


class Call:
    """One call of a Decoder's method. Use it once.

    Each `finally` first sets `cancelled` directly. Ctrl-C can interrupt a method call, but not an assignment.
    """

    def __init__(self, scheduler: Scheduler, is_async: bool = False) -> None:
        """With `is_async`, the background thread runs the steps, and so the caller may do other work meanwhile."""
        self.scheduler = scheduler
        self.caller = Caller(in_background=is_async)
        self._unstarted: Iterator[Prepared[Any]] | None = None  # None once there are no more
        self._started: deque[Prepared[Any]] = deque()  # in input order, until their results are taken
        self._read_ahead = math.inf  # the most tasks to start after the first in `_started`
        self._continuing: dict[Task[Any], DecodingTime] = {}  # the started tasks that have more, in order
        self._is_iterator = False

    def run_one(self, new_task: NewTask[R]) -> R:
        try:
            self._reserve()
            task = self._start(new_task())
            self._wait_for(task)
            return task.result()
        finally:
            self.caller.cancelled = True
            self.close()

    async def run_one_async(self, new_task: NewTask[R], is_light: bool) -> R:
        """Like `run_one`. Tokenizing and detokenizing run in a thread, unless `is_light` says the input is small."""
        from asyncio import to_thread  # 7 MB that callers without coroutines need not load

        try:
            self._reserve()
            task = self._start(new_task() if is_light else await to_thread(new_task))
            for ready in self._waits(task):
                await self.scheduler.until(ready)
            return task.result() if is_light else await to_thread(task.result)
        finally:
            self.caller.cancelled = True
            self.close()

    def run_batch(self, inputs: Callable[[], Inputs[R]], return_exceptions: bool) -> list[R | SpecDecError]:
        """Make every task, so that all inputs are checked, and then decode them."""
        try:
            self._reserve()
            outcomes = []
            for task in self._in_order(self._prepare_all(inputs, return_exceptions)):
                self._wait_for(task)
                outcomes.append(_outcome(task, return_exceptions))
            return outcomes
        finally:
            self.caller.cancelled = True
            self.close()

    async def run_batch_async(self, inputs: Callable[[], Inputs[R]], return_exceptions: bool) -> list[R | SpecDecError]:
        from asyncio import sleep, to_thread

        try:
            self._reserve()
            outcomes = []
            for task in self._in_order(await to_thread(self._prepare_all, inputs, return_exceptions)):
                for ready in self._waits(task):
                    await self.scheduler.until(ready)
                await sleep(0)  # let other coroutines run: many tasks may be done, and each takes time to detokenize
                outcomes.append(_outcome(task, return_exceptions))
            return outcomes
        finally:
            self.caller.cancelled = True
            self.close()

    def run_in_order(
        self, inputs: Inputs[R], return_exceptions: bool, read_ahead: int
    ) -> Generator[R | SpecDecError, None, None]:
        """Yield results in input order, in bounded memory. Start up to `read_ahead` later inputs early.

        An input's timeout counts only its own decoding, since it is not at fault for having been read early.
        """
        self._read_ahead = read_ahead
        self._is_iterator = True
        try:
            self.scheduler.reserve(self.caller)
            for task in self._in_order(_prepare(inputs, return_exceptions)):
                self._wait_for(task)
                yield _outcome(task, return_exceptions)
        finally:
            self.caller.cancelled = True
            self.close()

    def submit(self, tasks: Sequence[Task[Any]]) -> None:
        """Put the tasks' next requests in the queue. If there is room after that, start further tasks."""
        room = self.scheduler.slots if self._is_running_low() else 0
        requests: list[Request] = []
        for task in tasks:
            requests += self._requests_of(task, room - len(requests))
        while self._unstarted and (not self._started or (len(requests) < room and self._may_read_ahead())):
            if (new := next(self._unstarted, None)) is None:
                self._unstarted = None
                break
            self._started.append(new)
            if not isinstance(new, SpecDecError):
                requests += self._requests_of(new, room - len(requests))
        self.caller.holds_back = bool(self._continuing or self._unstarted) and len(requests) >= room
        # An iterator may never end, so a Decoder that is closed takes no further input of it.
        has_more = bool(self._continuing or (self._unstarted and not self._is_iterator))
        self.scheduler.submit(self.caller, requests, has_more)

    def needs_requests(self) -> bool:
        """Check whether the queue now has room for requests that the call has held back."""
        return self.caller.holds_back and self._is_running_low()

    def or_needs_requests(self, ready: Ready) -> Ready:
        """Make a wait end early if the queue runs low, so that the call can fill it again."""
        return (lambda: ready() or self.needs_requests()) if self.caller.holds_back else ready

    def close(self) -> None:
        for task in list(self._continuing):
            task.close()
        self.scheduler.release(self.caller)

    def _reserve(self) -> None:
        """Take a place in the queue, for a call that runs to its end without a reader. Closing waits for such calls."""
        self.caller.thread = threading.get_ident()
        if self.caller.in_background:
            from asyncio import get_running_loop

            self.caller.is_running = get_running_loop().is_running
        else:
            self.caller.is_running = lambda: True
        self.scheduler.reserve(self.caller)

    def _start(self, task: Task[R]) -> Task[R]:
        """Submit the call's only task. Its timeout includes the time that making it took."""
        task.started = self.caller.arrived
        self.submit([task])
        return task

    def _in_order(self, tasks: Iterator[Prepared[R]]) -> Iterator[Prepared[R]]:
        """Start the tasks as there is room, and yield each in turn. Asking for the next one forgets the last."""
        self._unstarted = tasks
        while True:
            if not self._started or self._is_running_low():
                self.submit(list(self._continuing))
            if not self._started:
                return
            yield self._started[0]
            self._started.popleft()

    def _is_running_low(self) -> bool:
        return len(self.caller.waiting) < self.scheduler.slots

    def _may_read_ahead(self) -> bool:
        return len(self._started) <= self._read_ahead and (self.scheduler.is_open or not self._is_iterator)

    def _requests_of(self, task: Task[Any], room: int) -> list[Request]:
        """Get a task's next requests, and start their timeouts."""
        requests = task.next_requests(room)
        decoding_time = self._continuing.get(task) or DecodingTime()
        for request in requests:
            if not task.has_more:  # a later window or sentence starts to wait only when it is made
                request.arrived = task.started
            if request.timeout is not None and self._is_iterator:
                request.decoding_time = decoding_time
            elif request.timeout is not None:
                request.deadline = task.started + request.timeout
        if task.has_more:
            self._continuing[task] = decoding_time
        else:
            self._continuing.pop(task, None)
        return requests

    def _prepare_all(self, inputs: Callable[[], Inputs[R]], return_exceptions: bool) -> Iterator[Prepared[R]]:
        """Make every task now. The iterator that is returned keeps no task that it has given out."""
        tasks: deque[Prepared[R]] = deque()
        for task in _prepare(inputs(), return_exceptions, "Source"):
            if self.caller.cancelled:  # a coroutine was cancelled while this thread worked for it
                break
            tasks.append(task)
            if isinstance(task, SpecDecError):
                if not return_exceptions:
                    raise task
                continue
            task.started = self.caller.arrived
            for request in task.requests:
                if request.timeout and task.started + request.timeout <= monotonic() and not return_exceptions:
                    raise timeout_error(request.timeout)
        return (tasks.popleft() for _ in range(len(tasks)))

    def _wait_for(self, task: Prepared[Any]) -> None:
        for ready in self._waits(task):
            self.scheduler.run_until(ready, self.caller)

    def _waits(self, task: Prepared[Any]) -> Iterator[Ready]:
        """Yield the conditions to wait for, one after another, until the task has finished or failed."""
        if isinstance(task, SpecDecError):
            return
        while task.has_more:
            yield self.or_needs_requests(task.more_requests_check())
            self.submit(list(self._continuing))
        for request in task.requests:
            while not request.is_done():
                yield self.or_needs_requests(request.is_done)
                if self.needs_requests():
                    self.submit(list(self._continuing))
            if request.error is not None:
                return


def _prepare(inputs: Inputs[R], skip_errors: bool, name: str | None = None) -> Iterator[Prepared[R]]:
    """Yield each input's task or its error. Stop after the first error unless `skip_errors` is set.

    With `name`, that last error starts with the name and the input's index, as in "Source 3".
    """
    index = 0
    while True:
        try:  # reading the next input may fail too, as a file's lines can
            if (new_task := next(inputs, None)) is None:
                return
            yield new_task()
        except (InputError, RequestTimeoutError) as error:  # a recording's timeout may pass while it is read
            if not skip_errors:
                yield error.prefixed(f"{name} {index}") if name else error
                return
            yield error
        index += 1


def _outcome(task: Prepared[R], return_exceptions: bool) -> R | SpecDecError:
    try:
        if isinstance(task, SpecDecError):
            raise task
        return task.result()
    except SpecDecError as error:
        if not return_exceptions:
            raise
        return error.with_traceback(None)  # a traceback would keep all the call's requests alive
