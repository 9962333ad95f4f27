"""The planner decides, at every step, which drafter runs, how far it drafts, and how much of each draft is verified."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from time import perf_counter

from specdec.engines.verifier.contract import Row
from specdec.runtime.drafting.contract import NO_DRAFT, Calibration, Draft, Drafter, DraftLimit
from specdec.runtime.drafting.costs import VerifierCosts, fastest_lengths
from specdec.runtime.drafting.heads import ChainedDrafter
from specdec.runtime.drafting.neural import NeuralDrafter
from specdec.runtime.drafting.speedup import DraftPlan, SpeedupModel
from specdec.runtime.loop.request import Hypothesis, Request

_MIN_COPY_PROB = 0.02  # a timed copy stops here, since a less likely token is never worth verifying

# How much of a repeatable draft is verified.
_COPIED_PER_MATCHED_TOKEN = 2
_MIN_REPEATABLE_PROB = 0.1  # for a neural draft

# When a copy is used in place of a neural draft.
_CLEAR_LEAD = 0.5  # if a copy is expected to give this many more tokens, the neural drafter is not even run
_MIN_TRUSTED_MATCH = 2  # tokens; a neural drafter guesses better than a shorter match

_EXPLORE_EVERY = 64  # steps between passes that are wider than planned, which keep the cost of such passes up to date
_LEARN_EVERY = 3  # steps between updates of the neural drafter's statistics, since updating takes time too
_EAGER_STEPS = 500  # the first steps, which all update them
_ROWS_TO_LEARN_FROM = 8

# Looking for a copy takes time, even if none is found. The planner keeps an account, in units of a step's time: copies
# pay in what they save, and each look takes out what it costs. While the account is empty, no copy is looked for.
_ALLOWANCE = 0.004  # paid in at every step, so that it looks again soon, in case the text has changed
_MAX_BALANCE = 2.0
_MIN_BALANCE = -0.5  # a look may have been interrupted

_MAX_SAMPLED_TOKENS = 128  # drafted in a step if all rows sample, since the host draws each from a whole row of logits


class Planner:
    def __init__(
        self,
        costs: VerifierCosts,
        max_length: int,
        copier: Drafter | None,
        neural: NeuralDrafter | None,
        chained: ChainedDrafter | None = None,
    ) -> None:
        """`max_length` is the bundle's longest draft. `chained` runs `neural` right after the verifier."""
        self.costs = costs
        self.copier = copier
        self.neural = neural
        self.chained = chained
        self._max_length = max_length
        self._speedup = None if neural is None else SpeedupModel(costs, neural)
        self._calibration = Calibration()
        # Drafts whose outcome is not known yet, each with the history that it continues and that history's length.
        self._pending: list[tuple[Draft, list[int], int]] = []
        self._neural_steps = 0
        self._timed_steps = 0
        self._balance = _MAX_BALANCE
        self._draft_start = self._draft_end = 0.0

    def draft(self, hypotheses: Sequence[Hypothesis]) -> list[list[int]]:
        """Get the drafted tokens to verify for each hypothesis."""
        self._draft_start = perf_counter()
        if self.chained is not None:
            self.chained.cancel()
        plan = self._plan(hypotheses)
        planned = plan.length if plan else 0
        is_optional = planned == 0 and _drafts_are_optional(hypotheses)
        if is_optional and self._balance < 0:
            self._balance += _ALLOWANCE
            self._draft_end = self._draft_start
            if plan is not None and plan.checked_steps is not None:
                plan.checked_steps.append((self._draft_end, 1.0))
            return [[] for _ in hypotheses]
        room = list(map(self.room, hypotheses))
        if sum(room) > _MAX_SAMPLED_TOKENS:
            share = max(_MAX_SAMPLED_TOKENS // len(room), 1)
            for slot, hypothesis in enumerate(hypotheses):
                if hypothesis.policy.sampled:
                    room[slot] = min(room[slot], share)
        if not any(room) or (self.copier is None and self.neural is None):
            self._draft_end = perf_counter()
            return [[] for _ in hypotheses]
        # A drafter that was chained to the last verifier pass was drafting for this step.
        chained_seconds = 0.0 if self.chained is None else self.chained.seconds
        drafts = self._copies(hypotheses, room, planned)
        neural_length = self._neural_length(hypotheses, room, planned, drafts)
        if self.neural is not None and neural_length:
            self._add_neural_drafts(self.neural, hypotheses, room, plan, drafts, neural_length, chained_seconds)
        tokens = self._cut(hypotheses, drafts, spent=perf_counter() - self._draft_start + chained_seconds)
        if self.neural is not None and self.chained is not None:
            is_wanted = neural_length > 0 or self.chained.is_cheap
            next_length = _chained_length(self.neural, hypotheses, planned) if is_wanted else 0
            self.chained.queue(hypotheses, tokens, next_length)
        if is_optional:
            self._settle_account(drafts, tokens)
        self._draft_end = perf_counter()
        if plan is not None and plan.checked_steps is not None:
            plan.checked_steps.append((self._draft_end, _expected_tokens(drafts, tokens)))
        return tokens

    def _settle_account(self, drafts: list[Draft], tokens: list[list[int]]) -> None:
        batch = len(drafts)
        lengths = list(map(len, tokens))
        plain = self.costs.seconds(batch, 1)
        verifying = self.costs.seconds(batch, self.costs.even_width(batch, batch + sum(lengths), 1 + max(lengths)))
        saved = _expected_tokens(drafts, tokens) - (verifying + perf_counter() - self._draft_start) / plain
        self._balance = min(max(self._balance + saved + _ALLOWANCE, _MIN_BALANCE), _MAX_BALANCE)

    def room(self, hypothesis: Hypothesis) -> int:
        """Get the longest draft that the bundle, the request and the output's length limit allow."""
        tokens_left = hypothesis.rules.max_tokens - len(hypothesis.history)  # after the one that the verifier adds
        longest = hypothesis.policy.max_length
        if self._max_length < longest:
            longest = self._max_length
        return longest if longest < tokens_left else tokens_left

    def observe_pass(self, requests: Sequence[Request], rows: Sequence[Row]) -> None:
        """Learn from the verifier pass that has just ended, and add the step's times to the requests' statistics."""
        verifying = perf_counter() - self._draft_end
        drafting = self._draft_end - self._draft_start
        if self.chained is not None:  # the drafter ran within the verifier's call
            drafting += self.chained.seconds
            verifying -= self.chained.seconds
        if rows[0].wants_verdict:  # otherwise the pass may have ended early
            self.costs.observe([len(row.tokens) for row in rows], verifying)
        for request in requests:
            stats = request.stats
            stats.draft_seconds += drafting
            stats.verify_seconds += verifying

    def observe_end(self, hypothesis: Hypothesis) -> None:
        """Record how many output tokens one run of the drafter's encoder was used for."""
        state = hypothesis.neural_state
        if self._speedup is not None and state is not None:
            drafted_over = max(hypothesis.position - state.first_position, 1)
            self._speedup.observe_output(hypothesis.source.encoded_length, drafted_over)

    def _plan(self, hypotheses: Sequence[Hypothesis]) -> DraftPlan | None:
        """Get the plan for the neural drafter, or None if no hypothesis leaves its draft length to the planner."""
        if self._speedup is not None:
            for hypothesis in hypotheses:
                if hypothesis.policy.timed and not hypothesis.policy.copy_only:
                    return self._speedup.plan(len(hypotheses))
        return None

    def _copies(self, hypotheses: Sequence[Hypothesis], room: list[int], planned: int) -> list[Draft]:
        if self.copier is None:
            return [NO_DRAFT] * len(hypotheses)
        no_copies_at_length = None if self.neural is None else self.neural.no_copies_at_length
        limits = []
        for hypothesis, length in zip(hypotheses, room, strict=True):
            policy = hypothesis.policy
            uses_neural = self.neural is not None and not policy.copy_only
            # Relaxed output depends on the drafts, so the choice of drafter may not depend on load or earlier text.
            if uses_neural and (policy.relaxed or policy.max_length == no_copies_at_length):
                length = 0
            # While the neural drafter runs, a copy from a short match would be thrown away.
            if policy.timed:
                limits.append(_copy_limit(length, _MIN_COPY_PROB, uses_neural and planned > 0))
            else:
                limits.append(_copy_limit(length, 0.0, uses_neural))
        return self.copier.draft(hypotheses, limits)

    def _add_neural_drafts(
        self,
        neural: NeuralDrafter,
        hypotheses: Sequence[Hypothesis],
        room: list[int],
        plan: DraftPlan | None,
        drafts: list[Draft],
        length: int,
        chained_seconds: float,
    ) -> None:
        """Run the neural drafter. Its draft replaces each copy that is not better."""
        untimed = DraftLimit(length)  # such a draft never stops early
        timed = untimed if plan is None else DraftLimit(length, plan.min_prob, calibration=self._calibration)
        limits = []
        for hypothesis, own_room in zip(hypotheses, room, strict=True):
            policy = hypothesis.policy
            limit = timed if policy.timed else untimed
            if policy.copy_only or own_room < length:
                limit = replace(limit, length=0 if policy.copy_only else own_room)
            limits.append(limit)
        if plan is None or plan.length == 0:
            guesses = neural.draft(hypotheses, limits)
        else:
            guesses = self._draft_and_measure(neural, hypotheses, limits, plan, chained_seconds)

        for slot, copy in enumerate(drafts):
            guess = guesses[slot]
            if hypotheses[slot].policy.timed:
                guess = Draft(guess.tokens, self._calibration.corrected(guess.probs))
            is_trusted = copy.matched is not None and copy.matched >= _MIN_TRUSTED_MATCH
            if limits[slot].length and not (is_trusted and sum(copy.probs) > sum(guess.probs)):
                drafts[slot] = guess

    def _neural_length(
        self, hypotheses: Sequence[Hypothesis], room: list[int], planned: int, copies: list[Draft]
    ) -> int:
        """Get the longest neural draft that any hypothesis wants. One pass drafts that far for all of them."""
        neural = self.neural
        if neural is None:
            return 0
        assert self._speedup is not None
        length = 0
        for slot, hypothesis in enumerate(hypotheses):
            policy = hypothesis.policy
            if room[slot] > length and not policy.copy_only:
                wanted = min(room[slot], planned if policy.timed else neural.max_length, neural.max_length)
                if wanted > length and sum(copies[slot].probs) <= self._speedup.expected_tokens(wanted) + _CLEAR_LEAD:
                    length = wanted
        return length

    def _draft_and_measure(
        self,
        neural: NeuralDrafter,
        hypotheses: Sequence[Hypothesis],
        limits: list[DraftLimit],
        plan: DraftPlan,
        chained_seconds: float,
    ) -> list[Draft]:
        """Run the neural drafter, and record its time and its acceptance rates."""
        speedup = self._speedup
        assert speedup is not None
        encoding_start = start = perf_counter()
        if neural.has_encoder and (source_tokens := neural.encode(hypotheses)):
            start = perf_counter()
            speedup.observe_encoding(source_tokens, start - encoding_start)
        guesses = neural.draft(hypotheses, limits)
        end = perf_counter() + chained_seconds
        plan.seconds += end - encoding_start

        for guess, history, length in self._pending:
            self._calibration.learn(guess.tokens, guess.probs, history[length : length + len(guess.tokens)])
        self._pending.clear()
        self._neural_steps += 1
        if plan.on_trial or self._neural_steps < _EAGER_STEPS or self._neural_steps % _LEARN_EVERY == 0:
            passes = max(len(guess.tokens) for guess in guesses) if neural.is_autoregressive else 0
            length = passes or max(limit.length for limit in limits)
            speedup.observe_drafting(plan, len(hypotheses), length, end - start)
            for hypothesis, guess in zip(hypotheses[:_ROWS_TO_LEARN_FROM], guesses, strict=False):
                if hypothesis.policy.timed:
                    speedup.observe_draft(self._calibration.corrected(guess.probs))
                    self._pending.append((guess, hypothesis.history, len(hypothesis.history)))
        return guesses

    def _cut(self, hypotheses: Sequence[Hypothesis], drafts: list[Draft], spent: float) -> list[list[int]]:
        """Cut each draft to the tokens that are worth verifying."""
        lengths: Sequence[int | None] = list(map(_untimed_length, hypotheses, drafts))
        if None in lengths:
            self._timed_steps += 1
            extra_groups = 1 if self._timed_steps % _EXPLORE_EVERY == 0 else 0
            lengths = fastest_lengths(drafts, lengths, self.costs, spent, extra_groups)
        return [draft.tokens[:length] for draft, length in zip(drafts, lengths, strict=True)]


_copy_limit = cache(DraftLimit)  # every row needs one at every step, and few of them differ


def _expected_tokens(drafts: list[Draft], verified: list[list[int]]) -> float:
    """Get the tokens that a row gains in this step, on average."""
    accepted = [sum(draft.probs[: len(tokens)]) for draft, tokens in zip(drafts, verified, strict=True) if tokens]
    return 1 + sum(accepted) / len(drafts)


def _drafts_are_optional(hypotheses: Sequence[Hypothesis]) -> bool:
    """Check that no hypothesis asks for drafts whatever they cost."""
    return not [each for each in hypotheses if not each.policy.timed and each.policy.max_length]


def _chained_length(neural: NeuralDrafter, hypotheses: Sequence[Hypothesis], planned: int) -> int:
    """Get the draft length for the next step, or 0 if only Python can tell which tokens this step accepts."""
    length = 0
    for hypothesis in hypotheses:
        policy = hypothesis.policy
        if not policy.takes_best:
            return 0
        wanted = planned if policy.timed else policy.max_length
        if wanted > length and not policy.copy_only:
            length = wanted
    return min(length, neural.max_length)


def _untimed_length(hypothesis: Hypothesis, draft: Draft) -> int | None:
    """Get how many tokens of a draft to verify, or None if that depends on timing."""
    if hypothesis.policy.timed:
        return None
    if not hypothesis.policy.repeatable:
        return len(draft.tokens)
    if draft.matched is not None:  # a copy's probabilities are learnt from other requests, so they are not repeatable
        return min(_COPIED_PER_MATCHED_TOKEN * draft.matched, len(draft.tokens))
    return sum(prob >= _MIN_REPEATABLE_PROB for prob in draft.probs)
