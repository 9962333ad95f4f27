"""The verifier for graphs in the PADDED layout, which suits a GPU: only ids and scores come back to the host."""

from collections.abc import Sequence

import numpy as np

from specdec.engines.backends.contract import Call
from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.edits import fill_edits
from specdec.engines.verifier.logprobs import top_tokens
from specdec.engines.verifier.slots import Slots, Source, fill_rows, require


class PaddedVerifier:
    padding_cost = 1.0

    def __init__(self, slots: Slots) -> None:
        self.slots = slots

    def billed_width(self, batch: int, width: int) -> int:
        return self.slots.backend.round_up("width", width)

    def encode(self, sources: Sequence[Source], first_slot: int, graph: str = "encoder") -> None:
        encode_padded(self.slots, graph, sources, first_slot)

    def verify(self, rows: Sequence[Row]) -> list[Verdict]:
        edit_count = max((len(edits) for row in rows for edits in row.edits if edits), default=1)
        require("edit count", edit_count, self.slots.limits.edits)
        positions = [row.position for row in rows]
        width = max(len(row.tokens) for row in rows)
        call = bind_padded(self.slots, "verifier", positions, width, edits=edit_count)
        fill_rows(call.host["ids"], [row.tokens for row in rows])
        fill_rows(call.host["next_ids"], [row.tokens[1:] for row in rows])
        fill_edits(call.host["edit_ids"], call.host["edit_factors"], [row.edits for row in rows])
        call.run()
        return _read_verdicts(call, rows)

    def bind_drafter(self, positions: Sequence[int], width: int) -> Call:
        return bind_padded(self.slots, "drafter", positions, width)


def encode_padded(slots: Slots, graph: str, sources: Sequence[Source], first_slot: int) -> None:
    call = slots.bind_encoder(graph, sources, first_slot)
    call.host["source_lengths"][:] = [source.encoded_length for source in sources]
    call.host["source_range"][:] = np.arange(len(call.host["source_range"]))
    call.run()


def bind_padded(slots: Slots, graph: str, positions: Sequence[int], width: int, **other_axes: int) -> Call:
    """Bind a graph, and fill in the layout's `attention` inputs."""
    lengths = slots.source_lengths(len(positions))
    call = slots.bind_step(graph, positions, width, source=max(lengths), **other_axes)
    host = call.host
    bound_batch, bound_width = host["id_positions"].shape
    spare = bound_batch - len(positions)  # rows that only round the batch up, in free slots
    host["positions"][:] = [*positions, *[0] * spare]
    host["id_positions"][:] = host["positions"][:, None] + np.arange(bound_width)
    host["source_lengths"][:] = [*lengths, *[1] * spare]
    host["source_range"][:] = np.arange(len(host["source_range"]))
    return call


def _read_verdicts(call: Call, rows: Sequence[Row]) -> list[Verdict]:
    bound_width = call.host["best"].shape[1]
    best, scores, ranks, gaps = (call.host[name].tolist() for name in ("best", "scores", "ranks", "gaps"))
    verdicts = []
    for slot, row in enumerate(rows):
        width = len(row.tokens)
        verdict = Verdict(best[slot][:width], scores[slot][:width], state_row=slot * bound_width)
        if row.wants_ranks:
            verdict.ranks = ranks[slot][: width - 1]
            verdict.gaps = gaps[slot][: width - 1]
        if row.wants_logits:
            verdict.logits = call.fetch("logits", slot)[:width]
        if row.top is not None:
            verdict.top = top_tokens(call.fetch("logits", slot)[0], row.top)
        verdicts.append(verdict)
    return verdicts
