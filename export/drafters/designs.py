"""The three drafter designs. Each turns a batch into states for `length` draft positions at every anchor."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Literal, cast

import msgspec
import torch
from torch import Tensor, nn

from specdec.engines.bundle.manifest import Positive
from specdec.export.drafters.batch import NO_TOKEN, Batch, ahead, attend_blocks, delayed
from specdec.export.drafters.head import DraftHead
from specdec.export.model import eager
from specdec.export.model.transformer import Attention, FeedForward, Linear, Norm, Stack, T, Table, Transformer
from specdec.export.model.transformer import Ops as AnyOps

Design = Literal["attached", "independent", "heads"]


class DrafterConfig(msgspec.Struct, frozen=True):
    design: Design
    extras: Positive  # tokens of the source that can be drafted besides the shortlist
    block: Positive = 8  # the longest draft
    layers: Positive = 2
    hidden: Positive = 1024  # the widest that a feed-forward layer may be
    link_rank: int = 256


class Drafter(nn.Module):
    """The verifier's embeddings and head are shared and frozen. All else is the drafter's own."""

    head: DraftHead

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config

    def states(self, batch: Batch, length: int, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        """[batch, anchors * length, width]"""
        raise NotImplementedError

    def start_from(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        """Set the first weights from real text. Returns the natural size of those whose values do not show it."""
        head, final = self.head, _rms(torch.cat([_real(batch.trace.final, batch) for batch in batches]))
        sizes: dict[Tensor, float] = {head.extra_bias: 1.0}
        assert head.common.bias is not None
        sizes[head.common.bias] = 1.0
        if head.link is not None:
            head.link.mean.copy_(head.common.weight.mean(dim=0))
            head.link.deviation.copy_(head.common.weight.std(dim=0, correction=0).clamp(min=1e-6))
            head.link.context.weight.div_(final.mean())
            assert head.link.context.bias is not None
            sizes |= {head.link.context.bias: 0.3, head.link.following: 10 * float(_rms(head.link.following).mean())}
        return sizes

    def _train_all_but(self, verifier: Transformer) -> None:
        frozen = {*verifier.parameters(), self.head.common.weight, self.head.verifier_bias}
        for parameter in self.parameters():
            parameter.requires_grad_(parameter not in frozen)


def _rms(rows: Tensor) -> Tensor:
    """By channel."""
    return rows.float().square().mean(dim=0).sqrt().clamp(min=1e-12)


def _real(x: Tensor, batch: Batch) -> Tensor:
    return x[batch.targets != NO_TOKEN]


def _copied(stack: Stack, indices: Sequence[int]) -> Stack:
    """Some of a stack's layers, with its norms, sharing its embeddings."""
    whole = deepcopy(stack, {id(stack.tokens): stack.tokens, id(stack.layers): nn.ModuleList()})
    whole.layers.extend(deepcopy([stack.layers[index] for index in indices]))
    return whole


def _gauge(width: int) -> Norm:
    """Brings a verifier's state, whose channels differ in size by orders of magnitude, to unit scale."""
    return Norm(torch.ones(width), None, 1e-12)


def _set_gauge(gauge: Norm, rows: Tensor) -> Tensor:
    gauge.weight.fill_(1.0).div_(_rms(eager.TORCH.norm(gauge, rows.float())))
    return eager.TORCH.norm(gauge, rows.float())


