"""The graphs for ONNX Runtime's CPU provider, with fused attention that reads only the filled part of each cache."""

from torch import nn

from specdec.engines.backends.contract import Backend
from specdec.engines.backends.cpu import CpuBackend
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import CPU_TARGET, Limits
from specdec.engines.bundle.signatures import PACKED, Signature
from specdec.engines.threads import default_threads
from specdec.export.graphs import caches
from specdec.export.graphs.builder import ORT, Graph, Value
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import GraphTarget, StepAttention
from specdec.export.graphs.targets.cpu_ops import CpuOps
from specdec.export.graphs.weights import WeightFile
from specdec.export.model.transformer import Attend, Attention, Transformer


class CpuTarget(GraphTarget):
    name = CPU_TARGET
    suffix = ".cpu"
    layout = PACKED
    precisions = ("fp32", "int8")

    def new_ops(self, signature: Signature, modules: nn.Module, weights: WeightFile, overflows: Overflows) -> OnnxOps:
        return CpuOps(Graph(signature), modules, weights)

    def write_encoder(self, ops: OnnxOps, model: Transformer, limits: Limits, cache_prefix: str = "") -> None:
        g = ops.graph
        ids = caches.source_input(g, model.encoder)
        keys = g.count_to(g.constant([limits.source_length]) if model.is_speech else g.sizes(ids, 1, 2))
        positions = g.unsqueeze(keys, 0)
        distances = caches.distances(g, positions, keys)

        def attend(_: int, attention: Attention, qkv: Value) -> Value:
            ops.enter(attention)
            inputs = [*ops.split(qkv, 3), None, None, ops.distance_bias(attention, distances)]
            return g.op("MultiHeadAttention", *inputs, domain=ORT, num_heads=attention.heads, scale=attention.scale)

        states = model.encoder.forward(ops, caches.embed(ops, model.encoder, ids, positions), attend)
        starts = g.op("Expand", g.constant(0), g.sizes(ids, 0, 1))
        caches.write_source_caches(ops, model, limits, states, starts, cache_prefix)

    def verifier_step(self, ops: OnnxOps, limits: Limits) -> StepAttention:
        """The tokens lie end to end. Each attention spreads them into a rectangle, and collects its results."""
        g = ops.graph
        width = g.sizes(g.input("self.spread"), 1, 2)
        queries = g.sizes(g.input("cross.spread"), 1, 2)
        in_rows = _step(ops, limits, width, queries, source_axis="sources")

        def packed(attend: Attend[Value], kind: str) -> Attend[Value]:
            spread = g.input(f"{kind}.spread")
            collect = g.input(f"{kind}.collect")

            def attend_packed(index: int, attention: Attention, x: Value) -> Value:
                rows = ops.enter(attention).op("GatherND", x, spread)
                return g.op("GatherND", attend(index, attention, rows), collect)

            return attend_packed

        return StepAttention(
            g.input("id_positions"), packed(in_rows.attend, "self"), packed(in_rows.attend_source, "cross")
        )

    def drafter_step(
        self, ops: OnnxOps, limits: Limits, tokens: Value, cache_prefix: str, first_layer: int = 0
    ) -> StepAttention:
        width = ops.graph.sizes(tokens, 1, 2)
        return _step(ops, limits, width, width, "batch", cache_prefix, first_layer)

    def write_verdict(self, g: Graph, logits: Value, vocab_size: int, accepts: bool) -> None:
        g.output("logits", logits, vocab_size)

    def open_backend(self, bundle: Bundle, slots: int) -> Backend:
        return CpuBackend(bundle, default_threads(), slots)


class _CachedAttention:
    """Attention of `width` new tokens in each row over caches that hold `filled` positions, a number for each row."""

    def __init__(self, ops: OnnxOps, limits: Limits, kind: str, filled: Value, width: Value, row_axis: str) -> None:
        g = ops.graph
        self._ops = ops
        self._limits = limits
        self._kind = kind
        self._row_axis = row_axis
        self._widths = g.op("Expand", g.cast(width, "int32"), g.sizes(filled, 0, 1))
        totals = g.op("Add", filled, self._widths)
        self._last_positions = g.op("Sub", totals, g.constant(1, "int32"))
        self._longest = g.op("ReduceMax", totals)
        self.key_positions = g.count_to(self._longest)

    def __call__(self, index: int, attention: Attention, qkv: list[Value | None], bias: Value | None) -> Value:
        g = self._ops.enter(attention)
        cached = caches.cache_inputs(self._ops, self._limits, self._kind, index, attention, self._row_axis)
        # GroupQueryAttention's inputs go by place: 10 is the bias, and 16 each row's number of queries.
        inputs = [*qkv, *cached, self._last_positions, self._longest, *[None] * 3, bias, *[None] * 5, self._widths]
        heads = {"num_heads": attention.heads, "kv_num_heads": attention.heads}
        context, *updated = g.multi("GroupQueryAttention", inputs, 3, None, domain=ORT, scale=attention.scale, **heads)
        for cache, value in zip(cached, updated, strict=True):
            g.update(cache, value)
        return context


def _step(
    ops: OnnxOps,
    limits: Limits,
    width: Value,
    queries: Value,
    source_axis: str,
    cache_prefix: str = "",
    first_layer: int = 0,
) -> StepAttention:
    """Self-attention takes `width` tokens in each row, and cross-attention `queries` in each along `source_axis`."""
    g = ops.graph
    starts = g.input("positions")
    lengths = g.input("source_lengths")

    # GroupQueryAttention takes rows of different lengths only as causal attention that appends to the cache. So in
    # cross-attention the queries stand in as keys and values, land after the source, and are masked.
    cross_attention = _CachedAttention(ops, limits, f"{cache_prefix}cross", lengths, queries, source_axis)
    in_source = g.op("Less", cross_attention.key_positions, g.unsqueeze(lengths, 1, 2, 3), dtype="bool")
    source_mask = g.op("Expand", ops.mask(in_source), g.op("Concat", queries, g.constant([1]), axis=0))

    self_attention = _CachedAttention(ops, limits, f"{cache_prefix}self", starts, width, "batch")
    positions = g.op("Add", g.unsqueeze(starts, 1), g.count_to(width))
    distances = caches.distances(g, positions, self_attention.key_positions)

    def attend(index: int, attention: Attention, qkv: Value) -> Value:
        return self_attention(
            first_layer + index, attention, [qkv, None, None], ops.distance_bias(attention, distances)
        )

    def attend_source(index: int, attention: Attention, q: Value) -> Value:
        return cross_attention(first_layer + index, attention, [q, q, q], source_mask)

    return StepAttention(positions, attend, attend_source)
