"""Calibration: run the torch model on samples, and measure the activations that int8 and fp16 must hold.

The model runs in float64, and the results are rounded to a few bits, so that every CPU writes the same bundle.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from specdec.export.model import eager
from specdec.export.model.repeatable import float64_blocks, to_fixed_point
from specdec.export.model.transformer import Attention, FeedForward, Linear, Norm, SpeechEncoder

_FP16_SAFE = 65504 / 8  # a margin, because other inputs give larger activations than the samples
_T5_FACTOR = 64.0
_MEDIAN_BITS = 16  # of a layer's largest median. A median near zero has no exact digits of its own
_COLUMNS_AT_ONCE = 64  # so that transposing them stays within the CPU's cache


@dataclass(frozen=True)
class Calibration:
    # For each linear layer that reads a norm, the factors that divide its input and multiply its weight.
    smoothing: dict[Linear, Tensor] = field(default_factory=dict)
    median_inputs: dict[Linear, Tensor] = field(default_factory=dict)  # for the other linear layers that have a bias


@dataclass(frozen=True)
class Overflows:
    """The modules whose activations are too large for float16."""

    in_float32: Collection[nn.Module] = ()
    # These compute (input / factor) @ weight in float16, and multiply by the factor in float32. It is a power of two.
    scaled: Mapping[Linear, float] = field(default_factory=dict)


class Activations(eager.Float64Ops):
    """Ops that also measure the activations of every layer that they run. They keep statistics, and not the tensors.

    A median needs all of a layer's inputs at once, so those are kept. A speech encoder's inputs would take gigabytes.
    It must therefore run only once, on a batch of all the samples, and its medians are taken during that pass.
    """

    def __init__(self, root: nn.Module, with_medians: bool) -> None:
        self.root = root  # of the verifier and the drafter
        self.readers: dict[Norm, dict[Linear, None]] = defaultdict(dict)  # the linear layers that read each norm
        self.channel_peaks: dict[Norm | Linear, Tensor] = {}  # of a norm's output, or of a linear layer's input
        self.output_peaks: dict[Linear, float] = defaultdict(float)
        self.head_norms: dict[Linear, Tensor] = {}  # the largest norm of each head's queries, keys or values
        self.inputs: dict[Linear, list[Tensor]] = defaultdict(list)  # of the layers that need a median
        self._with_medians = with_medians
        self._made_by = WeakIdKeyDictionary()  # a norm's output -> the norm
        attentions = [module for module in root.modules() if isinstance(module, Attention)]
        self._head_sizes = {each: a.head_size for a in attentions for each in (a.project, a.project_source)}
        encoders = [module for module in root.modules() if isinstance(module, SpeechEncoder)]
        self._run_once = {layer for encoder in encoders for layer in encoder.modules()}

    def norm(self, layer: Norm, x: Tensor) -> Tensor:
        y = super().norm(layer, x)
        self._note_channels(layer, y)
        self._made_by[y] = layer
        return y

    def split_batch(self, x: Tensor) -> Sequence[Tensor]:
        rows = super().split_batch(x)
        if x in self._made_by:
            self._made_by.update((row, self._made_by[x]) for row in rows)
        return rows

    def linear(self, layer: Linear, x: Tensor) -> Tensor:
        if x in self._made_by:
            self.readers[self._made_by[x]][layer] = None
        elif layer.bias is not None and self._with_medians:
            rows = x.flatten(0, -2).float()  # rounding keeps their order, so it only rounds the median
            self.inputs[layer].append(_median_row(rows)[None] if layer in self._run_once else rows)
        self._note_channels(layer, x)
        y = super().linear(layer, x)
        low, high = y.aminmax()
        self.output_peaks[layer] = max(self.output_peaks[layer], -float(low), float(high))
        if layer in self._head_sizes:
            norms = y.flatten(0, -2).unflatten(-1, (-1, self._head_sizes[layer])).norm(dim=-1).amax(dim=0)
            self.head_norms[layer] = torch.maximum(self.head_norms.get(layer, norms), norms)
        return y

    def _note_channels(self, layer: Norm | Linear, x: Tensor) -> None:
        rows = x.flatten(0, -2)
        peaks = torch.maximum(-rows.amin(dim=0), rows.amax(dim=0))
        self.channel_peaks[layer] = torch.maximum(self.channel_peaks.get(layer, peaks), peaks)


def _median_row(rows: Tensor) -> Tensor:
    """Find each column's median: the lower of two middle values, as in torch.median, which is several times slower."""
    middle = (len(rows) - 1) // 2
    blocks = (np.ascontiguousarray(block.numpy().T) for block in rows.split(_COLUMNS_AT_ONCE, dim=1))
    return torch.from_numpy(np.concatenate([np.partition(block, middle)[:, middle].copy() for block in blocks]))


