"""The independent design, which is the paper's Spec-Drafter: a deep encoder of its own, and a shallow decoder.

The decoder reads the output so far and then masks. Unlike the paper's it is causal, so that it can have a KV cache.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.export.drafters.batch import Batch
from specdec.export.drafters.trained import TrainedDesign, at_anchors, channel_sizes, copy_layers
from specdec.export.model import eager
from specdec.export.model.step import DraftStep
from specdec.export.model.transformer import Ops, T, Table, Transformer

# Glancing reveals this many masks for each wrong guess, at the start of training and at the end.
_FIRST_GLANCE = 0.5
_LAST_GLANCE = 0.1


class IndependentDesign(TrainedDesign):
    convention = "independent"

    def add_layers(self, verifier: Transformer) -> None:
        last = len(verifier.decoder.layers) - 1
        gaps = max(self.config.layers - 1, 1)
        evenly_spaced = sorted({round(index * last / gaps) for index in range(self.config.layers)})
        encoder = copy_layers(verifier.encoder, range(len(verifier.encoder.layers)))
        self.model = Transformer(encoder, copy_layers(verifier.decoder, evenly_spaced), verifier.head)
        self.masks = Table(torch.zeros(self.config.block, verifier.width))  # row 0 marks a real token

    def encode(self, ops: Ops[T], step: DraftStep[T]) -> None:
        step.encode(self.model)

    def forward(self, ops: Ops[T], step: DraftStep[T]) -> T:
        decoder = self.model.decoder
        x = decoder.embed(ops, step.input("ids"), step.positions("ids"))
        return step.decode(decoder, ops.add(x, ops.lookup(self.masks, step.input("offsets"))))

    def loss(self, batch: Batch, length: int, progress: float, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        """Train with glancing: count each block's wrong guesses, reveal masks in proportion, and draft again."""
        step = self.start_step(batch, length, ops)
        with torch.no_grad():
            wrong = ~self.head.evaluate(self.forward(ops, step), batch, ops).right
        share = _FIRST_GLANCE + (_LAST_GLANCE - _FIRST_GLANCE) * progress
        revealed = torch.rand(wrong.shape, device=wrong.device) < share * wrong.float().mean(dim=-1, keepdim=True)
        step.inputs |= self.masked_inputs(batch, torch.where(revealed, 0, step.input("offsets")))
        return self.loss_of(self.forward(ops, step), batch, ops)

    def initialize(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        embedded = at_anchors(batches, lambda batch: batch.trace.entering[0])
        return super().initialize(verifier, batches) | {self.masks.weight: float(channel_sizes(embedded).median())}
