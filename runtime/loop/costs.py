"""The paper's t_v: what a verifier pass takes, as measured on this machine."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence

from specdec.engines.verifier.contract import Row, Verifier

_MEASURED_DRAFT = 8  # the wider of the two passes that are timed at load holds this long a draft
_LARGEST_SURPRISE = 0.25  # that one pass may teach, as a logarithm; a pass that was interrupted says little
_LEVEL_RATE = 0.3
_SLOWEST_WIDTH_RATE = 0.05
_SETTLED_AFTER = 50  # passes at one width


def batch_group(batch: int) -> int:
    """Batch sizes within a factor of two are alike enough to share what is learnt."""
    return batch.bit_length()


class _Corrections:
    """What real passes at similar batch sizes have shown, as factors on the first estimates.

    Most of a pass's surprise (a long source, a busy machine) would be the same at any width. That part goes to a
    level that all widths share, and only what persists goes to the width's own factor.
    """

    def __init__(self, widest: int) -> None:
        self.level = 1.0
        self.by_width = [1.0] * (widest + 1)
        self._passes: dict[int, int] = {}  # by width
        self._nearest: dict[int, int] = {}  # for each width that has never run, the nearest that has

    def learn(self, width: int, surprise: float) -> None:
        """`surprise` is the logarithm of a pass's time over its estimate."""
        passes = self._passes[width] = self._passes.get(width, 0) + 1
        width_rate = max(2 / (5 + passes), _SLOWEST_WIDTH_RATE)  # a width's first passes teach most
        self.level *= math.exp(_LEVEL_RATE * surprise)
        self.by_width[width] *= math.exp(width_rate * surprise)
        if passes == 1:
            unseen = range(len(self.by_width)) - self._passes.keys()
            self._nearest = {each: min(self._passes, key=lambda seen: abs(seen - each)) for each in unseen}
        if passes < _SETTLED_AFTER:
            for each, nearest in self._nearest.items():
                self.by_width[each] = self.by_width[nearest]


class VerifierCosts:
    """The seconds that a verifier pass takes, by batch size and width.

    A line through two timings at load gives the first estimates, and every real pass corrects them.
    """

    def __init__(self, verifier: Verifier, fixed: float, per_token: float) -> None:
        self.padding_cost = verifier.padding_cost
        self._verifier = verifier
        self._fixed = fixed
        self._per_token = per_token
        widest = verifier.billed_width(1, verifier.slots.limits.draft_length + 1)
        self._corrections: dict[int, _Corrections] = defaultdict(lambda: _Corrections(widest))
        self._by_batch: dict[int, tuple[list[int], _Corrections]] = {}

    @classmethod
    def measure(cls, verifier: Verifier) -> "VerifierCosts":
        """This overwrites slot 0, which must hold no request."""

        def seconds(width: int) -> float:
            start = time.perf_counter()
            verifier.verify([Row([0] * width, 0)])
            return time.perf_counter() - start

        wide = min(verifier.slots.limits.draft_length, _MEASURED_DRAFT) + 1
        trials = [(seconds(1), seconds(wide)) for _ in range(2)]
        narrow_seconds = min(narrow for narrow, _ in trials)
        wide_seconds = min(wide for _, wide in trials)
        # Noise may make the wide pass seem the quicker, so both terms have a floor.
        added_seconds = max(wide_seconds - narrow_seconds, 0.01 * narrow_seconds)
        per_token = added_seconds / max(wide - verifier.billed_width(1, 1), 1)
        return cls(verifier, max(narrow_seconds - per_token, 0.1 * narrow_seconds), per_token)

    def even_width(self, batch: int, tokens: int, widest: int) -> float:
        """The width of equal rows that would cost as much as rows with `tokens` in all, the widest having `widest`."""
        padding = widest - tokens / batch
        return widest - (1 - self.padding_cost) * padding

    def seconds(self, batch: int, width: float) -> float:
        """For equal rows. A width between two whole numbers is interpolated."""
        whole = int(width)
        if fraction := width - whole:
            return (1 - fraction) * self.seconds(batch, whole) + fraction * self.seconds(batch, whole + 1)
        billed_widths, corrections = self._by_batch.get(batch) or self._add_batch(batch)
        billed = billed_widths[whole]
        return (self._fixed + self._per_token * batch * billed) * corrections.level * corrections.by_width[billed]

    def lone_seconds(self, widest: int) -> list[float]:
        """`seconds` for one row, at each width from 1 to `widest`."""
        billed_widths, corrections = self._by_batch.get(1) or self._add_batch(1)
        fixed = self._fixed * corrections.level
        per_token = self._per_token * corrections.level
        by_width = corrections.by_width
        return [(fixed + per_token * billed) * by_width[billed] for billed in billed_widths[1 : widest + 1]]

    def observe(self, widths: Sequence[int], seconds: float) -> None:
        """Learn from a pass whose rows had these widths."""
        batch = len(widths)
        width = widths[0] if batch == 1 else self.even_width(batch, sum(widths), max(widths))
        surprise = math.log(seconds / self.seconds(batch, width) + 1e-9)
        if abs(surprise) > _LARGEST_SURPRISE:
            surprise = math.copysign(_LARGEST_SURPRISE, surprise)
        billed_widths, corrections = self._by_batch.get(batch) or self._add_batch(batch)
        corrections.learn(billed_widths[round(width)], surprise)

    def _add_batch(self, batch: int) -> tuple[list[int], _Corrections]:
        """What each width is billed as at this batch size, and the corrections that apply."""
        corrections = self._corrections[batch_group(batch)]
        widths = range(len(corrections.by_width))
        self._by_batch[batch] = [self._verifier.billed_width(batch, max(width, 1)) for width in widths], corrections
        return self._by_batch[batch]
