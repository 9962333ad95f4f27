"""Divide a sequence into the cheapest spans, by dynamic programming. Both chunks and subtitle cues are cut this way."""

import math
from collections.abc import Callable
from itertools import pairwise


def cheapest_spans(count: int, cost: Callable[[int, int], float | None]) -> list[tuple[int, int]]:
    """Divide `range(count)` into spans with the lowest total cost. A span's cost is None if it is too long."""
    totals = [0.0] + [math.inf] * count
    firsts = [0] * (count + 1)  # where the best span that stops here starts
    for first in range(count):
        for stop in range(first + 1, count + 1):
            if (own := cost(first, stop)) is None:
                break
            if totals[first] + own <= totals[stop]:
                totals[stop], firsts[stop] = totals[first] + own, first
    breaks = [count]
    while breaks[-1]:
        breaks.append(firsts[breaks[-1]])
    return list(pairwise(reversed(breaks)))
