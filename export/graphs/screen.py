"""The screen of an exact head: an int8 copy, with what is needed to bound its error.

A token's logit is w @ x + b. The screen first evens out the channels with factors f, so that with u = w / f and
y = x * f the logit is u @ y + b. It rounds u to U and y to Y, and computes U @ Y. The error of that is

    u @ y - U @ Y = (u - U) @ y + U @ (y - Y) <= |u - U| |y| + |U| |y - Y|

by the Cauchy-Schwarz inequality. Export stores |u - U| and |U| for each token, and the back end measures |y| and
|y - Y| for each state. So the bound holds for every input, and needs no samples.

Both products are computed in float32. A float32 sum of n terms is off by at most about n / 2**24 times the sum of the
terms' magnitudes (Higham 2002, section 3.1), and that sum is at most |u| |y| + |b|, or |U| (|y| + |y - Y|) + |b|.
The stored values are raised by twice as much, which also covers the rounding of the bound itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from specdec.export.graphs.weights import ROWS_AT_ONCE, quantize_rows

_FURTHER_ROUNDINGS = 16  # besides one for each channel: for scales, the bias and the margins


class Screen(NamedTuple):
    """logit <= U @ Y + bias + weight_errors * |y| + weight_norms * |y - Y|"""

    factors: Tensor  # f, by channel
    values: Tensor  # int8 [channels, tokens]. U is these times `scales`
    scales: Tensor
    bias: Tensor
    weight_errors: Tensor
    weight_norms: Tensor


def make_screen(weight: Tensor, bias: Tensor | None) -> Screen:
    """Make the screen for a head's weight, [tokens, channels], as the bundle stores it."""
    tokens, channels = weight.shape
    rounding = (channels + _FURTHER_ROUNDINGS) * torch.finfo(torch.float32).eps
    chunks = weight.split(ROWS_AT_ONCE)
    sizes = torch.stack([rows.double().norm(dim=0) for rows in chunks]).norm(dim=0)
    factors = (sizes / sizes.median().clamp(min=1e-12)).clamp(1e-3, 1e3).float()

    def of_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        evened = rows.double() / factors
        values, scales = quantize_rows(evened.float())
        rounded = values * scales.double()[:, None]
        norms = rounded.norm(dim=1)
        errors = (evened - rounded).norm(dim=1) + rounding * (evened.norm(dim=1) + norms)
        return values, scales, (errors * (1 + rounding)).float(), (norms * (1 + rounding)).float()

    values, scales, errors, norms = map(torch.cat, zip(*map(of_rows, chunks), strict=True))
    bias = torch.zeros(tokens) if bias is None else bias.detach()
    # A bias of minus infinity stays as it is. The smallest normal float covers products that underflow.
    raised = bias * (1 + 2 * rounding * bias.sign()) + torch.finfo(torch.float32).tiny
    return Screen(factors, values.T, scales, raised, errors, norms)
