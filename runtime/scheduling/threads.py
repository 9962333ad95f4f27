"""The threading under the scheduler: sleeping and waking, the turn to run steps, and the background thread.
It also has the threads on which coroutines read recordings.

Ctrl-C can interrupt the main thread between any two calls, so nothing here may be left locked by it.
"""

import os
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import Future
    from concurrent.futures import ThreadPoolExecutor

Ready = Callable[[], bool]
Alarm = Callable[[], object]

_MAX_SLEEP = 0.25  # seconds; Ctrl-C may have stopped the thread that was about to wake this one
_SLICE = 0.05  # seconds
_SLICE_THREADS = 2  # more would take the GIL and the cores from the thread that runs the steps


class Waiters:
    """The threads and coroutines that sleep until a condition holds. A step calls `wake` to check the conditions."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._alarms: dict[Alarm, Ready] = {}

    def sleep_until(self, ready: Ready) -> None:
        bell: SimpleQueue[None] = SimpleQueue()  # written in C; Ctrl-C can leave a threading.Event locked
        alarm = partial(bell.put, None)
        while self._set_unless(ready, alarm):
            with suppress(Empty):
                bell.get(timeout=_MAX_SLEEP)

    async def until(self, ready: Ready) -> None:
        """Let other coroutines run first, even if `ready()` holds already."""
        from asyncio import get_running_loop, sleep  # 7 MB that callers without coroutines need not load

        future: Future[None] = get_running_loop().create_future()
        alarm = partial(_resolve_soon, future)
        try:
            await (future if self._set_unless(ready, alarm) else sleep(0))
        finally:
            self._alarms.pop(alarm, None)

    def wake(self) -> None:
        """Wake every sleeper whose condition holds."""
        with self._lock:
            # Loop over a copy, because the garbage collector may drop a stream, and so call this again, at any point.
            waiting = self._alarms.copy()
            for alarm, ready in waiting.items():
                if ready():
                    alarm()
                    self._alarms.pop(alarm, None)

    def _set_unless(self, ready: Ready, alarm: Alarm) -> bool:
        with self._lock:
            if ready():
                self._alarms.pop(alarm, None)
                return False
            self._alarms[alarm] = ready
            return True


def _resolve_soon(future: "Future[None]") -> None:
    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    with suppress(RuntimeError):  # its event loop has been closed
        future.get_loop().call_soon_threadsafe(resolve)


@dataclass(eq=False, slots=True)
class Turn:
    """One thread's right to run steps.

    The thread ends it with `turn.over = True` as the first line of a `finally`, and then wakes the others. Python runs
    signal handlers only at calls and in loops, so Ctrl-C cannot skip that line as it could skip a method.
    """

    thread: int = field(default_factory=threading.get_ident)
    over: bool = False


class Turns:
    """Gives the turn to one waiting thread, which steps for everyone. A single request thus needs no other thread."""

    def __init__(self, lock: threading.RLock, waiters: Waiters) -> None:
        self._lock = lock
        self._waiters = waiters
        self._latest = Turn(over=True)

    @property
    def is_mine(self) -> bool:
        latest = self._latest
        return not latest.over and latest.thread == threading.get_ident()

    def try_take(self, turn: Turn) -> bool:
        with self._lock:
            if self._latest.over:
                self._latest = turn
            return self._latest is turn

    def take_unless(self, turn: Turn, ready: Ready) -> bool:
        """Sleep until `ready()` holds or the turn is free. Return whether the caller now has the turn."""
        while not ready():
            if self.try_take(turn):
                return True
            self._waiters.sleep_until(lambda: self._latest.over or ready())
        return False


class BackgroundThread:
    """Runs steps for coroutines, and at times for the main thread. It starts when it is first needed."""

    def __init__(self, run_steps: Callable[[], None]) -> None:
        """`run_steps` returns once nobody needs the thread."""
        self._run_steps = run_steps
        self._signals: SimpleQueue[bool] = SimpleQueue()  # True to run, and False to stop
        self._started = False

    def wake(self) -> None:
        """Have the thread run steps. This returns at once."""
        if self._signals.empty():  # a busy server may not be idle for days
            self._signals.put(True)
        if not self._started:  # a race or a Ctrl-C may start a second, which only takes turns with the first
            threading.Thread(target=self._work, name="specdec", daemon=True).start()
            self._started = True

    def stop(self) -> None:
        self._signals.put(False)

    def _work(self) -> None:
        while self._signals.get():
            self._run_steps()
        self.stop()  # in case a second thread was started


async def run_in_slices(steps: Generator[bool, None, None], is_cancelled: Ready) -> None:
    """Run long work, such as reading a recording, a slice at a time on threads that only such work uses.

    A short job then never waits for a long one to end, and asyncio's own threads stay free for other requests. Before
    each step, `steps` yields whether it may block. Such a step gets a thread of this job's own.
    """
    from asyncio import wrap_future
    from concurrent.futures import ThreadPoolExecutor

    def run_slice(may_block: bool) -> bool | None:
        """Return whether the next step may block, or None after the last."""
        deadline = monotonic() + _SLICE
        for next_may_block in steps:
            if next_may_block != may_block or monotonic() > deadline:
                return next_may_block
        return None

    own_thread = ThreadPoolExecutor(1, "specdec-reader")  # it starts only if it is used
    running = None
    try:
        may_block: bool | None = next(steps)
        while may_block is not None and not is_cancelled():
            running = (own_thread if may_block else _slice_threads(os.getpid())).submit(run_slice, may_block)
            may_block = await wrap_future(running)
    finally:
        own_thread.shutdown(wait=False)
        if running is not None:
            running.add_done_callback(lambda _: steps.close())  # a generator cannot be closed while a thread runs it


@cache
def _slice_threads(process: int) -> "ThreadPoolExecutor":
    """Get a process's own threads, since a forked child lacks its parent's."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_SLICE_THREADS, "specdec-reader")
