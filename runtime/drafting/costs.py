"""Measure the time of a verifier pass, the paper's t_v, and find the draft lengths with the highest throughput."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from specdec.engines.verifier.contract import Row, Verifier
from specdec.runtime.drafting.contract import Draft

_MEASURED_DRAFT = 8  # the draft length in the wider of the two passes that are timed at load
_MAX_ERROR = 0.25  # the most that one pass may correct, as a logarithm, since it may have been interrupted
_LEVEL_RATE = 0.3
_MIN_WIDTH_RATE = 0.05
_SETTLED_AFTER = 50  # passes at one width
_GROUPS_PER_BATCH = 4  # one token more or less hardly changes the time of a large pass


def batch_group(batch: int) -> int:
    """Group batch sizes by powers of two. The sizes in a group share what is learnt."""
    return batch.bit_length()


class _Corrections:
    """Factors that correct the first estimates, learnt from real passes at similar batch sizes.

    Most causes of error, such as a long source or a busy machine, affect every width alike. So errors quickly move a
    level that all widths share, and slowly move each width's own factor.
    """

    def __init__(self, widest: int) -> None:
        self.level = 1.0
        self.by_width = [1.0] * (widest + 1)
        self._passes: dict[int, int] = {}  # by width
        self._nearest: dict[int, int] = {}  # for each width that has never run, the nearest that has

    def learn(self, width: int, error: float) -> None:
        """`error` is the logarithm of a pass's time over its estimate."""
        passes = self._passes[width] = self._passes.get(width, 0) + 1
        width_rate = max(2 / (5 + passes), _MIN_WIDTH_RATE)  # a width's first passes count most
        self.level *= math.exp(_LEVEL_RATE * error)
        self.by_width[width] *= math.exp(width_rate * error)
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
        widest = verifier.padded_width(1, verifier.slots.limits.draft_length + 1)
        self._corrections: dict[int, _Corrections] = defaultdict(lambda: _Corrections(widest))
        self._by_batch: dict[int, tuple[list[int], _Corrections]] = {}

    @classmethod
    def measure(cls, verifier: Verifier) -> "VerifierCosts":
        """Time two widths. This overwrites slot 0, which must hold no request."""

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
        per_token = added_seconds / max(wide - verifier.padded_width(1, 1), 1)
        return cls(verifier, max(narrow_seconds - per_token, 0.1 * narrow_seconds), per_token)

    def even_width(self, batch: int, tokens: int, widest: int) -> float:
        """Get the width of equal rows that cost as much as uneven ones, with `tokens` in all and `widest` at most."""
        padding = widest - tokens / batch
        return widest - (1 - self.padding_cost) * padding

    def seconds(self, batch: int, width: float) -> float:
        """Estimate the time of a pass over equal rows. A width between two whole numbers is interpolated."""
        whole = int(width)
        if fraction := width - whole:
            return (1 - fraction) * self.seconds(batch, whole) + fraction * self.seconds(batch, whole + 1)
        run_widths, corrections = self._by_batch.get(batch) or self._add_batch(batch)
        run_width = run_widths[whole]
        return (self._fixed + self._per_token * batch * run_width) * corrections.level * corrections.by_width[run_width]

    def single_row_seconds(self, widest: int) -> list[float]:
        """Get `seconds` at batch size 1, for each width from 1 to `widest`."""
        run_widths, corrections = self._by_batch.get(1) or self._add_batch(1)
        fixed = self._fixed * corrections.level
        per_token = self._per_token * corrections.level
        by_width = corrections.by_width
        return [(fixed + per_token * run_width) * by_width[run_width] for run_width in run_widths[1 : widest + 1]]

    def observe(self, widths: Sequence[int], seconds: float) -> None:
        """Learn from a pass whose rows had these widths."""
        batch = len(widths)
        width = widths[0] if batch == 1 else self.even_width(batch, sum(widths), max(widths))
        error = math.log(seconds / self.seconds(batch, width) + 1e-9)
        if abs(error) > _MAX_ERROR:
            error = math.copysign(_MAX_ERROR, error)
        run_widths, corrections = self._by_batch.get(batch) or self._add_batch(batch)
        corrections.learn(run_widths[round(width)], error)

    def _add_batch(self, batch: int) -> tuple[list[int], _Corrections]:
        """Work out what each width is rounded up to at this batch size, and the corrections that apply."""
        corrections = self._corrections[batch_group(batch)]
        widths = range(len(corrections.by_width))
        self._by_batch[batch] = [self._verifier.padded_width(batch, max(width, 1)) for width in widths], corrections
        return self._by_batch[batch]


