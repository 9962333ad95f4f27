"""Draw tokens from the verifier's distribution."""

import random

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.runtime.options import Options


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


class Sampler:
    """Each output position has a random number of its own, so a seed gives one output whatever is drafted."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._random = random.Random(options.seed)
        self._numbers: list[float] = []

    def draw(self, logits: Array, position: int) -> int:
        """Temperature, then top-k, then top-p, as in transformers."""
        options = self._options
        while len(self._numbers) <= position:
            self._numbers.append(self._random.random())
        least = np.partition(logits, -options.top_k)[-options.top_k] if 0 < options.top_k < len(logits) else -np.inf
        tokens = np.flatnonzero(logits >= least)
        weights = np.exp((logits[tokens].astype(np.float64) - float(logits.max())) / options.temperature)
        if options.top_p < 1:
            rising = np.argsort(weights)
            totals = np.cumsum(weights[rising])
            weights[rising[:-1][totals[:-1] <= (1 - options.top_p) * totals[-1]]] = 0
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, (1 - self._numbers[position]) * totals[-1])])
