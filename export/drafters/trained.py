"""What the designs that `specdec train` makes have in common: their sizes, their head and their loss."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from specdec.engines.bundle.manifest import Limits, NeuralDrafterInfo, Positive, TrainingScore
from specdec.engines.verifier.slots import Inputs
from specdec.export.drafters.batch import NO_TOKEN, Batch, TorchStep, ahead, run_on_one
from specdec.export.drafters.contract import Design
from specdec.export.drafters.head import DraftHead, Evaluation
from specdec.export.graphs.targets.contract import GraphWriter
from specdec.export.model import eager
from specdec.export.model.transformer import Norm, Stack, T, Transformer

_CALIBRATION_LENGTH = 3  # of the drafts that calibration runs
_STATES_WEIGHT = 8.0  # of the loss on the states, relative to the loss on the tokens
_WEIGHT_AFTER_MISS = 0.1  # each wrong token multiplies the weight of the later draft positions by this


class DrafterConfig(msgspec.Struct, frozen=True):
    design: str
    extras: Positive  # how many source tokens can be drafted besides the shortlist
    block: Positive = 8  # the longest draft
    layers: Positive = 2
    hidden: Positive = 1024  # the widest that a feed-forward layer may be
    link_rank: int = 256


class TrainedDesign(Design):
    """A drafter that shares the verifier's frozen embeddings and head. A subclass needs `add_layers` and `forward`."""

    has_link = False
    score: TrainingScore | None = None  # if it was read from a file

    def __init__(self, verifier: Transformer, config: DrafterConfig, shortlist: Tensor, filler: int) -> None:
        super().__init__()
        self.config = config
        self.width = verifier.width
        self.head = DraftHead(verifier, shortlist, config.extras, config.link_rank if self.has_link else 0, filler)
        self.add_layers(verifier)
        frozen = {*verifier.parameters(), self.head.common.weight, self.head.verifier_bias}
        for parameter in self.parameters():
            parameter.requires_grad_(parameter not in frozen)

    @classmethod
    def default_config(cls, design: str, verifier: Transformer, extras: int) -> DrafterConfig:
        return DrafterConfig(design, extras)

    @abstractmethod
    def add_layers(self, verifier: Transformer) -> None:
        """Make the design's own modules."""

    def start_step(self, batch: Batch, length: int, ops: eager.TorchOps) -> TorchStep:
        """Make the inputs for `length` draft positions at every anchor, and run the design's encoder if it has one."""
        inputs = {"source_ids": batch.source_ids, "source_lengths": batch.source_lengths, "last_ids": batch.last}
        inputs |= self.masked_inputs(batch, torch.arange(length, device=batch.last.device))
        step = TorchStep(ops, inputs, length, batch)
        self.encode(ops, step)
        return step

    def masked_inputs(self, batch: Batch, offsets: Tensor) -> dict[str, Tensor]:
        """Make "ids" and "offsets". A position with offset 0 holds its true token, and any other is a mask."""
        ids = torch.where(offsets == 0, ahead(batch.last, offsets.shape[-1]), self.head.filler)
        return {"ids": ids, "offsets": offsets}

    def states(self, batch: Batch, length: int, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        """Run `forward` in torch for `length` draft positions at every anchor: [batch, anchors * length, width]."""
        return self.forward(ops, self.start_step(batch, length, ops)).flatten(1, -2)

    def write_head(self, writer: GraphWriter[T], states: T) -> None:
        self.head.write(writer, states)

    def initialize(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        """Fit the initial weights to real text.

        The optimizer scales its steps by each weight's size. Return the sizes that the initial values do not show.
        """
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

    def adopt(self, other: "TrainedDesign") -> None:
        """Copy the weights of a drafter of the same design and sizes. The shortlists may differ."""
        assert self.head.common.bias is not None and other.head.common.bias is not None
        theirs = other.own_tensors()
        for name, tensor in self.own_tensors().items():
            if name not in ("head.shortlist", "head.common.bias"):
                tensor.copy_(theirs[name])
        biases = self.head.verifier_bias.cpu().clone()
        biases[other.head.shortlist] = other.head.common.bias
        self.head.common.bias.copy_(biases[self.head.shortlist.cpu()])

    def own_tensors(self) -> dict[str, Tensor]:
        """Get the tensors that the drafter does not share with the verifier."""
        trained = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        return trained | dict(self.named_buffers())

    def trim(self, batch: Batch) -> None:
        """Free the parts of the verifier's pass that this design does not read, so that more batches fit in memory."""
        batch.trace = eager.Trace(batch.trace.final, [], [], [])

    def evaluate(self, batch: Batch, length: int, ops: eager.TorchOps = eager.TORCH) -> Evaluation:
        """Draft `length` positions at every anchor."""
        return self.head.evaluate(self.states(batch, length, ops), batch, ops)

    def loss(self, batch: Batch, length: int, progress: float, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        """Compute the training loss. `progress` goes from 0 to 1 during training."""
        return self.loss_of(self.states(batch, length, ops), batch, ops)

    def loss_of(self, states: Tensor, batch: Batch, ops: eager.TorchOps) -> Tensor:
        """Sum the losses on the tokens and on the verifier's states, which teach far more (EAGLE, Li et al. 2024)."""
        losses, right = self.head.evaluate(states, batch, ops)
        length = right.shape[-1]
        final = batch.trace.final
        is_anchor = batch.targets != NO_TOKEN
        sizes = channel_sizes((final * is_anchor[..., None]).flatten(0, 1)) / is_anchor.float().mean().sqrt()
        unit = (1 / sizes).to(final.dtype)
        wanted = ahead(final * unit, length)
        misses = functional.smooth_l1_loss((states * unit).view(wanted.shape), wanted, reduction="none")
        losses = losses + _STATES_WEIGHT * misses.mean(dim=-1)

        # A drafted token can be accepted only if all tokens before it are right.
        reached = torch.where(right, 1.0, _WEIGHT_AFTER_MISS)[..., :-1].cumprod(dim=-1)
        weights = functional.pad(reached, (1, 0), value=1.0) * (ahead(batch.targets, length, NO_TOKEN) != NO_TOKEN)
        return (losses * weights).sum() / weights.sum()

    def describe(self, limits: Limits) -> NeuralDrafterInfo:
        longest = min(self.config.block, limits.draft_length)
        shortlist = tuple(self.head.shortlist.tolist())
        return NeuralDrafterInfo(self.convention, longest, shortlist, self.config.extras, score=self.score)

    def run_sample(self, verifier: Transformer, source: Inputs, history: Sequence[int], ops: eager.TorchOps) -> None:
        batch = run_on_one(verifier, source, history, eager.FLOAT64)  # as precise as `ops`, and not measured again
        states = self.states(batch, min(_CALIBRATION_LENGTH, self.config.block), ops)
        ops.linear(self.head.common, states)
        if self.head.link is not None:
            ops.linear(self.head.link.context, states)

    @torch.no_grad()
    def margins(
        self, verifier: Transformer, source: Inputs, history: Sequence[int], draft: Sequence[int]
    ) -> list[float]:
        # With one more token, the last anchor is the end of `history`. No anchor reads the token that follows it.
        batch = run_on_one(verifier, source, [*history, draft[0]])
        states = self.states(batch, len(draft))[:, -len(draft) :]
        return self.head.margins(states, batch, history[-1], draft)


def at_anchors(batches: Sequence[Batch], pick: Callable[[Batch], Tensor]) -> Tensor:
    """Collect what `pick` gives at every anchor of the batches, without the padding: [anchors, width]."""
    return torch.cat([pick(batch)[batch.targets != NO_TOKEN] for batch in batches]).float()


def channel_sizes(rows: Tensor) -> Tensor:
    """Compute the root mean square of each channel."""
    return rows.float().square().mean(dim=0).sqrt().clamp(min=1e-12)


def copy_layers(stack: Stack, indices: Sequence[int]) -> Stack:
    """Copy a stack with only some of its layers, in float32. The copy shares the token embeddings."""
    replacements = {id(stack.tokens): stack.tokens, id(stack.layers): nn.ModuleList()}
    copied = deepcopy(stack, replacements)
    copied.layers.extend(deepcopy([stack.layers[index] for index in indices]))
    return copied.float()


def input_norm(width: int) -> Norm:
    """Make a norm for a verifier's state, whose channels differ in size by orders of magnitude."""
    return Norm(torch.ones(width), None, 1e-12)


def fit_input_norm(norm: Norm, rows: Tensor) -> Tensor:
    """Set the norm's weight so that every channel of `rows` comes out at unit scale. Return the normalized rows."""
    norm.weight.fill_(1.0)
    norm.weight.div_(channel_sizes(eager.TORCH.norm(norm, rows)))
    return eager.TORCH.norm(norm, rows)
