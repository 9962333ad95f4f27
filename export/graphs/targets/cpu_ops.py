"""Matrix products for ONNX Runtime's CPU kernels.

In int8, each row of activations has its own scale. ONNX Runtime's own dynamic quantization has one scale for the whole
tensor, so a drafted token or another request in the batch would change how every row is rounded.
"""

from typing import NamedTuple

from torch import nn

from specdec.export.graphs.builder import ORT, Graph, Value
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.weights import WeightFile
from specdec.export.model.transformer import Activation, Linear, Table

_MAX_RESIDENT_ROWS = 64  # a table with more rows stays on disk

# An activation's output is barely negative, so most of uint8's levels go to the positive side.
# activation -> (the zero point, how far below zero the output can be)
_ACTIVATION_RANGES = {"relu": (0, 0.0), "gelu": (16, 0.171), "gelu_tanh": (16, 0.171), "silu": (16, 0.279)}


class _Quantized(NamedTuple):
    values: Value
    scales: Value  # [batch, length, 1]
    zero: int


class CpuOps(OnnxOps):
    def __init__(self, graph: Graph, modules: nn.Module, weights: WeightFile) -> None:
        super().__init__(graph, modules, weights, "float32", Overflows())
        self._activated: dict[Value, tuple[Activation, Value]] = {}  # an activation's output -> its kind and input
        self._quantized: dict[Value, _Quantized] = {}
        self._zeros: dict[int, Value] = {}  # a zero point -> a tensor that has it for each row

    def lookup(self, table: Table, indices: Value) -> Value:
        g = self.enter(table)
        stored = self.weights.table(table.weight)
        # As an initializer, a table would be loaded whole, once for each ONNX Runtime session.
        rows = g.rows(stored.values, indices) if len(table.weight) > _MAX_RESIDENT_ROWS else None
        if rows is None:
            rows = g.op("Gather", g.weight(f"{g.block}.weight", stored.values), indices)
        if stored.scales is None:
            return rows
        scales = g.weight(f"{g.block}.scales", stored.scales._replace(shape=(*stored.scales.shape, 1)))
        return self.multiply(rows, g.op("Gather", scales, indices))

    def new_rows(self) -> None:
        self._zeros.clear()

    def neighbours(self, x: Value, stride: int) -> Value:
        self.new_rows()
        return super().neighbours(x, stride)

    def activate(self, kind: Activation, x: Value) -> Value:
        y = super().activate(kind, x)
        self._activated[y] = kind, x
        return y

    def product(self, layer: Linear, x: Value) -> Value:
        g = self.graph
        stored = self.weights.matrix(layer)
        weight = g.weight(f"{g.block}.weight", stored.values)
        if stored.scales is None:
            return g.op("FusedMatMul", x, weight, domain=ORT, transB=int(stored.transposed))
        if x not in self._quantized:
            self._quantized[x] = self._quantize(x, layer.weight.shape[1])
        rows = self._quantized[x]
        inputs = rows.values, weight, rows.scales, g.weight(f"{g.block}.scales", stored.scales)
        # The bias is added separately, because this kernel would add it before it applies the rows' scales.
        return g.op("MatMulIntegerToFloat", *inputs, g.constant(rows.zero, "uint8"), dtype="float32", domain=ORT)

    def _quantize(self, x: Value, width: int) -> _Quantized:
        g = self.graph
        last = g.constant([-1])
        if x in self._activated:
            kind, before = self._activated[x]
            zero, floor = _ACTIVATION_RANGES[kind]
            if kind == "relu":
                x = before  # quantizing clips at level 0, which is the ReLU
            min_scale = floor / zero if zero else 1e-20
            scales = g.op("Mul", g.op("ReduceMax", x, last), g.constant(1 / (255 - zero), "float32"))
            scales = g.op("Max", scales, g.constant(min_scale, "float32"))
        else:
            zero = 128
            scales = g.op("Mul", g.op("ReduceMax", g.op("Abs", x), last), g.constant(1 / 127, "float32"))
        if zero not in self._zeros:
            self._zeros[zero] = g.op("Expand", g.constant(zero, "uint8"), g.sizes(scales, 0, 3))
        values = g.op("QuantizeLinear", x, scales, self._zeros[zero], dtype="uint8", axis=2, block_size=width)
        return _Quantized(values, scales, zero)
