"""From logits to log-probabilities, and to the few tokens that a beam may go on with."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.verifier.edits import Edits, apply_biases, apply_edits


class TopWanted(NamedTuple):
    tokens: int  # how many
    edits: Edits  # which apply to log-probabilities, and so after the normalizer is known
    renormalize: bool = False  # again after the edits


# The token, its log-probability after the edits, and before them. A plain tuple, since a step makes dozens.
TopToken = tuple[int, float, float]


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def logprobs_of(logits: Array, tokens: Sequence[int]) -> list[float]:
    """Of one token at each position. Going position by position keeps the work in the CPU's cache."""
    logprobs = []
    for row, token in zip(logits, tokens, strict=False):
        shifted = row - row.max()
        own = shifted.item(token)
        logprobs.append(own - math.log(np.exp(shifted, out=shifted).sum()))
    return logprobs


def top_tokens(logits: Array, wanted: TopWanted, biases: Mapping[int, float] | None = None) -> list[TopToken]:
    """In any order. There are none if the model overflowed."""
    if not math.isfinite(logits.max()):
        return []
    logprobs = log_softmax(logits)
    scores = logprobs.copy()
    if biases:
        apply_biases(scores, biases)
    apply_edits(scores, wanted.edits)
    if wanted.renormalize and math.isfinite(scores.max()):
        scores = log_softmax(scores)
    count = min(wanted.tokens, len(scores))
    best = np.argpartition(scores, -count)[-count:]
    return list(zip(best.tolist(), scores[best].tolist(), logprobs[best].tolist(), strict=True))


def likeliest_tokens(logits: Array, count: int) -> list[tuple[int, float]]:
    """Of one position, the likeliest first, each with its log-probability."""
    pairs = [(token, logprob) for token, _, logprob in top_tokens(logits, TopWanted(count, edits={}))]
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))


class Ranking(NamedTuple):
    """What a GPU sends of a row's logits. Index i speaks of the token that follows the row's i-th."""

    top_ids: Array  # [tokens, top], the likeliest first
    top_scores: Array  # their logits, after the edits
    known_ids: Array  # those, and then the best, the drafted and the forced token
    known_logprobs: Array
    fetch_logits: Callable[[], Array]  # for when this is not enough; it holds until the next pass

    def likeliest(self, index: int, count: int) -> tuple[Array, Array] | None:
        """By id, tokens that include the `count` likeliest and all that tie with them, and their scores."""
        scores = self.top_scores[index]
        if count >= len(scores) or scores[-1] == scores[count - 1] > -math.inf:
            return None
        by_id = np.argsort(self.top_ids[index])
        return self.top_ids[index, by_id], scores[by_id]

    def logprob(self, index: int, token: int) -> float:
        places = np.flatnonzero(self.known_ids[index] == token)
        if len(places):
            return float(self.known_logprobs[index, places[0]])
        return float(log_softmax(self.fetch_logits()[index])[token])