class _Group(NamedTuple):
    """Drafted tokens that are verified together or not at all: the next one of each of `rows`."""

    rows: list[int]
    gain: float  # how many of them are expected to be accepted
    depth: int  # the draft length that the furthest of them needs


def fastest_lengths(
    drafts: Sequence[Draft],
    given: Sequence[int | None],
    costs: VerifierCosts,
    spent: float = 0.0,
    extra_groups: int = 0,
) -> list[int]:
    """Choose the draft lengths that are None in `given`, for the most expected tokens per second.

    Drafting has already taken `spent` seconds. Drafted tokens are added group by group, and the best plan is taken,
    plus `extra_groups` more groups.
    """
    batch = len(drafts)
    if batch == 1 and given[0] is None:
        return [_fastest_single_length(drafts[0].probs, costs, spent, extra_groups)]
    lengths = [length or 0 for length in given]
    open_rows = [row for row, length in enumerate(given) if length is None]
    padding_is_cheap = costs.padding_cost < 1
    groups = list(_likeliest_first(drafts, open_rows) if padding_is_cheap else _depth_by_depth(drafts, open_rows))

    # Every row gives one token of the verifier's own.
    expected = batch + sum(sum(drafts[row].probs[:length]) for row, length in enumerate(given) if length)
    tokens = batch + sum(lengths)
    widest = 1 + max(lengths)
    rates = []
    for group in (_Group(rows=[], gain=0.0, depth=0), *groups):
        expected += group.gain
        tokens += len(group.rows)
        widest = max(widest, 1 + group.depth)
        rates.append(expected / (spent + costs.seconds(batch, costs.even_width(batch, tokens, widest))))

    best = rates.index(max(rates))
    for group in groups[: best + extra_groups]:
        for row in group.rows:
            lengths[row] += 1
    return lengths


def _fastest_single_length(probs: list[float], costs: VerifierCosts, spent: float, extra: int) -> int:
    """Do the same more quickly for one row, whose steps are so short that Python's time matters."""
    seconds = costs.single_row_seconds(len(probs) + 1)  # by the draft's length
    expected = 1.0
    best_rate = expected / (spent + seconds[0])
    best = 0
    for length, prob in enumerate(probs, 1):
        expected += prob
        rate = expected / (spent + seconds[length])
        if rate > best_rate:
            best_rate = rate
            best = length
    return min(best + extra, len(probs))


def _depth_by_depth(drafts: Sequence[Draft], open_rows: list[int]) -> Iterator[_Group]:
    """Group tokens by position. Where padding costs as much as a token, widening one row widens them all."""
    probs = [drafts[row].probs for row in open_rows]
    shortest = min(map(len, probs))
    for index, at_depth in enumerate(zip_longest(*probs, fillvalue=0.0)):
        rows = open_rows if index < shortest else [row for row in open_rows if index < len(drafts[row].probs)]
        yield _Group(rows, sum(at_depth), index + 1)


def _likeliest_first(drafts: Sequence[Draft], open_rows: list[int]) -> Iterator[_Group]:
    """Group tokens by probability. Where padding is cheap, a token costs about the same in any row."""
    tokens = [(prob, depth, row) for row in open_rows for depth, prob in enumerate(drafts[row].probs, 1)]
    tokens.sort(key=lambda token: (-token[0], token[1]))  # the likeliest first, which keeps each row's tokens in order
    size = math.ceil(len(drafts) / _GROUPS_PER_BATCH)
    for start in range(0, len(tokens), size):
        probs, depths, rows = zip(*tokens[start : start + size], strict=True)
        yield _Group(list(rows), sum(probs), max(depths))
