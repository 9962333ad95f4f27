"""One source on its way through the loop, and the call that it came with."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from specdec.engines.errors import RequestTimeoutError
from specdec.engines.verifier.slots import Source
from specdec.runtime.loop.contracts import Search
from specdec.runtime.result import Stats


@dataclass(eq=False, slots=True)
class Caller:
    """One call of a Decoder's method. Its requests take one place in the queue together."""

    arrived: float = field(default_factory=monotonic)
    waiting: deque["Request"] = field(default_factory=deque)  # for slots
    source_tokens: int = 0  # of all that it has submitted
    preparing: bool = True  # it holds its place, and has submitted nothing yet
    has_left: bool = False  # which cancels all its requests in one assignment, so that no Ctrl-C can come between


@dataclass(eq=False, slots=True)
class Request:
    source: Source
    new_search: Callable[[Stats], Search]
    truncated: bool = False
    unknown_tokens: int = 0
    timeout: float | None = None  # in seconds from its arrival
    arrived: float = field(default_factory=monotonic)
    caller: Caller = field(default_factory=Caller)
    error: BaseException | None = None
    overtook: bool = False  # it took its slots ahead of a request whose turn it was
    search: Search = field(init=False)
    stats: Stats = field(init=False)  # the search counts its steps and tokens here, and the loop its seconds

    def __post_init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forget whatever has been decoded."""
        self.stats = Stats(source_tokens=self.source.encoded_length)
        self.search = self.new_search(self.stats)

    @property
    def slots_needed(self) -> int:
        return len(self.search.hypotheses)

    @property
    def most_steps_left(self) -> int:
        hypothesis = self.search.hypotheses[0]
        return hypothesis.rules.max_tokens - hypothesis.position

    @property
    def deadline(self) -> float:
        return self.arrived + (self.timeout or math.inf)

    @property
    def done(self) -> bool:
        return self.error is not None or self.caller.has_left or bool(self.search.outputs)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error


def timeout_error(timeout: float | None) -> RequestTimeoutError:
    return RequestTimeoutError(f"The request passed its timeout of {timeout} s.")
