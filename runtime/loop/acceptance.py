"""Spec-Verification: which drafted tokens stand."""

import math
import sys

from specdec.engines.errors import DeviceError, InputError, SpecDecError
from specdec.engines.verifier.contract import Row, Verdict, apply_edits
from specdec.runtime.loop.request import Request
from specdec.runtime.search.sampling import Sampler


def not_finite(score: float) -> SpecDecError:
    if score == -math.inf:
        return InputError("The generation rules ban every token at some position. Loosen them.")
    return DeviceError("The model gave no finite logit for this source: it overflowed. Export it in fp32 or bf16.")


def accept(request: Request, row: Row, verdict: Verdict) -> list[int]:
    """The drafted tokens up to the first that fails, then the verifier's own."""
    tokens: list[int] = []
    for index, score in enumerate(verdict.scores):
        forced = request.rules.forced(request.position + index)
        if not math.isfinite(score) and (forced is None or score != -math.inf):
            raise not_finite(score)
        own = _own_token(request, row, verdict, index) if forced is None else forced
        drafted = row.tokens[index + 1] if index + 1 < len(row.tokens) else None
        if drafted is None or not (drafted == own or (forced is None and _passes(request, verdict, index))):
            return [*tokens, own]
        tokens.append(drafted)
        if drafted in request.rules.end_tokens:
            break
    return tokens


def _own_token(request: Request, row: Row, verdict: Verdict, index: int) -> int:
    """The verifier's best token, or a sample.

    A drafted token equals the sample with its own probability, and otherwise the sample comes from the rest of the
    distribution. That is the rule of speculative sampling for a drafter that proposes one token.
    """
    if not request.options.do_sample:
        return verdict.best[index]
    assert verdict.logits is not None
    logits = verdict.logits[index].copy()
    apply_edits(logits, row.edits[index])
    sampler: Sampler = request.notes.get(Sampler) or request.notes.setdefault(Sampler, Sampler(request.options))
    return sampler.draw(logits, request.position + index)


def _passes(request: Request, verdict: Verdict, index: int) -> bool:
    """Whether a drafted token is among the `beta` best, and within `tau` of the best in log-probability."""
    beta = request.options.beta
    tau = min(request.options.tau, sys.float_info.max)  # a banned token is infinitely far, and must never pass
    return beta > 1 and verdict.ranks[index] < beta and verdict.gaps[index] <= tau
