"""`draft_length="auto"`: verify as many drafted tokens as give the most expected tokens a second."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

from specdec.engines.verifier.contract import Row, Verifier
from specdec.runtime.drafters.contract import Draft

_EXPLORE_EVERY = 64  # steps; a width that was once measured too dear would otherwise never be tried again
_PADDING = 0.1  # of a token's cost is attention's, which even in a packed pass pads every row to the widest


def _packed_width(tokens: int, widest: int, batch: int) -> float:
    """The width of equal rows that would cost the same."""
    mean = tokens / batch
    return mean + _PADDING * (widest - mean)


class _Corrections:
    """What real passes at similar batch sizes have shown, as factors on the first estimates.

    Most of a pass's surprise (a long source, a busy machine) would be the same at any width. That part goes to a
    level that all widths share, and only what persists goes to the width's own factor.
    """

    def __init__(self, widest: int) -> None:
        self.level = 1.0
        self.by_width = [1.0] * (widest + 1)
        self._passes: Counter[int] = Counter()

    def learn(self, width: int, surprise: float) -> None:
        self._passes[width] += 1
        self.level *= math.exp(0.3 * surprise)
        self.by_width[width] *= math.exp(max(0.05, 2 / (5 + self._passes[width])) * surprise)
        if self._passes[width] < 50:  # a width that has never run takes after the nearest that has
            for other in set(range(len(self.by_width))) - self._passes.keys():
                self.by_width[other] = self.by_width[min(self._passes, key=lambda seen: abs(seen - other))]


class StepCosts:
    """The seconds that a verifier pass takes on this hardware, by batch size and width.

    A line through two timings at load gives the first estimates, and every real pass corrects them.
    """

    def __init__(self, verifier: Verifier, fixed: float = 1.0, per_token: float = 0.0) -> None:
        round_up, self.packed = verifier.backend.round_up, verifier.packed
        self._widths = [round_up("width", max(width, 1)) for width in range(verifier.limits.draft_length + 2)]
        self._fixed, self._per_token = fixed, per_token
        self._groups: dict[int, _Corrections] = defaultdict(lambda: _Corrections(self._widths[-1]))

    @classmethod
    def measure(cls, verifier: Verifier) -> "StepCosts":
        """Slot 0 must hold an encoded source, and no request."""

        def seconds(width: int) -> float:
            start = time.perf_counter()
            verifier.verify([Row([0] * width, 0)])
            return time.perf_counter() - start

        wide = min(verifier.limits.draft_length, 8) + 1
        timings = [(seconds(1), seconds(wide)) for _ in range(2)]
        narrowest, widest = map(min, zip(*timings, strict=True))
        per_token = max(widest - narrowest, 0.01 * narrowest) / max(wide - verifier.backend.round_up("width", 1), 1)
        return cls(verifier, max(narrowest - per_token, 0.1 * narrowest), per_token)

    def seconds(self, batch: int, width: float) -> float:
        """`width` is the tokens in a row: on average where passes are packed, and otherwise in the widest."""
        if part := width % 1:
            return (1 - part) * self.seconds(batch, int(width)) + part * self.seconds(batch, int(width) + 1)
        group, whole = self._groups[batch.bit_length()], self._run_at(batch, int(width))
        return (self._fixed + self._per_token * batch * whole) * group.level * group.by_width[whole]

    def observe(self, counts: Sequence[int], seconds: float) -> None:
        batch = len(counts)
        width = _packed_width(sum(counts), max(counts), batch) if self.packed else max(counts)
        surprise = math.log(seconds / self.seconds(batch, width) + 1e-9)
        self._groups[batch.bit_length()].learn(self._run_at(batch, round(width)), min(max(surprise, -0.25), 0.25))

    def _run_at(self, batch: int, width: int) -> int:
        return max(width, 1) if self.packed and batch > 1 else self._widths[width]


class LengthPolicy:
    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self._choices = 0

    def choose(self, drafts: Sequence[Draft], lengths: Sequence[int | None], spent: float = 0.0) -> list[int]:
        """Fill in the lengths that are None, for a step in which drafting has taken `spent` seconds."""
        chosen = [length or 0 for length in lengths]
        free = [row for row, length in enumerate(lengths) if length is None]
        if not free:
            return chosen
        self._choices += 1
        expected = len(drafts) + sum(sum(draft.chances[:n]) for draft, n in zip(drafts, chosen, strict=True))
        if self.costs.packed and len(drafts) > 1:
            # A token costs about the same in any row, so the likeliest go first, in lots of a quarter of the batch.
            offers = [(chance, -at, row) for row in free for at, chance in enumerate(drafts[row].chances, 1)]
            offers.sort(reverse=True)
            longest = list(accumulate((-at for _, at, _ in offers), max, initial=max(chosen)))
            size, tokens = (len(drafts) + 3) // 4, len(drafts) + sum(chosen)
            ends = [*range(0, len(offers), size), len(offers)]
            gains = [sum(offer[0] for offer in offers[start:end]) for start, end in pairwise(ends)]
            means = [_packed_width(tokens + end, longest[end] + 1, len(drafts)) for end in ends]
            for _, _, row in offers[: size * self._best(len(drafts), expected, gains, means, spent)]:
                chosen[row] += 1
            return chosen

        gains = [0.0] * max(len(drafts[row].chances) for row in free)
        for row in free:
            for index, chance in enumerate(drafts[row].chances):
                gains[index] += chance
        least = max(chosen)  # the other rows make the pass this wide anyway
        widths = range(least + 1, max(len(gains), least) + 2)
        length = least + self._best(len(drafts), expected + sum(gains[:least]), gains[least:], widths, spent)
        return [length if given is None else given for given in lengths]

    def _best(self, batch: int, expected: float, gains: list[float], widths: Sequence[float], spent: float) -> int:
        """How many of `gains` to take, when each makes the pass as wide as the next of `widths`."""
        totals = accumulate(gains, initial=expected)
        rates = [
            total / (spent + self.costs.seconds(batch, width)) for total, width in zip(totals, widths, strict=True)
        ]
        return rates.index(max(rates)) + (self._choices % _EXPLORE_EVERY == 0)
