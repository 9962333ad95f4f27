"""One loop, shared among threads and coroutines, from the first request until it is closed.

Ctrl-C can stop the main thread anywhere, and a step that is cut short spoils every request in it. So that thread runs
steps only while they hold nothing but its own call, and otherwise sleeps while the background thread runs them.
On a GPU it runs none, since a driver's graphs and buffers cannot be left half made.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from specdec.engines.errors import DeviceError, SpecDecError
from specdec.runtime.loop.request import Caller, Request
from specdec.runtime.loop.step import Loop
from specdec.runtime.scheduling.background import BackgroundThread
from specdec.runtime.scheduling.batcher import Batcher
from specdec.runtime.scheduling.cores import SharedCores
from specdec.runtime.scheduling.forks import never_free_in_a_child
from specdec.runtime.scheduling.turns import Turn, Turns
from specdec.runtime.scheduling.waiters import Ready, Waiters


class Status(NamedTuple):
    active: int  # slots in use
    queued: int  # calls that wait for one
    healthy: bool  # open, and its latest steps have not all failed


class Scheduler:
    def __init__(self, loop: Loop, max_queue: int, cores: SharedCores | None = None) -> None:
        self._lock = threading.RLock()  # reentrant, because the garbage collector may cancel a request at any point
        self._waiters = Waiters(self._lock)
        self._turns = Turns(self._lock, self._waiters)
        self._batcher = Batcher(loop, max_queue, self._lock, self._waiters)
        self._background = BackgroundThread(partial(self._step_until, step=self._batcher.step_in_background))
        self._cores = cores if self._batcher.on_cpu else None
        self._process = os.getpid()
        self._closing = False  # no more requests are accepted
        self._shut_down_after_turn = False
        self._closed = False
        never_free_in_a_child(self)

    @property
    def status(self) -> Status:
        if self._forked:  # a thread that is gone may hold the lock
            return Status(0, 0, healthy=False)
        with self._lock:
            healthy = self._batcher.healthy and not self._closing
            return Status(self._batcher.slots_in_use(), self._batcher.queue.live_calls(), healthy)

    def watch_steps(self, observer: Callable[[int], object] | None) -> None:
        self._batcher.on_step = observer

    def require_room(self) -> None:
        """Raise unless one more call may wait."""
        self._require_own_process()
        with self._lock:
            self._require_open()
            self._batcher.require_room()

    def reserve(self, caller: Caller) -> None:
        """Take a place in the queue, before the work of preparing requests."""
        self._require_own_process()
        with self._lock:
            self.require_room()
            self._batcher.queue.add(caller)

    def submit(self, caller: Caller, requests: Sequence[Request]) -> None:
        self._require_own_process()
        with self._lock:
            self._require_open()
            self._batcher.add(caller, requests)

    def cancel(self, caller: Caller) -> None:
        """Stop work on a call that another thread may be waiting for. Its slots are free for the next step."""
        caller.has_left = True
        if not self._forked:
            self._waiters.wake()

    def run_until(self, ready: Ready, caller: Caller | None) -> None:
        """Run steps, or sleep while another thread does."""
        self._require_own_process()
        if ready():
            return
        if self._turns.is_mine:
            raise SpecDecError("A step's observer or a signal handler cannot wait for its Decoder. Use another thread.")
        if threading.current_thread() is not threading.main_thread():
            self._step_until(ready, self._batcher.step)
            return
        if caller is not None and self._batcher.on_cpu:
            own_step = partial(self._batcher.step, caller)
            self._step_until(lambda: ready() or not self._batcher.serves_only(caller), own_step)
        if not ready():
            self._background.work_towards(ready)
            self._waiters.sleep_until(ready)

    def run_in_background(self, request: Request) -> None:
        """See a submitted request to its end, with no thread of the caller's."""
        self._background.work_towards(lambda: request.done)

    async def until(self, ready: Ready) -> None:
        """Wait for something that the steps of a request in the background bring about."""
        self._require_own_process()
        await self._waiters.until(ready)

    def close(self, wait: bool = True) -> None:
        """Refuse new requests, finish the others, and free the back end."""
        if self._forked:
            return
        with self._lock:
            self._closing = True
        # A signal handler may have interrupted this very thread's turn, and would then wait for itself.
        if wait and not self._turns.is_mine:
            self.run_until(self._is_idle, caller=None)
            self._shut_down(wait=True)
        else:
            self._shut_down_after_turn = True
            self._shut_down(wait=False)

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._process

    def _require_own_process(self) -> None:
        if self._forked:
            raise DeviceError("This Decoder was opened before a fork, which its threads do not survive. Open it after.")

    def _require_open(self) -> None:
        if self._closing:
            raise SpecDecError("This Decoder is closed. Open a new one.")

    def _is_idle(self) -> bool:
        return self._batcher.serves_only(None)

    def _step_until(self, ready: Ready, step: Callable[[], None]) -> None:
        turn = Turn()
        try:
            if self._turns.take_unless(turn, ready):
                with self._cores.taking_turns(self, step) if self._cores else nullcontext(step) as next_step:
                    while not ready():
                        next_step()
        finally:
            turn.over = True
            self._waiters.wake()
            if self._shut_down_after_turn:
                self._shut_down(wait=False)

    def _shut_down(self, wait: bool) -> None:
        """Without `wait`, it is left to the thread whose turn it is, if there is one."""
        turn = Turn()
        try:
            has_turn = self._turns.take_unless(turn, lambda: self._closed) if wait else self._turns.try_take(turn)
            if has_turn and not self._closed:
                while not self._is_idle():
                    self._batcher.step()
                self._background.stop()
                self._closed = True
                self._batcher.close()
        finally:
            turn.over = True
            self._waiters.wake()
