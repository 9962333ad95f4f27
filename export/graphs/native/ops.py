"""The Transformer's operations as the instructions of a native program.

An activation, a gate's product and a residual sum are fused into the linear layer before them, which applies them as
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
    """The result of an instruction, which is rows of floats, or an input or output of the program."""

    name: str
    width: int = 0
    column: int = 0  # the first column, if this is a slice of a wider value


Field = Operand | int | float | str | None  # of an instruction. One that is None is left out
TOKEN_POSITIONS = Operand("")  # stands for each token's position, which the back end works out by itself


class NativeOps:
    def __init__(self, signature: Signature, weights: WeightFile, overflows: Overflows) -> None:
        self.weights = weights
        self.overflows = overflows
        self.rows = {"tokens": "", "widths": "", "positions": ""}  # the inputs that define the rows; see Program
        self._signature = signature
        self._sizes: dict[str, tuple[int, ...]] = {}
        self._instructions: list[Instruction] = []

    def tensor(self, name: str, *sizes: int) -> Operand:
        """Get an input or output. `sizes` fill in the signature's FIXED axes."""
        self._sizes[name] = sizes
        return Operand(name)

    def emit(self, op: str, /, **fields: Field) -> None:
        """Add an instruction that has no result."""
        given = {key: value for key, value in fields.items() if value is not None}
        self._instructions.append(
            {"op": op} | {key: value.name if isinstance(value, Operand) else value for key, value in given.items()}
        )

    def compute(self, op: str, output_width: int, /, **fields: Field) -> Operand:
        output = Operand(f"v{len(self._instructions)}", output_width)
        self.emit(op, output=output, **fields)
        return output

    def exact(self, tensor: Tensor | None) -> int | None:
        """Store a tensor in full precision, and return its offset in the weights file."""
        return None if tensor is None else self.weights.exact(tensor).values.offset

    def lookup(self, table: Table, indices: Operand) -> Operand:
        return self._lookup("lookup", table, indices=indices)

    def lookup_positions(self, table: Table, positions: Operand, ids: Operand, padding: Padding | None) -> Operand:
        assert positions is TOKEN_POSITIONS
        if padding is None:
            return self._lookup("lookup_positions", table)
        skips = int(padding.skipped)
        return self._lookup("lookup_positions", table, ids=ids, padding=padding.token, skips_padding=skips)

    def _lookup(self, op: str, table: Table, **fields: Field) -> Operand:
        rows, width = table.weight.shape
        values, scales = _offsets(self.weights.table(table.weight))
        return self.compute(op, width, table=values, scales=scales, rows=rows, width=width, **fields)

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
        """Apply a linear layer, and correct its largest few outputs for the rounding of the weights to int8."""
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
        return self._fuse(x, "activation", kind)

    def split(self, x: Operand, parts: int) -> Sequence[Operand]:
        width = x.width // parts
        return [Operand(x.name, width, part * width) for part in range(parts)]

    def add(self, a: Operand, b: Operand) -> Operand:
        if self._can_fuse(b, "addend"):
            return self._fuse(b, "addend", a.name)
        return self.compute("add", a.width, input=a, addend=b)

    def multiply(self, a: Operand, b: Operand | float) -> Operand:
        if isinstance(b, Operand):
            return self._fuse(b, "multiplier", a.name)
        return self.compute("scale", a.width, input=a, factor=float(b))

    def _can_fuse(self, x: Operand, step: str) -> bool:
        last = self._instructions[-1]
        too_late = any(later in last for later in _STORE_STEPS[_STORE_STEPS.index(step) :])
        return last["op"] == "linear" and last["output"] == x.name and not too_late

    def _fuse(self, x: Operand, step: str, value: str) -> Operand:
        """Fuse a step into the last linear layer. Rename the result, so a later read of `x` is refused at load."""
        if not self._can_fuse(x, step):
            raise NotImplementedError(f"In a native program, the {step} must come directly after a linear layer.")
        fused = x._replace(name=f"{x.name}.{step}")
        self._instructions[-1] |= {step: value, "output": fused.name}
        return fused

    def save(self, folder: Path, name: str) -> GraphSpec:
        inputs, outputs = (
            tuple(tensor.sized(*self._sizes.get(tensor.name, ())) for tensor in tensors)
            for tensors in (self._signature.inputs, self._signature.outputs)
        )
        program = Program(**self.rows, instructions=self._instructions)
        (folder / f"{name}.json").write_bytes(msgspec.json.format(msgspec.json.encode(program), indent=1) + b"\n")
        return GraphSpec(f"{name}.json", inputs, outputs)


def _offsets(weight: Weight) -> tuple[int, int]:
    """Return the offsets of an int8 weight's values and scales."""
    assert weight.scales is not None
    return weight.values.offset, weight.scales.offset
