"""The verifier for programs in the NATIVE layout. Nothing is padded, and the kernels compute the verdicts."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain

from specdec.engines.backends.contract import Array, Call
from specdec.engines.backends.native.backend import run_and_draft
from specdec.engines.bundle.signatures import (
    MAX_TOP,
    SCREENED_TOP,
    WANTS_LOGITS,
    WANTS_NOTHING,
    WANTS_RANKS,
    WANTS_TOP,
    WANTS_WHOLE_HEAD,
)
from specdec.engines.verifier.contract import Row, Verdict, add_alignment
from specdec.engines.verifier.logits import BoundedEdits, Edits, TopToken, TopWanted, bounds_of, top_tokens
from specdec.engines.verifier.slots import Slots, Source, fill_rows, require

_MAX_ENCODER_TOKENS = 512  # a larger pass is no faster, and its states fall out of the CPU's caches


class NativeVerifier:
    padding_cost = 0.0

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.drafter_seconds: float | None = None
        self._chained: tuple[Call, tuple[int, ...]] | None = None

    def chain_drafter(self, drafter: Call | None, end_tokens: Collection[int] = ()) -> None:
        self._chained = None if drafter is None else (drafter, tuple(end_tokens))

    def padded_width(self, batch: int, width: int) -> int:
        return width

    def encode(self, sources: Sequence[Source], first_slot: int, graph: str = "encoder") -> None:
        for together in _encoder_batches(sources):
            self.slots.assign(together, first_slot)
            lengths = [source.encoded_length for source in together]
            call = self.slots.backend.bind(graph, {"batch": len(together), "sources_tokens": sum(lengths)}, first_slot)
            if self.slots.is_speech:
                fill_rows(call.host["source_features"], [source.inputs for source in together])
            else:
                call.host["source_ids"][:] = [token for source in together for token in source.inputs]
            call.host["source_lengths"][:] = lengths
            call.run()
            first_slot += len(together)

    def verify(self, rows: Sequence[Row]) -> list[Verdict]:
        chained, self._chained = self._chained, None
        self.drafter_seconds = None
        ids: list[int] = []
        widths = []
        positions = []
        wants = []
        edits: list[Edits] = []
        top = 1
        for row in rows:
            ids += row.tokens
            widths.append(len(row.tokens))
            positions.append(row.position)
            wanted = WANTS_LOGITS * row.wants_logits | WANTS_RANKS * row.wants_ranks
            if row.top is None:
                edits += row.edits
            elif not _kernels_can_rank(row.top):
                wanted |= WANTS_LOGITS
            else:
                wanted |= WANTS_TOP
                if row.top.exact or row.top.tokens > SCREENED_TOP:
                    wanted |= WANTS_WHOLE_HEAD
                edits.append(row.top.edits)
                top = max(top, row.top.tokens)
            edits += [{}] * (len(ids) - len(edits))
            wants.append(wanted)
        self.slots.require_step(positions, max(widths))

        call = self.slots.backend.bind("verifier", {"batch": len(rows), "tokens": len(ids), "top": top})
        host = call.host
        host["ids"][:] = ids
        host["widths"][:] = widths
        host["positions"][:] = positions
        host["source_lengths"][:] = self.slots.source_lengths(len(rows))
        host["wants"][:] = wants
        self._fill_edits(host, edits)
        if self.slots.is_speech:
            host["bounds"][:] = list(map(bounds_of, edits))
            if not any(row.wants_verdict for row in rows):
                host["wants"].fill(WANTS_NOTHING)
        if chained is None or any(map(_may_accept_more, rows)):
            call.run()
        else:
            self.drafter_seconds = run_and_draft(call, *chained)
        verdicts = _read_verdicts(host, rows)
        if self.slots.is_speech:
            logprobs = host["best_logprobs"].tolist()
            for verdict in verdicts:
                verdict.best_logprobs = logprobs[verdict.state_row : verdict.state_row + len(verdict.best)]
            add_alignment(self.slots, call, rows, verdicts)
        return verdicts

    def bind_drafter(self, positions: Sequence[int], width: int) -> Call:
        return self.slots.bind_unpadded_drafter(positions, width)

    def _fill_edits(self, host: Mapping[str, Array], edits: list[Edits]) -> None:
        if not any(edits):
            host["edit_counts"].fill(0)
            return
        counts = list(map(len, edits))
        require("edit count", max(counts), self.slots.limits.edits)
        total = sum(counts)
        host["edit_counts"][:] = counts
        host["edit_ids"][:total] = list(chain.from_iterable(edits))
        host["edit_factors"][:total] = [factor for each in edits for factor in each.values()]


def _may_accept_more(row: Row) -> bool:
    """Check whether a search may accept drafted tokens that are not the best, by force or by its own choice.

    A chained drafter writes to the KV cache right after the best tokens, and would overwrite the keys of those others.
    """
    return len(row.tokens) > 1 and bool(row.forced or row.wants_logits or row.wants_ranks or not row.wants_verdict)


def _kernels_can_rank(wanted: TopWanted) -> bool:
    """Check whether the kernels can give a beam's top tokens. Renormalizing needs a speech model's `best_logprobs`."""
    return wanted.tokens <= MAX_TOP and (not wanted.renormalize or isinstance(wanted.edits, BoundedEdits))


def _encoder_batches(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """Split the sources into consecutive groups, each of which is encoded in one pass."""
    pack: list[Source] = []
    tokens = 0
    for source in sources:
        if pack and tokens + source.encoded_length > _MAX_ENCODER_TOKENS:
            yield pack
            pack = []
            tokens = 0
        pack.append(source)
        tokens += source.encoded_length
    yield pack


def _read_verdicts(host: Mapping[str, Array], rows: Sequence[Row]) -> list[Verdict]:
    best = host["best"].tolist()
    scores = host["scores"].tolist()
    verdicts = []
    start = 0
    for row in rows:
        end = start + len(row.tokens)
        verdict = Verdict(best[start:end], scores[start:end], state_row=start)
        if row.wants_logits:
            verdict.logits = host["logits"][start:end].copy()
        if row.wants_ranks:
            verdict.ranks = host["ranks"][start : end - 1].tolist()
            verdict.gaps = host["gaps"][start : end - 1].tolist()
        if row.top is not None:
            verdict.top = _read_top(host, start, row.top)
        verdicts.append(verdict)
        start = end
    return verdicts


def _read_top(host: Mapping[str, Array], token: int, wanted: TopWanted) -> list[TopToken]:
    if not _kernels_can_rank(wanted):
        return top_tokens(host["logits"][token], wanted)
    ids, scores, logprobs = (host[name][token, : wanted.tokens] for name in ("top_ids", "top_scores", "top_logprobs"))
    if wanted.renormalize and math.isfinite(scores[0]):
        scores = scores - scores[0] + host["best_logprobs"][token]
    return list(zip(ids.tolist(), scores.tolist(), logprobs.tolist(), strict=True))
