"""The one weights file that all of a bundle's graphs point into, with each tensor stored once in each form."""

from collections.abc import Callable, Hashable
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specdec.engines.bundle.manifest import Precision
from specdec.engines.errors import ExportError
from specdec.export.graphs.calibration import Calibration
from specdec.export.model.transformer import Linear, Norm

WEIGHTS = "weights.bin"

_FLOAT_TYPES = {"fp32": torch.float32, "int8": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_LEVELS = 127
_REMAINDER_STEPS = 15  # in one level of int8, so that half a level either way fits in 4 bits
_ROWS_AT_ONCE = 4096  # of a large head, so that export holds no further copies of it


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
        self.balances = calibration.balances
        self._typical = calibration.typical
        self._folded: dict[Norm, tuple[Tensor, Tensor | None]] = {}
        self._file = file
        self._known: dict[Hashable, tuple[Tensor, Weight]] = {}  # the tensor is kept so that its id stays its own

    def exact(self, tensor: Tensor) -> Weight:
        """Biases, norms and other small tensors keep full precision."""
        return self._once("exact", tensor, lambda: Weight(self._write(tensor)))

    def table(self, tensor: Tensor) -> Weight:
        def store() -> Weight:
            if self.precision != "int8":
                return Weight(self._write(self._narrow(tensor)))
            values, scales = quantize_rows(tensor)
            return Weight(self._write(values), self._write(scales))

        return self._once("table", tensor, store)

    def matrix(self, layer: Linear) -> Weight:
        """A linear layer's [out, in] weight, stored [in, out] as MatMul takes it."""
        tensor = layer.weight

        def store() -> Weight:
            if self.precision == "int8":
                values, scales = quantize_rows(self._balanced(layer, tensor))
                return Weight(self._write(values.T), self._write(scales))
            if ("table", id(tensor)) in self._known:
                return self.table(tensor)._replace(transposed=True)
            return Weight(self._write(self._narrow(tensor).T))

        return self._once("matrix", tensor, store)

    def remainders(self, layer: Linear) -> Weight:
        """What `matrix` rounds away, as a table of 4-bit values, the earlier of two in a byte's low half."""

        def of_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
            balanced = self._balanced(layer, rows)
            values, scales = quantize_rows(balanced)
            steps = ((balanced / scales[:, None] - values) * _REMAINDER_STEPS).round_().clamp_(-7, 7).to(torch.int8)
            nibbles = functional.pad(steps, (0, steps.shape[1] % 2)).view(torch.uint8) & 15
            return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales / _REMAINDER_STEPS

        def store() -> Weight:
            packed, scales = zip(*map(of_rows, layer.weight.detach().split(_ROWS_AT_ONCE)), strict=True)
            return Weight(self._write(torch.cat(packed)), self._write(torch.cat(scales)))

        return self._once("remainders", layer.weight, store)

    def input_factors(self, layer: Linear) -> Weight | None:
        """What the input of a balanced layer is multiplied by, if its norm does not do that."""
        balance = self.balances.get(layer)
        return None if balance is None else self._once("factors", balance, lambda: Weight(self._write(1 / balance)))

    def _balanced(self, layer: Linear, rows: Tensor) -> Tensor:
        return rows * self.balances[layer] if layer in self.balances else rows

    def bias(self, layer: Linear) -> Weight | None:
        """The layer's bias, plus what the rounding of its weights takes from a typical input."""
        if layer not in self._typical:
            return None if layer.bias is None else self.exact(layer.bias)

        def store() -> Weight:
            values, scales = quantize_rows(layer.weight)
            lost = layer.weight - values * scales[:, None]
            return Weight(self._write(functional.linear(self._typical[layer], lost, layer.bias)))

        return self._once("bias", layer.weight, store)

    def balanced_norm(self, norm: Norm, balance: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and bias with which `norm` gives y / balance in place of y."""
        if norm not in self._folded:
            self._folded[norm] = norm.weight / balance, None if norm.bias is None else norm.bias / balance
        return self._folded[norm]

    def _once(self, form: str, tensor: Tensor, store: Callable[[], Weight]) -> Weight:
        if (form, id(tensor)) not in self._known:
            self._known[form, id(tensor)] = tensor, store()
        return self._known[form, id(tensor)][1]

    def _narrow(self, tensor: Tensor) -> Tensor:
        narrowed = tensor.detach().to(_FLOAT_TYPES[self.precision])
        if not all(bound.isfinite() for bound in narrowed.aminmax()):
            raise ExportError(f"This model has weights beyond the range of {self.precision}. Use --precision bf16.")
        return narrowed

    def _write(self, tensor: Tensor) -> Stored:
        self._file.write(bytes(-self._file.tell() % 64))
        offset = self._file.tell()
        self._file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Stored(dtype, tuple(tensor.shape), offset, self._file.tell() - offset)


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 with a scale for each row."""
    matrix = matrix.detach()
    low, high = matrix.aminmax(dim=1)
    peaks = torch.maximum(-low, high)
    scales = torch.where(peaks > 0, peaks / _LEVELS, 1.0)
    return (matrix / scales[:, None]).round_().to(torch.int8), scales
