"""Write the weights file that all of a bundle's graphs share. Each form of a tensor is stored only once."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specdec.engines.bundle.manifest import Precision
from specdec.engines.errors import ExportError
from specdec.export.graphs.calibration import Calibration
from specdec.export.model.repeatable import exact_linear
from specdec.export.model.transformer import Linear, Norm

WEIGHTS = "weights.bin"

_ROUNDED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

_LEVELS = 127
_REMAINDER_STEPS = 15  # per int8 level, so that a rounding error of up to half a level fits in 4 bits
_ROWS_AT_ONCE = 4096  # a large head is processed in chunks, to save memory


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int


class Weight(NamedTuple):
    values: Stored
    scales: Stored | None = None  # int8 only: one for each output, or each row of a table
    transposed: bool = False  # a matrix that is [out, in], because a table shares it


class WeightFile:
    def __init__(self, file: BinaryIO, precision: Precision, calibration: Calibration) -> None:
        self.precision = precision
        self.smoothing = calibration.smoothing
        self.counts: Counter[str] = Counter()  # of the weights in float matrices and tables, by stored type
        self._median_inputs = calibration.median_inputs
        self._folded: dict[Norm, tuple[Tensor, Tensor | None]] = {}
        self._file = file
        self._known: dict[Hashable, tuple[Tensor, Weight]] = {}  # holds the tensor, so that its id is not reused

    def exact(self, tensor: Tensor) -> Weight:
        """Store a small tensor, such as a bias or a norm's weight, in full precision."""
        return self._once("exact", tensor, lambda: Weight(self._write(tensor)))

    def table(self, tensor: Tensor) -> Weight:
        def store() -> Weight:
            if self.precision != "int8":
                return Weight(self._write(self._narrow(tensor)))
            values, scales = quantize_rows(tensor)
            return Weight(self._write(values), self._write(scales))

        return self._once("table", tensor, store)

    def matrix(self, layer: Linear) -> Weight:
        """Store a linear layer's [out, in] weight as [in, out], which is how MatMul takes it."""
        tensor = layer.weight

        def store() -> Weight:
            if self.precision == "int8":
                values, scales = quantize_rows(self._smoothed(layer, tensor))
                return Weight(self._write(values.T), self._write(scales))
            if ("table", id(tensor)) in self._known:
                return self.table(tensor)._replace(transposed=True)
            return Weight(self._write(self._narrow(tensor).T))

        return self._once("matrix", tensor, store)

    def remainders(self, layer: Linear) -> Weight:
        """Store the rounding errors of `matrix` as a table of 4-bit values. The low half of a byte comes first."""

        def of_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
            smoothed = self._smoothed(layer, rows)
            values, scales = quantize_rows(smoothed)
            steps = ((smoothed / scales[:, None] - values) * _REMAINDER_STEPS).round_().clamp_(-7, 7).to(torch.int8)
            nibbles = functional.pad(steps, (0, steps.shape[1] % 2)).view(torch.uint8) & 15
            return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales / _REMAINDER_STEPS

        def store() -> Weight:
            packed, scales = zip(*map(of_rows, layer.weight.detach().split(_ROWS_AT_ONCE)), strict=True)
            return Weight(self._write(torch.cat(packed)), self._write(torch.cat(scales)))

        return self._once("remainders", layer.weight, store)

    def input_factors(self, layer: Linear) -> Weight | None:
        """Store what a smoothed layer's input is multiplied by, for a target that does not fold that into the norm."""
        factors = self.smoothing.get(layer)
        return None if factors is None else self._once("factors", factors, lambda: Weight(self._write(1 / factors)))

    def _smoothed(self, layer: Linear, rows: Tensor) -> Tensor:
        return rows.float() * self.smoothing[layer] if layer in self.smoothing else rows.float()

    def bias(self, layer: Linear) -> Weight | None:
        """Store the layer's bias, corrected for the error that rounding its weights causes on the median input."""
        if layer not in self._median_inputs:
            return None if layer.bias is None else self.exact(layer.bias)

        def store() -> Weight:
            weight = layer.weight.float()
            values, scales = quantize_rows(weight)
            lost = weight - values * scales[:, None]
            assert layer.bias is not None
            return Weight(self._write(layer.bias + exact_linear(lost, self._median_inputs[layer][None])[:, 0]))

        return self._once("bias", layer.weight, store)

    def smoothed_norm(self, norm: Norm, factors: Tensor) -> tuple[Tensor, Tensor | None]:
        """Compute the weight and bias with which `norm` gives y / factors in place of y."""
        if norm not in self._folded:
            self._folded[norm] = norm.weight / factors, None if norm.bias is None else norm.bias / factors
        return self._folded[norm]

    def _once(self, form: str, tensor: Tensor, store: Callable[[], Weight]) -> Weight:
        if (form, id(tensor)) not in self._known:
            self._known[form, id(tensor)] = tensor, store()
        return self._known[form, id(tensor)][1]

    def _narrow(self, tensor: Tensor) -> Tensor:
        narrowed = tensor.detach().to(_ROUNDED_TYPES.get(self.precision, torch.float32))
        if not all(bound.isfinite() for bound in narrowed.aminmax()):
            raise ExportError(f"This model has weights beyond the range of {self.precision}. Use --precision bf16.")
        if self.precision == "fp32":
            narrowed = narrowed.to(narrowest_exact_type(narrowed))
        self.counts[_type_name(narrowed)] += narrowed.numel()
        return narrowed

    def _write(self, tensor: Tensor) -> Stored:
        self._file.write(bytes(-self._file.tell() % 64))
        offset = self._file.tell()
        self._file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        return Stored(_type_name(tensor), tuple(tensor.shape), offset, self._file.tell() - offset)


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def narrowest_exact_type(matrix: Tensor) -> torch.dtype:
    """Find a type that holds every value exactly. Most models were trained in 16 bits, and saved in 32."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(rows.to(dtype).float().equal(rows) for rows in matrix.split(_ROWS_AT_ONCE)):
            return dtype
    return torch.float32


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize to symmetric int8, and return the values and a scale for each row."""
    matrix = matrix.detach()
    low, high = matrix.aminmax(dim=1)
    peaks = torch.maximum(-low, high)
    scales = torch.where(peaks > 0, peaks / _LEVELS, 1.0)
    return (matrix / scales[:, None]).round_().to(torch.int8), scales
