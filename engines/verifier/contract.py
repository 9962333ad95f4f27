"""The interface between the loop and a verifier: rows go in, and verdicts come out, whichever back end runs it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import msgspec
import numpy as np

from specdec.engines.backends.contract import Array, Call
from specdec.engines.verifier.logits import (
    BoundedEdits,
    Edits,
    Ranking,
    TopToken,
    TopWanted,
    apply_edits,
    likeliest_tokens,
    log_sum_exp,
    logprobs_of,
    top_tokens,
)
from specdec.engines.verifier.slots import Slots, Source


class Row(msgspec.Struct):
    """One hypothesis's input to a verifier pass."""

    tokens: Sequence[int]  # the last accepted token, then the draft
    position: int  # of tokens[0]
    edits: Sequence[Edits] = ()  # for the logits after each token; may be left empty
    wants_logits: bool = False
    wants_ranks: bool = False  # the verdict's `ranks` and `gaps`
    top: TopWanted | None = None  # for a beam, whose row has one token and no other edits
    forced: Mapping[int, int] | None = None  # by index, the tokens that the rules force
    ranking_size: int | None = None  # with `wants_logits`: a Ranking of this many tokens may replace the logits
    wants_verdict: bool = True  # if False, the row only fills the KV cache, and its verdict may hold anything
    wants_alignment: bool = False  # the verdict's `alignment`, from a speech model


class AlignmentInputs(NamedTuple):
    """What the cross-attention of a speech model's alignment heads is computed from."""

    queries: Array  # [tokens, heads * head size]
    fetch_keys: Callable[[int, int], Array]  # (layer, head) -> [head size, source]; works only until the next pass


class Verdict(msgspec.Struct):
    """The verifier's output for a row. Index i is about the token that follows tokens[i]."""

    best: list[int]  # the token with the highest logit after the edits
    scores: list[float]  # the best token's logit; not finite if the model overflowed
    ranks: Sequence[int] = ()  # how many tokens beat the drafted one
    gaps: Sequence[float] = ()  # how far the drafted token's logit is below the best
    state_row: int = 0  # the row for tokens[0] in the hidden states that a drafter reads
    logits: Array | None = None  # [tokens, vocabulary] before the edits, if the row wanted them
    top: Sequence[TopToken] = ()  # if the row wanted them; some may be banned
    ranking: Ranking | None = None  # in place of the logits
    best_logprobs: Sequence[float] = ()  # with bounds: the best token's log-probability among the allowed tokens
    alignment: AlignmentInputs | None = None

    def logprobs(self, tokens: Sequence[int]) -> list[float]:
        """Return the log-probabilities of the tokens that a search took. The row must have wanted logits."""
        if self.ranking is not None:
            return [self.ranking.logprob(index, token) for index, token in enumerate(tokens)]
        assert self.logits is not None
        return logprobs_of(self.logits, tokens)

    def top_logprobs(self, positions: int, count: int) -> list[list[tuple[int, float]]]:
        """Return the likeliest tokens at the first positions, before the edits. The row must have wanted logits."""
        logits = self.logits if self.ranking is None else self.ranking.fetch_logits()
        assert logits is not None
        return [likeliest_tokens(row, count) for row in logits[:positions]]


class Verifier(Protocol):
    """Runs the encoder and the decoder of the model on a back end. Row i of every pass uses slot i."""

    slots: Slots
    padding_cost: float  # the time that a padding token takes, relative to a real token

    def padded_width(self, batch: int, width: int) -> int:
        """Return the width that a pass of equally wide rows really runs at, after any padding."""

    def encode(self, sources: Sequence[Source], first_slot: int, graph: str = "encoder") -> None:
        """Run the encoder, and fill the cross-attention KV caches of consecutive slots."""

    def verify(self, rows: Sequence[Row]) -> list[Verdict]:
        """Score every row in one pass."""

    def bind_drafter(self, positions: Sequence[int], width: int) -> Call:
        """Bind the drafter's graph, and fill in the layout's `attention` inputs. The caller fills the others."""


@runtime_checkable
class ChainingVerifier(Verifier, Protocol):
    """A verifier that does greedy acceptance itself, so that the drafter can run before Python has the verdicts."""

    drafter_seconds: float | None  # that the drafter used in the last `verify` call; None if it did not run

    def chain_drafter(self, drafter: Call | None, end_tokens: Collection[int] = ()) -> None:
        """Have the next `verify` run this call after the verifier, which supplies the inputs in FROM_VERIFIER.

        None cancels an earlier call. The verifier may leave the drafter out, for example if every row has reached one
        of the `end_tokens`.
        """


def add_alignment(slots: Slots, call: Call, rows: Sequence[Row], verdicts: Sequence[Verdict]) -> None:
    """Fill in `alignment` for the rows that want it, after the verifier's call has run."""
    for slot, (row, verdict) in enumerate(zip(rows, verdicts, strict=True)):
        if row.wants_alignment:
            queries = call.host["alignment_queries"]
            own = queries.reshape(-1, queries.shape[-1])[verdict.state_row :][: len(row.tokens)]
            verdict.alignment = AlignmentInputs(own.copy(), partial(slots.source_keys, slot))


def verdict_from_logits(logits: Array, row: Row, state_row: int) -> Verdict:
    """Compute a row's verdict from logits in host memory, and edit them in place.

    The CPU graphs leave this to the host, because NumPy's vectorized argmax is faster than ONNX Runtime's.
    """
    unedited = logits.copy() if row.wants_logits else None
    bounded = bool(row.edits) and isinstance(row.edits[0], BoundedEdits)
    for index, edits in enumerate(row.edits):
        if edits or bounded:
            apply_edits(logits[index], edits)
    best = logits.argmax(axis=1).tolist()  # a NaN wins, and so shows in the scores
    scores = [logits.item(index, token) for index, token in enumerate(best)]
    verdict = Verdict(best, scores, state_row=state_row, logits=unedited)
    if bounded:
        verdict.best_logprobs = [score - log_sum_exp(each) for score, each in zip(scores, logits, strict=True)]
    if row.wants_ranks:
        drafted = [logits.item(index, token) for index, token in enumerate(row.tokens[1:])]
        verdict.ranks = [int(np.count_nonzero(logits[index] > score)) for index, score in enumerate(drafted)]
        verdict.gaps = [top - score for top, score in zip(scores, drafted, strict=False)]
    if row.top is not None:
        verdict.top = top_tokens(logits[0], row.top)
    return verdict
