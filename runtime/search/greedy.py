"""Greedy search: take the verifier's best token. With `beta` above 1, also accept drafted tokens near the best."""

from collections.abc import Callable, Sequence

from specdec.engines.verifier.contract import Row, Verdict, verdict_from_logits
from specdec.engines.verifier.logits import apply_biases
from specdec.runtime.loop.request import Fork, Hypothesis, Output
from specdec.runtime.loop.step import Relaxation, accept_draft
from specdec.runtime.options import Options
from specdec.runtime.result import Stats


class GreedySearch:
    sample: Callable[[Row, Verdict, int], int] | None = None  # SamplingSearch has this method

    def __init__(self, hypothesis: Hypothesis, options: Options, stats: Stats) -> None:
        self.hypotheses = [hypothesis]
        self.outputs: list[Output] = []
        self.wants_logits = options.logprobs
        self.ranking_size = 1 if options.logprobs else None
        self.relaxation = Relaxation(options.beta, options.tau) if options.beta > 1 else None
        self._options = options
        self._stats = stats

    def row(self, hypothesis: Hypothesis, draft: list[int]) -> Row:
        history = hypothesis.history
        rules = hypothesis.rules
        position = len(history) - 1
        row = Row([history[-1], *draft], position, rules.edits_along(history, draft))
        row.forced = rules.forced_along(position, len(draft) + 1)
        if self.wants_logits or rules.has_biases:
            row.wants_logits = True
            row.ranking_size = None if rules.has_biases else self.ranking_size
        if self.relaxation is not None:
            row.wants_ranks = True
        return row

    def accept(self, rows: Sequence[Row], verdicts: Sequence[Verdict]) -> Sequence[Fork]:
        (hypothesis,) = self.hypotheses
        row = rows[hypothesis.slot]
        verdict = verdicts[hypothesis.slot]
        rules = hypothesis.rules
        deciding = _with_biases(hypothesis, row, verdict) if rules.has_biases else verdict
        tokens, accepted = accept_draft(row, deciding, rules.end_tokens, self.sample, self.relaxation)
        if rules.has_stop_strings:
            tokens = rules.up_to_stop(hypothesis.history, tokens)
            accepted = min(accepted, len(tokens))

        count = len(tokens)
        hypothesis.history += tokens
        hypothesis.state_row = verdict.state_row + count - 1
        if self._options.logprobs:
            hypothesis.logprobs += verdict.logprobs(tokens)
        if hypothesis.top_logprobs is not None:
            hypothesis.top_logprobs += verdict.top_logprobs(count, self._options.top_logprobs)

        stats = self._stats
        stats.steps += 1
        stats.drafted += len(row.tokens) - 1
        stats.accepted += accepted
        stats.tokens_by_step.append(count)
        stats.tokens_per_step = (row.position + count) / stats.steps

        if reason := rules.finish_reason(hypothesis.history):
            logprobs = hypothesis.logprobs if self._options.logprobs else None
            self.outputs = [Output(self.settled_ids(), reason, logprobs, top_logprobs=hypothesis.top_logprobs)]
        return ()

    def settled_ids(self) -> list[int]:
        return self.hypotheses[0].history[1:]


def _with_biases(hypothesis: Hypothesis, row: Row, verdict: Verdict) -> Verdict:
    """Apply `sequence_bias` on the host, and work the verdict out again."""
    assert verdict.logits is not None
    logits = verdict.logits.copy()
    for index in range(len(row.tokens)):
        apply_biases(logits[index], hypothesis.rules.biases([*hypothesis.history, *row.tokens[1 : index + 1]]))
    return verdict_from_logits(logits, row, verdict.state_row)
