"""The screen of an int8 head: a product quantization that guesses every logit from one bit for each weight.

Token t's logit for the state x is w[t].x + b[t]. Let m and s be the mean and the standard deviation of each channel of
the sample states, and u the mean of all tokens' weights. With z = (x - m) / s, the logit is

    v[t].z + token_means[t] + u.x        where v[t] = (w[t] - u) * s, and token_means[t] = (w[t] - u).m + b[t]

Only the first term is costly. Each four channels of v[t], a *part*, are replaced by the nearest of 16 centroids, and
the result is scaled so that it gives the right logit for a z that points along v[t]. The guess is then off by about
errors[t] * rms(z). engines/backends/native/cpp/operations/coded_head.cpp scores every token whose guess, plus
`deviations` times that error, reaches the best logit.

Centroids and codes are found with whole numbers that float32 holds exactly, so that every CPU finds the same ones.
"""

import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specdec.export.model.repeatable import exact_linear, float64_blocks
from specdec.export.model.transformer import Linear

log = logging.getLogger("specdec")

# As in engines/backends/native/cpp/kernels/kernels.h.
_PART = 4
_CENTROIDS = 16
_BLOCK_TOKENS = 64
_WIDTHS = range(32, 8192 + 1, 32)

_MIN_VOCABULARY = 4096  # a smaller head costs little more than its screen
_MIN_STATES = 16
_LEVELS_PER_DEVIATION = 64  # of the whole numbers
_MAX_LEVEL = 1023
_TRAINING_TOKENS = 2048
_ITERATIONS = 10

# A best token's guess tends to be too low. The margin covers the mean of that shortfall on the samples, and this many
# of its standard deviations. It also exceeds the worst shortfall.
_SHORTFALL_DEVIATIONS = 4.25
_MIN_DEVIATIONS = 5.0
_MAX_SCORED_SHARE = 0.15  # of the vocabulary, on the samples. With more, the screen would save no time


class Screen(NamedTuple):
    """The fields of the instruction `coded_head`."""

    state_means: Tensor  # m
    state_factors: Tensor  # 1 / s
    mean_weights: Tensor  # u
    centroids: Tensor  # [channel, centroid]
    codes: Tensor  # in the kernels' layout
    norms: Tensor  # what each token's centroids are multiplied by
    token_means: Tensor
    errors: Tensor
    trust: float  # the share of a guess's variance that is the logit's own
    deviations: float


