"""One thread runs steps in the place of those who may not: coroutines, and at times the main thread."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from specdec.runtime.scheduling.waiters import Ready


class BackgroundThread:
    """It starts when it is first needed, so most programs without coroutines never have it."""

    def __init__(self, run_until: Callable[[Ready], None]) -> None:
        self._run_until = run_until
        self._goals: SimpleQueue[Ready | None] = SimpleQueue()
        self._started = False

    def work_towards(self, ready: Ready) -> None:
        """Returns at once."""
        self._goals.put(ready)
        if not self._started:  # a race or a Ctrl-C may start a second, which only takes turns with the first
            threading.Thread(target=self._work, name="specdec", daemon=True).start()
            self._started = True

    def stop(self) -> None:
        self._goals.put(None)

    def _work(self) -> None:
        while (ready := self._goals.get()) is not None:
            self._run_until(ready)
        self.stop()  # for that second
