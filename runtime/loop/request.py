"""What a step works on. A request has one source and a search, and the search has one hypothesis for each beam."""

import copy
import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, Protocol

from specdec.engines.errors import RequestTimeoutError, SpecDecError
from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.slots import Source
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options
from specdec.runtime.result import FinishReason, Stats, TopLogprobs


@dataclass(slots=True)
class DraftPolicy:
    """Limits a hypothesis's drafts. With `timed` or `repeatable`, the planner may verify only the start of a draft."""

    max_length: int = sys.maxsize
    timed: bool = False  # verify as many tokens as give the highest throughput, by measured times
    repeatable: bool = False  # verify the tokens that are likely to be accepted, whatever the machine's load
    relaxed: bool = False  # beta is above 1, so the output depends on what is drafted
    takes_best: bool = True  # only the best token is accepted, which a back end can decide without Python
    sampled: bool = False
    copy_only: bool = False  # never use the neural drafter

    @classmethod
    def of(cls, options: Options) -> "DraftPolicy":
        if options.num_beams > 1:
            return cls(max_length=0)
        is_auto = options.draft_length == "auto"
        relaxed = options.beta > 1
        return cls(
            max_length=sys.maxsize if is_auto else options.draft_length,
            timed=is_auto and not relaxed,
            repeatable=is_auto and relaxed,
            relaxed=relaxed,
            takes_best=options.draft_length == 0 or not (relaxed or options.do_sample or options.sequence_bias),
            sampled=options.do_sample,
            copy_only=options.copy_only,
        )


NO_DRAFTS = DraftPolicy(max_length=0, takes_best=False)  # for a hypothesis whose tokens are given


@dataclass(eq=False, slots=True)
class Hypothesis:
    """One candidate output."""

    source: Source
    rules: Rules
    policy: DraftPolicy
    history: list[int]  # the decoder's start token, then the accepted output
    logprobs: list[float] = field(default_factory=list)  # of the output's tokens, if the search keeps them
    top_logprobs: list[TopLogprobs] | None = None
    slot: int = -1  # its place in the KV cache, set when it joins the batch
    state_row: int = 0  # the row of the verifier's hidden states that produced the last token
    # Each drafter keeps its own state here, from when it first runs. Plain decoding makes neither.
    copy_state: Any = None
    neural_state: Any = None

    @property
    def position(self) -> int:
        """The number of tokens that have been output. The last token of `history` goes here in the KV cache."""
        return len(self.history) - 1


class Output(NamedTuple):
    """A finished sequence."""

    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None  # if the options ask for them
    score: float | None = None  # from beam search
    top_logprobs: list[TopLogprobs] | None = None


class Fork(NamedTuple):
    """Hypothesis `new` now continues the output that `old` had, and needs a copy of its KV cache."""

    old: Hypothesis
    new: Hypothesis


class Search(Protocol):
    """A way to choose tokens, such as greedy or beam search. search/ has the implementations."""

    hypotheses: list[Hypothesis]  # each holds a slot until the search is over
    outputs: list[Output]  # empty until the search is over; then the best comes first

    def row(self, hypothesis: Hypothesis, draft: list[int]) -> Row:
        """Make a hypothesis's input to the next verifier pass."""

    def accept(self, rows: Sequence[Row], verdicts: Sequence[Verdict]) -> Sequence[Fork]:
        """Advance by one step, given every slot's row and verdict. A SpecDecError fails only this request."""

    def settled_ids(self) -> list[int]:
        """Get the start of the output that no later step can change."""


@dataclass(slots=True)
class DecodingTime:
    """The time that has gone into one input. The requests in a pass each count an equal share of it."""

    seconds: float = 0.0


@dataclass(eq=False, slots=True, weakref_slot=True)
class Caller:
    """The scheduler's record of one call of a Decoder's method. All its requests share one place in the queue."""

    arrived: float = field(default_factory=monotonic)
    in_background: bool = False  # the background thread runs its steps, even while the caller is not waiting
    waiting: deque["Request"] = field(default_factory=deque)  # its requests that have no slot yet
    source_tokens: int = 0  # in all the requests that it has submitted
    holds_back: bool = False  # it may have more requests, for which the queue had no room
    # Closing waits for a call that is running on another thread. A stream or an iterator sets neither of these.
    thread: int | None = None
    is_running: Callable[[], bool] = lambda: False
    preparing: bool = True  # it holds its place, and has submitted nothing yet
    cancelled: bool = False  # one assignment cancels all its requests, so that Ctrl-C cannot leave some running

    @property
    def size(self) -> float:
        """Its source tokens. A call that has more than the queue takes at once counts as very large."""
        return math.inf if self.holds_back else self.source_tokens


@dataclass(eq=False, slots=True)
class Request:
    """One sequence to decode: a text, a sentence, a sample, or a window of a recording."""

    source: Source
    new_search: Callable[[Stats], Search]
    truncated: bool = False
    unknown_tokens: int = 0
    timeout: float | None = None  # in seconds
    deadline: float = math.inf  # set from the timeout when it is submitted
    decoding_time: DecodingTime | None = None  # if set, the timeout applies to this, and there is no deadline
    arrived: float = field(default_factory=monotonic)
    caller: Caller = field(default_factory=Caller)
    error: BaseException | None = None
    overtook: bool = False  # it was admitted ahead of an earlier request that was waiting for slots
    search: Search = field(init=False)
    stats: Stats = field(init=False)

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
    def max_steps_left(self) -> int:
        hypothesis = self.search.hypotheses[0]
        return hypothesis.rules.max_tokens - hypothesis.position

    def is_done(self) -> bool:
        """Check whether it has finished, failed or been cancelled."""
        return self.error is not None or self.caller.cancelled or bool(self.search.outputs)

    def fail(self, error: BaseException) -> None:
        if not self.is_done():
            self.error = error

    def outputs(self) -> list[Output]:
        """Get the outputs of a request that is done, or raise its error."""
        if self.error is not None or not self.search.outputs:
            raise self.failure()
        return self.search.outputs

    def failure(self) -> BaseException:
        """Get the error to raise. It is a copy, since a traceback on the stored one would keep this request alive."""
        return closed_error() if self.error is None else copy.copy(self.error)


def timeout_error(timeout: float | None) -> RequestTimeoutError:
    return RequestTimeoutError(f"The request exceeded its timeout of {timeout} s. Raise it, or try again.")


def closed_error() -> SpecDecError:
    return SpecDecError("The stream was closed before its end. Start it again.")
