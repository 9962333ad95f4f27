"""Matrix products for ONNX Runtime's CPU kernels.

In int8, each row of activations has its own scale. With one scale for the whole tensor, as in ONNX Runtime's own
dynamic quantization, a draft token or a batch neighbour would change how every other row rounds.
"""

from typing import NamedTuple

from torch import nn

from specdec.export.graphs.builder import ORT, Graph, Value
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.weights import WeightFile
from specdec.export.model.transformer import Activation, Linear, Table

_RESIDENT_ROWS = 64


class _Range(NamedTuple):
    """How the 256 levels are spent on an activation's output, which reaches only `floor` below zero."""

    zero: int
    floor: float


_LOPSIDED: dict[Activation, _Range] = {
    "relu": _Range(0, 0.0),
    "gelu": _Range(16, 0.171),
    "gelu_tanh": _Range(16, 0.171),
    "silu": _Range(16, 0.279),
}


class _Quantized(NamedTuple):
    values: Value
    scales: Value  # [batch, length, 1]
    zero: int


class CpuOps(OnnxOps):
    def __init__(self, graph: Graph, model: nn.Module, weights: WeightFile) -> None:
        super().__init__(graph, model, weights)
        self._activated: dict[Value, tuple[Activation, Value]] = {}
        self._quantized: dict[Value, _Quantized] = {}
        self._zeros: dict[int, Value] = {}

    def lookup(self, table: Table, indices: Value) -> Value:
        g = self.enter(table)
        stored = self.weights.table(table.weight)
        # Embeddings stay on disk. As initializers they would end up in memory whole, once for each session.
        rows = g.rows(stored.values, indices) if len(table.weight) > _RESIDENT_ROWS else None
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
        # The bias stays outside: this kernel would add it before it applies the rows' scales.
        return g.op("MatMulIntegerToFloat", *inputs, g.constant(rows.zero, "uint8"), dtype="float32", domain=ORT)

    def _quantize(self, x: Value, width: int) -> _Quantized:
        g = self.graph
        last = g.constant([-1])
        if x in self._activated:
            kind, before = self._activated[x]
            zero, floor = _LOPSIDED[kind]
            if kind == "relu":
                x = before  # saturating at level 0 is the ReLU
            least = floor / zero if zero else 1e-20
            scales = g.op("Mul", g.op("ReduceMax", x, last), g.constant(1 / (255 - zero), "float32"))
            scales = g.op("Max", scales, g.constant(least, "float32"))
        else:
            zero = 128
            scales = g.op("Mul", g.op("ReduceMax", g.op("Abs", x), last), g.constant(1 / 127, "float32"))
        if zero not in self._zeros:
            self._zeros[zero] = g.op("Expand", g.constant(zero, "uint8"), g.sizes(scales, 0, 3))
        values = g.op("QuantizeLinear", x, scales, self._zeros[zero], dtype="uint8", axis=2, block_size=width)
        return _Quantized(values, scales, zero)
