"""A coroutine may not block, so one background thread waits for the coroutines' requests in their place."""

import threading
from collections import deque
from collections.abc import Callable

from specdec.runtime.loop.request import Request
from specdec.runtime.scheduling.waiters import Ready


class BackgroundThread:
    """It starts with the first request, so a program without coroutines never has it."""

    def __init__(self, lock: threading.RLock, run_until: Callable[[Ready], None]) -> None:
        self._lock = lock
        self._run_until = run_until
        self._requests: deque[Request] = deque()
        self._thread: threading.Thread | None = None
        self._has_work = threading.Event()
        self._stopped = False

    def add(self, request: Request) -> None:
        with self._lock:
            self._requests.append(request)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="specdec", daemon=True)
                self._thread.start()
        self._has_work.set()

    def stop(self) -> None:
        self._stopped = True
        self._has_work.set()

    def _work(self) -> None:
        while not self._stopped:
            self._has_work.wait()
            self._has_work.clear()
            self._run_until(self._all_done)

    def _all_done(self) -> bool:
        with self._lock:
            while self._requests and self._requests[0].done:
                self._requests.popleft()
            return not self._requests
