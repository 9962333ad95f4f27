"""Beam search, as transformers does it. Each beam has a slot of its own in the loop, and nothing is drafted."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.verifier.contract import apply_edits
from specdec.runtime.loop.acceptance import not_finite
from specdec.runtime.loop.request import Request
from specdec.runtime.result import Alternative
from specdec.runtime.search.sampling import log_softmax


class _Candidate(NamedTuple):
    total: float
    beam: Request
    history: list[int]
    logprobs: list[float]


class BeamSearch:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.beams = [
            Request(request.source, request.options, request.rules, request.history, parent=request)
            for _ in range(request.options.num_beams)
        ]
        self._totals = {self.beams[0]: 0.0}  # a beam without a total is only a copy of another
        self._finished: list[Alternative] = []

    def advance(self, logits: Mapping[Request, Array]) -> list[tuple[Request, Request]]:
        """Extend every beam by a token. Returns the pairs of beams whose cache must be copied, from and to."""
        request, width = self.request, len(self.beams)
        kept = max(2, 1 + len(request.rules.end_tokens)) * width  # enough that `width` of them go on
        if not all(math.isfinite(logits[beam].sum()) for beam in self._totals):
            request.fail(not_finite(math.nan))
            return []
        found = [each for beam in self._totals for each in self._extensions(beam, logits[beam], kept)]
        length, running = self.beams[0].position + 1, []
        for rank, each in enumerate(sorted(found, key=lambda each: -each.total)[:kept]):
            reason = request.rules.finish_reason(length, each.history[-1])
            if reason is None:
                running.append(each)
            elif rank < width:
                logprobs = each.logprobs if request.options.logprobs else None
                self._finished.append(
                    Alternative("", each.history[1:], reason, self._score(each.total, length), logprobs)
                )
        self._finished = sorted(self._finished, key=lambda each: -each.score)[:width]
        request.stats.steps += 1
        if running and self._may_improve(running[0].total, length):
            return self._assign(running[:width])
        self._finish()
        return []

    def _extensions(self, beam: Request, logits: Array, count: int) -> list[_Candidate]:
        own = log_softmax(logits)
        forced = beam.rules.forced(beam.position)
        if forced is None:
            scores = own.copy()
            apply_edits(scores, beam.rules.edits(beam.history))
            if beam.options.renormalize_logits and math.isfinite(scores.max()):
                scores = log_softmax(scores)
            best = np.argpartition(scores, -count)[-count:] if count < len(scores) else np.arange(len(scores))
            gains = dict(zip(best.tolist(), scores[best].tolist(), strict=True))
        else:
            gains = {forced: 0.0}
        return [
            _Candidate(self._totals[beam] + gain, beam, [*beam.history, token], [*beam.logprobs, own.item(token)])
            for token, gain in gains.items()
            if gain > -math.inf
        ]

    def _score(self, total: float, length: int) -> float:
        return float(total / max(length - self.request.rules.prompt_length, 1) ** self.request.options.length_penalty)

    def _may_improve(self, best_total: float, length: int) -> bool:
        options = self.request.options
        if len(self._finished) < len(self.beams):
            return True
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self.request.rules.most_tokens
        return options.early_stopping is not True and self._score(best_total, length) > self._finished[-1].score

    def _assign(self, running: list[_Candidate]) -> list[tuple[Request, Request]]:
        """A beam's best extension stays in its slot. Other extensions take the slots of beams that have none."""
        staying = {each.beam: each for each in reversed(running)}
        homeless = [each for each in running if staying[each.beam] is not each]
        self._totals, copies = {}, []
        for beam in self.beams:
            each = staying.get(beam) or (homeless.pop(0) if homeless else None)
            beam.history, beam.logprobs = (each or running[0]).history, (each or running[0]).logprobs
            if each is not None:
                self._totals[beam] = each.total
                if each.beam is not beam:
                    copies.append((each.beam, beam))
        return copies

    def _finish(self) -> None:
        request = self.request
        if not self._finished:
            request.fail(not_finite(-math.inf))
            return
        request.ranking = self._finished[: request.options.num_return_sequences]
        best, stats = request.ranking[0], request.stats
        request.history, request.logprobs = [request.history[0], *best.token_ids], best.logprobs or []
        stats.tokens_by_step = [int(step < request.position) for step in range(stats.steps)]
        stats.tokens_per_step = request.position / stats.steps
        request.finish_reason = best.finish_reason
