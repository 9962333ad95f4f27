"""The verifiers for the portable graphs of the GPU back ends. Only what a search needs is copied back to the host."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import cast

import numpy as np

from specdec.engines.backends.contract import Call, PaddedBackend
from specdec.engines.building.profiles import encoder_passes
from specdec.engines.verifier.contract import Row, Verdict, add_alignment
from specdec.engines.verifier.logits import fill_bounds, fill_edits, top_tokens
from specdec.engines.verifier.ranking import Ranker, fill_forced
from specdec.engines.verifier.slots import Slots, Source, fill_range, fill_start, require


class _PortableVerifier(ABC):
    """What the two layouts of portable graphs share."""

    padding_cost = 1.0

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self._backend = cast(PaddedBackend, slots.backend)

    def padded_width(self, batch: int, width: int) -> int:
        return self._backend.round_up("width", width)

    def encode(self, sources: Sequence[Source], first_slot: int, graph: str = "encoder") -> None:
        self.slots.assign(sources, first_slot)  # this checks all sources before any is encoded
        for together in self._encoder_batches(sources):
            encode_padded(self.slots, graph, together, first_slot)
            first_slot += len(together)

    def bind_drafter(self, positions: Sequence[int], width: int) -> Call:
        return self._bind("drafter", positions, width)

    @abstractmethod
    def _bind(self, graph: str, positions: Sequence[int], width: int, **other_axes: int) -> Call:
        """Bind a graph, and fill in the layout's `attention` inputs."""

    def _encoder_batches(self, sources: Sequence[Source]) -> Iterator[list[Source]]:
        """Split the sources into consecutive groups, each of which fits one of the encoder's profiles."""
        limits = encoder_passes(self.slots.limits)
        together: list[Source] = []
        longest = 0
        for source in sources:
            bound_length = self._backend.round_up("source", source.encoded_length)
            longest = max(longest, bound_length)
            if not any(longest <= length and len(together) < batch for length, batch in limits.items()):
                yield together
                together = []
                longest = bound_length
            together.append(source)
        yield together

    def _bind_verifier(self, rows: Sequence[Row]) -> Call:
        edits = [row.edits for row in rows]
        tokens = [row.tokens for row in rows]
        edit_count = max([1, *map(len, chain.from_iterable(edits))]) if any(edits) else 1
        require("edit count", edit_count, self.slots.limits.edits)
        call = self._bind("verifier", [row.position for row in rows], max(map(len, tokens)), edits=edit_count)
        width = call.host["ids"].shape[1]
        ids: list[int] = []
        for row in tokens:
            ids += row
            if len(row) < width:
                ids += [0] * (width - len(row))
        fill_start(call.host["ids"], ids)
        # What follows a row's last token is padding or the next row's first, and its verdict is never used.
        fill_start(call.host["next_ids"], ids[1:])
        fill_edits(call.host["edit_ids"], call.host["edit_factors"], edits)
        if self.slots.is_speech:
            fill_bounds(call.host["bounds"], edits)
        return call

    def _run(
        self, call: Call, rows: Sequence[Row], ranking: Call | None, ranked: Sequence[int], drafter: Call | None
    ) -> tuple[list[Verdict], float]:
        """Run a step's graphs. Return the verdicts and the drafter's seconds. Slots in `ranked` get no logits."""
        wanted = {
            slot: len(row.tokens)
            for slot, row in enumerate(rows)
            if (row.wants_logits or row.top is not None) and slot not in ranked
        }
        logits, drafter_seconds = self._backend.run_chain(len(rows), call, ranking, drafter, wanted)
        verdicts = _read_verdicts(call, rows)
        if self.slots.is_speech:
            for verdict, logprobs in zip(verdicts, call.host["best_logprobs"].tolist(), strict=False):
                verdict.best_logprobs = logprobs[: len(verdict.best)]
            add_alignment(self.slots, call, rows, verdicts)
        for slot, of_row in logits.items():
            if (top := rows[slot].top) is None:
                verdicts[slot].logits = of_row
            else:
                verdicts[slot].top = top_tokens(of_row[0], top)
        return verdicts, drafter_seconds


