"""Beam search, as transformers does it. Each beam is a hypothesis with a slot of its own, and nothing is drafted."""

import dataclasses
import math
from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.logits import TopToken, TopWanted, top_tokens
from specdec.runtime.loop.request import Fork, Hypothesis, Output
from specdec.runtime.loop.step import all_banned_error, overflow_error
from specdec.runtime.options import Options
from specdec.runtime.result import FinishReason, Stats, TopLogprobs


class _Candidate(NamedTuple):
    """A beam with one more token."""

    total: float  # its log-probability, after the rules
    beam: Hypothesis
    history: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs] | None


class _Finished(NamedTuple):
    score: float
    candidate: _Candidate
    reason: FinishReason


class BeamSearch:
    def __init__(
        self, first: Hypothesis, options: Options, stats: Stats, beams: list[Hypothesis] | None = None
    ) -> None:
        """Pass `beams` to reuse hypotheses that already have slots. Each must have the same history as `first`."""
        self.hypotheses = beams or [dataclasses.replace(first) for _ in range(options.num_beams)]
        self.outputs: list[Output] = []
        self._rules = first.rules
        self._options = options
        self._stats = stats
        self._totals = {self.hypotheses[0]: 0.0}  # log-probabilities of the live beams; others only hold a slot
        self._finished: list[_Finished] = []  # the best first
        self._ranks_on_host = self._rules.has_biases or options.top_logprobs > 0
        self._is_exact = options.logprobs  # whether a screened head may not estimate the softmax
        # Candidates from each beam. Enough of them continue, even if every end token is among them.
        self._top_count = options.num_beams + max(options.num_beams, len(self._rules.end_tokens))

    def row(self, hypothesis: Hypothesis, draft: list[int]) -> Row:
        """Ask only for the likeliest few tokens, or for the log-probability of a forced token."""
        history = hypothesis.history
        position = hypothesis.position
        if (forced := self._rules.forced(position)) is not None:
            return Row(history[-1:], position, wants_logits=True, forced={0: forced}, ranking_size=1)
        if self._ranks_on_host:
            return Row(history[-1:], position, wants_logits=True)
        return Row(history[-1:], position, top=self._wanted(hypothesis))

    def _wanted(self, beam: Hypothesis) -> TopWanted:
        edits = self._rules.edits(beam.history)
        return TopWanted(self._top_count, edits, self._options.renormalize_logits, self._is_exact)

    def accept(self, rows: Sequence[Row], verdicts: Sequence[Verdict]) -> Sequence[Fork]:
        """Extend every beam by a token."""
        beam_count = len(self.hypotheses)
        length = self.hypotheses[0].position + 1
        extensions = self._extensions(verdicts)
        top_logprobs = self._top_logprobs(verdicts)
        running = []
        for rank, (total, beam, token, logprob) in enumerate(extensions):
            history = [*beam.history, token]
            reason = self._rules.finish_reason(history)
            if reason is not None and rank >= beam_count:
                continue
            candidate = _Candidate(total, beam, history, [*beam.logprobs, logprob], top_logprobs.get(beam))
            if reason is None:
                running.append(candidate)
            else:
                self._finished.append(_Finished(self._score(total, length), candidate, reason))
            if len(running) == beam_count:
                break
        self._finished.sort(key=lambda finished: -finished.score)
        del self._finished[beam_count:]
        self._stats.steps += 1

        if running and self._may_improve(running[0].total, length):
            return self._continue_with(running)
        self._finish()
        return ()

    def settled_ids(self) -> list[int]:
        """Nothing is settled before the end, since any beam may still win."""
        return []

    def _extensions(self, verdicts: Sequence[Verdict]) -> list[tuple[float, Hypothesis, int, float]]:
        """List the candidates, best first: total log-probability, beam, new token, and that token's log-probability."""
        extensions = [
            (total + gain, beam, token, logprob)
            for beam, total in self._totals.items()
            for token, gain, logprob in self._next_tokens(beam, verdicts[beam.slot])
            if gain > -math.inf
        ]
        extensions.sort(key=itemgetter(0), reverse=True)
        return extensions

    def _top_logprobs(self, verdicts: Sequence[Verdict]) -> dict[Hypothesis, list[TopLogprobs]]:
        """Get each live beam's `top_logprobs` up to this step, if the options ask for them."""
        return {
            beam: beam.top_logprobs + verdicts[beam.slot].top_logprobs(1, self._options.top_logprobs)
            for beam in self._totals
            if beam.top_logprobs is not None
        }

    def _next_tokens(self, beam: Hypothesis, verdict: Verdict) -> Sequence[TopToken]:
        if not math.isfinite(verdict.scores[0]):
            raise overflow_error()
        if (forced := self._rules.forced(beam.position)) is not None:
            return [(forced, 0.0, verdict.logprobs([forced])[0])]
        if not self._ranks_on_host:
            return verdict.top
        assert verdict.logits is not None
        return top_tokens(verdict.logits[0], self._wanted(beam), self._rules.biases(beam.history))

    def _score(self, total: float, length: int) -> float:
        generated = max(length - self._rules.prompt_length, 1)
        return float(total / generated**self._options.length_penalty)

    def _may_improve(self, best_total: float, length: int) -> bool:
        options = self._options
        if len(self._finished) < len(self.hypotheses):
            return True
        if options.early_stopping is True:
            return False
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self._rules.max_tokens
        return self._score(best_total, length) > self._finished[-1].score

    def _continue_with(self, running: list[_Candidate]) -> list[Fork]:
        """A beam's best extension stays in its slot. Its other extensions take the slots of beams that have none."""
        staying: dict[Hypothesis, _Candidate] = {}
        moving: deque[_Candidate] = deque()
        for candidate in running:
            if candidate.beam in staying:
                moving.append(candidate)
            else:
                staying[candidate.beam] = candidate

        self._totals = {}
        forks = []
        for beam in self.hypotheses:
            if beam in staying:
                candidate = staying[beam]
                self._totals[beam] = candidate.total
            elif moving:
                candidate = moving.popleft()
                self._totals[beam] = candidate.total
                forks.append(Fork(candidate.beam, beam))
            else:  # the rules left too few candidates; this beam keeps in step, and its verdict is not read
                candidate = running[0]
            beam.history = candidate.history
            beam.logprobs = candidate.logprobs
            beam.top_logprobs = candidate.top_logprobs
        return forks

    def _finish(self) -> None:
        if not self._finished:
            raise all_banned_error()
        outputs = [
            Output(
                each.history[1:], reason, each.logprobs if self._options.logprobs else None, score, each.top_logprobs
            )
            for score, each, reason in self._finished[: self._options.num_return_sequences]
        ]
        length = len(outputs[0].token_ids)
        stats = self._stats
        stats.tokens_by_step = [1] * length + [0] * (stats.steps - length)  # the search may go on after the best ends
        stats.tokens_per_step = length / stats.steps
        self.outputs = outputs  # last, since another thread may take the result as soon as it is here
