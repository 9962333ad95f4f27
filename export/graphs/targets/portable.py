"""The graphs for TensorRT and CUDA, in standard operators.

Attention is spelled out because TensorRT-RTX drops some of the Attention operator's inputs without an error.
No value is computed from a shape: ONNX Runtime would do that on the host, and then refuse to capture a CUDA graph.
"""

import math
from functools import cache

from torch import nn

from specdec.engines.backends.contract import Backend
from specdec.engines.backends.emulated import EmulatedBackend
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import PORTABLE_TARGET, Limits
from specdec.engines.bundle.signatures import PADDED, Signature
from specdec.engines.verifier.edits import BANNED
from specdec.export.graphs import caches
from specdec.export.graphs.builder import Graph, Value
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import GraphTarget, StepAttention
from specdec.export.graphs.weights import WeightFile
from specdec.export.model.transformer import Attend, Attention, Transformer

# The type of matrix products. On a GPU, int8 is only how the weights are stored.
PRODUCT_TYPES = {"fp32": "float32", "int8": "float16", "fp16": "float16", "bf16": "bfloat16"}


class PortableTarget(GraphTarget):
    name = PORTABLE_TARGET
    suffix = ""
    layout = PADDED
    precisions = ("fp32", "int8", "fp16", "bf16")

    def new_ops(self, signature: Signature, modules: nn.Module, weights: WeightFile, overflows: Overflows) -> OnnxOps:
        return OnnxOps(Graph(signature), modules, weights, PRODUCT_TYPES[weights.precision], overflows)

    def write_encoder(self, ops: OnnxOps, model: Transformer, limits: Limits, cache_prefix: str = "") -> None:
        g = ops.graph
        ids = g.input("source_ids")
        keys = g.input("source_range")
        lengths = g.input("source_lengths")
        mask = padding_mask(ops, keys, lengths)
        positions = g.unsqueeze(keys, 0)
        distances = caches.distances(g, positions, keys)

        def attend_self(_: int, attention: Attention, qkv: Value) -> Value:
            q, k, v = ops.split(qkv, 3)
            k, v = ops.by_head(attention, k), ops.by_head(attention, v)
            return attend(ops, attention, q, k, v, ops.distance_bias(attention, distances), mask)

        states = model.encoder.forward(ops, caches.embed(ops, model.encoder, ids, positions), attend_self)
        caches.write_source_caches(ops, model, limits, states, g.cast(g.zeros_like(lengths), "int64"), cache_prefix)

    def verifier_step(self, ops: OnnxOps, limits: Limits) -> StepAttention:
        return _step(ops, limits, cache_prefix="", first_layer=0)

    def drafter_step(
        self, ops: OnnxOps, limits: Limits, tokens: Value, cache_prefix: str, first_layer: int = 0
    ) -> StepAttention:
        return _step(ops, limits, cache_prefix, first_layer)

    def write_verdict(self, g: Graph, logits: Value, vocab_size: int) -> None:
        g.output("logits", logits, vocab_size)
        edited = _apply_edits(g, logits)
        g.block = "verdict"
        last_axis = g.constant([2])
        best = g.op("ArgMax", edited, dtype="int64", axis=2, keepdims=0)
        top = g.op("ReduceMax", edited, last_axis, keepdims=0)
        # A maximum may skip a NaN, and a sum never does: x - x is 0 for a healthy row and NaN otherwise.
        total = g.op("ReduceSum", logits, last_axis, keepdims=0)
        g.output("best", g.cast(best, "int32"))
        g.output("scores", g.op("Add", top, g.op("Sub", total, total)))

        drafted = g.op("GatherElements", edited, g.unsqueeze(g.input("next_ids"), 2), axis=2)
        better = g.cast(g.op("Greater", edited, drafted, dtype="bool"), "float32")
        g.output("ranks", g.cast(g.op("ReduceSum", better, last_axis, keepdims=0), "int32"))
        g.output("gaps", g.op("Sub", top, g.op("Squeeze", drafted, last_axis)))

    def open_backend(self, bundle: Bundle, slots: int) -> Backend:
        return EmulatedBackend(bundle, slots, save_memory=True)  # the torch model is in memory too


def attend(ops: OnnxOps, attention: Attention, q: Value, k: Value, v: Value, *biases: Value | None) -> Value:
    """q is [batch, length, heads * size]; k and v are [batch, heads, keys, size]."""
    g = ops.enter(attention)
    dtype = ops.type_of(attention)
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


def source_attention(ops: OnnxOps, limits: Limits, cache_prefix: str, first_layer: int = 0) -> Attend[Value]:
    g = ops.graph
    keys = g.input("source_range")
    padding = padding_mask(ops, keys, g.input("source_lengths"))
    window = g.constant([0]), g.sizes(keys, 0, 1), g.constant([2])  # Slice's start, end and axis

    def attend_source(index: int, attention: Attention, q: Value) -> Value:
        ops.enter(attention)
        cached = caches.cache_inputs(ops, limits, f"{cache_prefix}cross", first_layer + index, attention)
        k, v = (g.op("Slice", each, *window) for each in cached)
        return attend(ops, attention, q, k, v, padding)

    return attend_source


def _step(ops: OnnxOps, limits: Limits, cache_prefix: str, first_layer: int) -> StepAttention:
    g = ops.graph
    writes = g.cast(g.input("positions"), "int64")
    positions = g.input("id_positions")
    attend_source = source_attention(ops, limits, cache_prefix, first_layer)

    @cache
    def distances_and_mask(capacity: int) -> tuple[Value, Value]:
        distances = caches.distances(g, positions, g.constant(range(capacity), "int32"))
        return distances, ops.mask(g.op("Less", g.unsqueeze(distances, 1), g.constant(1, "int32"), dtype="bool"))

    def attend_self(index: int, attention: Attention, qkv: Value) -> Value:
        distances, causal = distances_and_mask(caches.capacity(limits, "self", attention))
        ops.enter(attention)
        q, *new = ops.split(qkv, 3)
        cached = caches.cache_inputs(ops, limits, f"{cache_prefix}self", first_layer + index, attention)
        k, v = (caches.write_cache(ops, attention, *pair, writes) for pair in zip(cached, new, strict=True))
        return attend(ops, attention, q, k, v, ops.distance_bias(attention, distances), causal)

    return StepAttention(positions, attend_self, attend_source)


def _apply_edits(g: Graph, logits: Value) -> Value:
    g.block = "rules"
    tokens = g.input("edit_ids")
    factors = g.input("edit_factors")
    old = g.op("GatherElements", logits, tokens, axis=2)
    negative = g.op("Less", old, g.constant(0, "float32"), dtype="bool")
    penalized = g.op("Where", negative, g.op("Mul", old, factors), g.op("Div", old, factors), dtype="float32")
    banned = g.op("Equal", factors, g.constant(BANNED, "float32"), dtype="bool")
    new = g.op("Where", banned, g.constant(-math.inf, "float32"), penalized, dtype="float32")
    return g.op("ScatterElements", logits, tokens, new, axis=2)
