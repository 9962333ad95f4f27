"""Estimate whether a neural drafter speeds decoding up, and at which draft length. This is the paper's cost model.

A step takes t_d + t_v, the times of the drafter and the verifier, and gives Tok tokens on average. A drafter's own
encoder runs once for each source. Times are stored relative to the verifier's, so they hold as the machine drifts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul
from statistics import median

from specdec.runtime.drafting.costs import VerifierCosts, batch_group
from specdec.runtime.drafting.neural import NeuralDrafter

# What is assumed before anything has been measured.
_INITIAL_ACCEPTANCE_RATE = 0.7
_INITIAL_RELATIVE_TIME = 0.2
_PRIOR_WEIGHT = 4  # the assumed rate counts as this many drafts
_MEMORY = 100  # drafts that an acceptance rate covers

# The model overrates a drafter: copying alone gains a little too, and a second model slows the verifier by pushing its
# weights out of the CPU's cache.
_MIN_SPEEDUP_TO_START = 1.08
_MIN_SPEEDUP_TO_CONTINUE = 1.01  # lower, since the speedup varies with the text, and a pause lasts longer than a dip

_PLAN_EVERY = 16  # steps
_EXPLORE_EVERY = 4  # plans between those that draft one token more, which keep that position's rate up to date
_SPARE_POSITIONS = 2  # drafted beyond the best length at batch size 1, for the steps in which the drafter is confident
_MIN_SPARE_PROB = 0.05  # the mean probability that a spare position needs

# A drafter that gives no speedup is paused. Later it gets a short trial, since the text may have changed.
_TRIAL_ROWS = 12  # steps times the batch size
_TRIAL_LENGTH = 2
_TRIAL_SHARE = 0.004  # of all time, including the encoding and catching up that a trial needs
_MIN_PAUSE = 128  # steps

# With a small verifier, the CPU's cache and Python's time can undo a modest gain. So such a gain is checked now and
# then: some whole steps are timed with the drafter, and then some while it rests.
_CLEAR_SPEEDUP = 1.4  # needs no check
_FIRST_CHECK = 3  # plans
_CHECK_EVERY = 100
_CHECKED_STEPS = 64  # with the drafter
_REST_STEPS = 48
_OVERRATING_KEPT = 0.95  # at each trial, so that one disturbed check does not pause a drafter for good
_WARMING_STEPS = 8  # of a rest, which are not counted


@dataclass(slots=True)
class DraftPlan:
    """How the neural drafter runs for one group of batch sizes."""

    length: int = 0  # of timed drafts; 0 while the drafter is paused
    min_prob: float = 0.0  # an autoregressive drafter stops once its draft is less likely than this
    steps_left: int = 0  # until the next plan
    count: int = 0  # of plans so far
    on_trial: bool = False
    is_cold: bool = True  # the next draft will be slow: the CPU's cache is cold, and there is output to catch up on
    relative_time: float | None = None  # t_d, as a multiple of `_verifier_seconds`
    seconds: float = 0.0  # that the drafter has taken under this plan
    next_check: int = _FIRST_CHECK  # the `count` from which a check is due
    # During a check, when each step's drafting ended, and the tokens that a row was expected to gain in that step.
    checked_steps: list[tuple[float, float]] | None = None
    is_resting: bool = False
    overrating: float = 1.0  # the estimated speedup divided by the one that the last check measured


class SpeedupModel:
    def __init__(self, costs: VerifierCosts, drafter: NeuralDrafter) -> None:
        self._costs = costs
        self._max_length = drafter.max_length
        self._is_autoregressive = drafter.is_autoregressive
        self._plans: dict[int, DraftPlan] = defaultdict(DraftPlan)  # by batch group
        # The acceptance rate of each draft position, given that all before it were accepted.
        self._rates = [_INITIAL_ACCEPTANCE_RATE] * drafter.max_length
        self._weights = [float(_PRIOR_WEIGHT)] * drafter.max_length
        self._expected = self._expected_by_length()
        self._encoding: float | None = None  # the time to encode a source token, relative to a plain step
        self._source_tokens = self._output_tokens = 1.0  # moving averages for a request

    def expected_tokens(self, length: int) -> float:
        """Get the mean number of accepted tokens in a draft of this length."""
        return self._expected[length]

    def plan(self, batch: int) -> DraftPlan:
        """Get the plan for the next step."""
        plan = self._plans[batch_group(batch)]
        if plan.steps_left == 0:
            self._replan(plan, batch)
        plan.steps_left -= 1
        return plan

    def observe_draft(self, probs: Sequence[float]) -> None:
        reached = 1.0
        for index, prob in enumerate(probs):
            self._weights[index] = min(self._weights[index] + reached, _MEMORY)
            self._rates[index] += (prob - reached * self._rates[index]) / self._weights[index]
            reached = prob

    def observe_drafting(self, plan: DraftPlan, batch: int, length: int, seconds: float) -> None:
        """`seconds` includes catching up on steps that used a copy, which the drafter will always have to do."""
        if plan.is_cold:
            plan.is_cold = False
            return
        plan.relative_time = _moving_average(plan.relative_time, seconds / self._verifier_seconds(batch, length))

    def observe_encoding(self, source_tokens: int, seconds: float) -> None:
        self._encoding = _moving_average(self._encoding, seconds / source_tokens / self._costs.seconds(1, 1))

    def observe_output(self, source_tokens: int, output_tokens: int) -> None:
        self._source_tokens += 0.1 * (source_tokens - self._source_tokens)
        self._output_tokens += 0.1 * (output_tokens - self._output_tokens)

    def _replan(self, plan: DraftPlan, batch: int) -> None:
        was_paused = plan.length == 0 and plan.count > 0 and not plan.is_resting
        plan.count += 1
        if was_paused or plan.count == 1:
            self._start_trial(plan, batch)
            return
        self._expected = self._expected_by_length()
        speeds = [self._tokens_per_second(plan, batch, length) for length in range(self._max_length + 1)]
        self._check_speedup(plan, max(speeds[1:]) / speeds[0])
        if plan.is_resting:
            return
        speeds[0] *= plan.overrating
        best = speeds.index(max(speeds))
        min_speedup = _MIN_SPEEDUP_TO_START if plan.on_trial else _MIN_SPEEDUP_TO_CONTINUE
        if speeds[best] < min_speedup * speeds[0]:
            # The very first trial runs cold, so its time does not lengthen the pause.
            trial_seconds = plan.seconds if plan.on_trial and plan.count > 2 else 0.0
            plan.length = 0
            plan.checked_steps = None
            plan.steps_left = max(int(trial_seconds / _TRIAL_SHARE / self._costs.seconds(batch, 1)), _MIN_PAUSE)
        else:
            plan.length = self._with_spare_positions(plan, batch, best)
            plan.min_prob = self._min_prob(plan, batch, best, speeds[best])
            plan.steps_left = _PLAN_EVERY
        plan.on_trial = False
        plan.seconds = 0.0

    def _check_speedup(self, plan: DraftPlan, estimated: float) -> None:
        """Start a check that is due, or move it on to its rest, or end it."""
        steps = plan.checked_steps
        if steps is None:
            if plan.count >= plan.next_check and estimated < _CLEAR_SPEEDUP:
                plan.checked_steps = []
        elif plan.is_resting:
            drafting, resting = steps[:_CHECKED_STEPS], steps[_WARMING_STEPS - _REST_STEPS :]
            measured = _measured_speed(drafting) / _measured_speed(resting)
            plan.overrating = min(max(estimated / measured, 1.0), _CLEAR_SPEEDUP)
            plan.checked_steps = None
            plan.is_resting = False
            plan.next_check = plan.count + _CHECK_EVERY
        elif len(steps) >= _CHECKED_STEPS:
            plan.is_resting = True
            plan.length = 0
            plan.steps_left = _REST_STEPS

    def _start_trial(self, plan: DraftPlan, batch: int) -> None:
        is_first = plan.count == 1
        plan.length = min(2 * _TRIAL_LENGTH if is_first and batch == 1 else _TRIAL_LENGTH, self._max_length)
        plan.min_prob = self._min_prob(plan, batch, 1, self._tokens_per_second(plan, batch, 1))
        plan.steps_left = max(_TRIAL_ROWS // batch, 2)
        plan.on_trial = plan.is_cold = True
        plan.seconds = 0.0
        if not is_first:  # so that a short trial can move the rates
            self._weights = [min(weight, 4 * _PRIOR_WEIGHT) for weight in self._weights]
            plan.overrating **= _OVERRATING_KEPT
            plan.next_check = plan.count

    def _with_spare_positions(self, plan: DraftPlan, batch: int, length: int) -> int:
        if batch == 1:
            if self._is_autoregressive:  # it stops by itself, at `min_prob`
                return self._max_length
            furthest = min(length + _SPARE_POSITIONS, self._max_length)
            while length < furthest and self._expected[length + 1] - self._expected[length] > _MIN_SPARE_PROB:
                length += 1
        if plan.count % _EXPLORE_EVERY == 0:
            length += 1
        return min(length, self._max_length)

    def _min_prob(self, plan: DraftPlan, batch: int, length: int, speed: float) -> float:
        """Get the probability below which one more drafted token gains less than its time would give at `speed`."""
        verifying = (self._costs.seconds(batch, length + 1) - self._costs.seconds(batch, 1)) / length
        seconds = self._drafting_seconds(plan, batch, 1) + verifying
        return speed * seconds / max(self._rates[min(1, self._max_length - 1)], 0.01)

    def _tokens_per_second(self, plan: DraftPlan, batch: int, length: int) -> float:
        """Get the speed of each row, if all drafts have this length."""
        verifying = self._costs.seconds(batch, length + 1)
        if length == 0:
            return 1 / verifying
        tokens = 1 + self._expected[length]
        source_tokens_per_step = batch * tokens * self._source_tokens / self._output_tokens
        encoding = source_tokens_per_step * (self._encoding or 0.0) * self._costs.seconds(1, 1)
        return tokens / (self._drafting_seconds(plan, batch, length) + verifying + encoding)

    def _drafting_seconds(self, plan: DraftPlan, batch: int, length: int) -> float:
        relative_time = _INITIAL_RELATIVE_TIME if plan.relative_time is None else plan.relative_time
        return relative_time * self._verifier_seconds(batch, length)

    def _verifier_seconds(self, batch: int, length: int) -> float:
        """Get the time that the verifier would take for the passes that the drafter makes."""
        if self._is_autoregressive:
            return length * self._costs.seconds(batch, 1)
        return self._costs.seconds(batch, length)

    def _expected_by_length(self) -> list[float]:
        return list(accumulate(accumulate(self._rates, mul), initial=0.0))


def _measured_speed(steps: list[tuple[float, float]]) -> float:
    """Get a row's tokens per second. A far slower step is left out, since it includes an encoder's pass or a wait."""
    timed = [(end - start, tokens) for (start, tokens), (end, _) in pairwise(steps)]
    longest = 3 * median(seconds for seconds, _ in timed)
    seconds, tokens = map(sum, zip(*(step for step in timed if step[0] <= longest), strict=True))
    return float(tokens / max(seconds, 1e-9))


def _moving_average(average: float | None, seconds: float) -> float:
    """Update an average of timings. A far slower one may have been interrupted, so it counts only in part."""
    if not average or seconds < average / 2:
        return seconds
    return average + 0.1 * (min(seconds, 3 * average) - average)
