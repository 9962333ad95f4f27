"""From logits to log-probabilities, and to the few tokens that a beam may go on with."""

import math
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.verifier.edits import Edits, apply_edits


class TopWanted(NamedTuple):
    tokens: int  # how many
    edits: Edits  # which apply to log-probabilities, and so after the normalizer is known


# The token, its log-probability after the edits, and before them. A plain tuple, since a step makes dozens.
TopToken = tuple[int, float, float]


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def top_tokens(logits: Array, wanted: TopWanted, renormalize: bool = False) -> list[TopToken]:
    """In any order. There are none if the model overflowed."""
    if not math.isfinite(logits.max()):
        return []
    logprobs = log_softmax(logits)
    scores = logprobs.copy()
    apply_edits(scores, wanted.edits)
    if renormalize and math.isfinite(scores.max()):
        scores = log_softmax(scores)
    count = min(wanted.tokens, len(scores))
    best = np.argpartition(scores, -count)[-count:]
    return list(zip(best.tolist(), scores[best].tolist(), logprobs[best].tolist(), strict=True))
