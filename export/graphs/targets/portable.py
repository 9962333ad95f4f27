"""The graphs for TensorRT and CUDA, in standard operators.

encoder    in   source_ids [batch, source], source_lengths [batch], source_range [source]: 0, 1, 2, ...
                cross caches, written in place
verifier   in   ids, next_ids, id_positions [batch, width]; positions, source_lengths [batch]; self and cross caches
                source_range [source], whose size says how much of the cross caches to read
                edit_ids, edit_factors [batch, width, edits]: what the generation rules ban or penalize
           out  best, scores [batch, width]: the best token after each input token, and its logit
                ranks, gaps [batch, width]: how many tokens beat the one in next_ids, and by how much the best does
                logits [batch, width, vocabulary], before the edits; they stay on the device

Attention is spelled out because TensorRT-RTX drops some of the Attention operator's inputs without an error.
No value is computed from a shape: ONNX Runtime would do that on the host, and then refuse to capture a CUDA graph.
"""

import math
from functools import cache

from specdec.engines.bundle.manifest import Limits
from specdec.engines.verifier.contract import BANNED
from specdec.export.graphs import caches
from specdec.export.graphs.builder import Graph, Value
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import Step, Target
from specdec.export.model.transformer import Attend, Attention, Transformer


def attend(ops: OnnxOps, attention: Attention, q: Value, k: Value, v: Value, *biases: Value | None) -> Value:
    """q is [batch, length, heads * size]; k and v are [batch, heads, keys, size]."""
    g, dtype = ops.enter(attention), ops.type_of(attention)
    q = g.cast(q, dtype)
    if attention.scale != 1.0:
        q = g.op("Mul", q, g.constant(attention.scale, dtype))
    scores = g.op("MatMul", ops.by_head(attention, q), g.op("Transpose", g.cast(k, dtype), perm=[0, 1, 3, 2]))
    for bias in filter(None, biases):
        scores = ops.add(scores, bias)
    weights = g.cast(g.op("Softmax", g.cast(scores, "float32"), axis=-1), dtype)
    context = g.op("Transpose", g.op("MatMul", weights, g.cast(v, dtype)), perm=[0, 2, 1, 3])
    return g.reshape(context, 0, 0, attention.heads * attention.head_size)


def padding_mask(ops: OnnxOps, keys: Value, lengths: Value) -> Value:
    """[batch, 1, 1, keys]"""
    return ops.mask(ops.graph.op("Less", keys, ops.graph.unsqueeze(lengths, 1, 2, 3), dtype="bool"))


def encoder(ops: OnnxOps, model: Transformer, limits: Limits, prefix: str) -> Graph:
    g = ops.graph
    ids = g.input("source_ids", "int32", ["batch", "source"])
    keys = g.input("source_range", "int32", ["source"])
    lengths = g.input("source_lengths", "int32", ["batch"])
    mask = padding_mask(ops, keys, lengths)
    positions = g.unsqueeze(keys, 0)
    distances = caches.distances(g, positions, keys)

    def attend_self(_: int, attention: Attention, qkv: Value) -> Value:
        q, k, v = ops.split(qkv, 3)
        k, v = ops.by_head(attention, k), ops.by_head(attention, v)
        return attend(ops, attention, q, k, v, ops.distance_bias(attention, distances), mask)

    states = model.encoder.forward(ops, caches.embed(ops, model.encoder, ids, positions), attend_self)
    caches.write_source_caches(ops, model, limits, states, g.cast(g.op("Sub", lengths, lengths), "int64"), prefix)
    return g


def source_attention(ops: OnnxOps, limits: Limits, prefix: str, first_layer: int = 0) -> Attend[Value]:
    g = ops.graph
    keys = g.input("source_range", "int32", ["source"])
    padding = padding_mask(ops, keys, g.input("source_lengths", "int32", ["batch"]))
    window = g.constant([0]), g.sizes(keys, 0, 1), g.constant([2])

    def attend_source(index: int, attention: Attention, q: Value) -> Value:
        ops.enter(attention)
        cached = caches.cache_inputs(ops, limits, f"{prefix}cross", first_layer + index, attention)
        k, v = (g.op("Slice", each, *window) for each in cached)
        return attend(ops, attention, q, k, v, padding)

    return attend_source


def step(ops: OnnxOps, limits: Limits, tokens: Value, prefix: str = "", first_layer: int = 0) -> Step:
    g = ops.graph
    writes = g.cast(g.input("positions", "int32", ["batch"]), "int64")
    positions = g.input("id_positions", "int32", ["batch", "width"])
    attend_source = source_attention(ops, limits, prefix, first_layer)

    @cache
    def reach(capacity: int) -> tuple[Value, Value]:
        distances = caches.distances(g, positions, g.constant(range(capacity), "int32"))
        return distances, ops.mask(g.op("Less", g.unsqueeze(distances, 1), g.constant(1, "int32"), dtype="bool"))

    def attend_self(index: int, attention: Attention, qkv: Value) -> Value:
        distances, causal = reach(caches.capacity(limits, "self", attention))
        ops.enter(attention)
        q, *new = ops.split(qkv, 3)
        cached = caches.cache_inputs(ops, limits, f"{prefix}self", first_layer + index, attention)
        k, v = (caches.write_cache(ops, attention, *pair, writes) for pair in zip(cached, new, strict=True))
        return attend(ops, attention, q, k, v, ops.distance_bias(attention, distances), causal)

    return Step(positions, (attend_self, attend_source))


def conclude(g: Graph, logits: Value, vocab_size: int) -> None:
    g.output("logits", logits, ["batch", "width", vocab_size], "device")
    _judge(g, _apply_edits(g, logits), logits)


def _apply_edits(g: Graph, logits: Value) -> Value:
    g.block = "rules"
    tokens = g.input("edit_ids", "int32", ["batch", "width", "edits"])
    factors = g.input("edit_factors", "float32", ["batch", "width", "edits"])
    old = g.op("GatherElements", logits, tokens, axis=2)
    negative = g.op("Less", old, g.constant(0, "float32"), dtype="bool")
    penalized = g.op("Where", negative, g.op("Mul", old, factors), g.op("Div", old, factors), dtype="float32")
    banned = g.op("Equal", factors, g.constant(BANNED, "float32"), dtype="bool")
    new = g.op("Where", banned, g.constant(-math.inf, "float32"), penalized, dtype="float32")
    return g.op("ScatterElements", logits, tokens, new, axis=2)


def _judge(g: Graph, logits: Value, raw: Value) -> None:
    g.block = "verdict"
    last, shape = g.constant([2]), ["batch", "width"]
    best = g.op("ArgMax", logits, dtype="int64", axis=2, keepdims=0)
    top = g.op("ReduceMax", logits, last, keepdims=0)
    # A maximum may skip a NaN, and a sum never does: x - x is 0 for a healthy row and NaN otherwise.
    total = g.op("ReduceSum", raw, last, keepdims=0)
    g.output("best", g.cast(best, "int32"), shape)
    g.output("scores", g.op("Add", top, g.op("Sub", total, total)), shape)

    drafted = g.op("GatherElements", logits, g.unsqueeze(g.input("next_ids", "int32", shape), 2), axis=2)
    better = g.cast(g.op("Greater", logits, drafted, dtype="bool"), "float32")
    g.output("ranks", g.cast(g.op("ReduceSum", better, last, keepdims=0), "int32"), shape)
    g.output("gaps", g.op("Sub", top, g.op("Squeeze", drafted, last)), shape)


PORTABLE = Target("", encoder, step, ("batch", "width"), step, conclude)