class FirstPaddedVerifier(_PortableVerifier):
    """The verifier for FIRST_PADDED. A search that needs more than the best token gets its whole row of logits."""

    def verify(self, rows: Sequence[Row]) -> list[Verdict]:
        verdicts, _ = self._run(self._bind_verifier(rows), rows, ranking=None, ranked=(), drafter=None)
        return verdicts

    def _bind(self, graph: str, positions: Sequence[int], width: int, **other_axes: int) -> Call:
        return bind_with_id_positions(self.slots, graph, positions, width, **other_axes)


class PaddedVerifier(_PortableVerifier):
    """The verifier for PADDED. The ranking graph and a drafter may run right after it, with no wait in between."""

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots)
        self.drafter_seconds: float | None = None
        self._drafter: Call | None = None
        self._ranker = Ranker(self._backend, slots)
        self._accepts_drafts = self._backend.signatures["verifier"].accepts_drafts

    def chain_drafter(self, drafter: Call | None, end_tokens: Collection[int] = ()) -> None:
        self._drafter = drafter

    def verify(self, rows: Sequence[Row]) -> list[Verdict]:
        drafter, self._drafter = self._drafter, None
        call = self._bind_verifier(rows)
        if self._accepts_drafts:
            _fill_acceptance(call, rows)
        ranked = self._ranker.tops_by_slot(rows)
        ranking = self._ranker.bind(call, rows, ranked) if ranked else None
        verdicts, seconds = self._run(call, rows, ranking, list(ranked), drafter)
        self.drafter_seconds = None if drafter is None else seconds
        if ranking is not None:
            self._ranker.read(call, ranking, rows, ranked, verdicts)
        return verdicts

    def _bind(self, graph: str, positions: Sequence[int], width: int, **other_axes: int) -> Call:
        call = _bind_rows(self.slots, graph, positions, width, filled=max(positions) + width, **other_axes)
        fill_range(call.host["width_range"])
        fill_range(call.host["filled_range"])
        return call


def encode_padded(slots: Slots, graph: str, sources: Sequence[Source], first_slot: int) -> None:
    """Run a padded encoder on these sources in one pass."""
    call = slots.bind_encoder(graph, sources, first_slot)
    call.host["source_lengths"][:] = [source.encoded_length for source in sources]
    fill_range(call.host["source_range"])
    call.run()


def bind_with_id_positions(slots: Slots, graph: str, positions: Sequence[int], width: int, **other_axes: int) -> Call:
    """Bind a graph that takes each token's position as an input: one in FIRST_PADDED, or the block drafter."""
    call = _bind_rows(slots, graph, positions, width, **other_axes)
    id_positions = call.host["id_positions"]
    id_positions[:] = call.host["positions"][:, None] + np.arange(id_positions.shape[1])
    return call


def _bind_rows(slots: Slots, graph: str, positions: Sequence[int], width: int, **other_axes: int) -> Call:
    lengths = slots.source_lengths(len(positions))
    call = slots.bind_step(graph, positions, width, source=max(lengths), **other_axes)
    host = call.host
    spare = len(host["positions"]) - len(positions)  # rows that only round the batch up, in free slots
    fill_start(host["positions"], positions)
    fill_start(host["source_lengths"], lengths + [1] * spare)
    fill_range(host["source_range"])
    return call


def _fill_acceptance(call: Call, rows: Sequence[Row]) -> None:
    host = call.host
    batch, width = host["ids"].shape
    fill_forced(host["forced_ids"], rows)
    fill_start(host["draft_lengths"], [len(row.tokens) - 1 for row in rows])
    fill_start(host["first_state_rows"], range(0, batch * width, width))


def _read_verdicts(call: Call, rows: Sequence[Row]) -> list[Verdict]:
    host = call.host
    bound_width = host["best"].shape[1]
    verdicts = list(map(Verdict, host["best"][: len(rows)].tolist(), host["scores"][: len(rows)].tolist()))
    for slot, row in enumerate(rows):
        verdict = verdicts[slot]
        width = len(row.tokens)
        if width < bound_width:
            del verdict.best[width:], verdict.scores[width:]
        verdict.state_row = slot * bound_width
        if row.wants_ranks:
            verdict.ranks = host["ranks"][slot, : width - 1].tolist()
            verdict.gaps = host["gaps"][slot, : width - 1].tolist()
    return verdicts