@torch.no_grad()
def make_screen(head: Linear, states: Tensor) -> Screen | None:
    """Make a screen from a head and its float64 `states` on the samples. Return None if no safe screen is fast."""
    vocabulary, width = head.weight.shape
    if vocabulary < _MIN_VOCABULARY or width not in _WIDTHS or len(states) < _MIN_STATES:
        return None
    state_means = _rounded(states.mean(dim=0))
    spreads = states.std(dim=0)
    state_factors = _rounded(1 / spreads.clamp(min=max(float(spreads.median()) / 8, 1e-12)))
    mean_weights = _rounded(torch.stack([rows.sum(dim=0) for rows in float64_blocks(head.weight)]).sum(0) / vocabulary)
    z = ((states - state_means) * state_factors).float()

    def directions(rows: Tensor) -> Tensor:
        return (rows - mean_weights) / state_factors

    spaced = head.weight[:: vocabulary // _TRAINING_TOKENS].double()
    centroids = _find_centroids(_whole_parts(directions(spaced)))
    blocks = []
    for rows in float64_blocks(head.weight):
        v = directions(rows)
        codes = _nearest(_whole_parts(v), centroids)
        chosen = centroids.gather(1, codes[..., None].expand(-1, -1, _PART)).transpose(0, 1).flatten(1).double()
        squares = v.square().sum(dim=1)
        along = (chosen * v).sum(dim=1)
        norms = _rounded(torch.where(along > 0, squares / along, 0.0))
        missed = v - chosen * norms[:, None]
        errors = _rounded(missed.norm(dim=1))
        trusts = squares / (squares + errors.square()).clamp(min=1e-300)
        means = exact_linear(rows - mean_weights, state_means[None])[:, 0]
        blocks.append((codes.T.byte(), norms, errors, trusts, means, v.float() @ z.T, missed.float() @ z.T))
    codes, norms, errors, trusts, token_means, varying, shortfalls = map(torch.cat, zip(*blocks, strict=True))
    if head.bias is not None:
        token_means += head.bias.float()

    units = (errors[:, None] * z.square().mean(dim=1).sqrt()).clamp_(min=1e-30)
    deviations = _choose_deviations(varying.add_(token_means[:, None]), shortfalls, units)
    if deviations is None:
        return None
    row_length = _LEVELS_PER_DEVIATION * math.sqrt(width)  # the kernels expect it to be about 1
    return Screen(
        state_means,
        state_factors,
        mean_weights,
        centroids.mT.flatten(0, 1) / row_length,
        _packed(codes),
        norms * row_length,
        token_means,
        errors,
        trust=min(max(round(float(trusts.median()), 2), 0.01), 0.99),
        deviations=deviations,
    )


def _choose_deviations(logits: Tensor, shortfalls: Tensor, units: Tensor) -> float | None:
    """Choose a margin that keeps the samples' best tokens with room to spare, or None if it keeps too many others.

    All three are [vocabulary, states]. A shortfall is a logit minus its guess, and a unit is its expected size.
    """
    best, tokens = logits.max(dim=0, keepdim=True)
    of_best = shortfalls.gather(0, tokens) / units.gather(0, tokens)
    needed = max(float(of_best.mean() + _SHORTFALL_DEVIATIONS * of_best.std()), float(of_best.max()) + 1)
    if not needed < 100:  # also true of a NaN
        log.info("The head is not screened, because its guesses are far off on the samples")
        return None
    deviations = max(math.ceil(4 * needed) / 4, _MIN_DEVIATIONS)
    share = float((logits - shortfalls + deviations * units >= best).float().mean())
    if share > _MAX_SCORED_SHARE:
        log.info("The head is not screened, because a safe screen would keep %.0f%% of its tokens", 100 * share)
        return None
    message = "The head is screened with a margin of %g standard deviations, which keeps %.0f tokens on the samples"
    log.info(message, deviations, share * len(logits))
    return deviations


def _rounded(values: Tensor) -> Tensor:
    """Round float64 values to so few bits that every CPU gets the same."""
    return values.bfloat16().float()


def _whole_parts(rows: Tensor) -> Tensor:
    """Bring each row to the same length, round it to whole numbers, and split it: [parts, rows, _PART]."""
    sizes = rows.square().mean(dim=1, keepdim=True).sqrt().clamp(min=1e-30)
    levels = (rows * (_LEVELS_PER_DEVIATION / sizes)).round().clamp(-_MAX_LEVEL, _MAX_LEVEL).float()
    return levels.view(len(rows), -1, _PART).transpose(0, 1).contiguous()


def _nearest(parts: Tensor, centroids: Tensor) -> Tensor:
    return torch.baddbmm(centroids.square().sum(dim=2)[:, None], parts, centroids.mT, alpha=-2).argmin(dim=2)


def _find_centroids(parts: Tensor) -> Tensor:
    """Run k-means for every part: [parts, _CENTROIDS, _PART]."""
    centroids = parts[:, :: parts.shape[1] // _CENTROIDS][:, :_CENTROIDS]
    for _ in range(_ITERATIONS):
        members = functional.one_hot(_nearest(parts, centroids), _CENTROIDS).float()
        counts = members.sum(dim=1)[..., None]
        centroids = torch.where(counts > 0, (members.mT @ parts / counts).round(), centroids)
    return centroids + 0.0  # which turns -0 into 0


def _packed(codes: Tensor) -> Tensor:
    """Lay out [vocabulary, parts] as [block, part / 2, token % 16, token / 16], with an even part in the low bits."""
    pairs = functional.pad(codes[:, 0::2] | codes[:, 1::2] << 4, (0, 0, 0, -len(codes) % _BLOCK_TOKENS))
    return pairs.view(-1, 4, _BLOCK_TOKENS // 4, pairs.shape[1]).permute(0, 3, 2, 1).contiguous()
