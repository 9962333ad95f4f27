"""Several Decoders on one CPU take turns, so that each step has every core, and the cache, to itself."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

_MOST_CREDIT = 0.25  # seconds that a Decoder may save up while it is idle


class SharedCores:
    """Between two steps, the cores go to the busy Decoder that has had them for the least time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seconds: dict[object, float] = defaultdict(float)  # that each has had
        self._busy: list[object] = []
        self._holder: object | None = None

    @contextmanager
    def taking_turns(self, user: object, step: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """A `step` that first waits for its turn. `user` counts as busy throughout the block."""

        def step_in_turn() -> None:
            with self._changed:
                self._changed.wait_for(lambda: self._holder is None and self._next() is user)
                self._holder = user
            start = perf_counter()
            try:
                step()
            finally:
                with self._changed:
                    self._seconds[user] += perf_counter() - start
                    self._holder = None
                    if self._next() is not user:
                        self._changed.notify_all()

        with self._changed:
            most = max(self._seconds.values(), default=0.0)
            self._seconds[user] = max(self._seconds[user], most - _MOST_CREDIT)
            self._busy.append(user)
        try:
            yield step_in_turn
        finally:
            with self._changed:
                self._busy.remove(user)
                if self._holder is user:  # Ctrl-C came just as it took its turn
                    self._holder = None
                self._changed.notify_all()

    def _next(self) -> object:
        return min(self._busy, key=self._seconds.__getitem__)
