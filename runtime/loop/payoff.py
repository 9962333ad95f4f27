"""Whether a neural drafter pays, and how far it should draft: the paper's cost model, with measured terms.

A step gives Tok tokens in t_d + t_v. A drafter with an encoder of its own also pays for that, once for each source.
Times are kept as shares of the verifier's, so that they hold while the machine's speed drifts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from specdec.runtime.loop.contracts import NeuralDrafter
from specdec.runtime.loop.costs import VerifierCosts, batch_group

_FIRST_RATE = 0.7  # at which drafted tokens are accepted, until that is known
_FIRST_SHARE = 0.2
_PRIOR_WEIGHT = 4  # drafts that what was known counts as, at first and when a trial starts
_MEMORY = 100  # drafts that a rate reflects

# The model flatters a drafter: copying alone gains a little too, and a second model slows the verifier's own passes by
# pushing its weights out of the CPU's cache.
_LEAST_GAIN = 1.08  # to pass a trial
_LEAST_GAIN_TO_GO_ON = 1.01  # lower, since the gain swings with the text and the machine, and a rest outlasts a dip

_PLAN_EVERY = 16  # steps
_WIDEN_EVERY = 4  # plans; then one more position is drafted, or what is known of it would go stale
_SPARE_POSITIONS = 2  # beyond the best fixed length, for the steps in which a lone request's drafter is sure
_WORTH_A_POSITION = 0.05  # a spare one's mean chance

# A drafter that does not pay rests, and then has a trial, since the text may have changed.
_TRIAL_ROWS = 12  # steps times the batch
_TRIAL_LENGTH = 2
_TRIAL_SHARE = 0.01  # of the time, the encoding and catching up that a trial needs included
_SHORTEST_REST = 128  # steps


@dataclass(slots=True)
class DraftPlan:
    """For one group of batch sizes."""

    length: int = 0  # of timed drafts; 0 while the drafter rests
    least_chance: float = 0.0  # below which another pass is not worth its time, if each token takes one
    steps_left: int = 0  # until the next plan
    count: int = 0  # of plans so far
    on_trial: bool = False
    just_woken: bool = True  # the next draft is slow: nothing is in the CPU's cache, and it has output to catch up on
    share: float | None = None  # t_d, of `_unit_seconds`
    seconds: float = 0.0  # that the drafter has taken under this plan


class Payoff:
    def __init__(self, costs: VerifierCosts, drafter: NeuralDrafter) -> None:
        self._costs = costs
        self._longest = drafter.longest
        self._pass_for_each_token = drafter.pass_for_each_token
        self._plans: dict[int, DraftPlan] = defaultdict(DraftPlan)  # by batch group
        self._rates = [_FIRST_RATE] * drafter.longest  # that each position is accepted, if all before it are
        self._weights = [float(_PRIOR_WEIGHT)] * drafter.longest
        self._expected = self._expected_by_length()
        self._encoding: float | None = None  # for a token of the source, as a share of a plain step
        self._source_tokens = self._output_tokens = 1.0  # of a request, lately

    def expected_tokens(self, length: int) -> float:
        """How many tokens of a draft this long are accepted."""
        return self._expected[length]

    def plan(self, batch: int) -> DraftPlan:
        """For the next step."""
        plan = self._plans[batch_group(batch)]
        if plan.steps_left == 0:
            self._replan(plan, batch)
        plan.steps_left -= 1
        return plan

    def observe_draft(self, chances: Sequence[float]) -> None:
        reached = 1.0
        for index, chance in enumerate(chances):
            self._weights[index] = min(self._weights[index] + reached, _MEMORY)
            self._rates[index] += (chance - reached * self._rates[index]) / self._weights[index]
            reached = chance

    def observe_drafting(self, plan: DraftPlan, batch: int, length: int, seconds: float) -> None:
        """This includes catching up on the steps that copies took, which goes on for as long as the drafter runs."""
        if plan.just_woken:
            plan.just_woken = False
            return
        plan.share = _moved(plan.share, seconds / self._unit_seconds(batch, length))

    def observe_encoding(self, source_tokens: int, seconds: float) -> None:
        self._encoding = _moved(self._encoding, seconds / source_tokens / self._costs.seconds(1, 1))

    def observe_output(self, source_tokens: int, output_tokens: int) -> None:
        self._source_tokens += 0.1 * (source_tokens - self._source_tokens)
        self._output_tokens += 0.1 * (output_tokens - self._output_tokens)

    def _replan(self, plan: DraftPlan, batch: int) -> None:
        rested = plan.length == 0 and plan.count > 0
        plan.count += 1
        if rested or plan.count == 1:
            self._start_trial(plan, batch)
            return
        self._expected = self._expected_by_length()
        speeds = [self._tokens_a_second(plan, batch, length) for length in range(self._longest + 1)]
        best = speeds.index(max(speeds))
        least_gain = _LEAST_GAIN if plan.on_trial else _LEAST_GAIN_TO_GO_ON
        if speeds[best] < least_gain * speeds[0]:
            trial = plan.seconds if plan.on_trial and plan.count > 2 else 0.0  # the first runs cold, and may mislead
            plan.length = 0
            plan.steps_left = max(int(trial / _TRIAL_SHARE / self._costs.seconds(batch, 1)), _SHORTEST_REST)
        else:
            plan.length = self._with_spare_positions(plan, batch, best)
            plan.least_chance = self._least_chance(plan, batch, best, speeds[best])
            plan.steps_left = _PLAN_EVERY
        plan.on_trial = False
        plan.seconds = 0.0

    def _start_trial(self, plan: DraftPlan, batch: int) -> None:
        is_first = plan.count == 1
        plan.length = min(2 * _TRIAL_LENGTH if is_first and batch == 1 else _TRIAL_LENGTH, self._longest)
        plan.least_chance = self._least_chance(plan, batch, 1, self._tokens_a_second(plan, batch, 1))
        plan.steps_left = max(_TRIAL_ROWS // batch, 2)
        plan.on_trial = plan.just_woken = True
        plan.seconds = 0.0
        if not is_first:
            self._weights = [min(weight, 4 * _PRIOR_WEIGHT) for weight in self._weights]

    def _with_spare_positions(self, plan: DraftPlan, batch: int, length: int) -> int:
        if batch == 1:
            if self._pass_for_each_token:  # it stops by itself
                return self._longest
            furthest = min(length + _SPARE_POSITIONS, self._longest)
            while length < furthest and self._expected[length + 1] - self._expected[length] > _WORTH_A_POSITION:
                length += 1
        if plan.count % _WIDEN_EVERY == 0:
            length += 1
        return min(length, self._longest)

    def _least_chance(self, plan: DraftPlan, batch: int, length: int, speed: float) -> float:
        """One more token is worth its pass if it is likelier to be accepted than what that time would give anyway."""
        verifying = (self._costs.seconds(batch, length + 1) - self._costs.seconds(batch, 1)) / length
        seconds = self._drafting_seconds(plan, batch, 1) + verifying
        return speed * seconds / max(self._rates[min(1, self._longest - 1)], 0.01)

    def _tokens_a_second(self, plan: DraftPlan, batch: int, length: int) -> float:
        """For each row, with drafts of one length."""
        verifying = self._costs.seconds(batch, length + 1)
        if length == 0:
            return 1 / verifying
        tokens = 1 + self._expected[length]
        source_tokens = batch * tokens * self._source_tokens / self._output_tokens  # that a step uses up
        encoding = source_tokens * (self._encoding or 0.0) * self._costs.seconds(1, 1)
        return tokens / (self._drafting_seconds(plan, batch, length) + verifying + encoding)

    def _drafting_seconds(self, plan: DraftPlan, batch: int, length: int) -> float:
        return (_FIRST_SHARE if plan.share is None else plan.share) * self._unit_seconds(batch, length)

    def _unit_seconds(self, batch: int, length: int) -> float:
        """What the verifier would take for the drafter's passes."""
        if self._pass_for_each_token:
            return length * self._costs.seconds(batch, 1)
        return self._costs.seconds(batch, length)

    def _expected_by_length(self) -> list[float]:
        return list(accumulate(accumulate(self._rates, mul), initial=0.0))


def _moved(known: float | None, seen: float) -> float:
    """Any timing may have been interrupted, so one that is far above the others is not believed in full."""
    if not known or seen < known / 2:
        return seen
    return known + 0.1 * (min(seen, 3 * known) - known)
