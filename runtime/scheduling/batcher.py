"""Continuous batching: before each step, finished requests leave the batch and waiting ones join it."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from time import monotonic, perf_counter

from specdec.engines.errors import BundleError, DeviceError, OverloadedError, SpecDecError
from specdec.runtime.loop.request import Caller, Request, timeout_error
from specdec.runtime.scheduling.admission import Admission, RequestQueue
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.scheduling.threads import Waiters

log = logging.getLogger("specdec")

_MAX_FAILURES = 3  # failed steps in a row, after which the back end counts as broken

# The most source tokens to encode before a step, not counting the first request's. This many keep the device busy.
_CPU_TOKEN_BUDGET = 256
_GPU_TOKEN_BUDGET = 2048
_MAX_ENCODINGS_IN_A_ROW = 4  # while a single call fills the batch, encode this many times before a step

_SHORT_CALL = 128  # a call with at most this many source tokens joins the fast lane
_FAST_LANE_GAIN = 8  # the fast lane steps alone only if that is this many times faster than a step of the whole batch


class Batcher:
    """Runs the queue and the batch.

    Only the thread that has the turn (see threads.py) may call `step` or `close`. Hold the lock for any other change.
    """

    def __init__(self, batch: Batch, max_queue: int, lock: threading.RLock, waiters: Waiters) -> None:
        slots = batch.verifier.slots
        self.batch = batch
        self.on_gpu = slots.backend.is_gpu  # an emulated GPU is scheduled like a real one
        self.queue = RequestQueue()
        self.on_step: Callable[[int], object] | None = None
        further_windows = (slots.limits.encoder_windows - 1) * slots.limits.source_length
        token_budget = max(_GPU_TOKEN_BUDGET, further_windows) if self.on_gpu else _CPU_TOKEN_BUDGET
        self._admission = Admission(self.queue, len(slots), token_budget)
        self._max_queue = max_queue
        self._lock = lock
        self._waiters = waiters
        self._joining: list[Request] = []  # being encoded: out of the queue, and not yet in the batch
        self._sole_caller: Caller | None = None  # the only call with unfinished requests, if that is known
        self._next_deadline = math.inf
        self._failures = 0
        self._has_lost_weights = False  # their file was written over, which only a new Decoder can mend
        self._encodings_in_a_row = 0
        self._whole_step_seconds = 0.0  # of the latest step of the whole batch
        self._fast_lane_seconds = 0.0  # of the fast lane's steps since then
        self._in_a_step = False  # still true at the next step if Ctrl-C cut this one short

    @property
    def healthy(self) -> bool:
        return self._failures < _MAX_FAILURES and not self._has_lost_weights

    def serves_only(self, caller: Caller | None) -> bool:
        """Check that no other call has an unfinished request."""
        if caller is not None and caller is self._sole_caller:  # a single call asks this before every step
            return True
        with self._lock:
            is_sole = all(request.caller is caller or request.is_done() for request in self._in_flight())
            is_sole = is_sole and not self.queue.has_other_than(caller)
            if is_sole:
                self._sole_caller = caller
            return is_sole

    def has_background_work(self) -> bool:
        with self._lock:
            is_running = any(request.caller.in_background and not request.is_done() for request in self._in_flight())
            return is_running or any(caller.in_background for caller in self.queue.waiting_callers())

    def slots_in_use(self) -> int:
        return sum(request.slots_needed for request in set(self._in_flight()) if not request.is_done())

    def require_room(self) -> None:
        """Raise OverloadedError if the queue is full. Calls for which a slot is free do not count as waiting."""
        if len(self.queue) < self._max_queue:
            return
        self.queue.drop_finished()
        free_slots = len(self.batch.verifier.slots) - self.slots_in_use()
        if len(self.queue) >= self._max_queue + free_slots:
            raise OverloadedError(f"The queue is full, with {self._max_queue} waiting. Try again, or raise max_queue.")

    def add(self, caller: Caller, requests: Sequence[Request]) -> None:
        if caller is not self._sole_caller:
            self._sole_caller = None
        unfinished = [request for request in requests if not request.is_done()]
        for request in unfinished:
            request.caller = caller
            caller.source_tokens += request.source.encoded_length
            self._next_deadline = min(self._next_deadline, request.deadline)
        self.queue.add(caller, unfinished)
        caller.preparing = False

    def step(self, only_for: Caller | None = None) -> None:
        """Admit requests and run one step. With `only_for`, no other call's request is admitted."""
        if self._in_a_step:
            self._fail_in_flight("A step was interrupted.")
        self._in_a_step = True
        try:
            self._step(only_for)
        except Exception as error:
            is_ours = isinstance(error, SpecDecError)
            cause = str(error) if is_ours else f"A step failed: {error!r}"
            self._failures += 1
            self._has_lost_weights |= isinstance(error, BundleError)
            self._fail_in_flight(cause)
            log.error("The requests in flight have failed. %s", cause, exc_info=None if is_ours else error)
        self._in_a_step = False
        self._waiters.wake()

    def step_in_background(self) -> None:
        """Step on a thread that has no caller to raise to. Even SystemExit goes to the requests in flight."""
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
            self.batch.close()

    def _step(self, only_for: Caller | None) -> None:
        batch = self.batch
        self._release_finished()
        if self.queue and (joined := self._admit(only_for)):
            self._release_finished()  # a deadline may have passed during the encoding
            self._encodings_in_a_row += 1
            if self._encodings_in_a_row < _MAX_ENCODINGS_IN_A_ROW and self._is_filling_the_batch(joined[0].caller):
                return
        self._encodings_in_a_row = 0
        if not batch.requests:
            return
        is_fast_lane = self._is_fast_lanes_turn()
        if self.on_step is not None:
            self.on_step(batch.fast_slots if is_fast_lane else len(batch.hypotheses))
        stepping = batch.fast_requests() if is_fast_lane else batch.requests.copy()
        start = perf_counter()
        if is_fast_lane:
            batch.step_fast_lane()
            seconds = perf_counter() - start
            self._fast_lane_seconds += seconds
        else:
            batch.step()
            seconds = self._whole_step_seconds = perf_counter() - start
            self._fast_lane_seconds = 0.0
        self._admission.count_step(seconds)
        _share_time(stepping, seconds)
        self._failures = 0

    def _admit(self, only_for: Caller | None) -> list[Request]:
        with self._lock:
            if only_for is not None and self.queue.has_other_than(only_for):
                return []
            joining, evicted = self._admission.admit(self.batch.requests)
            self._joining = joining
            for request in evicted:
                self.queue.put_back(request)
        self.batch.release(evicted)
        for request in evicted:
            request.restart()
        for request in joining:
            request.stats.queue_seconds = monotonic() - request.arrived
        if joining:
            start = perf_counter()
            if short := [request for request in joining if self._belongs_in_fast_lane(request)]:
                self.batch.join_fast_lane(short)
            if others := [request for request in joining if request not in short]:
                self.batch.join(others)
            seconds = perf_counter() - start
            self._admission.count_encoding(seconds)
            _share_time(joining, seconds)
            self._joining = []
        return joining

    def _belongs_in_fast_lane(self, request: Request) -> bool:
        """On a CPU every row adds to a step's time, so long requests would raise a short one's latency at every token.

        Short requests therefore take the first slots, and can step alone. On a GPU more rows cost little.
        """
        return not self.on_gpu and request.slots_needed == 1 and request.caller.size <= _SHORT_CALL

    def _is_fast_lanes_turn(self) -> bool:
        """Give the fast lane up to half the time, while the whole batch's steps are far slower than its own."""
        batch = self.batch
        if not 0 < batch.fast_slots < len(batch.hypotheses) or self._fast_lane_seconds >= self._whole_step_seconds:
            return False
        return self._whole_step_seconds > _FAST_LANE_GAIN * batch.planner.costs.seconds(batch.fast_slots, 1)

    def _is_filling_the_batch(self, caller: Caller) -> bool:
        """Check whether the only active call has more requests that fit. Filling the batch first raises throughput."""
        with self._lock:
            has_more = bool(caller.waiting) and caller.waiting[0].slots_needed <= self.batch.free_slots
            return has_more and self.serves_only(caller)

    def _release_finished(self) -> None:
        if self._next_deadline <= monotonic():
            self._fail_overdue()
        self.batch.release_finished()

    def _fail_overdue(self) -> None:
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

    def _fail_in_flight(self, cause: str) -> None:
        """Fail every request that has a slot, since the caches may be half written."""
        for request in self._in_flight():
            request.fail(DeviceError(cause))
        self.batch.abandon()
        self._joining = []

    def _in_flight(self) -> list[Request]:
        return self._joining + self.batch.requests

    def _unfinished(self) -> list[Request]:
        return [request for request in (*self._in_flight(), *self.queue) if not request.is_done()]


def _share_time(requests: Sequence[Request], seconds: float) -> None:
    """Divide a pass's time among its requests, and fail those whose input has used up its timeout."""
    for request in requests:
        if request.decoding_time is not None and request.timeout is not None:
            request.decoding_time.seconds += seconds / len(requests)
            if request.decoding_time.seconds >= request.timeout:
                request.fail(timeout_error(request.timeout))
