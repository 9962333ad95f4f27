"""The programs for the native-cpu back end. The rows of a pass lie end to end, and the back end owns the KV caches.

encoder   source_ids or source_features -> the cross-attention caches; for speech also source_states
verifier  ids, edits -> logits, best, scores, ranks, gaps, top_*; for a drafter also states.final, states.middle;
          for speech also alignment_queries
drafter   the inputs of its calling convention -> candidates, follow, chances
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from torch import Tensor

from specdec.engines.backends.contract import Backend
from specdec.engines.backends.native.backend import NativeBackend, choose_kernels
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import NATIVE_TARGET, GraphSpec, Instruction, Program
from specdec.engines.bundle.signatures import NATIVE, Signature
from specdec.engines.errors import DeviceError
from specdec.engines.threads import default_threads
from specdec.engines.verifier.logits import NO_BOUNDS
from specdec.export.graphs.screen import Screen
from specdec.export.graphs.targets.contract import BundleParts, GraphWriter, Target
from specdec.export.graphs.weights import Weight
from specdec.export.model.transformer import (
    TAPS,
    Activation,
    Attend,
    Attention,
    Linear,
    Norm,
    Padding,
    SpeechEncoder,
    Stack,
    Table,
    Transformer,
)

_TOKEN_INPUTS = ("source_ids", "ids", "draft_ids", "offsets")  # each has an entry for every token of a pass
# An int8 bundle's KV caches are float16. Where they would overflow in calibration, keys and values are divided by this.
_SHRINK = 1024.0
_STORE_STEPS = ("activation", "multiplier", "addend")  # in the order in which a linear layer applies them


class Operand(NamedTuple):
    """The result of an instruction, which is rows of floats, or an input or output of the program."""

    name: str
    width: int = 0
    column: int = 0  # the first column, if this is a slice of a wider value


Field = Operand | int | float | str | None  # of an instruction. One that is None is left out
TOKEN_POSITIONS = Operand("")  # stands for each token's position, which the back end works out by itself


class NativeOps:
    """The Transformer's operations as instructions. engines/backends/native/cpp/operations/ says what each does.

    An activation, a gate's product and a residual sum are fused into the linear layer before them, which applies them
    as it stores its result.
    """

    def __init__(self, signature: Signature, parts: BundleParts) -> None:
        self.weights = parts.weights
        self._matrices = parts.int8_weights or parts.weights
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
        stored = self.weights.table(table.weight)
        return self.compute(op, width, table=stored.values.offset, rows=rows, width=width, **_storage(stored), **fields)

    def linear(self, layer: Linear, x: Operand, op: str = "linear", **fields: Field) -> Operand:
        width = len(layer.weight)
        stored = self._matrices.matrix(layer)
        bias = self._matrices.bias(layer)
        return self.compute(
            op,
            width,
            input=x,
            width=width,
            factors=self._factors(layer),
            weights=stored.values.offset,
            **_storage(stored),
            transposed=1 if stored.transposed else None,
            bias=None if bias is None else bias.values.offset,
            **fields,
        )

    def neighbours(self, x: Operand, stride: int) -> Operand:
        return self.compute("neighbours", TAPS * x.width, input=x, stride=stride)

    def head(self, layer: Linear, states: Operand, is_speech: bool, screen: Screen | None) -> Operand:
        """Apply the head, and skip the tokens that cannot be the best. In int8, then refine the best few."""
        if self.weights.precision != "int8":
            # A speech model reports each token's log-probability, which depends on all the logits.
            return self.linear(layer, states, "linear" if is_speech else "screened_head")
        if screen is None:
            logits = self.linear(layer, states)
        else:
            parts = screen._asdict()
            fields = {name: self.exact(each) if isinstance(each, Tensor) else each for name, each in parts.items()}
            logits = self.linear(layer, states, "coded_head", bounded=1 if is_speech else None, **fields)
        stored = self.weights.remainders(layer)
        factors = self._factors(layer)
        self.emit(
            "refine", input=logits, states=states, factors=factors, table=stored.values.offset, **_storage(stored)
        )
        return logits

    def _factors(self, layer: Linear) -> int | None:
        factors = self._matrices.input_factors(layer)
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


def _storage(weight: Weight) -> dict[str, Field]:
    """Return the field that says how a weight is stored: the type of floats, or the scales of integers."""
    return {"type": weight.values.dtype} if weight.scales is None else {"scales": weight.scales.offset}


class NativeWriter(GraphWriter[Operand]):
    ops: NativeOps

    def __init__(self, signature: Signature, parts: BundleParts) -> None:
        super().__init__(signature, parts)
        self.ops = NativeOps(signature, parts)
        self._is_int8 = parts.weights.precision == "int8"
        self._is_speech = isinstance(parts.modules.get_submodule("encoder"), SpeechEncoder)
        self._overflows = parts.overflows
        self._screen = parts.screen
        inputs = [tensor.name for tensor in signature.inputs]
        self.ops.rows["tokens"] = next((name for name in _TOKEN_INPUTS if name in inputs), "")

    def input(self, name: str, *sizes: int) -> Operand:
        return self.ops.tensor(name, *sizes)

    def positions(self, name: str) -> Operand:
        return TOKEN_POSITIONS

    def encoder_states(self, model: Transformer) -> Operand:
        ops = self.ops
        encoder = model.encoder
        ops.rows["widths"] = "source_lengths"
        if isinstance(encoder, SpeechEncoder):
            frames, bins = encoder.frames, encoder.bins
            features = self.input("source_features", frames, bins)
            source = ops.compute("load_frames", bins, tensor=features, frames=frames, width=bins)
        else:
            source = self.input("source_ids")
        # attend_long computes in 16-bit integers, so it is only for int8. It has no distance bias.
        has_bias = any(layer.attention.distance_bias is not None for layer in encoder)
        op = "attend_long" if self._is_int8 and not has_bias else "attend_all"
        x = encoder.embed(ops, source, TOKEN_POSITIONS)
        states = encoder.forward(ops, x, lambda _, attention, qkv: self._attend(op, attention, qkv))
        if model.is_speech:
            ops.emit("save", input=states, tensor=ops.tensor("source_states", model.width))
        return states

    def write_verifier(self, model: Transformer, states_layer: int | None) -> None:
        ops = self.ops
        ops.rows |= {"widths": "widths", "positions": "positions"}
        x = model.decoder.embed(ops, self.input("ids"), TOKEN_POSITIONS)
        entering: list[Operand] = []
        final = model.decoder.forward(ops, x, self._attend_output, self._saving_queries(model), entering)
        if states_layer is not None:
            ops.emit("save", input=final, tensor=ops.tensor("states.final", model.width))
            ops.emit("save", input=entering[states_layer], tensor=ops.tensor("states.middle", model.width))
        if model.is_speech:
            ops.emit("end_if_unwanted")
            ops.tensor("bounds", len(NO_BOUNDS))
        logits = ops.head(model.head, final, model.is_speech, self._screen)
        ops.emit("verdict", input=logits, bounded=1 if model.is_speech else None)
        ops.tensor("logits", model.vocab_size)
        for name in ("edit_ids", "edit_factors"):
            ops.tensor(name, self.limits.state_rows * self.limits.edits)

    def _saving_queries(self, model: Transformer) -> Attend[Operand]:
        """Make a cross-attention that also outputs the queries of the model's alignment heads."""

        def attend_source(index: int, attention: Attention, q: Operand) -> Operand:
            size = attention.head_size
            total = len(model.alignment_heads) * size
            for place, (layer, head) in enumerate(model.alignment_heads):
                if layer == index:
                    saved = self.ops.tensor("alignment_queries", total)
                    columns = {"column": head * size, "count": size, "tensor_column": place * size}
                    self.ops.emit("save_columns", input=q, tensor=saved, tensor_width=total, **columns)
            return self.attend_source(index, attention, q)

        return attend_source

    def decode(self, decoder: Stack, x: Operand, verifier_layer: int | None = None) -> Operand:
        self.ops.rows["positions"] = "positions"
        return decoder.forward(self.ops, x, self._attend_output, self.attend_source, first_cache=verifier_layer or 0)

    def cache_source(self, index: int, attention: Attention, keys_values: Sequence[Operand]) -> None:
        keys, values = keys_values
        self.ops.emit(
            "store_source",
            keys=keys,
            key_column=keys.column,
            values=values,
            value_column=values.column,
            cache=f"{self.cache_prefix}cross",
            layer=index,
            **self._head_fields(attention, is_cross=True),
        )

    def attend_source(self, index: int, attention: Attention, q: Operand) -> Operand:
        return self._attend("attend_source", attention, q, cache=f"{self.cache_prefix}cross", layer=index)

    def _attend_output(self, index: int, attention: Attention, qkv: Operand) -> Operand:
        return self._attend("attend_output", attention, qkv, cache=f"{self.cache_prefix}self", layer=index)

    def attend_all(self, block: int) -> Attend[Operand]:
        lengths = self.input("positions")
        return lambda _, attention, qkv: self._attend("attend_all", attention, qkv, lengths=lengths, margin=block)

    def _attend(self, op: str, attention: Attention, x: Operand, **fields: Field) -> Operand:
        if (bias := attention.distance_bias) is not None:
            fields |= {"distance_bias": self.ops.exact(bias.weight), "reach": len(bias.weight) // 2}
        width = attention.heads * attention.head_size
        scale = float(attention.scale)
        fields |= self._head_fields(attention, is_cross=op == "attend_source")
        return self.ops.compute(op, width, input=x, scale=scale, **fields)

    def _head_fields(self, attention: Attention, is_cross: bool) -> dict[str, Field]:
        fields: dict[str, Field] = {"heads": attention.heads, "head_size": attention.head_size}
        if self._is_int8 and self._is_speech and is_cross:  # reading 1,500 positions is most of a step's time
            fields["scaled_bytes"] = 1
        elif self._is_int8:  # without either field, keys and values are float32
            fields["shrink"] = _SHRINK if attention in self._overflows.in_float32 else 1.0
        return fields

    def verifier_state(self, width: int, layer: int | None = None) -> Operand:
        saved = self.input("states.final" if layer is None else "states.middle", self.limits.state_rows, width)
        return self.ops.compute("restore", width, tensor=saved, indices=self.input("state_rows"), width=width)

    def spread(self, x: Operand) -> Operand:
        return self.spread_parts(x, 1, x.width)

    def spread_parts(self, x: Operand, parts: int, width: int) -> Operand:
        return self.ops.compute("spread", width, input=x, parts=parts)

    def replace(self, x: Operand, replacement: Operand, ids: Operand, token: int) -> Operand:
        return self.ops.compute("replace", x.width, input=x, replacement=replacement, ids=ids, token=token)

    def mask_states(self, x: Operand, width: int) -> Operand:
        return self.ops.compute("pick", width, input=x, indices=self.input("id_positions"))

    def append_extras(self, logits: Operand, states: Operand, rows: Operand, extras: int, bias: Tensor) -> Operand:
        width = logits.width + extras
        return self.ops.compute(
            "score_extras", width, input=logits, states=states, extra_rows=rows, extras=extras, bias=bias.item()
        )

    def write_candidates(self, logits: Operand, count: int, shortlist: Tensor | None = None, extras: int = 0) -> None:
        for name in ("candidates", "follow", "chances"):
            self.ops.tensor(name, count)
        tokens = None if shortlist is None else self.ops.exact(shortlist.int())
        self.ops.emit("candidates", input=logits, count=count, shortlist=tokens, extras=extras or None)

    def write_link(self, context: Operand, previous: Table, following: Table, count: int, max_score: float) -> None:
        ops = self.ops
        candidates = ops.tensor("candidates", count)
        ops.emit(
            "link",
            input=context,
            last=ops.lookup(previous, self.input("last_ids")),
            previous=ops.lookup(previous, candidates),
            following=ops.lookup(following, candidates),
            count=count,
            largest_score=max_score,
        )

    def save(self, folder: Path, name: str) -> GraphSpec:
        return self.ops.save(folder, name)


class NativeTarget(Target):
    name = NATIVE_TARGET
    suffix = ".native"
    layout = NATIVE
    writer = NativeWriter
    quantizes_drafters = True

    def why_not_here(self) -> str | None:
        try:
            choose_kernels()
        except DeviceError as error:
            return str(error)
        return None

    def open_backend(self, bundle: Bundle, slots: int) -> Backend:
        return NativeBackend(bundle, default_threads(), slots)
