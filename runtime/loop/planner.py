"""The planner decides every draft length: which drafter runs, how far it drafts, and how much of that is verified."""

from collections.abc import Sequence
from time import perf_counter

from specdec.runtime.loop.contracts import Allowance, Draft, Drafter, DrafterBehind, NeuralDrafter
from specdec.runtime.loop.costs import DrafterRecord, VerifierCosts, batch_group
from specdec.runtime.loop.hypothesis import Hypothesis
from specdec.runtime.loop.lengths import fastest_lengths
from specdec.runtime.loop.pacing import Pace

# Where a timed draft may stop, as a chance of acceptance. Untimed drafts never stop early.
_HOPELESS_COPY = 0.02  # so unlikely a token never pays for its place in a pass
_NOT_WORTH_A_PASS = 0.3  # of a drafter that takes one for each token

# How much of a repeatable draft is verified.
_TOKENS_FOR_EACH_MATCHED = 2  # of a copy
_LEAST_REPEATABLE_CHANCE = 0.1  # of a neural draft

# When a copy stands in for a neural draft.
_CLEAR_LEAD = 0.5  # expected tokens, with which the neural drafter is not even run
_TRUSTED_MATCH = 2  # tokens; a drafter that reads the source knows better than a shorter match

# Estimates go stale unless what they rule out is tried now and then.
_WIDEN_EVERY = 64  # steps
_PLAN_EVERY = 16  # steps
_TIME_EVERY = 3  # steps, for a neural drafter that pays; timing it has a cost too
_RETRY_EVERY = 128  # steps; then a neural drafter that did not pay runs again, since the text may have changed
_RETRY_ROWS = 12  # for how long, as steps times the batch; its first step is slow if it has a cache to catch up

_SPARE_POSITIONS = 2  # beyond the best fixed length, for the steps in which a lone request's drafter is sure

_MOST_DRAWS = 128  # drafted tokens in a step, if all rows are sampled; the host draws each from a whole row of logits


