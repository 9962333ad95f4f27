"""Calibration: run the torch model on samples, and measure the activations that int8 and fp16 must hold."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from specdec.export.model import eager
from specdec.export.model.transformer import Attention, FeedForward, Linear, Norm

RunSamples = Callable[[eager.TorchOps], None]  # runs every module on each sample, with the given ops

_FP16_SAFE = 65504 / 8  # a margin, because other inputs give larger activations than the samples
_T5_FACTOR = 64.0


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


class _InputWatcher(eager.TorchOps):
    def __init__(self) -> None:
        self.outputs: dict[Norm, list[Tensor]] = defaultdict(list)
        self.readers: dict[Norm, dict[Linear, None]] = defaultdict(dict)
        self.inputs: dict[Linear, list[Tensor]] = defaultdict(list)
        self._made_by: dict[int, Norm] = {}

    def norm(self, layer: Norm, x: Tensor) -> Tensor:
        y = super().norm(layer, x)
        self.outputs[layer].append(y)
        self._made_by[id(y)] = layer
        return y

    def linear(self, layer: Linear, x: Tensor) -> Tensor:
        if id(x) in self._made_by:
            self.readers[self._made_by[id(x)]][layer] = None
        elif layer.bias is not None:
            self.inputs[layer].append(x.flatten(0, -2))
        return super().linear(layer, x)


def calibrate_int8(run: RunSamples) -> Calibration:
    """Even out the channels between each norm and the linear layers that read it (SmoothQuant, Xiao et al. 2023).

    A few channels are far larger than the rest, and would take all of int8's levels. The smoothing factors fold into
    the norm's own weight and bias.
    """
    watcher = _InputWatcher()
    run(watcher)
    smoothing: dict[Linear, Tensor] = {}
    for norm, readers in watcher.readers.items():
        activations = _relative(torch.cat([each.flatten(0, -2) for each in watcher.outputs[norm]]).abs().amax(dim=0))
        weights = _relative(torch.stack([reader.weight.norm(dim=0) for reader in readers]).norm(dim=0))
        smoothing |= dict.fromkeys(readers, (activations / weights).sqrt())
    medians = {layer: torch.cat(inputs).median(dim=0).values for layer, inputs in watcher.inputs.items()}
    return Calibration(smoothing, medians)


def _relative(sizes: Tensor) -> Tensor:
    """Divide by the median, and clamp: a channel that is quiet on a few samples must not be amplified too far."""
    return (sizes / sizes.median().clamp(min=1e-12)).clamp(0.125, 1e4)


class _RangeWatcher(eager.TorchOps):
    def __init__(self, attentions: Sequence[Attention], calibration: Calibration) -> None:
        self.peaks: dict[Linear, float] = defaultdict(float)  # the largest magnitude in a layer's input or output
        self.head_norms: dict[Linear, Tensor] = {}  # the largest norm of each head's queries, keys or values
        self._head_sizes = {each: a.head_size for a in attentions for each in (a.project, a.project_source)}
        self._smoothing = calibration.smoothing

    def linear(self, layer: Linear, x: Tensor) -> Tensor:
        y = super().linear(layer, x)
        seen = x / self._smoothing[layer] if layer in self._smoothing else x
        self.peaks[layer] = max(self.peaks[layer], float(seen.abs().max()), float(y.abs().max()))
        if layer in self._head_sizes:
            norms = y.flatten(0, -2).unflatten(-1, (-1, self._head_sizes[layer])).norm(dim=-1).amax(dim=0)
            self.head_norms[layer] = torch.maximum(self.head_norms.get(layer, norms), norms)
        return y


def find_overflows(model: nn.Module, run: RunSamples, calibration: Calibration, drafter: nn.Module | None) -> Overflows:
    attentions = [module for module in model.modules() if isinstance(module, Attention)]
    watcher = _RangeWatcher(attentions, calibration)
    run(watcher)
    too_large: set[nn.Module] = {layer for layer, peak in watcher.peaks.items() if peak > _FP16_SAFE}
    for attention in attentions:
        parts = [layer for layer in (attention.project, attention.project_source) if layer is not None]
        norms = torch.cat([watcher.head_norms[layer] for layer in parts])
        if len(norms) < 3 * attention.heads:  # it has no keys and values of its own
            continue
        queries, keys, _ = norms.chunk(3)
        if too_large.intersection(parts) or (queries * keys).max() * attention.scale > _FP16_SAFE:  # bounds every score
            too_large.add(attention)
    # T5 was trained in bfloat16, and its feed-forward outputs can overflow float16 on text unlike the samples.
    blocks = [module for module in model.modules() if isinstance(module, FeedForward)]
    t5_outputs = [block.down for block in blocks if block.norm.bias is None]
    scaled = {layer: _T5_FACTOR for layer in t5_outputs if watcher.peaks[layer] <= _FP16_SAFE * _T5_FACTOR}
    # Not every GPU has float32 products. A drafter can do without them, since its rounding changes no lossless output.
    for layer in drafter.modules() if drafter else ():
        if isinstance(layer, Linear) and layer in too_large and layer not in scaled:
            scaled[layer] = 2.0 ** math.ceil(math.log2(watcher.peaks[layer] / _FP16_SAFE))
    return Overflows(too_large - scaled.keys(), scaled)
