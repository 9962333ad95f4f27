"""One loop, shared among threads and coroutines, from the first request until it is closed."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specdec.engines.errors import DeviceError, SpecDecError
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.step import Loop
from specdec.runtime.scheduling.background import BackgroundThread
from specdec.runtime.scheduling.batcher import Batcher
from specdec.runtime.scheduling.turns import Turns
from specdec.runtime.scheduling.waiters import Ready, Waiters


class Status(NamedTuple):
    active: int  # slots in use
    queued: int  # calls that wait for one
    healthy: bool  # open, and its latest steps have not all failed


class Scheduler:
    def __init__(self, loop: Loop, max_queue: int) -> None:
        self._lock = threading.RLock()  # reentrant, because the garbage collector may cancel a request at any point
        self._waiters = Waiters(self._lock)
        self._turns = Turns(self._lock, self._waiters)
        self._batcher = Batcher(loop, max_queue, self._lock, self._waiters)
        self._background = BackgroundThread(self._lock, self.run_until)
        self._process = os.getpid()
        self._closing = False  # no more requests are accepted
        self._shut_down_after_turn = False
        self._closed = False

    @property
    def status(self) -> Status:
        with self._lock:
            healthy = self._batcher.healthy and not self._closing
            return Status(self._batcher.slots_in_use(), self._batcher.queue.live_calls(), healthy)

    def watch_steps(self, observer: Callable[[int], object] | None) -> None:
        self._batcher.on_step = observer

    def submit(self, requests: Sequence[Request], call: object = None, admitted: bool = False) -> None:
        """Queue one call's requests, which take one place together. A call that was `admitted` is never refused."""
        if self._forked:
            raise DeviceError("This Decoder was opened before a fork, which its threads do not survive. Open it after.")
        with self._lock:
            if self._closing:
                raise SpecDecError("This Decoder is closed. Open a new one.")
            if not admitted:
                self._batcher.require_room()
            if requests:
                self._batcher.add(call or requests[0], requests)

    def cancel(self, request: Request) -> None:
        """Stop work on a request. Its slot is free for the next step."""
        if not request.done and not self._forked:
            request.fail(SpecDecError("The request was cancelled."))
            self._waiters.wake()

    def run_until(self, ready: Ready) -> None:
        """Run steps, or sleep while another thread does."""
        if self._turns.take_unless(ready):
            try:
                while not ready():
                    self._batcher.step()
            finally:
                self._end_turn()

    def run_in_background(self, request: Request) -> None:
        """See a submitted request to its end, with no thread of the caller's."""
        self._background.add(request)

    async def until(self, ready: Ready) -> None:
        """Wait for something that the steps of a request in the background bring about."""
        await self._waiters.until(ready)

    def close(self, wait: bool = True) -> None:
        """Refuse new requests, finish the others, and free the back end."""
        if self._forked:
            return
        with self._lock:
            self._closing = True
            has_turn = self._turns.try_take()
            # A signal handler may have interrupted this very thread's turn, and would then wait for itself.
            if not has_turn and (not wait or self._turns.is_mine):
                self._shut_down_after_turn = True
                return
        if has_turn or self._turns.take_unless(lambda: self._closed):
            self._shut_down_after_turn = True
            self._end_turn()

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._process

    def _end_turn(self) -> None:
        with self._lock:
            if self._closed or not self._shut_down_after_turn:
                self._turns.release()
                return
        self._shut_down()

    def _shut_down(self) -> None:
        try:
            while not self._batcher.idle:
                self._batcher.step()
        finally:
            try:
                self._batcher.close()
            finally:
                self._closed = True
                self._background.stop()
                self._turns.release()
