"""The ways to see a call's tasks through the scheduler: all at once, from a coroutine, in order, or as a stream.

Each takes its place in the queue before it makes any task, and cancels what is unfinished however it ends.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from time import monotonic
from typing import TypeVar

from specdec.engines.errors import InputError, SpecDecError
from specdec.runtime.loop.request import Caller, Request, timeout_error
from specdec.runtime.result import Result
from specdec.runtime.scheduling.scheduler import Scheduler
from specdec.runtime.streams import AsyncStream, Stream
from specdec.runtime.tasks import Task

# `in_order` reads this many batches ahead, so that slots stay busy while one long output holds up the order.
_BATCHES_AHEAD = 4

AnyStream = TypeVar("AnyStream", Stream, AsyncStream)
NewTasks = Callable[[], Iterator[Task]]
Attempt = Task | InputError  # a source's task, or why it has none
Outcome = Result | SpecDecError


class Calls:
    def __init__(self, scheduler: Scheduler, finish: Callable[[Task], Result], slots: int) -> None:
        self._scheduler = scheduler
        self._finish = finish
        self._ahead = 0 if slots == 1 else _BATCHES_AHEAD * slots  # requests

    def one(self, new_tasks: NewTasks) -> Result:
        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            task = self._submit_one(caller, next(new_tasks()))
            self._wait_for(task, caller)
            return self._finish(task)
        finally:
            caller.has_left = True

    def batch(self, new_tasks: NewTasks, return_exceptions: bool) -> list[Outcome]:
        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            attempts = _prepare(new_tasks, caller, return_exceptions)
            self._submit(caller, attempts)
            outcomes = []
            for attempt in attempts:
                self._wait_for(attempt, caller)
                outcomes.append(self._outcome(attempt, return_exceptions))
            return outcomes
        finally:
            caller.has_left = True

    async def one_async(self, new_tasks: NewTasks, is_light: bool) -> Result:
        """Unless it `is_light`, the task is made and finished in a thread."""
        from asyncio import to_thread  # 7 MB that callers without coroutines need not load

        def new_task() -> Task:
            return next(new_tasks())

        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            task = self._submit_one(caller, new_task() if is_light else await to_thread(new_task))
            self._run_in_background(task)
            await self._until_done(task)
            return self._finish(task) if is_light else await to_thread(self._finish, task)
        finally:
            caller.has_left = True

    async def batch_async(self, new_tasks: NewTasks, return_exceptions: bool) -> list[Outcome]:
        from asyncio import sleep, to_thread

        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            attempts = await to_thread(_prepare, new_tasks, caller, return_exceptions)
            self._submit(caller, attempts)
            for attempt in attempts:
                self._run_in_background(attempt)
            outcomes = []
            for attempt in attempts:
                await self._until_done(attempt)
                await sleep(0)  # many may be done already, and each takes a while to turn into text
                outcomes.append(self._outcome(attempt, return_exceptions))
            return outcomes
        finally:
            caller.has_left = True

    def stream(self, kind: type[AnyStream], new_tasks: NewTasks) -> AnyStream:
        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            task = self._submit_one(caller, next(new_tasks()))
            if kind is AsyncStream:
                self._run_in_background(task)
            return kind(self._scheduler, caller, task, self._finish)
        except BaseException:
            caller.has_left = True
            raise

    def in_order(self, tasks: Iterator[Task], return_exceptions: bool) -> Generator[Outcome, None, None]:
        attempts = _attempts(tasks, return_exceptions)
        started: deque[Attempt] = deque()
        weight = 0  # of those
        caller = Caller()
        try:
            self._scheduler.reserve(caller)
            while True:
                while not started or weight - _weight(started[0]) < self._ahead:
                    if (attempt := next(attempts, None)) is None:
                        break
                    self._submit(caller, [attempt])
                    started.append(attempt)
                    weight += _weight(attempt)
                if not started:
                    return
                attempt = started.popleft()
                weight -= _weight(attempt)
                self._wait_for(attempt, caller)
                yield self._outcome(attempt, return_exceptions)
        finally:
            caller.has_left = True

    def _submit_one(self, caller: Caller, task: Task) -> Task:
        for request in task.requests:
            request.arrived = caller.arrived
        self._submit(caller, [task])
        return task

    def _submit(self, caller: Caller, attempts: list[Attempt]) -> None:
        requests = [request for attempt in attempts for request in _requests(attempt)]
        for request in requests:
            request.caller = caller
        self._scheduler.submit(caller, requests)

    def _run_in_background(self, attempt: Attempt) -> None:
        for request in _requests(attempt):
            self._scheduler.run_in_background(request)

    def _wait_for(self, attempt: Attempt, caller: Caller) -> None:
        for request in _requests(attempt):
            self._scheduler.run_until(partial(_is_done, request), caller)
            if request.error is not None:
                return

    async def _until_done(self, attempt: Attempt) -> None:
        for request in _requests(attempt):
            await self._scheduler.until(partial(_is_done, request))
            if request.error is not None:
                return

    def _outcome(self, attempt: Attempt, return_exceptions: bool) -> Outcome:
        try:
            if isinstance(attempt, InputError):
                raise attempt
            return self._finish(attempt)
        except SpecDecError as error:
            if not return_exceptions:
                raise
            return error.with_traceback(None)  # which would keep all the call's requests alive


def _attempts(tasks: Iterator[Task], go_on: bool) -> Iterator[Attempt]:
    """Unless it is to `go_on`, an error is the last."""
    while True:
        try:
            yield next(tasks)
        except StopIteration:
            return
        except InputError as error:
            yield error
            if not go_on:
                return


def _prepare(new_tasks: NewTasks, caller: Caller, return_exceptions: bool) -> list[Attempt]:
    attempts: list[Attempt] = []
    for attempt in _attempts(new_tasks(), return_exceptions):
        if isinstance(attempt, InputError) and not return_exceptions:
            raise InputError(f"Source {len(attempts)}: {attempt}")
        if caller.has_left:  # a coroutine, which was cancelled while this thread worked for it
            break
        attempts.append(attempt)
        for request in _requests(attempt):
            request.arrived = caller.arrived
            if request.deadline <= monotonic() and not return_exceptions:
                raise timeout_error(request.timeout)
    return attempts


def _requests(attempt: Attempt) -> list[Request]:
    return attempt.requests if isinstance(attempt, Task) else []


def _weight(attempt: Attempt) -> int:
    return len(_requests(attempt)) or 1


def _is_done(request: Request) -> bool:
    return request.done
