"""The heads design: a feed-forward head for each draft position, on the verifier's final state.

This is Blockwise Decoding (Stern et al. 2018).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.export.drafters.batch import Batch
from specdec.export.drafters.trained import TrainedDesign, at_anchors, channel_sizes, fit_input_norm, input_norm
from specdec.export.model.step import DraftStep
from specdec.export.model.transformer import Linear, Ops, T, Transformer


class HeadsDesign(TrainedDesign):
    """Predicts each draft position's hidden state as the verifier's last state plus a learned change."""

    convention = "heads"  # names the inputs that its graph takes; see engines/bundle/signatures.py
    states_layer = 0  # any layer would do, since this design reads only the final states

    def add_layers(self, verifier: Transformer) -> None:
        width = verifier.width
        hidden = self.config.hidden
        self.input_norm = input_norm(width)
        self.up = Linear(torch.randn(hidden, width) / width**0.5, torch.zeros(hidden))
        self.down = Linear(torch.zeros(self.config.block * width, hidden), torch.zeros(self.config.block * width))

    def forward(self, ops: Ops[T], step: DraftStep[T]) -> T:
        final = step.verifier_state(self.width)
        hidden = ops.activate("relu", ops.linear(self.up, ops.norm(self.input_norm, final)))
        # `down` gives one change for each draft position, side by side. `block` is the longest draft.
        changes = step.spread_parts(ops.linear(self.down, hidden), self.config.block, self.width)
        return ops.add(step.spread(final), changes)

    def initialize(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        final = at_anchors(batches, lambda batch: batch.trace.final)
        fit_input_norm(self.input_norm, final)
        size = float(channel_sizes(final).median())
        assert self.up.bias is not None and self.down.bias is not None
        # These start at zero, so tell the optimizer the size that they should reach.
        sizes = {self.up.bias: 0.3, self.down.bias: size, self.down.weight: size / self.config.hidden**0.5}
        return super().initialize(verifier, batches) | sizes
