"""The programs for the native-cpu back end. The rows of a pass lie end to end, and the back end owns the KV caches.

encoder   source_ids or source_features -> the cross-attention caches; for speech also source_states
verifier  ids, edits -> logits, best, scores, ranks, gaps, top_*; for a drafter also states.final, states.middle
drafter   the inputs of its calling convention -> candidates, follow, chances
"""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from specdec.engines.backends.contract import Backend
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.backends.native.extension import choose_kernels
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import NATIVE_TARGET, GraphSpec
from specdec.engines.bundle.signatures import NATIVE, Signature
from specdec.engines.errors import DeviceError
from specdec.engines.threads import default_threads
from specdec.engines.verifier.bounds import NO_BOUNDS
from specdec.export.graphs.native.attention import attend, head_fields
from specdec.export.graphs.native.ops import TOKEN_POSITIONS, NativeOps, Operand
from specdec.export.graphs.targets.contract import BundleParts, GraphWriter, Target
from specdec.export.model.transformer import Attend, Attention, SpeechEncoder, Stack, Table, Transformer

_TOKEN_INPUTS = ("source_ids", "ids", "draft_ids", "offsets")  # each has an entry for every token of a pass


class NativeWriter(GraphWriter[Operand]):
    ops: NativeOps

    def __init__(self, signature: Signature, parts: BundleParts) -> None:
        super().__init__(signature, parts)
        self.ops = NativeOps(signature, parts.weights, parts.overflows)
        inputs = [tensor.name for tensor in signature.inputs]
        self.ops.rows["tokens"] = next((name for name in _TOKEN_INPUTS if name in inputs), "")

    def input(self, name: str, *sizes: int) -> Operand:
        return self.ops.tensor(name, *sizes)

    def positions(self, name: str) -> Operand:
        return TOKEN_POSITIONS

    def encode(self, model: Transformer) -> None:
        ops = self.ops
        encoder = model.encoder
        ops.rows["widths"] = "source_lengths"
        if isinstance(encoder, SpeechEncoder):
            frames, bins = encoder.frames, encoder.bins
            features = self.input("source_features", frames, bins)
            source = ops.compute("load_frames", bins, tensor=features, frames=frames, width=bins)
        else:
            source = self.input("source_ids")
        op = "attend_long" if model.is_speech else "attend_all"  # the first computes in 16-bit integers
        x = encoder.embed(ops, source, TOKEN_POSITIONS)
        states = encoder.forward(ops, x, lambda _, attention, qkv: attend(ops, op, attention, qkv))
        if model.is_speech:
            ops.emit("save", input=states, tensor=ops.tensor("source_states", model.width))
        for index, attention, keys_values in model.source_keys_values(ops, states):
            self.cache_source(index, attention, keys_values)

    def write_verifier(self, model: Transformer, states_layer: int | None) -> None:
        ops = self.ops
        ops.rows |= {"widths": "widths", "positions": "positions"}
        x = model.decoder.embed(ops, self.input("ids"), TOKEN_POSITIONS)
        entering: list[Operand] = []
        final = model.decoder.forward(ops, x, self._attend_output, self.attend_source, entering)
        if states_layer is not None:
            ops.emit("save", input=final, tensor=ops.tensor("states.final", model.width))
            ops.emit("save", input=entering[states_layer], tensor=ops.tensor("states.middle", model.width))
        if model.is_speech:
            ops.emit("end_if_unwanted")
            ops.tensor("bounds", len(NO_BOUNDS))
        ops.emit("verdict", input=ops.head(model.head, final), bounded=1 if model.is_speech else None)
        ops.tensor("logits", model.vocab_size)
        for name in ("edit_ids", "edit_factors"):
            ops.tensor(name, self.limits.state_rows * self.limits.edits)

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
            **head_fields(self.ops, attention),
        )

    def attend_source(self, index: int, attention: Attention, q: Operand) -> Operand:
        return attend(self.ops, "attend_source", attention, q, cache=f"{self.cache_prefix}cross", layer=index)

    def _attend_output(self, index: int, attention: Attention, qkv: Operand) -> Operand:
        return attend(self.ops, "attend_output", attention, qkv, cache=f"{self.cache_prefix}self", layer=index)

    def attend_all(self, block: int) -> Attend[Operand]:
        lengths = self.input("positions")
        return lambda _, attention, qkv: attend(self.ops, "attend_all", attention, qkv, lengths=lengths, margin=block)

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
    precisions = ("int8",)
    writer = NativeWriter

    def why_not_here(self) -> str | None:
        try:
            choose_kernels()
        except DeviceError as error:
            return str(error)
        return None

    def open_backend(self, bundle: Bundle, slots: int) -> Backend:
        return NativeBackend(bundle, default_threads(), slots)
