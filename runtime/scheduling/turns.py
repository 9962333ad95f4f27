"""Whose turn it is to run steps. A waiting thread runs them for everyone, so a lone request pays for no hand-over."""

import threading
from dataclasses import dataclass, field

from specdec.runtime.scheduling.waiters import Ready, Waiters


@dataclass(eq=False, slots=True)
class Turn:
    """Its thread ends it with `turn.over = True` as the first line of a `finally`, and then wakes the others.

    Python runs signal handlers only at calls and in loops, so Ctrl-C cannot skip that line as it could a method.
    """

    thread: int = field(default_factory=threading.get_ident)
    over: bool = False


class Turns:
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
        """Sleep until `ready()` holds or the turn is free. Returns whether the caller now has the turn."""
        while not ready():
            if self.try_take(turn):
                return True
            self._waiters.sleep_until(lambda: self._latest.over or ready())
        return False
