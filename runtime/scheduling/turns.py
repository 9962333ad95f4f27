"""Whose turn it is to run steps. A waiting thread runs them for everyone, so a lone request pays for no hand-over."""

import threading

from specdec.runtime.scheduling.waiters import Ready, Waiters


class Turns:
    def __init__(self, lock: threading.RLock, waiters: Waiters) -> None:
        self._lock = lock
        self._waiters = waiters
        self._holder: int | None = None  # the thread's identifier

    @property
    def is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    def try_take(self) -> bool:
        with self._lock:
            if self._holder is not None:
                return False
            self._holder = threading.get_ident()
            return True

    def take_unless(self, ready: Ready) -> bool:
        """Sleep until `ready()` holds or the turn is free. Returns whether the caller now has the turn."""
        while True:
            with self._waiters.alarm(ready) as alarm:  # set up first, so that no wake-up after the checks is missed
                with self._lock:
                    if ready():
                        return False
                    if self.try_take():
                        return True
                alarm.wait()

    def release(self) -> None:
        with self._lock:
            self._holder = None
            self._waiters.wake_every_thread()  # one of them takes over
