"""The graphs for ONNX Runtime's CPU provider, with fused attention that reads only the filled part of each cache.

encoder    in   source_ids [batch, source], unpadded; cross caches, written in place
verifier   in   ids, id_positions [1, tokens]: every row's tokens, end to end
                positions [batch], source_lengths [sources]; self and cross caches
                self.spread, self.collect, cross.spread, cross.collect: see engines/packing.py
           out  logits [1, tokens, vocabulary]
"""

from specdec.engines.bundle.manifest import Limits
from specdec.export.graphs import caches
from specdec.export.graphs.builder import ORT, Graph, Value
from specdec.export.graphs.targets.contract import Step, Target
from specdec.export.graphs.targets.cpu_ops import CpuOps
from specdec.export.model.transformer import Attend, Attention, Transformer


def encoder(ops: CpuOps, model: Transformer, limits: Limits, prefix: str) -> Graph:
    g = ops.graph
    ids = g.input("source_ids", "int32", ["batch", "source"])
    keys = g.count_to(g.sizes(ids, 1, 2))
    positions = g.unsqueeze(keys, 0)
    distances = caches.distances(g, positions, keys)

    def attend(_: int, attention: Attention, qkv: Value) -> Value:
        ops.enter(attention)
        inputs = [*ops.split(qkv, 3), None, None, ops.distance_bias(attention, distances)]
        return g.op("MultiHeadAttention", *inputs, domain=ORT, num_heads=attention.heads, scale=attention.scale)

    states = model.encoder.forward(ops, caches.embed(ops, model.encoder, ids, positions), attend)
    caches.write_source_caches(ops, model, limits, states, g.op("Expand", g.constant(0), g.sizes(ids, 0, 1)), prefix)
    return g


class CachedAttention:
    """Attention of `width` new tokens in each row over caches that hold `filled` positions, a number for each row."""

    def __init__(self, ops: CpuOps, limits: Limits, kind: str, filled: Value, width: Value, rows: str) -> None:
        g = ops.graph
        self.ops, self.limits, self.kind, self.rows = ops, limits, kind, rows
        self.widths = g.op("Expand", g.cast(width, "int32"), g.sizes(filled, 0, 1))
        totals = g.op("Add", filled, self.widths)
        self.lasts = g.op("Sub", totals, g.constant(1, "int32"))
        self.longest = g.op("ReduceMax", totals)
        self.keys = g.count_to(self.longest)

    def __call__(self, index: int, attention: Attention, qkv: list[Value | None], bias: Value | None) -> Value:
        g = self.ops.enter(attention)
        cached = caches.cache_inputs(self.ops, self.limits, self.kind, index, attention, self.rows)
        inputs = [*qkv, *cached, self.lasts, self.longest, *[None] * 3, bias, *[None] * 5, self.widths]
        heads = {"num_heads": attention.heads, "kv_num_heads": attention.heads}
        context, *updated = g.multi("GroupQueryAttention", inputs, 3, None, domain=ORT, scale=attention.scale, **heads)
        for cache, value in zip(cached, updated, strict=True):
            g.update(cache, value)
        return context


class SourceAttention(CachedAttention):
    """GroupQueryAttention takes rows of different lengths only as causal attention that appends to the cache.

    So the queries stand in as keys and values, land after the source, and are masked.
    """

    def __init__(self, ops: CpuOps, limits: Limits, kind: str, lengths: Value, width: Value, rows: str) -> None:
        super().__init__(ops, limits, kind, lengths, width, rows)
        g = ops.graph
        visible = g.op("Less", self.keys, g.unsqueeze(lengths, 1, 2, 3), dtype="bool")
        self.mask = g.op("Expand", ops.mask(visible), g.op("Concat", width, g.constant([1]), axis=0))


def step(ops: CpuOps, limits: Limits, tokens: Value, prefix: str, first_layer: int = 0) -> Step:
    width = ops.graph.sizes(tokens, 1, 2)
    return _step(ops, limits, width, width, "batch", prefix, first_layer)


def _step(
    ops: CpuOps, limits: Limits, width: Value, queries: Value, sources: str, prefix: str, first_layer: int
) -> Step:
    """Cross-attention takes `queries` tokens in each row of the axis `sources`."""
    g = ops.graph
    starts, lengths = g.input("positions", "int32", ["batch"]), g.input("source_lengths", "int32", [sources])
    source = SourceAttention(ops, limits, f"{prefix}cross", lengths, queries, sources)
    own = CachedAttention(ops, limits, f"{prefix}self", starts, width, "batch")
    positions = g.op("Add", g.unsqueeze(starts, 1), g.count_to(width))
    distances = caches.distances(g, positions, own.keys)

    def attend(index: int, attention: Attention, qkv: Value) -> Value:
        return own(first_layer + index, attention, [qkv, None, None], ops.distance_bias(attention, distances))

    def attend_source(index: int, attention: Attention, q: Value) -> Value:
        return source(first_layer + index, attention, [q, q, q], source.mask)

    return Step(positions, (attend, attend_source))


def packed_step(ops: CpuOps, limits: Limits, tokens: Value) -> Step:
    g = ops.graph
    own = g.input("self.spread", "int64", ["batch", "width", 2])
    cross = g.input("cross.spread", "int64", ["sources", "queries", 2])
    attend, attend_source = _step(ops, limits, g.sizes(own, 1, 2), g.sizes(cross, 1, 2), "sources", "", 0).attends

    def in_rows(inner: Attend[Value], spread: Value, kind: str) -> Attend[Value]:
        collect = g.input(f"{kind}.collect", "int64", [1, "tokens", 2])

        def outer(index: int, attention: Attention, x: Value) -> Value:
            rows = ops.enter(attention).op("GatherND", x, spread)
            return g.op("GatherND", inner(index, attention, rows), collect)

        return outer

    positions = g.input("id_positions", "int32", [1, "tokens"])
    return Step(positions, (in_rows(attend, own, "self"), in_rows(attend_source, cross, "cross")))


def conclude(g: Graph, logits: Value, vocab_size: int) -> None:
    g.output("logits", logits, [1, "tokens", vocab_size])


CPU = Target(".cpu", encoder, step, (1, "tokens"), packed_step, conclude)
