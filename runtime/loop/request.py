"""One source on its way through the loop."""

from dataclasses import dataclass, field
from time import monotonic

from specdec.engines.verifier.slots import Source
from specdec.runtime.loop.contracts import Search
from specdec.runtime.result import Stats


@dataclass(eq=False, slots=True)
class Request:
    source: Source
    truncated: bool
    search: Search
    stats: Stats  # the search counts its steps and tokens here, and the loop its seconds
    timeout: float | None = None  # in seconds from its arrival
    arrived: float = field(default_factory=monotonic)
    error: BaseException | None = None

    @property
    def slots_needed(self) -> int:
        return len(self.search.hypotheses)

    @property
    def done(self) -> bool:
        return self.error is not None or bool(self.search.outputs)

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error
