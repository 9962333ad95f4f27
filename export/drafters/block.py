"""The SpecDec authors' own drafter, as their fairseq checkpoints hold it.

Its decoder reads the output so far and then `block` masks, with no start token, and the logits at an index predict
the token at that index. Attention is bidirectional, so nothing but the source can be cached. Its ONNX graphs
attend in standard operators, whichever target they are for.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from specdec.engines.bundle.manifest import Limits, NeuralDrafterInfo
from specdec.engines.errors import ExportError
from specdec.engines.verifier.slots import Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.checkpoints.fairseq.file import UNKNOWN, read_fairseq_file
from specdec.export.checkpoints.fairseq.models import build_block_drafter
from specdec.export.checkpoints.fairseq.text import dictionary_beside, read_dictionary
from specdec.export.drafters.contract import PretrainedDesign
from specdec.export.drafters.native_outputs import emit_best_tokens
from specdec.export.drafters.outputs import write_best_tokens
from specdec.export.drafters.pairing import require_same_sizes, require_same_tokens
from specdec.export.graphs import caches
from specdec.export.graphs.attention import attend as attend_padded
from specdec.export.graphs.attention import padding_mask
from specdec.export.graphs.builder import Value
from specdec.export.graphs.native import attention as native_attention
from specdec.export.graphs.native import programs
from specdec.export.graphs.native.ops import TOKEN_POSITIONS, NativeOps
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import GraphTarget
from specdec.export.graphs.targets.portable import write_padded_encoder
from specdec.export.model import eager
from specdec.export.model.transformer import Attend, Attention, Linear, Norm, Ops, T, Transformer

_MASK = UNKNOWN


class BlockDesign(PretrainedDesign):
    convention = "block"

    def __init__(self, model: Transformer, copy: Linear | None, block: int) -> None:
        super().__init__()
        self.model = model
        self.copy = copy  # makes the queries with which a mask takes its embedding from the source's
        self.block = block
        self.draft_lengths = (block,)

    @classmethod
    def read(cls, name: str, verifier: Checkpoint) -> Self | None:
        file = read_fairseq_file(Path(name).expanduser())
        if file is None or file.options["arch"] != "block":
            return None
        if verifier.info.family != "fairseq" or verifier.tokenizer is None:
            raise ExportError(
                f"{name} drafts for a fairseq model, and {verifier.info.name} is not one. Use specdec train."
            )
        model, copy, block = build_block_drafter(file)
        require_same_sizes(name, model, verifier)
        # Its file holds no tokens, so they can be compared only if a dictionary is beside it.
        if dictionary := dictionary_beside(file, "source", file.options.get("source_lang")):
            theirs = {piece: token for token, piece in enumerate(read_dictionary(dictionary))}
            ours = dict(verifier.tokenizer.tokens)
            if "<mask>" not in theirs:  # BART's pretraining adds it outside the dictionary
                ours.pop("<mask>", None)
            require_same_tokens(name, theirs, verifier.info.name, ours)
        return cls(model, copy, block)

    def describe(self, limits: Limits) -> NeuralDrafterInfo:
        return NeuralDrafterInfo(self.convention, self.block, mask=_MASK)

    def _copy_attention(self) -> Attention:
        """One head and no scaling. Only its shape is used."""
        assert self.copy is not None
        return Attention(Norm(self.copy.weight[0], None, 0.0), self.copy, self.copy, 1, 1.0)

    def _copy_keys_values(self, ops: Ops[T], source_ids: T, positions: T) -> tuple[T, T]:
        encoder = self.model.encoder
        assert encoder.positions is not None
        values = ops.lookup(encoder.tokens, source_ids)
        return ops.add(values, ops.lookup(encoder.positions, positions)), values

    def _states(self, ops: Ops[T], x: T, position_rows: T, attend: Attend[T], attend_source: Attend[T]) -> T:
        """The position rows join the residual stream before every layer."""
        decoder = self.model.decoder
        for index, layer in enumerate(decoder):
            x = layer.forward(ops, ops.add(x, position_rows), index, attend, attend_source)
        return x if decoder.last_norm is None else ops.norm(decoder.last_norm, x)

    @torch.no_grad()
    def _logits(self, source: Inputs, output: Sequence[int], ops: eager.TorchOps = eager.TORCH) -> Tensor:
        """[block, vocabulary], with torch."""
        model = self.model
        source_ids = torch.tensor([source])
        ids = torch.tensor([[*output, *[_MASK] * self.block]])
        encoded = eager.encode(model, source_ids, torch.tensor([len(source)]), ops)
        cross = [pair for _, pair in model.source_keys_values(ops, encoded.states)]

        assert model.decoder.positions is not None
        x = ops.lookup(model.decoder.tokens, ids)
        positions = eager.clamped(model.decoder, torch.arange(ids.shape[1]))
        position_rows = ops.lookup(model.decoder.positions, positions[None])
        if self.copy is not None:
            source_positions = eager.clamped(model.encoder, torch.arange(len(source)))
            keys, values = self._copy_keys_values(ops, source_ids, source_positions)
            queries = ops.linear(self.copy, position_rows)
            copied = eager.attend(self._copy_attention(), queries, keys, values, encoded.visible)
            x = torch.where(ids[..., None] == _MASK, copied, x)

        def attend(_: int, attention: Attention, qkv: Tensor) -> Tensor:
            q, k, v = qkv.chunk(3, dim=-1)
            return eager.attend(attention, q, k, v, torch.ones(1, ids.shape[1], dtype=torch.bool))

        def attend_source(index: int, attention: Attention, q: Tensor) -> Tensor:
            keys, values = cross[index]
            return eager.attend(attention, q, keys, values, encoded.visible)

        states = self._states(ops, x, position_rows, attend, attend_source)
        return ops.linear(model.head, states[:, -self.block :])[0]

    def run_sample(self, verifier: Transformer, source: Inputs, history: Sequence[int], ops: eager.TorchOps) -> None:
        output = history[1:]
        self._logits(source, output[: len(output) // 2], ops)

    def margins(
        self, verifier: Transformer, source: Inputs, history: Sequence[int], draft: Sequence[int]
    ) -> list[float]:
        return eager.margins(self._logits(source, history[1:])[: len(draft)], draft)

    def write_encoder(self, target: GraphTarget, ops: OnnxOps, limits: Limits) -> None:
        """The source's own embeddings are cached too, as the keys and values of one more layer."""
        source_caches = target.source_caches(ops, limits, "drafter_")
        write_padded_encoder(ops, self.model, source_caches)
        if self.copy is None:
            return
        g = ops.graph
        positions = caches.clamped(ops, self.model.encoder, g.unsqueeze(g.input("source_range"), 0))
        attention = ops.adopt(self.copy, "attention", self._copy_attention())
        keys_values = self._copy_keys_values(ops, g.input("source_ids"), positions)
        source_caches.store(len(self.model.decoder.layers), attention, keys_values)

    def write_graph(self, target: GraphTarget, ops: OnnxOps, limits: Limits) -> None:
        g = ops.graph
        decoder = self.model.decoder
        ids = g.input("draft_ids")
        indices = g.input("span_range")
        ends = g.op("Add", g.input("positions"), g.constant(self.block, "int32"))  # of each row's masks
        padding = padding_mask(ops, indices, ends)
        attend_source = target.source_caches(ops, limits, "drafter_").attention()

        assert decoder.positions is not None
        positions = g.op("Add", g.zeros_like(ids), indices)
        x = ops.lookup(decoder.tokens, ids)
        position_rows = ops.lookup(decoder.positions, caches.clamped(ops, decoder, positions))
        if self.copy is not None:
            attention = ops.adopt(self.copy, "attention", self._copy_attention())
            copied = attend_source(len(decoder.layers), attention, ops.linear(self.copy, position_rows))
            masked = g.op("Equal", g.unsqueeze(ids, 2), g.constant(_MASK, "int32"), dtype="bool")
            x = g.op("Where", masked, g.cast(copied, "float32"), x, dtype="float32")

        def attend(_: int, attention: Attention, qkv: Value) -> Value:
            q, k, v = ops.split(qkv, 3)
            return attend_padded(ops, attention, q, ops.by_head(attention, k), ops.by_head(attention, v), padding)

        states = self._states(ops, x, position_rows, attend, attend_source)
        last_mask = g.unsqueeze(g.op("Sub", ends, g.constant(1, "int32")), 1)
        wanted = g.op("Min", g.input("id_positions"), last_mask)
        ops.new_rows()
        mask_states = g.op("GatherElements", states, g.repeat(wanted, self.model.width), axis=1)
        write_best_tokens(g, ops.linear(self.model.head, mask_states))

    def write_encoder_program(self, ops: NativeOps) -> None:
        programs.write_encoder(ops, self.model, "drafter_")
        if self.copy is not None:
            keys, values = self._copy_keys_values(ops, ops.tensor("source_ids"), TOKEN_POSITIONS)
            layer = len(self.model.decoder.layers)
            native_attention.store_source(ops, "drafter_", layer, self._copy_attention(), keys, values)

    def write_program(self, ops: NativeOps, limits: Limits) -> None:
        ops.rows(tokens="draft_ids")
        decoder = self.model.decoder
        ids = ops.tensor("draft_ids")
        attend = native_attention.attend_all(ops, lengths=ops.tensor("positions"), margin=self.block)
        attend_source = native_attention.attend_source(ops, "drafter_")

        assert decoder.positions is not None
        x = ops.lookup(decoder.tokens, ids)
        position_rows = ops.lookup(decoder.positions, TOKEN_POSITIONS)
        if self.copy is not None:
            copied = attend_source(len(decoder.layers), self._copy_attention(), ops.linear(self.copy, position_rows))
            x = ops.compute("replace", x.width, input=x, replacement=copied, ids=ids, token=_MASK)
        states = self._states(ops, x, position_rows, attend, attend_source)
        mask_states = ops.compute("pick", states.width, input=states, indices=ops.tensor("id_positions"))
        emit_best_tokens(ops, ops.linear(self.model.head, mask_states))
