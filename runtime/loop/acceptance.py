"""Spec-Verification: which drafted tokens stand."""

import math
from collections.abc import Callable, Sequence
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


class Accepted(NamedTuple):
    drafted: Sequence[int]  # the start of the draft that stands
    added: int | None  # the verifier's token after it; None if the draft ended the output

    @property
    def tokens(self) -> list[int]:
        return [*self.drafted] if self.added is None else [*self.drafted, self.added]


def accept_draft(
    row: Row, verdict: Verdict, rules: Rules, choose: Callable[[int], int], relaxation: Relaxation | None = None
) -> Accepted:
    """Keep drafted tokens up to the first that fails, and there take the verifier's own.

    `choose(index)` is the token that the search would take after `row.tokens[index]`. Without a relaxation only that
    very token passes, and so the output is the same as with no draft at all.
    """

    def verifiers_token(index: int) -> int:
        forced = rules.forced(row.position + index)
        score = verdict.scores[index]
        if math.isnan(score) or score == math.inf:
            raise overflow_error()
        if forced is not None:
            return forced
        if score == -math.inf:
            raise all_banned_error()
        return choose(index)

    def near_enough(index: int) -> bool:
        if relaxation is None or rules.forced(row.position + index) is not None:
            return False
        return relaxation.passes(verdict, index)

    draft = row.tokens[1:]
    for index, drafted in enumerate(draft):
        chosen = verifiers_token(index)
        if drafted != chosen and not near_enough(index):
            return Accepted(draft[:index], chosen)
        if drafted in rules.end_tokens:
            return Accepted(draft[: index + 1], None)
    return Accepted(draft, verifiers_token(len(draft)))


def overflow_error() -> DeviceError:
    return DeviceError("The model gave no finite logit for this source: it overflowed. Export it in fp32 or bf16.")


def all_banned_error() -> InputError:
    return InputError("The generation rules ban every token at some position. Loosen them.")
