"""Scoring: feed a given output through the verifier, in the widest passes that the bundle allows."""

import math
from collections.abc import Sequence

from specdec.engines.verifier.contract import Row, Verdict
from specdec.runtime.loop.request import Fork, Hypothesis, Output
from specdec.runtime.loop.step import overflow_error
from specdec.runtime.result import Stats


class ScoringSearch:
    def __init__(self, hypothesis: Hypothesis, target: list[int], width: int, stats: Stats) -> None:
        self.hypotheses = [hypothesis]
        self.outputs: list[Output] = []
        self._target = target
        self._width = width
        self._stats = stats

    def row(self, hypothesis: Hypothesis, draft: list[int]) -> Row:
        scored = self._next_tokens(hypothesis)
        return Row(
            [hypothesis.history[-1], *scored[:-1]],
            hypothesis.position,
            wants_logits=True,
            forced=dict(enumerate(scored)),  # so that a GPU sends their log-probabilities, and not all the logits
            ranking_size=1,
        )

    def accept(self, rows: Sequence[Row], verdicts: Sequence[Verdict]) -> Sequence[Fork]:
        (hypothesis,) = self.hypotheses
        verdict = verdicts[hypothesis.slot]
        if not all(map(math.isfinite, verdict.scores)):
            raise overflow_error()
        scored = self._next_tokens(hypothesis)
        hypothesis.history += scored
        hypothesis.logprobs += verdict.logprobs(scored)
        hypothesis.state_row = verdict.state_row + len(scored) - 1

        stats = self._stats
        stats.steps += 1
        stats.tokens_by_step.append(len(scored))
        stats.tokens_per_step = hypothesis.position / stats.steps
        if hypothesis.position == len(self._target):
            self.outputs = [Output(self._target, "eos", hypothesis.logprobs)]
        return ()

    def settled_ids(self) -> list[int]:
        return self.hypotheses[0].history[1:]

    def _next_tokens(self, hypothesis: Hypothesis) -> list[int]:
        return self._target[hypothesis.position : hypothesis.position + self._width]
