"""What the planner asks of a drafter, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor
from typing import Protocol

import msgspec

from specdec.runtime.loop.request import Hypothesis

_BANDS = 6  # equal ranges of confidence. A confidence of 1, which a forced token has, gets a band of its own
_PRIOR_WEIGHT = 3  # the drafter's own estimate counts as this many observations
_MEMORY = 300  # observations that a band's average covers


class Draft(msgspec.Struct):
    tokens: list[int] = []
    probs: list[float] = []  # for each token, the probability that it and all before it are accepted
    matched: int | None = None  # for a copy: how many of the output's last tokens matched the source there


NO_DRAFT = Draft()  # shared, so never add to it


class Calibration:
    """Learns the acceptance rate that goes with each level of a neural drafter's confidence.

    A small model doubts many tokens that its verifier accepts. A drafter that reads text unlike its training data is
    sure of tokens that are rejected.
    """

    def __init__(self) -> None:
        self._offsets = [0.0] * (_BANDS + 1)  # acceptance rate minus confidence
        self._counts = [_PRIOR_WEIGHT] * (_BANDS + 1)

    def corrected(self, probs: Sequence[float]) -> list[float]:
        """Correct a draft's `probs` by what has been learnt."""
        corrected = []
        before = joint = 1.0
        for prob in probs:
            confidence = prob / before if prob < before else 1.0
            rate = confidence + self._offsets[floor(confidence * _BANDS)]
            if rate < 1.0:
                joint *= rate if rate > 0.0 else 0.0
            corrected.append(joint)
            before = prob
        return corrected

    def learn(self, tokens: Sequence[int], probs: Sequence[float], output: Sequence[int]) -> None:
        """Compare an uncorrected draft with the tokens that were then output."""
        before = 1.0
        for token, prob, taken in zip(tokens, probs, output, strict=False):
            confidence = prob / before if prob < before else 1.0
            band = floor(confidence * _BANDS)
            if self._counts[band] < _MEMORY:
                self._counts[band] += 1
            self._offsets[band] += ((token == taken) - confidence - self._offsets[band]) / self._counts[band]
            if token != taken:
                break
            before = prob


@dataclass(frozen=True, slots=True)
class DraftLimit:
    """How much the planner wants drafted for one hypothesis."""

    length: int
    min_prob: float = 0.0  # a drafter that pays for each token may stop once its draft is less likely than this
    only_matches: bool = False  # copy only if the output's last two tokens are in the source
    calibration: Calibration | None = None  # corrects a neural drafter's probabilities before `min_prob` applies


class Drafter(Protocol):
    def draft(self, hypotheses: Sequence[Hypothesis], limits: Sequence[DraftLimit]) -> list[Draft]:
        """Make a draft for each hypothesis. They come in the order of their slots, from slot 0."""
