"""Share one batch among threads and coroutines, and decide which thread runs its steps.

Ctrl-C can stop the main thread anywhere, and a step that is cut short fails every request in it. So the main thread
runs steps only while the batch holds nothing but its own call. Otherwise the background thread runs them.
On a GPU the main thread never runs steps, since a driver's graphs and buffers must not be left half made.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from specdec.engines.errors import DeviceError, SpecDecError
from specdec.runtime.loop.request import Caller, Request
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.scheduling.batcher import Batcher
from specdec.runtime.scheduling.cores import SharedCores
from specdec.runtime.scheduling.process import delaying_exit, never_free_in_a_child
from specdec.runtime.scheduling.threads import BackgroundThread, Ready, Turn, Turns, Waiters


class Status(NamedTuple):
    """A Decoder's load and health.

    Attributes:
        active: The number of KV cache slots in use.
        queued: The number of calls that wait for a slot.
        healthy: False once the Decoder is closed, its last three steps have failed, or its weights were written over.
    """

    active: int
    queued: int
    healthy: bool


class Scheduler:
    def __init__(self, batch: Batch, max_queue: int, cores: SharedCores | None = None) -> None:
        self.slots = len(batch.verifier.slots)
        self._lock = threading.RLock()  # reentrant, because the garbage collector may cancel a request at any point
        self._waiters = Waiters(self._lock)
        self._turns = Turns(self._lock, self._waiters)
        self._batcher = Batcher(batch, max_queue, self._lock, self._waiters)
        self._background = BackgroundThread(self._step_in_background)
        self._main_goal: Ready | None = None  # what the main thread is waiting for, while it cannot run the steps
        self._cores = None if self._batcher.on_gpu else cores
        self._process = os.getpid()
        self._open_calls: weakref.WeakSet[Caller] = weakref.WeakSet()  # the calls that will submit more requests
        self._closing = False  # no more calls are accepted
        self._must_shut_down = False  # `close` could not free the back end, so the last turn or call does
        self._closed = False
        never_free_in_a_child(self)

    @property
    def status(self) -> Status:
        if self._forked:  # the lock may be held by a thread that this process lacks
            return Status(0, 0, healthy=False)
        with self._lock:
            healthy = self._batcher.healthy and not self._closing
            return Status(self._batcher.slots_in_use(), self._batcher.queue.live_calls(), healthy)

    @property
    def on_gpu(self) -> bool:
        return self._batcher.on_gpu

    def watch_steps(self, observer: Callable[[int], object] | None) -> None:
        self._batcher.on_step = observer

    @property
    def is_open(self) -> bool:
        return not self._closing

    def require_open(self) -> None:
        if self._closing:
            raise SpecDecError("This Decoder is closed. Open a new one.")

    def require_room(self) -> None:
        """Raise unless one more call may wait."""
        self._require_own_process()
        with self._lock:
            self.require_open()
            self._batcher.require_room()

    def reserve(self, caller: Caller) -> None:
        """Take a place in the queue, before the work of preparing requests."""
        self._require_own_process()
        with self._lock:
            self.require_room()
            self._batcher.queue.add(caller)

    def submit(self, caller: Caller, requests: Sequence[Request], has_more: bool) -> None:
        """Queue requests. A call that `has_more` may submit again, even if the Decoder is closed meanwhile."""
        self._require_own_process()
        with self._lock:
            if caller.preparing or (requests and caller not in self._open_calls):
                self.require_open()
            if requests or caller.preparing:  # add even an empty list, or the call would keep its place
                self._batcher.add(caller, requests)
            if has_more:
                self._open_calls.add(caller)
            else:
                self._open_calls.discard(caller)
        if requests and caller.in_background:
            self._background.wake()

    def release(self, caller: Caller) -> None:
        """Forget a call that has ended. If `close` has left the back end open for it, free that now."""
        if self._has_lost_threads:
            return
        with self._lock:
            self._open_calls.discard(caller)
        if self._must_shut_down and self._is_idle():
            self._shut_down(wait=False)

    def cancel(self, caller: Caller) -> None:
        """Stop work on a call that another thread may be waiting for. Its slots are free for the next step."""
        caller.cancelled = True
        if not self._has_lost_threads:
            self._waiters.wake()

    def run_until(self, ready: Ready, caller: Caller | None) -> None:
        """Run steps until `ready()` holds, or sleep while another thread runs them."""
        self._require_own_process()
        if ready():
            return
        if self._turns.is_mine:
            raise SpecDecError("A step's observer or a signal handler cannot wait for its Decoder. Use another thread.")
        if threading.current_thread() is not threading.main_thread():
            self._step_until(ready, self._batcher.step)
            return
        if caller is not None and not self._batcher.on_gpu:
            own_step = partial(self._batcher.step, caller)
            self._step_until(lambda: ready() or not self._batcher.serves_only(caller), own_step)
        if not ready():
            outer_goal = self._main_goal  # a signal handler may have interrupted another wait
            try:
                self._main_goal = goal = _latched(ready)
                self._background.wake()
                self._waiters.sleep_until(goal)
            finally:
                self._main_goal = outer_goal
                if outer_goal is not None:
                    self._background.wake()

    async def until(self, ready: Ready) -> None:
        """Wait until `ready()` holds, while the background thread runs the steps."""
        self._require_own_process()
        await self._waiters.until(ready)

    def close(self, wait: bool = True) -> None:
        """Refuse new calls, finish the others, and free the back end.

        A stream or an iterator goes on only as it is read, and this thread's own coroutines only after this returns.
        If one of them has more requests to make, the back end is freed when it ends.
        """
        if self._has_lost_threads:
            return
        with self._lock:
            self._closing = True
        # A signal handler may have interrupted this very thread's turn, and would then wait for itself.
        if wait and not self._turns.is_mine:
            self._waiters.sleep_until(partial(self._no_call_runs_besides, threading.get_ident()))
            self.run_until(self._is_idle, caller=None)
            self._shut_down(wait=True)
        else:
            self._must_shut_down = True
            self._shut_down(wait=False)

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def _has_lost_threads(self) -> bool:
        """After a fork, and as Python exits, a thread that held the lock or the turn will never give it back."""
        return self._forked or sys.is_finalizing()

    def _live_calls(self) -> list[Caller]:
        with self._lock:
            return [caller for caller in list(self._open_calls) if not caller.cancelled]

    def _no_call_runs_besides(self, thread: int) -> bool:
        return not any(caller.thread != thread and caller.is_running() for caller in self._live_calls())

    def _require_own_process(self) -> None:
        if self._forked:
            raise DeviceError("This Decoder was opened before a fork, which its threads do not survive. Open it after.")

    def _is_idle(self) -> bool:
        return self._batcher.serves_only(None)

    def _step_in_background(self) -> None:
        def is_done() -> bool:
            goal = self._main_goal
            return (goal is None or goal()) and not self._batcher.has_background_work()

        self._step_until(is_done, self._batcher.step_in_background)

    def _step_until(self, ready: Ready, step: Callable[[], None]) -> None:
        def whole_step() -> None:
            with delaying_exit():  # the wait for shared cores stays outside, since at exit it may never end
                step()

        turn = Turn()
        try:
            if self._turns.take_unless(turn, ready):
                stepping = self._cores.taking_turns(self, whole_step) if self._cores else nullcontext(whole_step)
                with stepping as next_step:
                    while not ready():
                        next_step()
        finally:
            turn.over = True
            self._waiters.wake()
            if self._must_shut_down:
                self._shut_down(wait=False)

    def _shut_down(self, wait: bool) -> None:
        """Finish the requests and close. Without `wait`, leave that to the thread that has the turn, if one has."""
        with self._lock:
            if self._live_calls():
                self._must_shut_down = True
                return
        turn = Turn()
        try:
            has_turn = self._turns.take_unless(turn, lambda: self._closed) if wait else self._turns.try_take(turn)
            if has_turn and not self._closed:
                with delaying_exit():
                    while not self._is_idle():
                        self._batcher.step()
                    self._background.stop()
                    self._closed = True
                    self._batcher.close()
        finally:
            turn.over = True
            self._waiters.wake()


def _latched(ready: Ready) -> Ready:
    """Make a check stay true once it has held. One thread stops stepping for it, and another must then stop waiting."""
    has_held = False

    def check() -> bool:
        nonlocal has_held
        if not has_held and ready():
            has_held = True
        return has_held

    return check
