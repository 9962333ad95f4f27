"""The encoder and the verifier as plain calls on lists of tokens, on any back end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from specdec.engines.backends.contract import Array, Backend, Call
from specdec.engines.backends.packing import layout
from specdec.engines.bundle.manifest import Limits
from specdec.engines.errors import DeviceError

BANNED = 0.0

# What the generation rules do to one position's logits: token -> its repetition penalty, or BANNED.
Edits = Mapping[int, float]


@dataclass(slots=True)
class Row:
    """One request's share of a verifier pass."""

    tokens: Sequence[int]  # the last accepted token, then the draft
    position: int  # of tokens[0]
    edits: Sequence[Edits] = ()  # for the logits after each token; may be left empty
    wants_logits: bool = False


@dataclass(slots=True)
class Verdict:
    """What the verifier makes of a row. Index i speaks of the token that follows tokens[i]."""

    best: list[int]
    scores: list[float]  # the best token's logit; not finite if the model overflowed
    ranks: Sequence[int] = ()  # how many tokens beat the drafted one
    gaps: Sequence[float] = ()  # how far its logit is below the best
    state_row: int = 0  # where the state for tokens[0] lies in the states that a drafter reads
    logits: Array | None = None  # [tokens, vocabulary] before the edits, if the row wanted them


class Verifier:
    """Row i of every pass uses cache slot i."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.limits = limits
        self._source_lengths = [1] * backend.slots
        self._axes = {
            name: {axis for spec in graph.inputs for axis in spec.shape} for name, graph in backend.graphs.items()
        }
        self.packed = "tokens" in self._axes["verifier"]  # whether a pass costs by its tokens, not its widest row

    def encode(self, sources: Sequence[Sequence[int]], first_slot: int, graph: str = "encoder") -> None:
        """Fill the cross-attention keys and values of consecutive slots."""
        self._require("batch", first_slot + len(sources), self.backend.slots)
        if len(sources) > 1 and not self.backend.batches_encoder:
            for slot, source in enumerate(sources, first_slot):
                self.encode([source], slot, graph)
            return
        lengths = [len(source) for source in sources]
        self._require("source length", min(lengths), self.limits.source_length)
        self._require("source length", max(lengths), self.limits.source_length)
        axes = {"batch": len(sources), "source": self.backend.round_up("source", max(lengths))}
        call = self.backend.bind(graph, axes, first_slot)
        fill_rows(call.host["source_ids"], sources)
        if "source_lengths" in call.host:
            call.host["source_lengths"][:] = lengths
            call.host["source_range"][:] = np.arange(axes["source"])
        call.run()
        self._source_lengths[first_slot : first_slot + len(sources)] = lengths

    def verify(self, rows: Sequence[Row], ranked: bool = False, one_source: bool = False) -> list[Verdict]:
        """Score every row in one pass.

        `ranked` asks for the drafted tokens' ranks and gaps too. `one_source` says that every slot holds the same
        source, as beams do, so that it may be read once.
        """
        if self.packed:
            return self._verify_packed(rows, ranked, one_source)
        call = self.bind_step("verifier", rows)
        fill_rows(call.host["next_ids"], [row.tokens[1:] for row in rows])
        _fill_edits(call.host["edit_ids"], call.host["edit_factors"], rows)
        call.run()
        verdicts = _read_verdicts(call.host, rows)
        for slot, (row, verdict) in enumerate(zip(rows, verdicts, strict=True)):
            verdict.state_row = slot * call.host["ids"].shape[1]
            if row.wants_logits:
                verdict.logits = call.fetch("logits", slot)[: len(row.tokens)]
        return verdicts

    def _verify_packed(self, rows: Sequence[Row], ranked: bool, one_source: bool) -> list[Verdict]:
        counts, positions = tuple(len(row.tokens) for row in rows), [row.position for row in rows]
        self._require_step(positions, max(counts))
        own, total = layout(counts), sum(counts)
        cross = layout((total,)) if one_source and total <= self.limits.draft_length + 1 else own
        (batch, width, _), (sources, queries, _) = own.spread.shape, cross.spread.shape
        axes = {"batch": batch, "width": width, "sources": sources, "queries": queries, "tokens": own.collect.shape[1]}
        call = self.backend.bind("verifier", axes)
        host = call.host
        host["ids"][0] = [token for row in rows for token in row.tokens]
        if "id_positions" in host:
            host["id_positions"][0] = [row.position + at for row in rows for at in range(len(row.tokens))]
        host["positions"][:] = positions
        host["source_lengths"][:] = self._source_lengths[:sources]
        host["self.spread"][:], host["self.collect"][:] = own
        host["cross.spread"][:], host["cross.collect"][:] = cross
        call.run()

        verdicts, first = [], 0
        for row, count in zip(rows, counts, strict=True):
            verdicts.append(judge(host["logits"][0, first : first + count], row, ranked))
            verdicts[-1].state_row = first
            first += count
        return verdicts

    def move(self, source: int, target: int, position: int) -> None:
        """Give slot `target` the request that slot `source` has decoded up to `position`."""
        length = self._source_lengths[target] = self._source_lengths[source]
        self.backend.copy_slot(
            source, target, {"self": position, "cross": length, "drafter_self": position, "drafter_cross": length}
        )

    def fork(self, source: int, target: int, position: int) -> None:
        """Give slot `target` the output of slot `source`, which holds the same source."""
        self.backend.copy_slot(source, target, {"self": position})

    def bind_step(self, graph: str, rows: Sequence[Row], **others: int) -> Call:
        """The verifier or a drafter, with the rows' tokens and positions filled in wherever the graph takes them."""
        count, width = len(rows), max(len(row.tokens) for row in rows)
        positions = [row.position for row in rows]
        lengths = self._source_lengths[:count]
        self._require_step(positions, width)

        sizes = {"batch": count, "width": width, **others}
        if "source" in self._axes[graph]:
            sizes["source"] = max(lengths)
        if "edits" in self._axes[graph]:
            sizes["edits"] = max(1, max((len(edits) for row in rows for edits in row.edits), default=0))
            self._require("edit count", sizes["edits"], self.limits.edits)
        axes = {axis: self.backend.round_up(axis, size) for axis, size in sizes.items()}
        call = self.backend.bind(graph, axes)
        host, spare = call.host, axes["batch"] - count  # spare rows only round the batch up, in free slots
        if "ids" in host:
            fill_rows(host["ids"], [row.tokens for row in rows])
        if "positions" in host:
            host["positions"][:] = positions + [0] * spare
            host["source_lengths"][:] = lengths + [1] * spare
        if "source_range" in host:
            host["source_range"][:] = np.arange(axes["source"])
            host["id_positions"][:] = host["positions"][:, None] + np.arange(axes["width"])
        return call

    def _require_step(self, positions: Sequence[int], width: int) -> None:
        """A write past a cache's end is an error on one back end and silent damage on another."""
        self._require("batch", len(positions), self.backend.slots)
        self._require("step width", width, self.limits.draft_length + 1)
        self._require("target length", max(positions) + 1, self.limits.target_length)

    @staticmethod
    def _require(what: str, size: int, most: int) -> None:
        if not 1 <= size <= most:
            raise DeviceError(f"A {what} of {size} is outside what the bundle was built for, 1 to {most}.")


