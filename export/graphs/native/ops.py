"""The Transformer's operations as the instructions of a native program.

An activation, a gate's product and a residual sum are folded into the linear layer before them, which applies them as
it stores its result. engines/backends/native/cpp/operations/ says what each instruction does.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from torch import Tensor

from specdec.engines.bundle.manifest import GraphSpec
from specdec.engines.bundle.programs import Instruction, Program
from specdec.engines.bundle.signatures import Signature
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.weights import Weight, WeightFile
from specdec.export.model.transformer import TAPS, Activation, Linear, Norm, Padding, Table

_STORE_STEPS = ("activation", "multiplier", "addend")  # in the order in which a linear layer applies them


class Operand(NamedTuple):
    """Rows of floats that an instruction computed, or one of the signature's tensors of indices."""

    name: str
    width: int = 0
    column: int = 0  # where it starts, if it is a part of a wider value


TOKEN_POSITIONS = Operand("")  # as indices: each token's own position, which the pass works out


class NativeOps:
    def __init__(self, signature: Signature, weights: WeightFile, overflows: Overflows) -> None:
        self.weights = weights
        self.overflows = overflows
        self._signature = signature
        self._sizes: dict[str, tuple[int, ...]] = {}
        self._rows = "", "", ""
        self._instructions: list[Instruction] = []

    def rows(self, tokens: str, widths: str = "", positions: str = "") -> None:
        """Name the inputs that say how a pass's tokens form rows, as in `Program`."""
        self._rows = tokens, widths, positions

    def tensor(self, name: str, *sizes: int) -> Operand:
        """An input or output. `sizes` are for the places that the signature leaves FIXED."""
        self._sizes[name] = sizes
        return Operand(name)

    def emit(self, op: str, /, **fields: Operand | int | float | str | None) -> None:
        """An instruction that computes no value. Fields that are None are left out."""
        given = {key: value for key, value in fields.items() if value is not None}
        self._instructions.append(
            {"op": op} | {key: value.name if isinstance(value, Operand) else value for key, value in given.items()}
        )

    def compute(self, op: str, output_width: int, /, **fields: Operand | int | float | str | None) -> Operand:
        output = Operand(f"v{len(self._instructions)}", output_width)
        self.emit(op, output=output, **fields)
        return output

    def exact(self, tensor: Tensor | None) -> int | None:
        """Its offset in the weights file."""
        return None if tensor is None else self.weights.exact(tensor).values.offset

    def lookup(self, table: Table, indices: Operand) -> Operand:
        rows, width = table.weight.shape
        values, scales = _offsets(self.weights.table(table.weight))
        if indices is TOKEN_POSITIONS:
            return self.compute("lookup_positions", width, table=values, scales=scales, rows=rows, width=width)
        return self.compute("lookup", width, table=values, scales=scales, rows=rows, width=width, indices=indices)

    def lookup_around(self, padding: Padding, table: Table, ids: Operand, positions: Operand) -> Operand:
        assert positions is TOKEN_POSITIONS
        rows = self.lookup(table, positions)
        self._instructions[-1] |= {"ids": ids.name, "padding": padding.token, "skips_padding": int(padding.skipped)}
        return rows

    def linear(self, layer: Linear, x: Operand) -> Operand:
        width = len(layer.weight)
        values, scales = _offsets(self.weights.matrix(layer))
        bias = self.weights.bias(layer)
        return self.compute(
            "linear",
            width,
            input=x,
            width=width,
            factors=self._factors(layer),
            weights=values,
            scales=scales,
            bias=None if bias is None else bias.values.offset,
        )

    def neighbours(self, x: Operand, stride: int) -> Operand:
        return self.compute("neighbours", TAPS * x.width, input=x, stride=stride)

    def head(self, layer: Linear, states: Operand) -> Operand:
        """A linear layer whose largest few outputs are computed from wider weights."""
        logits = self.linear(layer, states)
        values, scales = _offsets(self.weights.remainders(layer))
        self.emit("refine", input=logits, states=states, factors=self._factors(layer), table=values, scales=scales)
        return logits

    def _factors(self, layer: Linear) -> int | None:
        factors = self.weights.input_factors(layer)
        return None if factors is None else factors.values.offset

    def norm(self, layer: Norm, x: Operand) -> Operand:
        weight = self.exact(layer.weight)
        bias = self.exact(layer.bias)
        return self.compute("norm", x.width, input=x, weight=weight, bias=bias, epsilon=float(layer.epsilon))

    def activate(self, kind: Activation, x: Operand) -> Operand:
        return self._fold(x, "activation", kind)

    def split(self, x: Operand, parts: int) -> Sequence[Operand]:
        width = x.width // parts
        return [Operand(x.name, width, part * width) for part in range(parts)]

    def add(self, a: Operand, b: Operand) -> Operand:
        if self._can_fold(b, "addend"):
            return self._fold(b, "addend", a.name)
        return self.compute("add", a.width, input=a, addend=b)

    def multiply(self, a: Operand, b: Operand | float) -> Operand:
        if isinstance(b, Operand):
            return self._fold(b, "multiplier", a.name)
        return self.compute("scale", a.width, input=a, factor=float(b))

    def _can_fold(self, x: Operand, step: str) -> bool:
        last = self._instructions[-1]
        too_late = any(later in last for later in _STORE_STEPS[_STORE_STEPS.index(step) :])
        return last["op"] == "linear" and last["output"] == x.name and not too_late

    def _fold(self, x: Operand, step: str, value: str) -> Operand:
        """The result gets a new name, so that a program which still reads `x` is refused at load."""
        if not self._can_fold(x, step):
            raise NotImplementedError(f"A native program takes its {step} only straight after a linear layer.")
        folded = x._replace(name=f"{x.name}.{step}")
        self._instructions[-1] |= {step: value, "output": folded.name}
        return folded

    def save(self, folder: Path, name: str) -> GraphSpec:
        inputs, outputs = (
            tuple(tensor.sized(*self._sizes.get(tensor.name, ())) for tensor in tensors)
            for tensors in (self._signature.inputs, self._signature.outputs)
        )
        program = Program(*self._rows, self._instructions)
        (folder / f"{name}.json").write_bytes(msgspec.json.format(msgspec.json.encode(program), indent=1) + b"\n")
        return GraphSpec(f"{name}.json", inputs, outputs)


def _offsets(weight: Weight) -> tuple[int, int]:
    """Of its values and its scales."""
    assert weight.scales is not None
    return weight.values.offset, weight.scales.offset