class Planner:
    def __init__(
        self,
        costs: VerifierCosts,
        longest: int,
        copier: Drafter | None,
        neural: NeuralDrafter | None,
        behind: DrafterBehind | None = None,
    ) -> None:
        """`longest` is the bundle's limit on drafts. `behind` is the neural drafter again, if it can run there."""
        self.costs = costs
        self.copier = copier
        self.neural = neural
        self.behind = behind
        self._longest = longest
        self._record = DrafterRecord(neural.longest if neural else 0)
        self._plans: dict[int, int] = {}  # by batch group: how long the neural drafter's timed drafts are
        self._neural_steps = 0
        self._timed_steps = 0

    def draft(self, hypotheses: Sequence[Hypothesis]) -> list[list[int]]:
        """The tokens to verify for each hypothesis."""
        room = list(map(self.room, hypotheses))
        if sum(room) > _MOST_DRAWS:
            share = max(_MOST_DRAWS // len(room), 1)
            for slot, hypothesis in enumerate(hypotheses):
                if hypothesis.pacing.sampled:
                    room[slot] = min(room[slot], share)
        if not any(room) or (self.copier is None and self.neural is None):
            return [[] for _ in hypotheses]
        # What ran behind the last pass was drafting for this step.
        seconds_behind = 0.0 if self.behind is None else self.behind.seconds
        start = perf_counter() - seconds_behind
        planned = 0 if self.neural is None else self._planned_length(self.neural, len(hypotheses))
        drafts = self._copies(hypotheses, room, planned)
        if self.neural is not None:
            self._add_neural_drafts(self.neural, hypotheses, room, planned, drafts, seconds_behind)
        lengths = self._verified_lengths(hypotheses, drafts, spent=perf_counter() - start)
        verified = []
        for slot, length in enumerate(lengths):
            verified.append(drafts[slot].tokens[:length])
        if self.neural is not None and self.behind is not None:
            self.behind.queue(hypotheses, verified, _length_behind(self.neural, hypotheses, planned))
        return verified

    def room(self, hypothesis: Hypothesis) -> int:
        """The longest draft that the bundle, the request and the output's limit allow."""
        tokens_left = hypothesis.rules.max_tokens - hypothesis.position
        return min(self._longest, hypothesis.pacing.longest, tokens_left - 1)  # the verifier adds one

    def _copies(self, hypotheses: Sequence[Hypothesis], room: list[int], planned: int) -> list[Draft]:
        if self.copier is None:
            return [Draft() for _ in hypotheses]
        allowances = []
        for slot, hypothesis in enumerate(hypotheses):
            pacing = hypothesis.pacing
            # Relaxed output depends on the drafts, so the choice of drafter may not follow the load or earlier text.
            neural_only = self.neural and (pacing.relaxed or pacing.longest == self.neural.no_copies_at_length)
            length = 0 if neural_only else room[slot]
            if pacing.timed:  # while the neural drafter runs, a copy that is not trusted would be thrown away
                allowances.append(Allowance(length, _HOPELESS_COPY, planned > 0))
            else:
                allowances.append(Allowance(length))
        return self.copier.draft(hypotheses, allowances)

    def _add_neural_drafts(
        self,
        neural: NeuralDrafter,
        hypotheses: Sequence[Hypothesis],
        room: list[int],
        planned: int,
        drafts: list[Draft],
        seconds_behind: float,
    ) -> None:
        """Run the neural drafter if any hypothesis wants it. Its draft replaces each copy that is not better."""
        batch = len(hypotheses)
        width = 0  # one pass drafts for every row, so all get as much as the one that wants most
        for slot, hypothesis in enumerate(hypotheses):
            wanted = min(room[slot], planned if hypothesis.pacing.timed else neural.longest, neural.longest)
            copied = sum(drafts[slot].chances)
            copy_is_enough = copied > _CLEAR_LEAD and copied > self._record.expected_tokens(wanted) + _CLEAR_LEAD
            if wanted > width and not copy_is_enough:
                width = wanted
        if width == 0:
            return

        allowances = []
        for slot, hypothesis in enumerate(hypotheses):
            allowances.append(Allowance(min(room[slot], width), _NOT_WORTH_A_PASS if hypothesis.pacing.timed else 0.0))
        start = perf_counter() - seconds_behind
        guessed = neural.draft(hypotheses, allowances)
        if self._neural_steps % _TIME_EVERY == 1 or self._plans[batch_group(batch)] == 0:
            self._record.observe_time(batch, (perf_counter() - start) / self.costs.seconds(batch, width))
        roomiest = room.index(max(room))
        if seconds_behind:  # a hypothesis that has joined since got no draft, which says nothing of the drafter
            roomiest = max(range(batch), key=lambda slot: room[slot] if hypotheses[slot].position else 0)
        self._record.observe_draft(guessed[roomiest].chances, allowances[roomiest].length)
        for slot, copy in enumerate(drafts):
            trusted = (copy.matched or 0) >= _TRUSTED_MATCH
            if not (trusted and sum(copy.chances) > sum(guessed[slot].chances)):
                drafts[slot] = guessed[slot]

    def _planned_length(self, neural: NeuralDrafter, batch: int) -> int:
        """How long timed neural drafts are at this batch size; 0 while the drafter does not pay."""
        self._neural_steps += 1
        group = batch_group(batch)
        if group not in self._plans or self._neural_steps % _PLAN_EVERY == 0:
            best = max(range(neural.longest + 1), key=lambda length: self._tokens_a_second(batch, length))
            if best > 0 and batch == 1:
                best += _SPARE_POSITIONS
            self._plans[group] = best
        if self._plans[group] == 0 and self._neural_steps % _RETRY_EVERY < max(_RETRY_ROWS // batch, 1):
            return 1
        return self._plans[group]

    def _tokens_a_second(self, batch: int, length: int) -> float:
        """The paper's cost model, Tok / (t_d + t_v), for neural drafts of one length."""
        tokens = 1 + self._record.expected_tokens(length)
        drafting = self._record.share(batch) * self.costs.seconds(batch, length) if length else 0.0
        verifying = self.costs.seconds(batch, length + 1)
        return tokens / (drafting + verifying)

    def _verified_lengths(self, hypotheses: Sequence[Hypothesis], drafts: list[Draft], spent: float) -> list[int]:
        lengths = list(map(_untimed_length, hypotheses, drafts))
        if None not in lengths:
            return [length or 0 for length in lengths]
        self._timed_steps += 1
        extra_lots = 1 if self._timed_steps % _WIDEN_EVERY == 0 else 0
        return fastest_lengths(drafts, lengths, self.costs, spent, extra_lots)


def _length_behind(neural: NeuralDrafter, hypotheses: Sequence[Hypothesis], planned: int) -> int:
    """How much the next step will want drafted; 0 if only the host can tell where any hypothesis will then stand."""
    length = 0
    for hypothesis in hypotheses:
        pacing = hypothesis.pacing
        if not pacing.takes_best:
            return 0
        length = max(length, planned if pacing.timed else pacing.longest)
    return min(length, neural.longest)


def _untimed_length(hypothesis: Hypothesis, draft: Draft) -> int | None:
    """How much of a draft to verify, or None if that depends on timing."""
    if hypothesis.pacing.timed:
        return None
    if hypothesis.pacing.pace is Pace.FIXED:
        return len(draft.tokens)
    if draft.matched is not None:  # a copy's chances are learnt from other requests too, so they are not repeatable
        return min(_TOKENS_FOR_EACH_MATCHED * draft.matched, len(draft.tokens))
    return sum(chance >= _LEAST_REPEATABLE_CHANCE for chance in draft.chances)
