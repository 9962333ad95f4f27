"""A neural drafter with the copy drafter beside it: run the first only when it pays, and keep the better draft."""

from collections.abc import Sequence
from time import perf_counter

from specdec.runtime.drafters.contract import Draft
from specdec.runtime.drafters.copy import CopyDrafter
from specdec.runtime.drafters.neural import NeuralDrafter
from specdec.runtime.loop.planner import StepCosts
from specdec.runtime.loop.request import Request

_PLAN_EVERY = 16  # steps
_TRY_EVERY = 8  # plans; a drafter that has been rested is tried again, since the text may have changed
_TRIAL = 12  # steps, over the batch size; the first may be slow, if the drafter has a cache to bring up to date
_SPARE = 2  # positions beyond the best fixed length, for the steps in which the drafter is sure
_FIRM_COPY = 4  # two tokens matched; a drafter that reads the source knows better than a shorter match


class BlendedDrafter:
    def __init__(self, neural: NeuralDrafter, costs: StepCosts, can_copy: bool) -> None:
        self._neural, self._copy, self._costs, self._can_copy = neural, CopyDrafter(), costs, can_copy
        self._chances = [0.6 ** (index + 1) for index in range(neural.info.block)]  # on average, by position
        self._shares: dict[int, float] = {}  # by batch size's bit length: its time over a verifier pass's as wide
        self._plans: dict[int, int] = {}  # and how long its drafts are under "auto"
        self._steps = 0

    def draft(self, requests: Sequence[Request], lengths: Sequence[int]) -> list[Draft]:
        alone = [self._drafts_alone(request) for request in requests]
        copied = [most if self._can_copy and not fixed else 0 for most, fixed in zip(lengths, alone, strict=True)]
        copies = self._copy.draft(requests, copied)
        planned, wanted = self._planned(len(requests)), []
        for request, most, fixed, copy in zip(requests, lengths, alone, copies, strict=True):
            length = min(most, planned) if request.options.draft_length == "auto" and not fixed else most
            wanted.append(0 if not fixed and sum(copy.chances) > sum(self._chances[:length]) + 0.5 else length)
        if not any(wanted):
            return copies

        start, width = perf_counter(), min(max(wanted), len(self._chances))
        drafts = self._neural.draft(requests, [min(most, width) for most in lengths])
        self._learn(drafts, lengths, width, (perf_counter() - start) / self._costs.seconds(len(requests), width))
        return [
            copy if copy.firm >= _FIRM_COPY and sum(copy.chances) > sum(draft.chances) else draft
            for draft, copy in zip(drafts, copies, strict=True)
        ]

    def _drafts_alone(self, request: Request) -> bool:
        """Relaxed output depends on the drafts, so it may not follow the load. The authors' method never copies."""
        info, options = self._neural.info, request.options
        return options.beta > 1 or (info.design == "block" and options.draft_length == info.block)

    def _learn(self, drafts: list[Draft], lengths: Sequence[int], width: int, share: float) -> None:
        group = len(drafts).bit_length()
        known = self._shares.setdefault(group, min(share, 0.5))
        self._shares[group] += 0.1 * (min(share, 2 * known) - known)
        draft, most = max(zip(drafts, lengths, strict=True), key=lambda pair: pair[1])
        for index, chance in enumerate([*draft.chances, *[0.0] * width][: min(width, most)]):
            self._chances[index] += 0.01 * (chance - self._chances[index])

    def _planned(self, batch: int) -> int:
        group = batch.bit_length()
        self._steps += 1
        if group not in self._plans or self._steps % _PLAN_EVERY == 0:
            seconds, share = self._costs.seconds, self._shares.get(group, 0.25)
            rates = [1 / seconds(batch, 1)] + [
                (1 + sum(self._chances[:length])) / (share * seconds(batch, length) + seconds(batch, length + 1))
                for length in range(1, len(self._chances) + 1)
            ]
            best = rates.index(max(rates))
            self._plans[group] = best and best + (_SPARE if batch == 1 else 0)
        return self._plans[group] or int(self._steps % (_PLAN_EVERY * _TRY_EVERY) < max(_TRIAL // batch, 1))
