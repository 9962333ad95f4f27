"""The attached design: masks run through copies of the verifier's last layers, which read the verifier's KV caches."""

from collections.abc import Sequence
from functools import reduce
from typing import cast

import torch
from torch import Tensor, nn

from specdec.export.drafters.batch import Batch, previous_states
from specdec.export.drafters.trained import (
    DrafterConfig,
    TrainedDesign,
    at_anchors,
    channel_sizes,
    copy_layers,
    fit_input_norm,
    input_norm,
)
from specdec.export.graphs.calibration import Overflows
from specdec.export.model import eager
from specdec.export.model.step import DraftStep
from specdec.export.model.transformer import FeedForward, Linear, Norm, Ops, T, Table, Transformer

_INPUTS = 3  # the verifier's final state, its middle state, and the embedding of the token that it chose
_RIDGE = 0.1


class AttachedDesign(TrainedDesign):
    convention = "attached"
    has_link = True
    states_layer: int  # the first of the verifier's layers that it copies

    @classmethod
    def default_config(cls, design: str, verifier: Transformer, extras: int) -> DrafterConfig:
        """At equal latency, more layers gain more than wider ones, because each layer reads another KV cache."""
        return DrafterConfig(design, extras, layers=3, hidden=512)

    def add_layers(self, verifier: Transformer) -> None:
        depth = len(verifier.decoder.layers)
        self.states_layer = max(depth - self.config.layers, 0)
        self.decoder = copy_layers(verifier.decoder, range(self.states_layer, depth))
        self.decoder.positions = self.decoder.first_norm = None  # the verifier's states carry the position
        for layer in self.decoder:
            assert layer.cross is not None
            layer.cross.project_source = None  # the verifier has cached its keys and values
            neurons = min(len(layer.feed_forward.up.weight), self.config.hidden)
            _keep_neurons(layer.feed_forward, layer.feed_forward, torch.arange(neurons))
        self.input_norms = nn.ModuleList(input_norm(verifier.width) for _ in range(_INPUTS))
        self.mixes = nn.ModuleList(Linear(torch.zeros(verifier.width, verifier.width)) for _ in range(_INPUTS))
        self.masks = Table(torch.zeros(self.config.block, verifier.width))

    def forward(self, ops: Ops[T], step: DraftStep[T]) -> T:
        """Start every mask from a mix of the three inputs, plus an embedding of the mask's offset."""
        inputs = (
            step.verifier_state(self.width),
            step.verifier_state(self.width, self.states_layer),
            ops.lookup(self.decoder.tokens, step.input("last_ids")),
        )
        parts = [
            ops.linear(cast(Linear, mix), ops.norm(cast(Norm, norm), x))
            for x, norm, mix in zip(inputs, self.input_norms, self.mixes, strict=True)
        ]
        x = ops.add(step.spread(reduce(ops.add, parts)), ops.lookup(self.masks, step.input("offsets")))
        return step.decode(self.decoder, x, verifier_layer=self.states_layer)

    def trim(self, batch: Batch) -> None:
        trace = batch.trace
        for layer in range(self.states_layer):
            trace.self_cache[layer] = trace.cross_cache[layer] = ()
        del trace.entering[self.states_layer + 1 :]

    def adjust_overflows(self, overflows: Overflows, verifier: Transformer) -> Overflows:
        """Give each attention the type of the verifier's attention whose KV cache it reads."""
        in_float32 = set(overflows.in_float32)
        for ours, theirs in zip(self.decoder, list(verifier.decoder)[self.states_layer :], strict=True):
            for attention, original in ((ours.attention, theirs.attention), (ours.cross, theirs.cross)):
                assert attention is not None
                if original in in_float32:
                    in_float32.add(attention)
                else:
                    in_float32.discard(attention)
        return Overflows(in_float32, overflows.scaled)

    def initialize(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        entering = _entering(batches, self.states_layer)
        self._fit_mixes(batches, entering)
        self._choose_neurons(verifier, batches)
        size = float(channel_sizes(entering).median())
        sizes: dict[Tensor, float] = dict.fromkeys(self.mixes.parameters(), size / (_INPUTS * verifier.width) ** 0.5)
        sizes[self.masks.weight] = size
        return super().initialize(verifier, batches) | sizes

    def _fit_mixes(self, batches: Sequence[Batch], wanted: Tensor) -> None:
        """Fit the mixes by ridge regression, to predict the state that will really enter the copied layers."""
        inputs = (
            at_anchors(batches, lambda batch: previous_states(batch.trace.final)),
            at_anchors(batches, lambda batch: previous_states(batch.trace.entering[self.states_layer])),
            at_anchors(batches, lambda batch: self.decoder.tokens.weight[batch.last]),
        )
        normed = [fit_input_norm(cast(Norm, norm), x) for norm, x in zip(self.input_norms, inputs, strict=True)]
        known = torch.cat(normed, dim=1)
        ridge = _RIDGE * len(known) * torch.eye(known.shape[1], device=known.device)
        solved = torch.linalg.solve(known.T @ known + ridge, known.T @ wanted).T
        for weight, part in zip(self.mixes.parameters(), solved.chunk(_INPUTS, dim=1), strict=True):
            weight.copy_(part)

    def _choose_neurons(self, verifier: Transformer, batches: Sequence[Batch]) -> None:
        """Prune each feed-forward block to the neurons that add most to the verifier's state."""
        originals = list(verifier.decoder)
        for index, layer in enumerate(self.decoder, self.states_layer):
            original = originals[index].feed_forward
            leaving = _entering(batches, index + 1)
            activity = channel_sizes(original.hidden(eager.TORCH, eager.TORCH.norm(original.norm, leaving)))
            importance = activity * original.down.weight.norm(dim=0)
            _keep_neurons(layer.feed_forward, original, importance.topk(len(layer.feed_forward.up.weight)).indices)


def _entering(batches: Sequence[Batch], layer: int) -> Tensor:
    return at_anchors(batches, lambda batch: batch.trace.entering[layer])


def _keep_neurons(block: FeedForward, original: FeedForward, kept: Tensor) -> None:
    block.down.weight.data = original.down.weight.data[:, kept].contiguous()
    for ours, theirs in ((block.up, original.up), (block.gate, original.gate)):
        if ours is not None and theirs is not None:
            ours.weight.data = theirs.weight.data[kept]
            if ours.bias is not None and theirs.bias is not None:
                ours.bias.data = theirs.bias.data[kept]
