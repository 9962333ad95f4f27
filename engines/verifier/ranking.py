"""The ranking graph, which reduces the logits on a GPU to the few numbers that beams, sampling and `logprobs` need."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np

from specdec.engines.backends.contract import Array, Call, PaddedBackend
from specdec.engines.building.profiles import largest_top
from specdec.engines.bundle.signatures import NOT_FORCED
from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.logits import Ranking, TopToken, TopWanted, fill_bounds, fill_edits
from specdec.engines.verifier.slots import Slots, fill_range, require


class Ranker:
    """Fills the ranking graph's inputs before a step, and reads its outputs into the verdicts afterwards."""

    def __init__(self, backend: PaddedBackend, slots: Slots) -> None:
        self._backend = backend
        self._max_edits = slots.limits.edits
        self._has_bounds = slots.is_speech
        self._max_top = largest_top(backend.graphs["ranking"])

    def tops_by_slot(self, rows: Sequence[Row]) -> dict[int, int]:
        """Return how many top tokens each row needs, by slot. Leave out a row that needs more than the graph has."""
        tops = {}
        for slot, row in enumerate(rows):
            top = row.ranking_size if row.top is None else row.top.tokens
            if top is not None and top <= self._max_top:
                tops[slot] = top
        return tops

    def bind(self, verifier: Call, rows: Sequence[Row], tops: Mapping[int, int]) -> Call:
        beams = {slot: wanted for slot in tops if (wanted := rows[slot].top) is not None}
        edits = [[beams[slot].edits] if slot in beams else row.edits for slot, row in enumerate(rows)]
        batch, width, room = verifier.host["edit_ids"].shape
        edit_count = max([room, *(len(wanted.edits) for wanted in beams.values())])
        require("edit count", edit_count, self._max_edits)
        axes = {
            "batch": batch,
            "width": width,
            "edits": self._backend.round_up("edits", edit_count),
            "top": self._backend.round_up("top", max(tops.values())),
        }
        call = self._backend.bind("ranking", axes)
        host = call.host
        host["next_ids"][:] = verifier.host["next_ids"]
        host["is_beam"][:] = [slot in beams for slot in range(batch)]
        fill_forced(host["forced_ids"], rows)
        fill_edits(host["edit_ids"], host["edit_factors"], edits)
        if self._has_bounds:
            fill_bounds(host["bounds"], edits)
        fill_range(host["top_range"])
        return call

    def read(
        self, verifier: Call, call: Call, rows: Sequence[Row], tops: Mapping[int, int], verdicts: Sequence[Verdict]
    ) -> None:
        host = call.host
        named_ids = np.stack([verifier.host["best"], host["next_ids"], host["forced_ids"]], axis=2)
        known_ids = np.concatenate([host["top_ids"], named_ids], axis=2)
        known_logprobs = np.concatenate([host["top_logprobs"], host["named_logprobs"]], axis=2)
        for slot in tops:
            row = rows[slot]
            if row.top is not None:
                verdicts[slot].top = _beam_tokens(host, slot, row.top)
                continue
            fetch = cache(partial(self._fetch_logits, verifier, slot, len(row.tokens)))
            top_ids, top_scores = host["top_ids"][slot], host["top_scores"][slot]
            verdicts[slot].ranking = Ranking(top_ids, top_scores, known_ids[slot], known_logprobs[slot], fetch)

    def _fetch_logits(self, verifier: Call, slot: int, tokens: int) -> Array:
        return self._backend.fetch_logits(verifier, {slot: tokens})[slot]


def _beam_tokens(host: Mapping[str, Array], slot: int, wanted: TopWanted) -> list[TopToken]:
    ids, scores, logprobs = (host[name][slot, 0, : wanted.tokens] for name in ("top_ids", "top_scores", "top_logprobs"))
    if wanted.renormalize and math.isfinite(scores[0]):
        scores = scores - host["normalizers"][slot, 0]
    return list(zip(ids.tolist(), scores.tolist(), logprobs.tolist(), strict=True))


def fill_forced(array: Array, rows: Sequence[Row]) -> None:
    array.fill(NOT_FORCED)
    for slot, row in enumerate(rows):
        if row.forced:
            for index, token in row.forced.items():
                array[slot, index] = token
