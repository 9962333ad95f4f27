"""Sampling: draw each token from the verifier's distribution.

A drafted token is accepted only if it is the token that was drawn. That keeps the distribution exactly: it is the rule
of speculative sampling, for a drafter that puts all its probability on one token.
"""

import random
from functools import cached_property

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.logits import apply_edits
from specdec.runtime.loop.request import Hypothesis
from specdec.runtime.options import Options
from specdec.runtime.result import Stats
from specdec.runtime.search.greedy import GreedySearch

_SPARE_TOP = 12  # tokens that tie with the last of the top k may be drawn too, and in 16 bits ties are common


class SamplingSearch(GreedySearch):
    """Like greedy search, except that each token is drawn."""

    def __init__(self, hypothesis: Hypothesis, options: Options, stats: Stats) -> None:
        super().__init__(hypothesis, options, stats)
        self.wants_logits = True
        self.ranking_size = options.top_k + _SPARE_TOP if options.top_k else None

    def sample(self, row: Row, verdict: Verdict, index: int) -> int:
        """Draw the token that follows `row.tokens[index]`."""
        number = self._numbers[row.position + index]
        if verdict.ranking is None:
            unedited = verdict.logits
        elif (likeliest := verdict.ranking.likeliest(index, self._options.top_k)) is None:
            unedited = verdict.ranking.fetch_logits()
        else:
            tokens, scores = likeliest
            return int(tokens[draw(scores, self._options, number)])
        assert unedited is not None
        logits = unedited[index].copy()
        if row.edits:
            apply_edits(logits, row.edits[index])
        return draw(logits, self._options, number)

    @cached_property
    def _numbers(self) -> list[float]:
        """A random number for each output position, so that a seed gives the same output whatever is drafted."""
        generator = random.Random(self._options.seed)
        return [generator.random() for _ in range(self.hypotheses[0].rules.max_tokens)]


def draw(logits: Array, options: Options, number: float) -> int:
    """Pick a token with a number from [0, 1), after temperature, top-k and top-p as in transformers."""
    threshold = -np.inf
    if 0 < options.top_k < len(logits):
        threshold = np.partition(logits, -options.top_k)[-options.top_k]
    tokens = np.flatnonzero(logits >= threshold)
    weights = np.exp((logits[tokens].astype(np.float64) - float(logits.max())) / options.temperature)
    if options.top_p < 1:
        _drop_tail(weights, 1 - options.top_p)
    totals = np.cumsum(weights)
    return int(tokens[np.searchsorted(totals, (1 - number) * totals[-1])])


def _drop_tail(weights: Array, share: float) -> None:
    """Zero the smallest weights, up to that share of the total. The largest always stays."""
    rising = np.sort(weights)  # several times quicker than argsort
    totals = np.cumsum(rising)
    count = min(int(np.searchsorted(totals, share * totals[-1], side="right")), len(weights) - 1)
    smaller = weights < rising[count]
    tied = np.flatnonzero(weights == rising[count])[: count - np.count_nonzero(smaller)]
    weights[smaller] = 0
    weights[tied] = 0
