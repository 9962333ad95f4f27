"""Share one loop among threads and coroutines.

A thread that is waiting runs the steps for everyone, so a lone request stays on its own thread and pays for no
hand-over. A coroutine may not block, so for those one background thread waits in their place.
"""

import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from specdec.engines.errors import DeviceError, OverloadedError, RequestTimeoutError, SpecDecError
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.step import Loop

if TYPE_CHECKING:
    from asyncio import Future

log = logging.getLogger("specdec")

Ready = Callable[[], bool]

_FAILURES_IN_A_ROW = 3  # after which the back end counts as broken


class Status(NamedTuple):
    active: int  # slots in use
    queued: int  # calls that wait for one
    healthy: bool  # open, and its latest steps have not all failed


class Scheduler:
    def __init__(self, loop: Loop, max_queue: int) -> None:
        self.loop = loop
        self.on_step: Callable[[int], object] | None = None
        self._max_queue = max_queue
        self._lock = threading.RLock()  # reentrant, because the garbage collector may cancel a request at any point
        self._turn = threading.Lock()  # held by the thread that runs steps
        self._leader: int | None = None
        self._waiting: dict[object, deque[Request]] = {}  # by call; the calls take turns
        self._joining: list[Request] = []  # between the queue and their slots
        self._threads: dict[threading.Event, Ready] = {}
        self._coroutines: dict[Future[None], Ready] = {}
        self._unattended: deque[Request] = deque()  # those of coroutines
        self._attendant: threading.Thread | None = None
        self._attend = threading.Event()
        self._next_deadline = math.inf
        self._failures = 0
        self._closing = self._leader_closes = self._closed = False
        self._process = os.getpid()

    @property
    def status(self) -> Status:
        with self._lock:
            queued = sum(not queue[-1].done for queue in self._waiting.values())
            active = sum(not request.done for request in {*self.loop.active, *self._joining})
            return Status(active, queued, not self._closing and self._failures < _FAILURES_IN_A_ROW)

    def submit(self, requests: Sequence[Request], call: object = None, admitted: bool = False) -> None:
        """Queue one call's requests, which take one place together. A call that was `admitted` is never refused."""
        if os.getpid() != self._process:
            raise DeviceError("This Decoder was opened before a fork, which its threads do not survive. Open it after.")
        with self._lock:
            if self._closing:
                raise SpecDecError("This Decoder is closed. Open a new one.")
            if not admitted and len(self._waiting) >= self._max_queue:
                self._make_room()
            if requests:
                self._waiting.setdefault(call or requests[0], deque()).extend(requests)
                self._next_deadline = min(self._next_deadline, _deadline(requests[0]))

    def _make_room(self) -> None:
        self._waiting = {call: queue for call, queue in self._waiting.items() if not queue[-1].done}
        free = self.loop.verifier.backend.slots - self.status.active
        if len(self._waiting) >= self._max_queue + free:
            raise OverloadedError(f"The queue is full, with {self._max_queue} waiting. Try again, or raise max_queue.")

    def cancel(self, request: Request) -> None:
        """Stop work on a request. Its slot is free for the next step."""
        if not request.done and os.getpid() == self._process:
            request.fail(SpecDecError("The request was cancelled."))
            self._wake()

    def run_until(self, ready: Ready) -> None:
        """Run steps, or sleep while another thread does."""
        while True:
            with self._lock:
                if ready():
                    return
                if self._turn.acquire(blocking=False):
                    self._leader = threading.get_ident()
                    break
                woken = threading.Event()
                self._threads[woken] = ready
            try:
                woken.wait()
            finally:
                with self._lock:
                    self._threads.pop(woken, None)
        try:
            while not ready():
                self._step()
        finally:
            self._end_turn()

    def attend(self, request: Request) -> None:
        """Have the background thread see a submitted request to its end."""
        with self._lock:
            self._unattended.append(request)
            if self._attendant is None:
                self._attendant = threading.Thread(target=self._attend_all, name="specdec", daemon=True)
                self._attendant.start()
        self._attend.set()

    async def until(self, ready: Ready) -> None:
        """Wait for something that the steps for an attended request bring about."""
        from asyncio import get_running_loop  # 7 MB that callers without coroutines need not load

        with self._lock:
            if ready():
                return
            future: Future[None] = get_running_loop().create_future()
            self._coroutines[future] = ready
        try:
            await future
        finally:
            with self._lock:
                self._coroutines.pop(future, None)

    def close(self, wait: bool = True) -> None:
        """Refuse new requests, finish the others, and free the back end."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closing = True
            if not (held := self._turn.acquire(blocking=False)) and (not wait or self._leader == threading.get_ident()):
                self._leader_closes = True  # waiting here, as in a signal handler, would be for ourselves
                return
        if not held:
            self._turn.acquire()
        self._leader, self._leader_closes = threading.get_ident(), True
        self._end_turn()

    def _end_turn(self) -> None:
        with self._lock:
            if not self._leader_closes:
                self._release()
                return
        try:
            while self._waiting or self.loop.active:
                self._step()
        finally:
            with self._lock:
                for request in self._unfinished():
                    request.fail(SpecDecError("The Decoder was closed mid-request."))
                self._waiting.clear()
                self.loop.active.clear()
                self._wake()
                try:
                    if not self._closed:
                        self._closed = True
                        self.loop.verifier.backend.close()
                finally:
                    self._release()
                    self._attend.set()

    def _release(self) -> None:
        self._leader = None
        self._turn.release()
        for woken in self._threads:  # one of them takes over
            woken.set()

    def _attend_all(self) -> None:
        def finished() -> bool:
            with self._lock:
                while self._unattended and self._unattended[0].done:
                    self._unattended.popleft()
                return not self._unattended

        while not self._closed:
            self._attend.wait()
            self._attend.clear()
            self.run_until(finished)

    def _step(self) -> None:
        loop = self.loop
        try:
            if self._next_deadline <= monotonic():
                self._expire()
            for request in [request for request in loop.active if request.done]:
                loop.leave(request)
            if self._waiting:
                self._admit()
            if loop.active:
                if self.on_step is not None:
                    self.on_step(len(loop.active))
                loop.step()
                self._failures = 0
        except BaseException as error:  # the caches may be half written, so no request in them can go on
            cause = str(error) if isinstance(error, SpecDecError) else f"A step failed: {error!r}"
            for request in (*loop.active, *self._joining):
                request.fail(DeviceError(cause))
            loop.active.clear()
            self._joining = []
            if not isinstance(error, Exception):
                raise
            self._failures += 1
            log.error("The requests in flight have failed. %s", cause, exc_info=not isinstance(error, SpecDecError))
        finally:
            self._wake()

    def _admit(self) -> None:
        free = self.loop.free_slots
        with self._lock:
            while self._waiting:
                call, queue = next(iter(self._waiting.items()))
                if not queue[0].done:
                    free -= queue[0].options.num_beams
                    if free < 0:
                        break
                    queue[0].stats.queue_seconds = monotonic() - queue[0].made
                    self._joining.append(queue[0])
                queue.popleft()
                del self._waiting[call]
                if queue:
                    self._waiting[call] = queue
        if self._joining:
            self.loop.join(self._joining)
            self._joining = []

    def _expire(self) -> None:
        with self._lock:
            now, self._next_deadline = monotonic(), math.inf
            for request in self._unfinished():
                if _deadline(request) <= now:
                    request.fail(RequestTimeoutError(f"The request passed its timeout of {request.options.timeout} s."))
                else:
                    self._next_deadline = min(self._next_deadline, _deadline(request))
        self._wake()

    def _unfinished(self) -> list[Request]:
        waiting = (request for queue in self._waiting.values() for request in queue)
        return [request.owner for request in (*self.loop.active, *waiting) if not request.done]

    def _wake(self) -> None:
        with self._lock:
            for woken, ready in list(self._threads.items()):
                if ready():
                    woken.set()
            for future in [future for future, ready in list(self._coroutines.items()) if ready()]:
                self._coroutines.pop(future, None)
                with suppress(RuntimeError):  # its event loop has been closed
                    future.get_loop().call_soon_threadsafe(_resolve, future)


def _deadline(request: Request) -> float:
    return request.made + (request.options.timeout or math.inf)


def _resolve(future: "Future[None]") -> None:
    if not future.done():
        future.set_result(None)