class Attached(Drafter):
    """Mask positions in copies of the verifier's last layers, which read those layers' own caches."""

    def __init__(self, verifier: Transformer, config: DrafterConfig, head: DraftHead) -> None:
        super().__init__(config)
        depth, width = len(verifier.decoder.layers), verifier.head.weight.shape[1]
        self.first_layer = max(depth - config.layers, 0)
        self.head = head
        self.decoder = _copied(verifier.decoder, range(self.first_layer, depth))
        self.decoder.positions = self.decoder.first_norm = None  # the verifier's states carry the position
        for layer in self.decoder:
            assert layer.cross is not None
            layer.cross.project_source = None
            _keep_neurons(
                layer.feed_forward, layer.feed_forward, torch.arange(len(layer.feed_forward.up.weight))[: config.hidden]
            )
        self.gauges = nn.ModuleList(_gauge(width) for _ in range(3))
        self.mixes = nn.ModuleList(Linear(torch.zeros(width, width)) for _ in range(3))
        self.masks = Table(torch.zeros(config.block, width))
        self._train_all_but(verifier)

    def begin(self, ops: AnyOps[T], final: T, middle: T, last: T) -> T:
        """What all of an anchor's masks start from: the verifier's latest states, and the token that they chose."""
        inputs = final, middle, ops.lookup(self.decoder.tokens, last)
        pairs = cast(Sequence[tuple[Linear, Norm]], list(zip(self.mixes, self.gauges, strict=True)))
        a, b, c = (ops.linear(mix, ops.norm(gauge, x)) for (mix, gauge), x in zip(pairs, inputs, strict=True))
        return ops.add(ops.add(a, b), c)

    def states(self, batch: Batch, length: int, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        trace, first = batch.trace, self.first_layer
        x = self.begin(ops, delayed(trace.final), delayed(trace.entering[first]), batch.last)

        def attend(index: int, attention: Attention, qkv: Tensor) -> Tensor:
            return attend_blocks(attention, qkv, length, trace.own[first + index])

        def attend_source(index: int, attention: Attention, q: Tensor) -> Tensor:
            keys, values = trace.cross[first + index]
            return eager.attend(attention, q, keys, values, batch.source.visible)

        return self.decoder.forward(
            ops, (x[:, :, None] + self.masks.weight[:length]).flatten(1, 2), attend, attend_source
        )

    def start_from(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        """The mix starts as the least-squares guess of the state that will enter the layers, and each layer with
        the feed-forward neurons that matter most."""

        def rows(pick: Callable[[Batch], Tensor]) -> Tensor:
            return torch.cat([_real(pick(batch), batch) for batch in batches]).float()

        first = self.first_layer
        inputs = (
            rows(lambda batch: delayed(batch.trace.final)),
            rows(lambda batch: delayed(batch.trace.entering[first])),
            rows(lambda batch: self.decoder.tokens.weight[batch.last]),
        )
        known = torch.cat([_set_gauge(gauge, x) for gauge, x in zip(self.gauges, inputs, strict=True)], dim=1)  # type: ignore[arg-type]
        wanted = rows(lambda batch: batch.trace.entering[first])
        ridge = 0.1 * len(known) * torch.eye(known.shape[1], device=known.device)
        solved = torch.linalg.solve(known.T @ known + ridge, known.T @ wanted).T
        for mix, part in zip(self.mixes.parameters(), solved.chunk(3, dim=1), strict=True):
            mix.copy_(part)

        originals = list(verifier.decoder)[first:]
        for index, (layer, original) in enumerate(zip(self.decoder, originals, strict=True), first):
            block = original.feed_forward
            leaving = rows(lambda batch, index=index: batch.trace.entering[index + 1])  # type: ignore[misc]
            activity = _rms(block.hidden(eager.TORCH, eager.TORCH.norm(block.norm, leaving)))
            kept = (activity * block.down.weight.norm(dim=0)).topk(len(layer.feed_forward.up.weight)).indices
            _keep_neurons(layer.feed_forward, block, kept)
        size = float(_rms(wanted).median())
        sizes = dict.fromkeys(self.mixes.parameters(), size / known.shape[1] ** 0.5) | {self.masks.weight: size}
        return super().start_from(verifier, batches) | sizes


def _keep_neurons(block: FeedForward, original: FeedForward, kept: Tensor) -> None:
    block.down.weight.data = original.down.weight.data[:, kept].contiguous()
    for ours, theirs in ((block.up, original.up), (block.gate, original.gate)):
        if ours is not None and theirs is not None:
            ours.weight.data = theirs.weight.data[kept]
            if ours.bias is not None and theirs.bias is not None:
                ours.bias.data = theirs.bias.data[kept]


class Independent(Drafter):
    """The paper's Spec-Drafter: a deep encoder of its own, and a shallow decoder over the output and then masks.

    The decoder is causal, so that the output's states can be cached.
    """

    def __init__(self, verifier: Transformer, config: DrafterConfig, head: DraftHead) -> None:
        super().__init__(config)
        depth, width = len(verifier.decoder.layers), verifier.head.weight.shape[1]
        spread = sorted({round(index * (depth - 1) / max(config.layers - 1, 1)) for index in range(config.layers)})
        encoder = _copied(verifier.encoder, range(len(verifier.encoder.layers)))
        self.head = head
        self.model = Transformer(encoder, _copied(verifier.decoder, spread), verifier.head)
        self.masks = Table(torch.zeros(config.block, width))  # row 0 marks a real token
        self.glance: Tensor | None = None  # [batch, anchors, length]: masks that show their true token
        self._train_all_but(verifier)

    def embed(self, ops: AnyOps[T], ids: T, offsets: T, positions: T) -> T:
        return ops.add(self.model.decoder.embed(ops, ids, positions), ops.lookup(self.masks, offsets))

    def states(self, batch: Batch, length: int, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        decoder, device = self.model.decoder, batch.last.device
        source = eager.encode(self.model, batch.source_ids, batch.source_lengths, ops)
        cross = [pair for _, pair in self.model.source_keys_values(ops, source.states)]
        offsets = torch.arange(length, device=device).expand(*batch.last.shape, -1)
        positions = (torch.arange(batch.last.shape[1], device=device)[:, None] + offsets).flatten(1)
        positions = positions.clamp(max=(decoder.max_length or 1 << 30) - 1)
        offsets = offsets if self.glance is None else offsets * ~self.glance
        ids = torch.where(offsets == 0, ahead(batch.last, length), self.head.filler)

        def attend_source(index: int, attention: Attention, q: Tensor) -> Tensor:
            return eager.attend(attention, q, cross[index][0], cross[index][1], source.visible)

        x = self.embed(ops, ids.flatten(1), offsets.flatten(1), positions)
        return decoder.forward(
            ops, x, lambda _, attention, qkv: attend_blocks(attention, qkv, length, None), attend_source
        )

    def start_from(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        size = float(_rms(torch.cat([_real(batch.trace.entering[0], batch) for batch in batches])).median())
        return super().start_from(verifier, batches) | {self.masks.weight: size}


class Heads(Drafter):
    """Blockwise Decoding (Stern et al. 2018): a feed-forward head for each position, on the verifier's last state."""

    def __init__(self, verifier: Transformer, config: DrafterConfig, head: DraftHead) -> None:
        super().__init__(config)
        width, hidden = verifier.head.weight.shape[1], config.hidden
        self.head = head
        self.gauge = _gauge(width)
        self.up = Linear(torch.randn(hidden, width) / width**0.5, torch.zeros(hidden))
        self.down = Linear(torch.zeros(config.block * width, hidden), torch.zeros(config.block * width))
        self._train_all_but(verifier)

    def changes(self, ops: AnyOps[T], final: T) -> T:
        """What each position adds to the state, side by side."""
        return ops.linear(self.down, ops.activate("relu", ops.linear(self.up, ops.norm(self.gauge, final))))

    def states(self, batch: Batch, length: int, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        final = delayed(batch.trace.final)
        changes: Tensor = self.changes(ops, final).unflatten(-1, (self.config.block, -1))
        return (final[:, :, None] + changes[:, :, :length]).flatten(1, 2)

    def start_from(self, verifier: Transformer, batches: Sequence[Batch]) -> dict[Tensor, float]:
        final = torch.cat([_real(batch.trace.final, batch) for batch in batches])
        _set_gauge(self.gauge, final)
        size = float(_rms(final).median())
        assert self.up.bias is not None and self.down.bias is not None
        sizes = {self.up.bias: 0.3, self.down.bias: size, self.down.weight: size / self.config.hidden**0.5}
        return super().start_from(verifier, batches) | sizes


def make_drafter(verifier: Transformer, config: DrafterConfig, shortlist: Tensor, filler: int) -> Drafter:
    head = DraftHead(verifier, shortlist, config.extras, config.link_rank if config.design == "attached" else 0, filler)
    return {"attached": Attached, "independent": Independent, "heads": Heads}[config.design](verifier, config, head)
