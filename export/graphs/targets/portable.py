"""The graphs for the GPU back ends, in standard ONNX operators. Every row of a pass is padded to the widest.

    self caches   [batch, heads, capacity, head size], written in place
    cross caches  [source, batch * heads, head size], read in place

That shape of a cross cache is the only one found for which TensorRT-RTX fuses attention and copies no cache at any
width. If batch and heads are two axes, even of the same memory, it copies the keys and the values.

No value is computed from a shape. ONNX Runtime would do that on the host, which a CUDA graph cannot capture.
"""

from collections.abc import Sequence

from specdec.engines.backends.contract import Backend
from specdec.engines.backends.gpu.opening import EMULATED, open_on_host
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import PORTABLE_TARGET
from specdec.engines.bundle.signatures import PADDED, Signature
from specdec.export.graphs import verdict
from specdec.export.graphs.builder import Value
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import BundleParts, Target
from specdec.export.graphs.targets.onnx_writer import DecoderAttention, OnnxWriter
from specdec.export.model.transformer import Attention

# The type of matrix products, by precision. On a GPU, int8 is only how the weights are stored.
PRODUCT_TYPES = {"fp32": "float32", "int8": "float16", "fp16": "float16", "bf16": "bfloat16"}


class PortableWriter(OnnxWriter):
    def __init__(self, signature: Signature, parts: BundleParts) -> None:
        super().__init__(signature, parts)
        self._source_masks: dict[int, Value] = {}  # by the number of heads: [batch * heads, 1, source]

    def new_ops(self, parts: BundleParts) -> OnnxOps:
        product_type = PRODUCT_TYPES[parts.weights.precision]
        return OnnxOps(self.graph, parts.modules, parts.weights, product_type, parts.overflows)

    def decoder_attention(self, attached: bool) -> DecoderAttention:
        g = self.graph
        starts = g.input("positions")
        writes = g.cast(starts, "int64")
        positions = g.op("Add", g.unsqueeze(starts, 1), g.input("width_range"))
        filled = key_positions = g.input("filled_range")
        if attached:
            is_past = g.op("Less", filled, g.unsqueeze(starts, 1), dtype="bool")
            never_visible = g.constant(2 * (self.limits.target_length + self.limits.draft_length), "int32")
            cached_positions = g.op("Where", is_past, filled, never_visible, dtype="int32")
            key_positions = g.unsqueeze(g.op("Concat", cached_positions, positions, axis=1), 1)
        distances = self.distances(positions, key_positions)
        causal = self.mask_unless_less(g.unsqueeze(distances, 1), g.constant(1, "int32"))

        def append(attention: Attention, cache: Value, new: Value) -> Value:
            if not attached:  # read only the filled part: in a wide pass TensorRT copies what it reads of this cache
                return self.cache_start(self.write_cache(attention, cache, new, writes, time_major=True), filled)
            # An attached drafter never writes the verifier's caches, so a wrong position cannot harm the output.
            new = self.split_heads(attention, g.cast(new, cache.dtype), time_major=True)
            return g.op("Concat", self.cache_start(cache, filled), new, axis=2)

        def attend_self(index: int, attention: Attention, qkv: Value) -> Value:
            self.ops.enter(attention)
            q, k, v = self.ops.split(qkv, 3)
            keys, values = self.cache_inputs("self", index, attention)
            k, v = append(attention, keys, k), append(attention, values, v)
            return self.attend(attention, q, k, v, self.distance_bias(attention, distances), causal, time_major=True)

        return DecoderAttention(positions, attend_self, self._attend_source_time_major, time_major=True)

    def cache_source(self, index: int, attention: Attention, keys_values: Sequence[Value]) -> None:
        g = self.graph
        for part, new in zip(("key", "value"), keys_values, strict=True):
            new = g.reshape(g.swap_axes(g.cast(new, self.ops.type_of(attention))), 0, -1, attention.head_size)
            g.encoded(f"{self.cache_prefix}cross.{part}.{index}", new, _cross_shape(attention))

    def attend_source(self, index: int, attention: Attention, q: Value) -> Value:
        return self.graph.swap_axes(self._attend_source_time_major(index, attention, self.graph.swap_axes(q)))

    def _attend_source_time_major(self, index: int, attention: Attention, q: Value) -> Value:
        """Attend with q and a result of [length, batch, heads * size], which need no kernel to transpose them."""
        g = self.ops.enter(attention)
        q = g.swap_axes(g.reshape(self.scale_queries(attention, q), 0, -1, attention.head_size))
        names = (f"{self.cache_prefix}cross.{part}.{index}" for part in ("key", "value"))
        k, v = (g.cache(name, q.dtype, _cross_shape(attention)) for name in names)
        k = g.op("Transpose", k, perm=[1, 2, 0])
        context = self.weigh_values(q, k, g.swap_axes(v), [self._source_mask(attention.heads)])
        return g.reshape(g.swap_axes(context), 0, -1, attention.heads * attention.head_size)

    def _source_mask(self, heads: int) -> Value:
        if heads not in self._source_masks:
            g = self.graph
            lengths = g.op("Add", g.unsqueeze(g.input("source_lengths"), 1), g.constant([0] * heads, "int32"))
            self._source_masks[heads] = self.mask_unless_less(g.input("source_range"), g.reshape(lengths, -1, 1, 1))
        return self._source_masks[heads]

    def write_verdict(self, logits: Value, vocab_size: int, accepts: bool) -> None:
        best = verdict.write_verdict(self.graph, logits, vocab_size)
        if accepts:
            verdict.write_acceptance(self.graph, best)

    def write_ranking(self, vocab_size: int) -> None:
        verdict.write_ranking(self.graph, vocab_size)


def _cross_shape(attention: Attention) -> tuple[str, str, int]:
    return "source", f"batch*{attention.heads}", attention.head_size


class PortableTarget(Target):
    name = PORTABLE_TARGET
    suffix = ""
    layout = PADDED
    writer = PortableWriter

    def open_backend(self, bundle: Bundle, slots: int) -> Backend:
        return open_on_host(bundle, EMULATED, slots=slots, save_memory=True)  # the torch model is in memory too
