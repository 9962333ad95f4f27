"""Sampling: draw each token from the verifier's distribution.

A drafted token stands if it is the very token drawn. So it is kept with its own probability, and otherwise the token
comes from the rest of the distribution: the rule of speculative sampling, for a drafter that proposes one token.
"""

import random
from functools import cached_property

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.edits import apply_edits
from specdec.runtime.options import Options
from specdec.runtime.search.single import SingleSearch


class SamplingSearch(SingleSearch):
    needs_logits = True

    def choose(self, row: Row, verdict: Verdict, index: int) -> int:
        assert verdict.logits is not None
        logits = verdict.logits[index].copy()
        apply_edits(logits, row.edits[index])
        return draw(logits, self._options, self._numbers[row.position + index])

    @cached_property
    def _numbers(self) -> list[float]:
        """Each output position has a random number of its own, so a seed gives one output whatever is drafted."""
        generator = random.Random(self._options.seed)
        return [generator.random() for _ in range(self.hypotheses[0].rules.max_tokens)]


def draw(logits: Array, options: Options, number: float) -> int:
    """The token that a number from [0, 1) picks, after temperature, top-k and top-p as in transformers."""
    threshold = -np.inf
    if 0 < options.top_k < len(logits):
        threshold = np.partition(logits, -options.top_k)[-options.top_k]
    tokens = np.flatnonzero(logits >= threshold)
    weights = np.exp((logits[tokens].astype(np.float64) - float(logits.max())) / options.temperature)
    if options.top_p < 1:
        rising = np.argsort(weights)
        totals = np.cumsum(weights[rising])
        in_tail = totals <= (1 - options.top_p) * totals[-1]
        in_tail[-1] = False  # the likeliest token always stays
        weights[rising[in_tail]] = 0
    totals = np.cumsum(weights)
    return int(tokens[np.searchsorted(totals, (1 - number) * totals[-1])])
