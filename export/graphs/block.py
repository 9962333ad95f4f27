"""The graphs of the SpecDec authors' drafter, the same for both targets.

drafter    in   draft_ids [batch, span]: the output so far, then masks; span_range [span]: 0, 1, 2, ...
                positions [batch]: the index of the first mask; id_positions [batch, width]: the masks to read
                source_lengths [batch], source_range [source]; cross caches
           out  as in drafter.py
"""

from specdec.engines.bundle.manifest import Limits
from specdec.export.drafters.block import BlockDrafter
from specdec.export.graphs import caches
from specdec.export.graphs.builder import Graph, Value
from specdec.export.graphs.drafter import best_tokens
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets import portable
from specdec.export.model.transformer import Attention


def _copy_attention(ops: OnnxOps, drafter: BlockDrafter) -> Attention:
    """In float32, because its scores are not scaled."""
    assert drafter.copy is not None
    return ops.widen(ops.adopt(drafter.copy, "attention", drafter.copy_attention()))


def encoder(ops: OnnxOps, drafter: BlockDrafter, limits: Limits) -> Graph:
    """The source's own embeddings are cached too, as the keys and values of one more layer."""
    g = portable.encoder(ops, drafter.model, limits, "drafter_")
    if drafter.copy is not None:
        ids, keys, lengths = (Value(name, "int32") for name in ("source_ids", "source_range", "source_lengths"))
        positions = caches.clamped(ops, drafter.model.encoder, g.unsqueeze(keys, 0))
        attention, starts = _copy_attention(ops, drafter), g.cast(g.op("Sub", lengths, lengths), "int64")
        cached = caches.cache_inputs(ops, limits, "drafter_cross", len(drafter.model.decoder.layers), attention)
        for cache, new in zip(cached, drafter.copy_keys_values(ops, ids, positions), strict=True):
            caches.write_cache(ops, attention, cache, new, starts)
    return g


def drafter_graph(ops: OnnxOps, drafter: BlockDrafter, limits: Limits) -> Graph:
    g, decoder = ops.graph, drafter.model.decoder
    ids, indices = g.input("draft_ids", "int32", ["batch", "span"]), g.input("span_range", "int32", ["span"])
    ends = g.op("Add", g.input("positions", "int32", ["batch"]), g.constant(drafter.block, "int32"))
    padding, attend_source = (
        portable.padding_mask(ops, indices, ends),
        portable.source_attention(ops, limits, "drafter_"),
    )

    assert decoder.positions is not None
    positions = g.op("Add", g.op("Sub", ids, ids), indices)
    x, rows = ops.lookup(decoder.tokens, ids), ops.lookup(decoder.positions, caches.clamped(ops, decoder, positions))
    if drafter.copy is not None:
        copied = attend_source(len(decoder.layers), _copy_attention(ops, drafter), ops.linear(drafter.copy, rows))
        masked = g.op("Equal", g.unsqueeze(ids, 2), g.constant(drafter.mask, "int32"), dtype="bool")
        x = g.op("Where", masked, copied, x, dtype="float32")

    def attend(_: int, attention: Attention, qkv: Value) -> Value:
        q, k, v = ops.split(qkv, 3)
        return portable.attend(ops, attention, q, ops.by_head(attention, k), ops.by_head(attention, v), padding)

    states = drafter.states(ops, x, rows, attend, attend_source)
    last = g.unsqueeze(g.op("Sub", ends, g.constant(1, "int32")), 1)
    masks = g.unsqueeze(g.op("Min", g.input("id_positions", "int32", ["batch", "width"]), last), 2)
    places = g.op("Add", masks, g.constant([0] * drafter.model.head.weight.shape[1], "int32"))
    ops.new_rows()
    best_tokens(g, ops.linear(drafter.model.head, g.op("GatherElements", states, places, axis=1)))
    return g
