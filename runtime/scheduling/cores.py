"""Several Decoders on one CPU take turns, so that each step has all the cores and the CPU's cache to itself."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

_MAX_CREDIT = 0.25  # seconds that a Decoder may save up while it is idle


class SharedCores:
    """Lets several Decoders share a CPU without slowing each other's steps. Pass the same one to each, as `cores`.

    Only one Decoder steps at a time. The next step goes to the busy Decoder that has had the least time so far.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seconds: dict[object, float] = defaultdict(float)  # the time that each Decoder has had
        self._busy: list[object] = []
        self._holder: object | None = None

    @contextmanager
    def taking_turns(self, user: object, step: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Wrap `step` so that it first waits for its turn. `user` counts as busy throughout the block."""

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
            self._seconds[user] = max(self._seconds[user], most - _MAX_CREDIT)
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
