"""Bounds: the ranges of tokens that a speech model's timestamp rules allow at one position."""

import math
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array

PAST_THE_END = 2**30  # of any vocabulary


class Bounds(NamedTuple):
    """Two ranges are allowed, one of text and a later one of timestamps. Either may be empty.

    If the timestamps together are likelier than the best of the text, the text is banned too.
    """

    first_text: int = 0
    end_text: int = PAST_THE_END
    first_timestamp: int = PAST_THE_END
    end_timestamp: int = PAST_THE_END

    def allow(self, token: int) -> bool:
        return self.first_text <= token < self.end_text or self.first_timestamp <= token < self.end_timestamp


NO_BOUNDS = Bounds()


class BoundedEdits(dict[int, float]):
    """Edits with bounds, which apply after them."""

    __slots__ = ("bounds",)
    bounds: Bounds


def apply_bounds(logits: Array, bounds: Bounds) -> None:
    """To one position's logits or log-probabilities, in place."""
    logits[: bounds.first_text] = -math.inf
    logits[bounds.end_text : bounds.first_timestamp] = -math.inf
    logits[bounds.end_timestamp :] = -math.inf
    text = logits[bounds.first_text : bounds.end_text]
    timestamps = logits[bounds.first_timestamp : bounds.end_timestamp]
    if len(text) and len(timestamps) and log_sum_exp(timestamps) > text.max():
        text.fill(-math.inf)


def log_sum_exp(values: Array) -> float:
    highest = float(values.max())
    if not math.isfinite(highest):
        return highest
    return highest + math.log(np.exp(values - highest).sum())


def bounds_of(edits: object) -> Bounds:
    return edits.bounds if isinstance(edits, BoundedEdits) else NO_BOUNDS