def apply_edits(logits: Array, edits: Edits) -> None:
    """Apply the rules to one position's logits in place, as transformers' logits processors do."""
    if len(edits) <= 8 and not any(edits.values()):
        for token in edits:
            logits[token] = -math.inf
        return
    tokens = np.fromiter(edits.keys(), np.intp, len(edits))
    factors = np.fromiter(edits.values(), np.float32, len(edits))
    old = logits[tokens]
    with np.errstate(divide="ignore", invalid="ignore"):
        logits[tokens] = np.where(factors == BANNED, -np.inf, np.where(old < 0, old * factors, old / factors))


def judge(logits: Array, row: Row, ranked: bool) -> Verdict:
    """The verdict from logits in host memory, where NumPy's vectorized argmax beats ONNX Runtime's."""
    unedited = logits.copy() if row.wants_logits else None
    for index, edits in enumerate(row.edits):
        if edits:
            apply_edits(logits[index], edits)
    best = logits.argmax(axis=1).tolist()  # a NaN wins, and so shows in the scores
    scores = [logits.item(index, token) for index, token in enumerate(best)]
    if not ranked:
        return Verdict(best, scores, logits=unedited)
    drafted = [logits.item(index, token) for index, token in enumerate(row.tokens[1:])]
    ranks = [int(np.count_nonzero(logits[index] > score)) for index, score in enumerate(drafted)]
    gaps = [top - score for top, score in zip(scores, drafted, strict=False)]
    return Verdict(best, scores, ranks, gaps, logits=unedited)


def fill_rows(array: Array, rows: Sequence[Sequence[int]]) -> None:
    array.fill(0)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row


def _fill_edits(tokens: Array, factors: Array, rows: Sequence[Row]) -> None:
    tokens.fill(0)
    factors.fill(1.0)
    for slot, row in enumerate(rows):
        for index, edits in enumerate(row.edits):
            if edits:  # pad with repeats: a scatter that writes two values to one place keeps either
                padding = tokens.shape[2] - len(edits)
                for array, values in ((tokens, list(edits)), (factors, list(edits.values()))):
                    array[slot, index] = values + values[:1] * padding


def _read_verdicts(host: Mapping[str, Array], rows: Sequence[Row]) -> list[Verdict]:
    best, scores, ranks, gaps = (host[name].tolist() for name in ("best", "scores", "ranks", "gaps"))
    widths = (len(row.tokens) for row in rows)
    return [Verdict(best[i][:n], scores[i][:n], ranks[i][: n - 1], gaps[i][: n - 1]) for i, n in enumerate(widths)]
