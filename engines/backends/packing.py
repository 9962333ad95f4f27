"""Where each token of a packed step belongs.

The CPU verifier lays a step's tokens end to end, so that its matrix products compute no padding. Only attention
needs a rectangle, with a row for each cache slot.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array

# One token alone takes kernels that sum in another order. From two up, every size gives the same bits, and that is
# what keeps int8 output the same with and without drafts.
NARROWEST = 2


class Layout(NamedTuple):
    """Indices for GatherND. Padding repeats the last real token."""

    spread: Array  # [rows, width, 2]: for each cell of the rectangle, its token
    collect: Array  # [1, tokens, 2]: for each token, its cell


@lru_cache(maxsize=128)
def layout(counts: tuple[int, ...]) -> Layout:
    sizes = np.array(counts)
    starts = np.cumsum(sizes) - sizes
    spread = np.zeros((len(counts), max(*counts, NARROWEST), 2), np.int64)
    spread[:, :, 1] = starts[:, None] + np.minimum(np.arange(spread.shape[1]), sizes[:, None] - 1)
    tokens = np.minimum(np.arange(max(sum(counts), NARROWEST)), sum(counts) - 1)
    rows = np.repeat(np.arange(len(counts)), sizes)[tokens]
    return Layout(spread, np.stack([rows, tokens - starts[rows]], axis=1).astype(np.int64)[None])
