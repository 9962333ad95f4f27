"""The threads and coroutines that are asleep until a step brings about what they wait for."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import Future

Ready = Callable[[], bool]


class Waiters:
    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._threads: dict[threading.Event, Ready] = {}
        self._coroutines: dict[Future[None], Ready] = {}

    @contextmanager
    def alarm(self, ready: Ready) -> Iterator[threading.Event]:
        """An event for a thread to sleep on. It is set by the first `wake` at which `ready()` holds."""
        event = threading.Event()
        with self._lock:
            self._threads[event] = ready
        try:
            yield event
        finally:
            with self._lock:
                self._threads.pop(event, None)

    async def until(self, ready: Ready) -> None:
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

    def wake(self) -> None:
        """Wake those whose wait is over."""
        with self._lock:
            if not self._threads and not self._coroutines:
                return
            # Over copies, because the garbage collector may drop a stream, and so call this again, at any point.
            for event, ready in list(self._threads.items()):
                if ready():
                    event.set()
            for future, ready in list(self._coroutines.items()):
                if ready():
                    self._coroutines.pop(future, None)
                    with suppress(RuntimeError):  # its event loop has been closed
                        future.get_loop().call_soon_threadsafe(_resolve, future)

    def wake_every_thread(self) -> None:
        with self._lock:
            for event in list(self._threads):
                event.set()


def _resolve(future: "Future[None]") -> None:
    if not future.done():
        future.set_result(None)