def calibrate_int8(activations: Activations, verifier: nn.Module) -> Calibration:
    """Even out the channels between each norm and the linear layers that read it (SmoothQuant, Xiao et al. 2023).

    A few channels are far larger than the rest, and would take all of int8's levels. The smoothing factors fold into
    the norm's own weight and bias.
    """
    smoothing: dict[Linear, Tensor] = {}
    in_verifier = set(verifier.modules())
    for norm, readers in activations.readers.items():
        # A drafter that shares the encoder must not change how the verifier is rounded.
        deciding = [reader for reader in readers if reader in in_verifier] or readers
        squares = [rows.square().sum(dim=0) for reader in deciding for rows in float64_blocks(reader.weight)]
        weights = _relative(torch.stack(squares).sum(dim=0).sqrt())
        factors = (_relative(activations.channel_peaks[norm]) / weights).sqrt()
        smoothing |= dict.fromkeys(readers, factors.bfloat16().float())
    medians = {
        layer: to_fixed_point(_median_row(torch.cat(inputs)).double(), _MEDIAN_BITS)
        for layer, inputs in activations.inputs.items()
    }
    return Calibration(smoothing, medians)


def _relative(sizes: Tensor) -> Tensor:
    """Divide by the median, and clamp: a channel that is quiet on a few samples must not be amplified too far."""
    return (sizes / sizes.median().clamp(min=1e-12)).clamp(0.125, 1e4)


def find_overflows(activations: Activations, calibration: Calibration, verifier: nn.Module) -> Overflows:
    modules = list(activations.root.modules())
    peaks: dict[Linear, float] = defaultdict(float)  # the largest magnitude in a layer's input or output
    for layer, output_peak in activations.output_peaks.items():
        inputs = activations.channel_peaks[layer] / calibration.smoothing.get(layer, 1.0)
        peaks[layer] = max(float(inputs.max()), output_peak)
    too_large: set[nn.Module] = {layer for layer, peak in peaks.items() if peak > _FP16_SAFE}
    attentions = [module for module in modules if isinstance(module, Attention)]
    for attention in attentions:
        parts = [layer for layer in (attention.project, attention.project_source) if layer is not None]
        norms = torch.cat([activations.head_norms[layer] for layer in parts])
        if len(norms) < 3 * attention.heads:  # it has no keys and values of its own
            continue
        queries, keys, _ = norms.chunk(3)
        if too_large.intersection(parts) or (queries * keys).max() * attention.scale > _FP16_SAFE:  # bounds every score
            too_large.add(attention)
    # T5 was trained in bfloat16, and its feed-forward outputs can overflow float16 on text unlike the samples.
    blocks = [module for module in modules if isinstance(module, FeedForward)]
    t5_outputs = [block.down for block in blocks if block.norm.bias is None]
    scaled = {layer: _T5_FACTOR for layer in t5_outputs if peaks[layer] <= _FP16_SAFE * _T5_FACTOR}
    # Not every GPU has float32 products. A drafter can do without them, since its rounding changes no lossless output.
    for module in too_large.difference(verifier.modules(), scaled):
        if isinstance(module, Linear):
            scaled[module] = 2.0 ** math.ceil(math.log2(peaks[module] / _FP16_SAFE))
    return Overflows(too_large - scaled.keys(), scaled)
