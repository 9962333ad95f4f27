"""What the ONNX targets share: the graphs' outline, attention in standard operators, and the end of a drafter.

    encoder   source_ids or source_features -> the cross-attention caches
    verifier  ids, positions, the caches -> logits; for a drafter also states.final, states.middle;
              for speech also alignment_queries
    drafter   the inputs of its calling convention -> candidates, follow, chances

Attention is spelled out, because TensorRT-RTX ignores some inputs of the Attention operator without an error.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from specdec.engines.bundle.manifest import GraphSpec
from specdec.engines.bundle.signatures import Signature
from specdec.export.graphs.builder import Graph, Value
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import BundleParts, GraphWriter
from specdec.export.model.transformer import Attend, Attention, SpeechEncoder, Stack, Table, Transformer

_MASKED = -1e30  # added to a score to hide its key


class DecoderAttention(NamedTuple):
    """How a causal decoder attends to the KV caches, for a few new tokens in each row."""

    positions: Value  # of each token
    attend: Attend[Value]  # to the output so far
    attend_source: Attend[Value]
    time_major: bool = False  # whether the two functions take and return [width, batch, ...]


class OnnxWriter(GraphWriter[Value]):
    ops: OnnxOps
    _row_ends: Value  # in a bidirectional decoder: where each row's masks end

    def __init__(self, signature: Signature, parts: BundleParts) -> None:
        super().__init__(signature, parts)
        self.graph = Graph(signature)
        self.ops = self.new_ops(parts)
        self._distance_biases: dict[Table, Value] = {}

    @abstractmethod
    def new_ops(self, parts: BundleParts) -> OnnxOps: ...

    @abstractmethod
    def decoder_attention(self, attached: bool) -> DecoderAttention:
        """Add the masks and positions that all layers share. An `attached` drafter uses the verifier's caches."""

    @abstractmethod
    def write_verdict(self, logits: Value, vocab_size: int, accepts: bool) -> None:
        """Turn the verifier's logits into its outputs. `accepts` adds the outputs of the layout's `acceptance`."""

    def save(self, folder: Path, name: str) -> GraphSpec:
        return self.graph.save(folder, name, self.ops.product_type)

    def input(self, name: str, *sizes: int) -> Value:
        return self.graph.input(name, *sizes)

    def positions(self, name: str) -> Value:
        g = self.graph
        if name == "source_ids":
            return g.unsqueeze(g.input("source_range"), 0)
        if name == "draft_ids":
            return g.op("Add", g.zeros_like(g.input(name)), g.input("span_range"))
        return self._own_attention.positions

    # The encoder and the decoder

    def source_input(self, encoder: Stack) -> Value:
        if isinstance(encoder, SpeechEncoder):
            return self.input("source_features", encoder.frames, encoder.bins)
        return self.input("source_ids")

    def encoder_states(self, model: Transformer) -> Value:
        ops = self.ops
        source = self.source_input(model.encoder)
        keys = self.input("source_range")
        mask = self.padding_mask(keys, self.input("source_lengths"))
        positions = self.positions("source_ids")
        attend = self._attend_row(mask, self.distances(positions, keys))
        return model.encoder.forward(ops, model.encoder.embed(ops, source, positions), attend)

    def write_verifier(self, model: Transformer, states_layer: int | None) -> None:
        g = self.graph
        x = model.decoder.embed(self.ops, g.input("ids"), self.positions("ids"))
        attention = self._own_attention
        entering: list[Value] = []
        queries: list[Value] = []  # of each layer's cross-attention

        def attend_source(index: int, cross: Attention, q: Value) -> Value:
            queries.append(q)
            return attention.attend_source(index, cross, q)

        swap = self._swap_for(attention)
        final = swap(model.decoder.forward(self.ops, swap(x), attention.attend, attend_source, entering))
        logits = g.cast(self.ops.linear(model.head, final), "float32")
        self.write_verdict(logits, model.vocab_size, accepts=states_layer is not None)
        if states_layer is not None:
            g.output("states.final", g.op("Identity", final), model.width)
            g.output("states.middle", g.op("Identity", swap(entering[states_layer])), model.width)
        if model.alignment_heads:
            self._write_alignment_queries(model, queries, swap)

    def _write_alignment_queries(
        self, model: Transformer, queries: list[Value], swap: Callable[[Value], Value]
    ) -> None:
        g = self.graph
        g.block = "alignment"
        parts = []
        width = 0
        for index, layer in enumerate(model.decoder):
            assert layer.cross is not None
            size = layer.cross.head_size
            heads = [head for of_layer, head in model.alignment_heads if of_layer == index]
            if columns := [head * size + channel for head in heads for channel in range(size)]:
                parts.append(g.cast(g.op("Gather", queries[index], g.constant(columns, "int32"), axis=2), "float32"))
                width += len(columns)
        g.output("alignment_queries", swap(g.op("Concat", *parts, axis=2)), width)

    def decode(self, decoder: Stack, x: Value, verifier_layer: int | None = None) -> Value:
        attention = self._own_attention if verifier_layer is None else self.decoder_attention(attached=True)
        swap = self._swap_for(attention)
        first_cache = verifier_layer or 0
        return swap(decoder.forward(self.ops, swap(x), attention.attend, attention.attend_source, None, first_cache))

    def _swap_for(self, attention: DecoderAttention) -> Callable[[Value], Value]:
        """Get the function that converts between [batch, width, ...] and the order of axes that `attention` uses."""
        return self.ops.swap_states if attention.time_major else lambda x: x

    @cached_property
    def _own_attention(self) -> DecoderAttention:
        return self.decoder_attention(attached=False)

    # Attention

    def attend(
        self, attention: Attention, q: Value, k: Value, v: Value, *biases: Value | None, time_major: bool = False
    ) -> Value:
        """Attend to k and v, which are [batch, heads, keys, size].

        q and the result are [batch, length, heads * size], or with `time_major` [length, batch, heads * size].
        """
        g = self.ops.enter(attention)
        # If q were scaled before it is split into heads, TensorRT-RTX would copy the caches of int8 models.
        q = self.scale_queries(attention, self.split_heads(attention, q, time_major))
        k = g.op("Transpose", g.cast(k, q.dtype), perm=[0, 1, 3, 2])
        context = self.weigh_values(q, k, g.cast(v, q.dtype), biases)
        context = g.op("Transpose", context, perm=[2, 0, 1, 3] if time_major else [0, 2, 1, 3])
        return g.reshape(context, 0, 0, attention.heads * attention.head_size)

    def _attend_row(self, mask: Value, distances: Value | None = None) -> Attend[Value]:
        """Make a bidirectional self-attention, which caches nothing."""

        def attend_self(_: int, attention: Attention, qkv: Value) -> Value:
            q, k, v = self.ops.split(qkv, 3)
            k, v = self.split_heads(attention, k), self.split_heads(attention, v)
            bias = None if distances is None else self.distance_bias(attention, distances)
            return self.attend(attention, q, k, v, bias, mask)

        return attend_self

    def split_heads(self, attention: Attention, x: Value, time_major: bool = False) -> Value:
        """[batch, length, heads * size] -> [batch, heads, length, size]. With `time_major`, x has its length first."""
        heads = self.graph.reshape(x, 0, 0, attention.heads, attention.head_size)
        return self.graph.op("Transpose", heads, perm=[1, 2, 0, 3] if time_major else [0, 2, 1, 3])

    def scale_queries(self, attention: Attention, q: Value) -> Value:
        g = self.graph
        q = g.cast(q, self.ops.type_of(attention))
        return q if attention.scale == 1.0 else g.op("Mul", q, g.constant(attention.scale, q.dtype))

    def weigh_values(self, q: Value, transposed_k: Value, v: Value, biases: Sequence[Value | None]) -> Value:
        g = self.graph
        scores = g.op("MatMul", q, transposed_k)
        for bias in filter(None, biases):
            scores = self.ops.add(scores, bias)
        return g.op("MatMul", g.cast(g.op("Softmax", g.cast(scores, "float32"), axis=-1), q.dtype), v)

    def distances(self, queries: Value, keys: Value) -> Value:
        """Subtract positions: [batch, queries] and [keys] -> [batch, queries, keys], key minus query."""
        return self.graph.op("Sub", keys, self.graph.unsqueeze(queries, 2))

    def distance_bias(self, attention: Attention, distances: Value) -> Value | None:
        """Look up T5's position bias, [batch, heads, queries, keys]. Layers that share a table share the result."""
        table = attention.distance_bias
        if table is not None and table not in self._distance_biases:
            g = self.graph
            reach = len(table.weight) // 2
            rows = g.clamp(g.op("Add", distances, g.constant(reach, "int32")), 2 * reach)
            bias = g.op("Gather", self.ops.exact("distance_bias", table.weight), rows)
            self._distance_biases[table] = g.op("Transpose", bias, perm=[0, 3, 1, 2])
        return None if table is None else self._distance_biases[table]

    def mask_unless_less(self, a: Value, b: Value) -> Value:
        """Make a mask to add to the attention scores. A key is visible where a < b."""
        g = self.graph
        visible = g.op("Less", a, b, dtype="bool")
        return g.op("Where", visible, g.constant(0, "float32"), g.constant(_MASKED, "float32"), dtype="float32")

    def padding_mask(self, keys: Value, lengths: Value) -> Value:
        """Hide the keys past each row's length: [batch, 1, 1, keys]."""
        return self.mask_unless_less(keys, self.graph.unsqueeze(lengths, 1, 2, 3))

    def cache_inputs(self, kind: str, index: int, attention: Attention, rows: str = "batch") -> list[Value]:
        """Get a layer's "self" or "cross" caches of keys and values: [rows, heads, capacity, head size]."""
        kind = self.cache_prefix + kind
        capacity = self.limits.cache_capacity(kind, attention.heads * attention.head_size)
        shape: list[int | str] = [rows, attention.heads, capacity, attention.head_size]
        dtype = self.ops.type_of(attention)
        return [self.graph.cache(f"{kind}.{part}.{index}", dtype, shape) for part in ("key", "value")]

    def write_cache(self, attention: Attention, cache: Value, new: Value, at: Value, time_major: bool = False) -> Value:
        """Write keys or values in place, each row at its own position."""
        g = self.graph
        updated = g.op("TensorScatter", cache, self.split_heads(attention, g.cast(new, cache.dtype), time_major), at)
        g.update(cache, updated)
        return updated

    def cache_start(self, cache: Value, positions: Value) -> Value:
        """Slice a cache to the length of the vector `positions`."""
        g = self.graph
        return g.op("Slice", cache, g.constant([0]), g.sizes(positions, 0, 1), g.constant([2]))

    # Drafters

    def verifier_state(self, width: int, layer: int | None = None) -> Value:
        saved = self.input("states.final" if layer is None else "states.middle", self.limits.state_rows, width)
        return self.graph.op("Gather", saved, self.input("state_rows"))

    def spread(self, x: Value) -> Value:
        self.ops.new_rows()
        return x  # [batch, 1, width], which broadcasts

    def spread_parts(self, x: Value, parts: int, width: int) -> Value:
        return self._gather_tokens(self.graph.reshape(x, 0, parts, width), self.input("offsets"), width)

    def attend_all(self, block: int) -> Attend[Value]:
        g = self.graph
        self._row_ends = g.op("Add", g.input("positions"), g.constant(block, "int32"))
        return self._attend_row(self.padding_mask(g.input("span_range"), self._row_ends))

    def replace(self, x: Value, replacement: Value, ids: Value, token: int) -> Value:
        g = self.graph
        is_token = g.op("Equal", g.unsqueeze(ids, 2), g.constant(token, "int32"), dtype="bool")
        return g.op("Where", is_token, g.cast(replacement, "float32"), x, dtype="float32")

    def mask_states(self, x: Value, width: int) -> Value:
        g = self.graph
        last_mask = g.unsqueeze(g.op("Sub", self._row_ends, g.constant(1, "int32")), 1)
        return self._gather_tokens(x, g.op("Min", g.input("id_positions"), last_mask), width)

    def _gather_tokens(self, x: Value, indices: Value, width: int) -> Value:
        self.ops.new_rows()
        return self.graph.op("GatherElements", x, self.graph.repeat(indices, width), axis=1)

    def append_extras(self, logits: Value, states: Value, rows: Value, extras: int, bias: Tensor) -> Value:
        g = self.graph
        g.block = "drafter.head"
        products = self.ops.matmul(states, g.op("Transpose", rows, perm=[0, 2, 1]))
        extra_logits = g.op("Add", products, self.ops.exact("extra_bias", bias))
        return g.op("Concat", g.cast(logits, "float32"), extra_logits, axis=2)

    def write_candidates(self, logits: Value, count: int, shortlist: Tensor | None = None, extras: int = 0) -> None:
        g = self.graph
        chances, columns = _likeliest(g, g.cast(logits, "float32"), count)
        candidates = columns if shortlist is None else _column_tokens(g, columns, count, shortlist, extras)
        g.output("candidates", candidates, count)
        g.output("follow", g.zeros_like(candidates), count)
        g.output("chances", chances, count)

    def write_link(self, context: Value, previous: Table, following: Table, count: int, max_score: float) -> None:
        g = self.graph
        ops = self.ops
        candidates, chances = g.results["candidates"], g.results["chances"]
        # Position i follows the candidates of position i - 1, and position 0 follows the last accepted token.
        shifted = g.op("Concat", g.repeat(g.input("last_ids"), count), candidates, axis=1)
        previous_ids = g.op("GatherElements", shifted, g.repeat(g.input("offsets"), count), axis=1)

        ops.paths |= {previous: "drafter.head.link.previous", following: "drafter.head.link.following"}
        before, after = ops.lookup(previous, previous_ids), ops.lookup(following, candidates)
        g.block = "drafter.head.link"
        hidden = g.op("Relu", ops.add(g.unsqueeze(context, 2), before))
        scores = ops.matmul(hidden, g.op("Transpose", after, perm=[0, 1, 3, 2]))
        factors = g.op("Exp", g.op("Min", scores, g.constant(max_score, "float32")))
        weights = g.op("Mul", factors, g.unsqueeze(chances, 2))  # [batch, width, previous, next]

        last_axis = g.constant([-1])
        no_candidate = g.op("Sub", g.constant(1, "float32"), g.op("ReduceSum", chances, last_axis))
        no_candidate = g.op("Max", no_candidate, g.constant(1e-6, "float32"))
        total = g.op("Add", g.op("ReduceSum", weights, last_axis, keepdims=0), no_candidate)
        g.output("follow", g.cast(g.op("ArgMax", weights, dtype="int64", axis=3, keepdims=0), "int32"), count)
        g.output("chances", g.op("Div", g.op("ReduceMax", weights, last_axis, keepdims=0), total), count)


def _likeliest(g: Graph, logits: Value, count: int) -> tuple[Value, Value]:
    """Find the `count` highest probabilities, and their columns."""
    chances, columns = g.multi("TopK", [g.op("Softmax", logits, axis=-1), g.constant([count])], 2, axis=-1)
    return chances, g.cast(Value(columns.name, "int64"), "int32")


def _column_tokens(g: Graph, columns: Value, count: int, shortlist: Tensor, extras: int) -> Value:
    """Turn columns into tokens. The first columns are the shortlist, and the rest are the row's extra tokens."""
    listed = g.constant(len(shortlist), "int32")
    padded = g.constant([*shortlist.tolist(), *[0] * extras], "int32")  # so that every column is a valid index
    extra_columns = g.op("Max", g.op("Sub", columns, listed), g.constant(0, "int32"))
    extra_tokens = g.op("GatherElements", g.input("extra_ids", extras), g.reshape(extra_columns, 0, -1), axis=1)
    extra_tokens = g.reshape(extra_tokens, 0, -1, count)
    is_listed = g.op("Less", columns, listed, dtype="bool")
    return g.op("Where", is_listed, g.op("Gather", padded, columns), extra_tokens, dtype="int32")
