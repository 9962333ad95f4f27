"""Blockwise Decoding (Stern et al. 2018): a feed-forward head for each position, on the verifier's last state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.engines.bundle.manifest import Limits
from specdec.export.drafters.batch import Batch, delayed
from specdec.export.drafters.native_outputs import emit_head
from specdec.export.drafters.outputs import write_head
from specdec.export.drafters.trained import (
    TrainedDesign,
    at_anchors,
    channel_sizes,
    fit_input_norm,
    input_norm,
    verifier_state,
)
from specdec.export.graphs.native import programs
from specdec.export.graphs.native.ops import NativeOps
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import GraphTarget
from specdec.export.model import eager
from specdec.export.model.transformer import Linear, Ops, T, Transformer


class HeadsDesign(TrainedDesign):
    convention = "heads"
    states_layer = 0  # any would do: it reads only the final states

    def add_layers(self, verifier: Transformer) -> None:
        width = verifier.width
        hidden = self.config.hidden
        self.input_norm = input_norm(width)
        self.up = Linear(torch.randn(hidden, width) / width**0.5, torch.zeros(hidden))
        self.down = Linear(torch.zeros(self.config.block * width, hidden), torch.zeros(self.config.block * width))

    def _changes(self, ops: Ops[T], final: T) -> T:
        """What each position adds to the state, side by side."""
        hidden = ops.activate("relu", ops.linear(self.up, ops.norm(self.input_norm, final)))
        return ops.linear(self.down, hidden)

    def states(self, batch: Batch, length: int, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        final = delayed(batch.trace.final)
        changes: Tensor = self._changes(ops, final).unflatten(-1, (self.config.block, -1))
        return (final[:, :, None] + changes[:, :, :length]).flatten(1, 2)

    def write_graph(self, target: GraphTarget, ops: OnnxOps, limits: Limits) -> None:
        g = ops.graph
        width = self.up.weight.shape[1]
        final = verifier_state(g, "states.final", limits, width)
        changes = g.reshape(self._changes(ops, final), 0, self.config.block, width)
        ops.new_rows()
        wanted = g.op("GatherElements", changes, g.repeat(g.input("offsets"), width), axis=1)
        write_head(ops, self.head, ops.add(final, wanted))

    def write_program(self, ops: NativeOps, limits: Limits) -> None:
        ops.rows(tokens="offsets")
        final = programs.verifier_state(ops, "states.final", limits, self.up.weight.shape[1])
        wanted = programs.spread(ops, self._changes(ops, final), parts=self.config.block)
        emit_head(ops, self.head, ops.add(programs.spread(ops, final), wanted))

    def initialize(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        final = at_anchors(batches, lambda batch: batch.trace.final)
        fit_input_norm(self.input_norm, final)
        size = float(channel_sizes(final).median())
        assert self.up.bias is not None and self.down.bias is not None
        sizes = {self.up.bias: 0.3, self.down.bias: size, self.down.weight: size / self.config.hidden**0.5}
        return super().initialize(verifier, batches) | sizes
