"""One step of speculative decoding (Xia et al. 2023).

A drafter proposes a few tokens, and the verifier scores them all in one pass. Drafted tokens are accepted up to the
first that fails, and there the verifier's own token is taken. So a step gives from 1 to `draft length + 1` tokens.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from specdec.engines.errors import DeviceError, InputError, SpecDecError
from specdec.engines.verifier.contract import Row, Verdict, Verifier
from specdec.runtime.loop.request import Hypothesis, Request


def step(
    requests: Sequence[Request], hypotheses: Sequence[Hypothesis], drafter: "Drafting", verifier: Verifier
) -> None:
    """Advance every request by at least one token. `hypotheses` are the requests' own, in the order of their slots."""
    # Draft: guess the next tokens of each hypothesis. A draft may be empty.
    drafts = drafter.draft(hypotheses)

    # Verify: score each hypothesis's last token and its draft, all in one pass.
    by_slot = {}
    for request in requests:
        for hypothesis in request.search.hypotheses:
            by_slot[hypothesis.slot] = request.search.row(hypothesis, drafts[hypothesis.slot])
    rows = [by_slot[slot] for slot in range(len(drafts))]
    verdicts = verifier.verify(rows)
    drafter.observe_pass(requests, rows)

    # Accept: each search takes its tokens, with `accept_draft` below. The next pass overwrites any rejected ones.
    for request in requests:
        try:
            forks = request.search.accept(rows, verdicts)
        except SpecDecError as error:
            request.fail(error.with_traceback(None))
            continue
        for fork in forks:  # only beam search has any
            verifier.slots.copy_output(fork.old.slot, fork.new.slot, fork.new.position)


def accept_draft(
    row: Row,
    verdict: Verdict,
    end_tokens: frozenset[int],
    sample: Callable[[Row, Verdict, int], int] | None = None,
    relaxation: "Relaxation | None" = None,
) -> tuple[list[int], int]:
    """Apply the paper's Spec-Verification. Return the step's new tokens, and how many of them were drafted.

    A drafted token is accepted if it is the token that the verifier chooses, so the output is the same as with no
    draft. The verifier's choice is the forced token if `row.forced` has one, otherwise the sampled token if `sample` is
    given, and otherwise its best token.
    """
    forced = row.forced or _NONE_FORCED
    needs_checks = sample is not None or forced or not math.isfinite(sum(verdict.scores))  # false in most steps
    tokens = row.tokens
    accepted = 0
    for chosen in verdict.best:
        if needs_checks:
            _check_score(verdict.scores[accepted], accepted in forced)
            if accepted in forced:
                chosen = forced[accepted]
            elif sample is not None:
                chosen = sample(row, verdict, accepted)
        if accepted == len(tokens) - 1:  # the whole draft is accepted, and the verifier adds one more token
            break
        drafted = tokens[accepted + 1]
        if drafted != chosen and not (relaxation and accepted not in forced and relaxation.passes(verdict, accepted)):
            break
        accepted += 1
        if drafted in end_tokens:
            return [*tokens[1 : accepted + 1]], accepted
    return [*tokens[1 : accepted + 1], chosen], accepted


class Relaxation(NamedTuple):
    """The paper's relaxed acceptance: a drafted token passes if it is among the `beta` best tokens, and within `tau`
    of the best in log-probability.
    """

    beta: int
    tau: float

    def passes(self, verdict: Verdict, index: int) -> bool:
        gap = verdict.gaps[index]
        is_banned = gap == math.inf  # a banned token never passes, even with an infinite tau
        return verdict.ranks[index] < self.beta and gap <= self.tau and not is_banned


class Drafting(Protocol):
    """What a step needs from drafting/planner.py, which chooses the drafter and the draft length."""

    def draft(self, hypotheses: Sequence[Hypothesis]) -> list[list[int]]:
        """Get the drafted tokens to verify for each hypothesis."""

    def observe_pass(self, requests: Sequence[Request], rows: Sequence[Row]) -> None:
        """Record how long drafting and verifying took. The verifier's pass has just ended."""


_NONE_FORCED: Mapping[int, int] = {}


def _check_score(best_score: float, is_forced: bool) -> None:
    if not best_score < math.inf:  # also true of a NaN
        raise overflow_error()
    if best_score == -math.inf and not is_forced:
        raise all_banned_error()


def overflow_error() -> DeviceError:
    error = DeviceError("The model gave no finite logit for this source: it overflowed. Export it in fp32 or bf16.")
    error.is_about_one_source = True
    return error


def all_banned_error() -> InputError:
    return InputError("The generation rules ban every token at some position. Loosen them.")
