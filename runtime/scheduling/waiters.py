"""The threads and coroutines that are asleep until a step brings about what they wait for.

Threads sleep on a SimpleQueue, which is written in C. Ctrl-C inside a threading.Event can leave its lock held.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import Future

Ready = Callable[[], bool]
Alarm = Callable[[], object]

_LONGEST_SLEEP = 0.25  # seconds; Ctrl-C may have stopped the thread that was about to wake this one


class Waiters:
    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._alarms: dict[Alarm, Ready] = {}

    def sleep_until(self, ready: Ready) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        alarm = partial(bell.put, None)
        while self._set_unless(ready, alarm):
            with suppress(Empty):
                bell.get(timeout=_LONGEST_SLEEP)

    async def until(self, ready: Ready) -> None:
        from asyncio import get_running_loop  # 7 MB that callers without coroutines need not load

        future: Future[None] = get_running_loop().create_future()
        alarm = partial(_resolve_soon, future)
        try:
            if self._set_unless(ready, alarm):
                await future
        finally:
            self._alarms.pop(alarm, None)

    def wake(self) -> None:
        """Wake those whose wait is over."""
        with self._lock:
            # Over a copy, because the garbage collector may drop a stream, and so call this again, at any point.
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
