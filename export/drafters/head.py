"""The output layer of a trained drafter: the verifier's head, cut down to a shortlist of tokens so that it is fast."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from specdec.export.drafters.batch import NO_TOKEN, Batch, ahead
from specdec.export.graphs.targets.contract import GraphWriter
from specdec.export.model import eager
from specdec.export.model.repeatable import exact_linear
from specdec.export.model.transformer import Linear, T, Table, Transformer

_CANDIDATES = 12  # at each position, for the link to choose among
_MAX_LINK_SCORE = 30.0  # a graph takes the score's exponential, which must not overflow
_SOFT_TOKENS = 8  # how many of the verifier's likeliest tokens the training target has
_SOFT_SHARE = 0.8  # the weight of their distribution in the target. The verifier's own choice gets the rest
_GROUP_COLUMNS = 16


class Evaluation(NamedTuple):
    """The result of drafting at every anchor. Both tensors are [batch, anchors, length]."""

    losses: Tensor
    right: Tensor  # whether a position's token is right, assuming that the tokens before it are


class Link(nn.Module):
    """Rescores a position's candidates given the token drafted before it, which one parallel pass cannot see."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.context = Linear(torch.randn(rank, width) / width**0.5, torch.zeros(rank))
        self.previous = nn.Parameter(torch.randn(rank, width) / width**0.5)
        self.following = nn.Parameter(0.1 * torch.randn(rank, width) / (width * rank) ** 0.5)
        self.register_buffer("mean", torch.zeros(width))  # of the head's rows, by channel
        self.register_buffer("deviation", torch.ones(width))
        self._tables: tuple[Table, Table] | None = None

    def standardized(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.deviation

    def tables(self, rows: Tensor) -> tuple[Table, Table]:
        """Project every token as a previous token and as a following token, so that a graph only looks them up."""
        if self._tables is None:
            rows = self.standardized(rows)
            self._tables = Table(exact_linear(rows, self.previous)), Table(exact_linear(rows, self.following))
        return self._tables

    def forward(self, context: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """Score `candidates` [..., count, width] after `previous` [..., width], all rows of the verifier's head."""
        dtype = context.dtype
        hidden = functional.relu(context + self.standardized(previous).to(dtype) @ self.previous.to(dtype).T)
        wanted = hidden @ self.following.to(dtype) / self.deviation
        scores = (wanted.to(dtype)[..., None, :] @ candidates.mT).squeeze(-2)
        return scores - (wanted @ self.mean)[..., None]


class DraftHead(nn.Module):
    """Scores the `shortlist` of common output tokens, and up to `extras` others from each request's own source."""

    shortlist: Tensor

    def __init__(self, verifier: Transformer, shortlist: Tensor, extras: int, link_rank: int, filler: int) -> None:
        super().__init__()
        self.register_buffer("shortlist", shortlist)
        self.extras = extras
        self.filler = filler  # the token that pads the extra ids of a source which has too few
        self.vocabulary = Table(verifier.head.weight)
        bias = verifier.head.bias
        self.verifier_bias = nn.Parameter(torch.zeros(verifier.vocab_size) if bias is None else bias.data, False)
        self.common = Linear(verifier.head.weight[shortlist], self.verifier_bias[shortlist])
        self.extra_bias = nn.Parameter(torch.zeros(1))
        self.link = Link(verifier.width, link_rank) if link_rank else None
        self.candidate_count = min(_CANDIDATES, len(shortlist) + extras) if link_rank else 1

    def extra_ids(self, batch: Batch) -> Tensor:
        """Find each source's first distinct tokens that are not in the shortlist, as the runtime does."""
        ids = batch.source_ids
        places = torch.arange(ids.shape[1], device=ids.device)
        vocab_size = len(self.vocabulary.weight)
        # The last entry stands for the tokens that are only in the source vocabulary. They cannot be drafted.
        is_extra = ids.new_ones(vocab_size + 1, dtype=torch.bool).index_fill_(0, self.shortlist, False)
        is_extra[vocab_size:].fill_(False)
        is_repeated = (ids[..., None] == ids[:, None]).tril(-1).any(dim=-1)
        wanted = is_extra[ids.clamp(max=vocab_size)] & ~is_repeated & (places < batch.source_lengths[:, None])
        # Unwanted tokens all go to one spare column. Selecting row by row would make the host wait for the GPU.
        columns = torch.where(wanted, wanted.cumsum(dim=1) - 1, self.extras).clamp(max=self.extras)
        return ids.new_full((len(ids), self.extras + 1), self.filler).scatter(1, columns, ids)[:, :-1]

    def logits(self, states: Tensor, extra_ids: Tensor, ops: eager.TorchOps = eager.TORCH) -> Tensor:
        """[batch, positions, width] -> [batch, positions, shortlist + extras]"""
        extra = states.float() @ self.vocabulary.weight[extra_ids].mT + self.extra_bias
        return torch.cat([ops.linear(self.common, states), extra.to(states.dtype)], dim=-1)

    def write(self, writer: GraphWriter[T], states: T) -> None:
        """End a drafter's graph: compute `logits`, take the best few, and rescore them with the link."""
        ops = writer.ops
        logits = ops.linear(self.common, states)
        extra_rows = ops.lookup(self.vocabulary, writer.input("extra_ids", self.extras))
        logits = writer.append_extras(logits, states, extra_rows, self.extras, self.extra_bias)
        writer.write_candidates(logits, self.candidate_count, self.shortlist, self.extras)
        if self.link is not None:
            previous, following = self.link.tables(self.vocabulary.weight)
            context = ops.linear(self.link.context, states)
            writer.write_link(context, previous, following, self.candidate_count, _MAX_LINK_SCORE)

    def evaluate(self, states: Tensor, batch: Batch, ops: eager.TorchOps) -> Evaluation:
        """Compare the drafts with the verifier's output. `states` is [batch, anchors * length, width]."""
        length = states.shape[1] // batch.last.shape[1]
        extra_ids = self.extra_ids(batch)
        tokens = self._tokens_by_column(extra_ids)
        targets = ahead(batch.targets, length, NO_TOKEN)
        log_chances = self.logits(states, extra_ids, ops).log_softmax(dim=-1)
        taught, shares = (ahead(x, length).flatten(1, 2) for x in self._wanted_distribution(batch, extra_ids, ops))
        losses = -(shares * log_chances.gather(2, taught)).sum(dim=-1)

        top, columns = _top(log_chances.detach(), self.candidate_count)
        candidates = _tokens_in(columns, tokens)
        hits = candidates == targets.flatten(1)[..., None]
        if self.link is not None:  # the link learns to pick the right candidate, or to say that none is right
            table = ops.cast(self.vocabulary.weight)
            previous = functional.embedding(ahead(batch.last, length).flatten(1), table)
            no_candidate = (1 - top.exp().sum(dim=-1, keepdim=True)).clamp(min=1e-3).log()
            context = ops.linear(self.link.context, states)
            top = top + self.link(context, previous, functional.embedding(candidates, table))
            answer = torch.where(hits.any(dim=-1), hits.int().argmax(dim=-1), hits.shape[-1])
            choices = torch.cat([top, no_candidate], dim=-1).log_softmax(dim=-1)
            losses = losses - choices.gather(2, answer[..., None]).squeeze(-1)
        right = hits.gather(2, top.argmax(dim=-1, keepdim=True))
        return Evaluation(losses.view_as(targets), right.view_as(targets))

    def margins(self, states: Tensor, batch: Batch, last_token: int, draft: Sequence[int]) -> list[float]:
        """Measure how far each drafted token is below this head's choice. `states` is [1, len(draft), width]."""
        table = self.vocabulary.weight
        extra_ids = self.extra_ids(batch)
        tokens = self._tokens_by_column(extra_ids)[0]
        logits = self.logits(states, extra_ids)[0]
        scores = logits
        if self.link is not None:
            context = eager.TORCH.linear(self.link.context, states[0])
            linked = self.link(context, table[[last_token, *draft[:-1]]], table[tokens][None])
            scores = logits + linked.clamp(max=_MAX_LINK_SCORE)
        best = scores.gather(1, logits.topk(self.candidate_count).indices).amax(dim=1)
        drafted = scores.masked_fill(tokens != torch.tensor(draft)[:, None], -math.inf).amax(dim=1)
        unit = eager.spread(logits)
        return [gap / unit for gap in (best - drafted).tolist()]

    def _tokens_by_column(self, extra_ids: Tensor) -> Tensor:
        """[batch, shortlist + extras]"""
        return torch.cat([self.shortlist.expand(len(extra_ids), -1), extra_ids], dim=1)

    @torch.no_grad()
    def _wanted_distribution(self, batch: Batch, extra_ids: Tensor, ops: eager.TorchOps) -> tuple[Tensor, Tensor]:
        """Mix the verifier's distribution with its choice. Return columns and their weights: [batch, anchors, few]."""
        final = batch.trace.final
        tokens = self._tokens_by_column(extra_ids)
        listed = final @ ops.cast(self.common.weight).T
        extra = final.float() @ self.vocabulary.weight[extra_ids].mT
        logits = torch.cat([listed, extra], dim=-1) + self.verifier_bias[tokens][:, None]
        top, columns = _top(logits, min(_SOFT_TOKENS, logits.shape[-1]))
        has_column, chosen = (tokens[:, None] == batch.targets[..., None]).max(dim=-1, keepdim=True)
        # Where a generation rule overrode the verifier's best token, the distribution would mislead.
        overridden = _tokens_in(columns[..., :1], tokens) != batch.targets[..., None]
        hard = has_column * torch.where(overridden, 1.0, 1 - _SOFT_SHARE)
        return torch.cat([columns, chosen], dim=-1), torch.cat([(1 - hard) * top.softmax(dim=-1), hard], dim=-1)


def _tokens_in(columns: Tensor, tokens: Tensor) -> Tensor:
    return tokens.gather(1, columns.flatten(1)).view_as(columns)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Do `topk` several times faster, by searching only the groups of columns with the highest maxima."""
    groups = math.ceil(scores.shape[-1] / _GROUP_COLUMNS)
    if missing := groups * _GROUP_COLUMNS - scores.shape[-1]:
        scores = functional.pad(scores, (0, missing), value=-math.inf)
    maxima = scores.unflatten(-1, (_GROUP_COLUMNS, groups)).amax(dim=-2)
    best_groups = maxima.topk(min(count, groups), sorted=False).indices
    columns = (best_groups[..., None] + groups * torch.arange(_GROUP_COLUMNS, device=scores.device)).flatten(-2)
    top, places = scores.gather(-1, columns).topk(count)
    return top.float(), columns.gather(-1, places)
