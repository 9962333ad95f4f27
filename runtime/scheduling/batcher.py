"""Continuous batching: around each step, requests that are over leave the loop and waiting ones join it."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from time import monotonic

from specdec.engines.errors import DeviceError, OverloadedError, RequestTimeoutError, SpecDecError
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.step import Loop
from specdec.runtime.scheduling.queue import RequestQueue
from specdec.runtime.scheduling.waiters import Waiters

log = logging.getLogger("specdec")

_FAILURES_IN_A_ROW = 3  # after which the back end counts as broken


class Batcher:
    """Only the thread whose turn it is may call `step` and `close`. For the rest, hold the lock."""

    def __init__(self, loop: Loop, max_queue: int, lock: threading.RLock, waiters: Waiters) -> None:
        self.loop = loop
        self.queue = RequestQueue()
        self.on_step: Callable[[int], object] | None = None
        self._max_queue = max_queue
        self._lock = lock
        self._waiters = waiters
        self._joining: list[Request] = []  # being encoded: out of the queue, and not yet in the loop
        self._next_deadline = math.inf
        self._failures = 0

    @property
    def healthy(self) -> bool:
        return self._failures < _FAILURES_IN_A_ROW

    @property
    def idle(self) -> bool:
        return not self.queue and not self.loop.requests

    def slots_in_use(self) -> int:
        return sum(request.slots_needed for request in {*self._joining, *self.loop.requests} if not request.done)

    def require_room(self) -> None:
        """Calls for which a slot is free do not count as waiting."""
        if len(self.queue) < self._max_queue:
            return
        self.queue.drop_cancelled()
        free_slots = len(self.loop.verifier.slots) - self.slots_in_use()
        if len(self.queue) >= self._max_queue + free_slots:
            raise OverloadedError(f"The queue is full, with {self._max_queue} waiting. Try again, or raise max_queue.")

    def add(self, call: object, requests: Sequence[Request]) -> None:
        self.queue.add(call, requests)
        self._next_deadline = min(self._next_deadline, *map(_deadline, requests))

    def step(self) -> None:
        try:
            if self._next_deadline <= monotonic():
                self._expire()
            self.loop.release_finished()
            if self.loop.free_slots and self.queue:
                self._admit()
            if self.loop.requests:
                if self.on_step is not None:
                    self.on_step(len(self.loop.hypotheses))
                self.loop.step()
                self._failures = 0
        except BaseException as error:
            self._fail_those_in_flight(error)
            if not isinstance(error, Exception):  # such as Ctrl-C
                raise
        finally:
            self._waiters.wake()

    def close(self) -> None:
        """Fail whatever is unfinished, and free the back end."""
        with self._lock:
            for request in self._unfinished():
                request.fail(SpecDecError("The Decoder was closed mid-request."))
            self.queue.clear()
            self._waiters.wake()
            self.loop.close()

    def _admit(self) -> None:
        with self._lock:
            self._joining = self.queue.take(self.loop.free_slots)
        for request in self._joining:
            request.stats.queue_seconds = monotonic() - request.arrived
        if self._joining:
            self.loop.join(self._joining)
            self._joining = []

    def _expire(self) -> None:
        with self._lock:
            now = monotonic()
            self._next_deadline = math.inf
            for request in self._unfinished():
                if _deadline(request) <= now:
                    request.fail(RequestTimeoutError(f"The request passed its timeout of {request.timeout} s."))
                else:
                    self._next_deadline = min(self._next_deadline, _deadline(request))
        self._waiters.wake()

    def _fail_those_in_flight(self, error: BaseException) -> None:
        """The caches may be half written, so no request in them can go on."""
        foreseen = isinstance(error, SpecDecError)
        cause = str(error) if foreseen else f"A step failed: {error!r}"
        for request in (*self.loop.requests, *self._joining):
            request.fail(DeviceError(cause))
        self.loop.abandon()
        self._joining = []
        if isinstance(error, Exception):
            self._failures += 1
            log.error("The requests in flight have failed. %s", cause, exc_info=None if foreseen else error)

    def _unfinished(self) -> list[Request]:
        return [request for request in (*self.loop.requests, *self.queue) if not request.done]


def _deadline(request: Request) -> float:
    return request.arrived + (request.timeout or math.inf)
