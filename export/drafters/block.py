"""The block design: the SpecDec authors' own drafter, as their fairseq checkpoints hold it.

Its decoder reads the output so far and then `block` masks, with no start token. The logits at an index predict the
token at that same index. Attention is bidirectional, so only the source's keys and values can be cached.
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
from specdec.export.checkpoints.fairseq.models import UNKNOWN, build_block_drafter, read_fairseq_file
from specdec.export.checkpoints.fairseq.text import dictionary_beside, read_dictionary
from specdec.export.drafters.batch import TorchStep
from specdec.export.drafters.contract import PretrainedDesign, require_same_sizes, require_same_tokens
from specdec.export.model import eager
from specdec.export.model.step import DraftStep
from specdec.export.model.transformer import Attention, Linear, Norm, Ops, T, Transformer

_MASK = UNKNOWN


class BlockDesign(PretrainedDesign):
    convention = "block"
    may_be_quantized = False  # relaxed output depends on the drafts, and must be the output of the authors' code

    def __init__(self, model: Transformer, copy: Linear | None, block: int) -> None:
        """With `copy`, a mask's embedding is a mix of the source's embeddings, and `copy` makes the queries for it."""
        super().__init__(model)
        # This attention has one head and no scaling. Its norm and its output layer are never used.
        self.copy = None if copy is None else Attention(Norm(copy.weight[0], None, 0.0), copy, copy, heads=1, scale=1.0)
        self.block = block
        self.draft_lengths = (block,)

    def encode(self, ops: Ops[T], step: DraftStep[T]) -> None:
        step.encode(self.model)
        if self.copy is not None:  # the source's embeddings are cached as the keys and values of one more layer
            encoder = self.model.encoder
            ids = step.input("source_ids")
            values = ops.lookup(encoder.tokens, ids)
            keys = ops.add(values, encoder.embed_positions(ops, ids, step.positions("source_ids")))
            step.cache_source(len(self.model.decoder.layers), self.copy, (keys, values))

    def forward(self, ops: Ops[T], step: DraftStep[T]) -> T:
        decoder = self.model.decoder
        ids = step.input("draft_ids")
        attend = step.attend_all(self.block)
        x = ops.lookup(decoder.tokens, ids)
        positions = decoder.embed_positions(ops, ids, step.positions("draft_ids"))
        if self.copy is not None:
            copied = step.attend_source(len(decoder.layers), self.copy, ops.linear(self.copy.project, positions))
            x = step.replace(x, copied, ids, _MASK)
        for index, layer in enumerate(decoder):  # the position embeddings are added before every layer
            x = layer.forward(ops, ops.add(x, positions), index, attend, step.attend_source)
        if decoder.last_norm is not None:
            x = ops.norm(decoder.last_norm, x)
        return step.mask_states(x, self.model.width)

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
        # The checkpoint holds no vocabulary, so the tokens can be compared only if a dictionary is beside it.
        if dictionary := dictionary_beside(file, "source", file.options.get("source_lang")):
            theirs = {piece: token for token, piece in enumerate(read_dictionary(dictionary))}
            ours = dict(verifier.tokenizer.tokens)
            if "<mask>" not in theirs:  # BART's pretraining adds it outside the dictionary
                ours.pop("<mask>", None)
            require_same_tokens(name, theirs, verifier.info.name, ours)
        return cls(model, copy, block)

    def describe(self, limits: Limits) -> NeuralDrafterInfo:
        return NeuralDrafterInfo(self.convention, self.block, mask=_MASK)

    def run_sample(self, verifier: Transformer, source: Inputs, history: Sequence[int], ops: eager.TorchOps) -> None:
        output = history[1:]
        self._logits(source, output[: len(output) // 2], ops)

    def margins(
        self, verifier: Transformer, source: Inputs, history: Sequence[int], draft: Sequence[int]
    ) -> list[float]:
        return eager.margins(self._logits(source, history[1:], eager.TORCH)[: len(draft)], draft)

    @torch.no_grad()
    def _logits(self, source: Inputs, output: Sequence[int], ops: eager.TorchOps) -> Tensor:
        """Draft one block in torch: [block, vocabulary]."""
        rows = {"source_ids": source, "source_lengths": len(source), "draft_ids": [*output, *[_MASK] * self.block]}
        step = TorchStep(ops, {name: torch.tensor([row]) for name, row in rows.items()}, self.block)
        self.encode(ops, step)
        return ops.linear(self.model.head, self.forward(ops, step))[0]
