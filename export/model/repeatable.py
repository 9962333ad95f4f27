"""Arithmetic that gives the same bits on every CPU, for the values that export computes and stores.

Adding, multiplying or dividing two floats gives the same result everywhere. Long sums, and functions such as exp, do
not: their last bits depend on the instruction set and on the number of threads. There are two remedies:

- Compute in float64 and round to far fewer bits. A value then differs only if it is almost exactly halfway between two
  rounded values. This suits activations, which need few bits, and small tables.
- Make every sum exact, as `exact_linear` does. This suits the product of two matrices.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

_FLOAT64_BITS = 53
_VALUES_AT_ONCE = 2**20  # in a float64 copy of a matrix's rows


def float64_blocks(matrix: Tensor) -> Iterator[Tensor]:
    """Convert a matrix to float64 in blocks of rows. A whole copy of a large head would take gigabytes."""
    return (rows.double() for rows in matrix.split(max(_VALUES_AT_ONCE // matrix.shape[1], 1)))


def to_fixed_point(rows: Tensor, bits: int) -> Tensor:
    """Round float64 rows to multiples of a power of two, so that the largest value of each row keeps `bits` bits."""
    peaks = rows.abs().amax(dim=-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    steps = peaks / torch.frexp(peaks).mantissa / (1 << bits)
    return (rows / steps).round_().mul_(steps)


def exact_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x @ weight.T as float32. Both are first rounded to about 20 bits, so that no sum in float64 rounds."""
    bits = (_FLOAT64_BITS - x.shape[1].bit_length()) // 2
    weight = to_fixed_point(weight.double(), bits)
    products = [functional.linear(to_fixed_point(rows, bits), weight).float() for rows in float64_blocks(x)]
    return torch.cat(products).add_(0.0)  # which turns -0 into 0
