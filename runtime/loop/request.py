"""One source on its way through the loop."""

from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options
from specdec.runtime.result import Alternative, FinishReason, Stats


@dataclass(eq=False, slots=True)
class Request:
    source: list[int]
    options: Options
    rules: Rules
    history: list[int]  # the decoder's start token, then the verified output
    truncated: bool = False
    prefix_length: int = 0  # source tokens before the text itself
    stats: Stats = field(default_factory=Stats)
    notes: dict[object, Any] = field(default_factory=dict)  # what drafters and searches keep about this request
    state_row: int = 0  # of the verifier's state that produced the last token
    finish_reason: FinishReason | None = None
    error: BaseException | None = None
    made: float = field(default_factory=monotonic)
    logprobs: list[float] = field(default_factory=list)  # of the output, if the options ask for them
    parent: "Request | None" = None  # for a beam, the request that it searches for
    ranking: list[Alternative] = field(default_factory=list)  # what a beam search found, the best first

    @property
    def position(self) -> int:
        """How many tokens have been output, which is also where the last of `history` goes in the cache."""
        return len(self.history) - 1

    @property
    def owner(self) -> "Request":
        """The request as its caller knows it."""
        return self.parent or self

    @property
    def done(self) -> bool:
        owner = self.parent or self
        return owner.finish_reason is not None or owner.error is not None

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.owner.error = error

    def extend(self, tokens: list[int]) -> None:
        """Take a step's tokens, of which only the last may end the output."""
        self.history += tokens
        self.stats.steps += 1
        self.stats.tokens_by_step.append(len(tokens))
        self.stats.tokens_per_step = self.position / self.stats.steps
        self.finish_reason = self.rules.finish_reason(self.position, tokens[-1])
