"""What the designs that `specdec train` makes have in common: their sizes, their head and their loss."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy

import msgspec
import torch
from torch import Tensor, nn

from specdec.engines.bundle.manifest import Limits, NeuralDrafterInfo, Positive
from specdec.export.drafters.batch import NO_TOKEN, Batch, run_verifier
from specdec.export.drafters.contract import Design
from specdec.export.drafters.head import DraftHead, Evaluation
from specdec.export.graphs.builder import Graph, Value
from specdec.export.model import eager
from specdec.export.model.transformer import Norm, Stack, Transformer

_CALIBRATED_LENGTH = 3


class DrafterConfig(msgspec.Struct, frozen=True):
    design: str
    extras: Positive  # tokens of the source that can be drafted besides the shortlist
    block: Positive = 8  # the longest draft
    layers: Positive = 2
    hidden: Positive = 1024  # the widest that a feed-forward layer may be
    link_rank: int = 256


class TrainedDesign(Design):
    """The verifier's embeddings and head are shared and frozen. All else is the drafter's own."""

    has_link = False

    def __init__(self, verifier: Transformer, config: DrafterConfig, shortlist: Tensor, filler: int) -> None:
        super().__init__()
        self.config = config
        self.head = DraftHead(verifier, shortlist, config.extras, config.link_rank if self.has_link else 0, filler)
        self.add_layers(verifier)
        frozen = {*verifier.parameters(), self.head.common.weight, self.head.verifier_bias}
        for parameter in self.parameters():
            parameter.requires_grad_(parameter not in frozen)

    @abstractmethod
    def add_layers(self, verifier: Transformer) -> None:
        """Make the design's own modules."""

    @abstractmethod
    def states(self, batch: Batch, length: int, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        """[batch, anchors * length, width]: what the head reads, for `length` draft positions at every anchor."""

    def initialize(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        """Set the first weights from real text. Returns the natural size of those whose values do not show it."""
        head = self.head
        assert head.common.bias is not None
        sizes: dict[Tensor, float] = {head.extra_bias: 1.0, head.common.bias: 1.0}
        if head.link is not None:
            final = at_anchors(batches, lambda batch: batch.trace.final)
            head.link.mean.copy_(head.common.weight.mean(dim=0))
            head.link.deviation.copy_(head.common.weight.std(dim=0, correction=0).clamp(min=1e-6))
            head.link.context.weight.div_(channel_sizes(final).mean())
            assert head.link.context.bias is not None
            sizes[head.link.context.bias] = 0.3
            sizes[head.link.following] = 10 * float(channel_sizes(head.link.following).mean())
        return sizes

    def evaluate(self, batch: Batch, weights: Tensor) -> Evaluation:
        """Draft at every anchor. `weights` says how much each draft position counts, and so how many there are."""
        return self.head.evaluate(self.states(batch, len(weights)), batch, weights)

    def loss(self, batch: Batch, weights: Tensor, progress: float) -> Tensor:
        """`progress` runs from 0 to 1 over the training."""
        return self.evaluate(batch, weights).loss

    def describe(self, limits: Limits) -> NeuralDrafterInfo:
        longest = min(self.config.block, limits.draft_length)
        return NeuralDrafterInfo(self.convention, longest, tuple(self.head.shortlist.tolist()), self.config.extras)

    def run_sample(
        self, verifier: Transformer, source: Sequence[int], history: Sequence[int], ops: eager.TorchOps
    ) -> None:
        batch = run_verifier(verifier, [(source, history[1:])], history[0])
        states = self.states(batch, min(_CALIBRATED_LENGTH, self.config.block), ops)
        ops.linear(self.head.common, states)
        if self.head.link is not None:
            ops.linear(self.head.link.context, states)

    @torch.no_grad()
    def margins(
        self, verifier: Transformer, source: Sequence[int], history: Sequence[int], draft: Sequence[int]
    ) -> list[float]:
        # With one more token, the last anchor is the end of `history`. No anchor reads the token that follows it.
        batch = run_verifier(verifier, [(source, [*history[1:], draft[0]])], history[0])
        states = self.states(batch, len(draft))[:, -len(draft) :]
        return self.head.margins(states, batch, history[-1], draft)


def at_anchors(batches: Sequence[Batch], pick: Callable[[Batch], Tensor]) -> Tensor:
    """[anchors, width]: what `pick` gives for every anchor of the batches, without their padding."""
    return torch.cat([pick(batch)[batch.targets != NO_TOKEN] for batch in batches]).float()


def channel_sizes(rows: Tensor) -> Tensor:
    """The root mean square of each."""
    return rows.float().square().mean(dim=0).sqrt().clamp(min=1e-12)


def copy_layers(stack: Stack, indices: Sequence[int]) -> Stack:
    """Some of a stack's layers, with its norms, sharing its embeddings."""
    replacements = {id(stack.tokens): stack.tokens, id(stack.layers): nn.ModuleList()}
    copied = deepcopy(stack, replacements)
    copied.layers.extend(deepcopy([stack.layers[index] for index in indices]))
    return copied


def input_norm(width: int) -> Norm:
    """Brings a verifier's state, whose channels differ in size by orders of magnitude, to unit scale."""
    return Norm(torch.ones(width), None, 1e-12)


def fit_input_norm(norm: Norm, rows: Tensor) -> Tensor:
    """Set its weight so that every channel of `rows` comes out at unit scale, and return them so."""
    norm.weight.fill_(1.0)
    norm.weight.div_(channel_sizes(eager.TORCH.norm(norm, rows)))
    return eager.TORCH.norm(norm, rows)


def verifier_state(g: Graph, name: str, limits: Limits, width: int) -> Value:
    """[batch, 1, width]: from the input `name`, the verifier's state that produced each row's last token."""
    return g.op("Gather", g.input(name, limits.state_rows, width), g.input("state_rows"))
