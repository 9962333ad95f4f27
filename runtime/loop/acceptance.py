"""Spec-Verification: which drafted tokens stand."""

import math
from collections.abc import Callable
from typing import NamedTuple

from specdec.engines.errors import DeviceError, InputError
from specdec.engines.verifier.contract import Row, Verdict
from specdec.runtime.loop.rules import Rules


class Relaxation(NamedTuple):
    """A drafted token passes if it is among the `beta` best, and within `tau` of the best in log-probability."""

    beta: int
    tau: float

    def passes(self, verdict: Verdict, index: int) -> bool:
        gap = verdict.gaps[index]
        banned = gap == math.inf  # which no tau lets through, not even an infinite one
        return verdict.ranks[index] < self.beta and gap <= self.tau and not banned


def accept_draft(
    row: Row,
    verdict: Verdict,
    rules: Rules,
    choose: Callable[[Row, Verdict, int], int],
    relaxation: Relaxation | None = None,
) -> tuple[list[int], int]:
    """Keep drafted tokens up to the first that fails, and there take the verifier's own. Also counts those kept.

    `choose(row, verdict, index)` is the token that the search would take after `row.tokens[index]`. Without a
    relaxation only that very token passes, and so the output is the same as with no draft at all.
    """
    tokens: list[int] = []
    for index, score in enumerate(verdict.scores):
        if not score < math.inf:  # a NaN too
            raise overflow_error()
        forced = rules.forced(row.position + index)
        if forced is None and score == -math.inf:
            raise all_banned_error()
        chosen = choose(row, verdict, index) if forced is None else forced

        drafted = row.tokens[index + 1] if index + 1 < len(row.tokens) else None
        if drafted is None:
            return [*tokens, chosen], len(tokens)
        if drafted != chosen and not (relaxation and forced is None and relaxation.passes(verdict, index)):
            return [*tokens, chosen], len(tokens)
        tokens.append(drafted)
        if drafted in rules.end_tokens:
            break
    return tokens, len(tokens)


def overflow_error() -> DeviceError:
    error = DeviceError("The model gave no finite logit for this source: it overflowed. Export it in fp32 or bf16.")
    error.is_about_one_source = True
    return error


def all_banned_error() -> InputError:
    return InputError("The generation rules ban every token at some position. Loosen them.")
