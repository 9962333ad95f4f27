"""Edits: what the generation rules do to the logits at one position."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from specdec.engines.backends.contract import Array

BANNED = 0.0

Edits = Mapping[int, float]  # token -> its repetition penalty, or BANNED

_FEW_BANS = 8  # up to here a loop is quicker than building arrays


def apply_edits(logits: Array, edits: Edits) -> None:
    """Edit one position's logits in place, as transformers' logits processors do."""
    if len(edits) <= _FEW_BANS and all(factor == BANNED for factor in edits.values()):
        for token in edits:
            logits[token] = -math.inf
        return
    tokens = np.fromiter(edits.keys(), np.intp, len(edits))
    factors = np.fromiter(edits.values(), np.float32, len(edits))
    old = logits[tokens]
    with np.errstate(divide="ignore", invalid="ignore"):
        penalized = np.where(old < 0, old * factors, old / factors)
    logits[tokens] = np.where(factors == BANNED, -np.inf, penalized)


def fill_edits(tokens: Array, factors: Array, edits_by_row: Sequence[Sequence[Edits]]) -> None:
    """Write edits into the [batch, width, edits] inputs of a graph that applies them itself."""
    tokens.fill(0)
    factors.fill(1.0)
    for row, edits_by_position in enumerate(edits_by_row):
        for index, edits in enumerate(edits_by_position):
            if edits:
                # Pad with repeats of the first: a scatter that writes two values to one place may keep either.
                padding = tokens.shape[2] - len(edits)
                for array, values in ((tokens, list(edits)), (factors, list(edits.values()))):
                    array[row, index] = values + values[:1] * padding
