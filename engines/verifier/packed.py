"""The verifier for graphs in the PACKED layout, which ONNX Runtime runs on a CPU.

On a CPU every token of a pass costs time. The rows' tokens therefore lie end to end, and matrix products compute no
padding. Only attention sees rows that are padded to a rectangle.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array, Call
from specdec.engines.backends.cpu import MIN_WIDTH
from specdec.engines.verifier.contract import Row, Verdict, add_alignment, verdict_from_logits
from specdec.engines.verifier.slots import Slots, Source


class PackedVerifier:
    padding_cost = 0.1  # attention's share of a token's time

    def __init__(self, slots: Slots) -> None:
        self.slots = slots

    def padded_width(self, batch: int, width: int) -> int:
        return max(width, MIN_WIDTH) if batch == 1 else width

    def encode(self, sources: Sequence[Source], first_slot: int, graph: str = "encoder") -> None:
        for slot, source in enumerate(sources, first_slot):
            self.slots.bind_encoder(graph, [source], slot).run()

    def verify(self, rows: Sequence[Row]) -> list[Verdict]:
        call = self._bind_verifier(rows)
        call.run()
        logits = call.host["logits"][0]
        verdicts = []
        start = 0
        for row in rows:
            end = start + len(row.tokens)
            verdicts.append(verdict_from_logits(logits[start:end], row, state_row=start))
            start = end
        if self.slots.is_speech:
            add_alignment(self.slots, call, rows, verdicts)
        return verdicts

    def bind_drafter(self, positions: Sequence[int], width: int) -> Call:
        return self.slots.bind_unpadded_drafter(positions, width)

    def _bind_verifier(self, rows: Sequence[Row]) -> Call:
        widths = tuple(len(row.tokens) for row in rows)
        positions = [row.position for row in rows]
        self.slots.require_step(positions, max(widths))
        self_packing = cross_packing = _packing(widths)
        if sum(widths) <= self.slots.limits.draft_length + 1 and self.slots.share_a_source(len(rows)):
            cross_packing = _packing((sum(widths),))  # as one row, so that the source's KV cache is read once

        batch, width, _ = self_packing.spread.shape
        sources, queries, _ = cross_packing.spread.shape
        axes = {
            "batch": batch,
            "width": width,
            "sources": sources,
            "queries": queries,
            "tokens": self_packing.collect.shape[1],
        }
        call = self.slots.backend.bind("verifier", axes)
        host = call.host
        # A single token is broadcast to fill a pass of MIN_WIDTH.
        host["ids"][0] = [token for row in rows for token in row.tokens]
        host["id_positions"][0] = [row.position + index for row in rows for index in range(len(row.tokens))]
        host["positions"][:] = positions
        host["source_lengths"][:] = self.slots.source_lengths(sources)
        host["self.spread"][:] = self_packing.spread
        host["self.collect"][:] = self_packing.collect
        host["cross.spread"][:] = cross_packing.spread
        host["cross.collect"][:] = cross_packing.collect
        return call


class _Packing(NamedTuple):
    """Indices for GatherND. Padding repeats the last real token."""

    spread: Array  # [rows, width, 2]: for each cell of the rectangle, its token
    collect: Array  # [1, tokens, 2]: for each token, its cell


@lru_cache(maxsize=128)
def _packing(row_widths: tuple[int, ...]) -> _Packing:
    widths = np.array(row_widths)
    starts = np.cumsum(widths) - widths
    total = sum(row_widths)

    columns = np.arange(max(*row_widths, MIN_WIDTH))
    spread = np.zeros((len(widths), len(columns), 2), np.int64)
    spread[:, :, 1] = starts[:, None] + np.minimum(columns, widths[:, None] - 1)

    tokens = np.minimum(np.arange(max(total, MIN_WIDTH)), total - 1)
    row_of_token = np.repeat(np.arange(len(widths)), widths)[tokens]
    collect = np.stack([row_of_token, tokens - starts[row_of_token]], axis=1)
    return _Packing(spread, collect.astype(np.int64)[None])
