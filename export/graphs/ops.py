"""The Transformer's operations as standard ONNX nodes.

Matrix products run in `product_type`. Sums and norms, and so the residual stream, are always float32.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from specdec.export.graphs.builder import Graph, Value
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.weights import Weight, WeightFile
from specdec.export.model.transformer import Activation, Linear, Norm, Padding, Table

_TO_THE_END = 2**31 - 1


class OnnxOps:
    def __init__(
        self, graph: Graph, modules: nn.Module, weights: WeightFile, product_type: str, overflows: Overflows
    ) -> None:
        self.graph = graph
        self.weights = weights
        self.product_type = product_type
        self.paths = {module: path for path, module in modules.named_modules()}
        self._overflows = overflows
        self._normed: dict[Value, tuple[Norm, Value]] = {}  # a norm's output -> the norm and its input
        self._smoothed: dict[Value, Value] = {}  # a norm's output -> the same, divided by its smoothing factors

    def enter(self, module: nn.Module) -> Graph:
        """Name the next nodes after `module`."""
        self.graph.block = self.paths[module]
        return self.graph

    def new_rows(self) -> None:
        """Note that the next matrix products have a different number of rows than the earlier ones."""

    def type_of(self, module: nn.Module) -> str:
        return "float32" if module in self._overflows.in_float32 else self.product_type

    def exact(self, name: str, tensor: Tensor) -> Value:
        return self.graph.weight(f"{self.graph.block}.{name}", self.weights.exact(tensor).values)

    def lookup(self, table: Table, indices: Value) -> Value:
        g = self.enter(table)
        stored = self.weights.table(table.weight)
        return g.cast(g.op("Gather", self._dequantized(stored, self.product_type, axis=0), indices), "float32")

    def lookup_positions(self, table: Table, positions: Value, ids: Value, padding: Padding | None) -> Value:
        g = self.enter(table)
        last_row = g.constant(len(table.weight) - 1, "int32")
        if padding is None:
            return self.lookup(table, g.op("Min", positions, last_row))
        zero, one = g.constant(0, "int32"), g.constant(1, "int32")
        is_padding = g.op("Equal", ids, g.constant(padding.token, "int32"), dtype="bool")
        is_text = g.op("Where", is_padding, zero, one, dtype="int32")
        if padding.skipped:
            positions = g.op("CumSum", is_text, one, exclusive=1)
        return self.multiply(self.lookup(table, g.op("Min", positions, last_row)), g.unsqueeze(is_text, 2))

    def _dequantized(self, stored: Weight, dtype: str, axis: int) -> Value:
        """Add a weight to the graph. TensorRT accepts an int8 weight only as the direct input of DequantizeLinear."""
        g = self.graph
        weight = g.weight(f"{g.block}.weight", stored.values)
        if stored.scales is None:
            return weight
        scales = g.cast(g.weight(f"{g.block}.scales", stored.scales), dtype)
        return g.op("DequantizeLinear", weight, scales, dtype=dtype, axis=axis)

    def linear(self, layer: Linear, x: Value) -> Value:
        if layer in self.weights.smoothing:
            if x not in self._smoothed:  # `save` drops the plain norm, unless the residual stream reads it
                norm, before = self._normed[x]
                folded = self.weights.smoothed_norm(norm, self.weights.smoothing[layer])
                self._smoothed[x] = self._normalize(norm, before, *folded, "smoothed_")
            x = self._smoothed[x]
        g = self.enter(layer)
        bias = self.weights.bias(layer)
        y = self.product(layer, x)
        return y if bias is None else g.op("Add", y, g.cast(g.weight(f"{g.block}.bias", bias.values), y.dtype))

    def product(self, layer: Linear, x: Value) -> Value:
        g = self.graph
        stored = self.weights.matrix(layer)
        dtype = self.type_of(layer)
        weight = self._dequantized(stored, dtype, axis=1)
        weight = g.cast(g.op("Transpose", weight, perm=[1, 0]) if stored.transposed else weight, dtype)
        if layer not in self._overflows.scaled:
            return g.op("MatMul", g.cast(x, dtype), weight)
        factor = self._overflows.scaled[layer]
        return self.multiply(g.op("MatMul", g.cast(self.multiply(x, 1 / factor), dtype), weight), factor)

    def neighbours(self, x: Value, stride: int) -> Value:
        g = self.graph
        padded = g.op("Pad", x, g.constant([0, 1, 0, 0, 1, 0]))
        spans = (0, -2), (1, -1), (2, _TO_THE_END)
        along_frames = g.constant([1]), g.constant([stride])
        taps = [g.op("Slice", padded, g.constant([start]), g.constant([end]), *along_frames) for start, end in spans]
        return g.op("Concat", *taps, axis=2)

    def matmul(self, a: Value, b: Value) -> Value:
        """Multiply two activations in `product_type`, since TensorRT-RTX has no float32 product for a T4."""
        g = self.graph
        return g.cast(g.op("MatMul", g.cast(a, self.product_type), g.cast(b, self.product_type)), "float32")

    def norm(self, layer: Norm, x: Value) -> Value:
        y = self._normalize(layer, x, layer.weight, layer.bias)
        self._normed[y] = layer, x
        return y

    def swap_states(self, x: Value) -> Value:
        """Swap the batch and length axes. If a norm made `x`, swap before the norm, so that `linear` can smooth it."""
        if x not in self._normed:
            return self.graph.swap_axes(x)
        norm, before = self._normed[x]
        return self.norm(norm, self.graph.swap_axes(before))

    def _normalize(self, layer: Norm, x: Value, weight: Tensor, bias: Tensor | None, label: str = "") -> Value:
        g = self.enter(layer)
        inputs = g.cast(x, "float32"), self.exact(f"{label}weight", weight)
        if bias is None:
            return g.op("RMSNormalization", *inputs, epsilon=layer.epsilon)
        return g.op("LayerNormalization", *inputs, self.exact(f"{label}bias", bias), epsilon=layer.epsilon)

    def activate(self, kind: Activation, x: Value) -> Value:
        g = self.graph
        if kind == "relu":
            return g.op("Relu", x)
        x = g.cast(x, "float32")  # the tanh form of GELU cubes its input, which could overflow float16
        if kind == "silu":
            return g.op("Mul", x, g.op("Sigmoid", x))
        return g.op("Gelu", x, approximate="tanh" if kind == "gelu_tanh" else "none")

    def split(self, x: Value, parts: int) -> Sequence[Value]:
        return self.graph.multi("Split", [x], parts, axis=2, num_outputs=parts)

    def add(self, a: Value, b: Value) -> Value:
        return self.graph.op("Add", self.graph.cast(a, "float32"), self.graph.cast(b, "float32"))

    def multiply(self, a: Value, b: Value | float) -> Value:
        g = self.graph
        return g.op(
            "Mul", g.cast(a, "float32"), g.cast(b, "float32") if isinstance(b, Value) else g.constant(b, "float32")
        )
