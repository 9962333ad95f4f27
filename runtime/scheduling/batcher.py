"""Continuous batching: around each step, requests that are over leave the loop and waiting ones join it."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from time import monotonic, perf_counter

from specdec.engines.errors import DeviceError, OverloadedError, SpecDecError
from specdec.runtime.loop.request import Caller, Request, timeout_error
from specdec.runtime.loop.step import Loop
from specdec.runtime.scheduling.admission import Admission
from specdec.runtime.scheduling.fast_lane import FastLane
from specdec.runtime.scheduling.queue import RequestQueue
from specdec.runtime.scheduling.waiters import Waiters

log = logging.getLogger("specdec")

_FAILURES_IN_A_ROW = 3  # after which the back end counts as broken

# Source tokens that may be encoded before a step besides the first request's: enough to keep the device busy.
_CPU_TOKEN_BUDGET = 256
_GPU_TOKEN_BUDGET = 2048
_FILLING_TURNS = 4  # of encoding, which a call that is alone may have in a row


class Batcher:
    """Only the thread whose turn it is may step or close. To change anything else, hold the lock."""

    def __init__(self, loop: Loop, max_queue: int, lock: threading.RLock, waiters: Waiters) -> None:
        slots = loop.verifier.slots
        self.loop = loop
        self.on_cpu = slots.backend.device == "cpu"
        self.queue = RequestQueue()
        self.on_step: Callable[[int], object] | None = None
        self._admission = Admission(self.queue, len(slots), _CPU_TOKEN_BUDGET if self.on_cpu else _GPU_TOKEN_BUDGET)
        self._fast_lane = FastLane(loop)
        self._max_queue = max_queue
        self._lock = lock
        self._waiters = waiters
        self._joining: list[Request] = []  # being encoded: out of the queue, and not yet in the loop
        self._sole_caller: Caller | None = None  # until another submits a request
        self._next_deadline = math.inf
        self._failures = 0
        self._turns_without_a_step = 0
        self._in_a_step = False  # still true at the next step if Ctrl-C cut this one short

    @property
    def healthy(self) -> bool:
        return self._failures < _FAILURES_IN_A_ROW

    def serves_only(self, caller: Caller | None) -> bool:
        """Whether no other call has a request that is unfinished."""
        if caller is not None and caller is self._sole_caller:  # at once, since a lone request asks before every step
            return True
        with self._lock:
            is_sole = all(request.caller is caller or request.done for request in self._in_flight())
            is_sole = is_sole and not self.queue.has_other_than(caller)
            if is_sole:
                self._sole_caller = caller
            return is_sole

    def slots_in_use(self) -> int:
        return sum(request.slots_needed for request in set(self._in_flight()) if not request.done)

    def require_room(self) -> None:
        """Calls for which a slot is free do not count as waiting."""
        if len(self.queue) < self._max_queue:
            return
        self.queue.drop_finished()
        free_slots = len(self.loop.verifier.slots) - self.slots_in_use()
        if len(self.queue) >= self._max_queue + free_slots:
            raise OverloadedError(f"The queue is full, with {self._max_queue} waiting. Try again, or raise max_queue.")

    def add(self, caller: Caller, requests: Sequence[Request]) -> None:
        if caller is not self._sole_caller:
            self._sole_caller = None
        unfinished = [request for request in requests if not request.done]
        for request in unfinished:
            caller.source_tokens += request.source.encoded_length
            self._next_deadline = min(self._next_deadline, request.deadline)
        self.queue.add(caller, unfinished)
        caller.preparing = False

    def step(self, only_for: Caller | None = None) -> None:
        """With `only_for`, no other call's request joins."""
        if self._in_a_step:
            self._fail_those_in_flight("A step was interrupted.")
        self._in_a_step = True
        try:
            self._step(only_for)
        except Exception as error:
            foreseen = isinstance(error, SpecDecError)
            cause = str(error) if foreseen else f"A step failed: {error!r}"
            self._failures += 1
            self._fail_those_in_flight(cause)
            log.error("The requests in flight have failed. %s", cause, exc_info=None if foreseen else error)
        self._in_a_step = False
        self._waiters.wake()

    def step_in_background(self) -> None:
        """No caller is above this thread, so what is no Exception, such as SystemExit, goes to those in flight."""
        try:
            self.step()
        except BaseException as error:
            for request in self._in_flight():
                request.fail(error)
            self._waiters.wake()

    def close(self) -> None:
        """Fail whatever is unfinished, and free the back end."""
        with self._lock:
            for request in self._unfinished():
                request.fail(SpecDecError("The Decoder was closed mid-request."))
            self.queue.clear()
            self.loop.close()

    def _step(self, only_for: Caller | None) -> None:
        self._drop_those_that_are_over()
        if self.queue and (joined := self._admit(only_for)):
            self._drop_those_that_are_over()  # encoding takes a while
            self._turns_without_a_step += 1
            if self._turns_without_a_step < _FILLING_TURNS and self._is_filling_the_batch(joined[0].caller):
                return
        self._turns_without_a_step = 0
        if self.loop.requests:
            front_only = self._fast_lane.has_the_next_step()
            if self.on_step is not None:
                self.on_step(self.loop.front if front_only else len(self.loop.hypotheses))
            start = perf_counter()
            self.loop.step(front_only)
            seconds = perf_counter() - start
            self._admission.count_step(seconds)
            self._fast_lane.count_step(seconds, front_only)
            self._failures = 0

    def _admit(self, only_for: Caller | None) -> list[Request]:
        with self._lock:
            if only_for is not None and self.queue.has_other_than(only_for):
                return []
            joining, evicted = self._admission.admit(self.loop.requests)
            self._joining = joining
            for request in evicted:
                self.queue.put_back(request)
        self.loop.release(evicted)
        for request in evicted:
            request.restart()
        for request in joining:
            request.stats.queue_seconds = monotonic() - request.arrived
        if joining:
            start = perf_counter()
            self._fast_lane.join(joining)
            self._admission.count_encoding(perf_counter() - start)
            self._joining = []
        return joining

    def _is_filling_the_batch(self, caller: Caller) -> bool:
        """A call that is alone keeps nobody waiting, and its steps are cheapest once the batch is full."""
        with self._lock:
            has_more = bool(caller.waiting) and caller.waiting[0].slots_needed <= self.loop.free_slots
            return has_more and self.serves_only(caller)

    def _drop_those_that_are_over(self) -> None:
        if self._next_deadline <= monotonic():
            self._expire()
        self.loop.release_finished()

    def _expire(self) -> None:
        with self._lock:
            now = monotonic()
            next_deadline = math.inf
            for request in self._unfinished():
                if request.deadline <= now:
                    request.fail(timeout_error(request.timeout))
                else:
                    next_deadline = min(next_deadline, request.deadline)
            self._next_deadline = next_deadline
        self._waiters.wake()

    def _fail_those_in_flight(self, cause: str) -> None:
        """The caches may be half written, so no request in them can go on."""
        for request in self._in_flight():
            request.fail(DeviceError(cause))
        self.loop.abandon()
        self._joining = []

    def _in_flight(self) -> list[Request]:
        return self._joining + self.loop.requests

    def _unfinished(self) -> list[Request]:
        return [request for request in (*self._in_flight(), *self.queue) if not request.done]
