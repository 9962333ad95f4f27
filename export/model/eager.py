"""Run the Transformer with torch: the reference that exported graphs are checked against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specdec.engines.verifier.slots import FRAMES_PER_POSITION, Inputs
from specdec.export.model.repeatable import float64_blocks
from specdec.export.model.transformer import (
    TAPS,
    Activation,
    Attention,
    Linear,
    Norm,
    Padding,
    Stack,
    Table,
    Transformer,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class TorchOps:
    dtype = torch.float32  # of the activations

    def cast(self, weight: Tensor) -> Tensor:
        """Convert a weight to the type that these ops compute in."""
        return weight

    def lookup(self, table: Table, indices: Tensor) -> Tensor:
        return functional.embedding(indices, table.weight)

    def lookup_positions(self, table: Table, positions: Tensor, ids: Tensor, padding: Padding | None) -> Tensor:
        if padding is not None and padding.skipped:
            positions = (ids != padding.token).cumsum(dim=1) - 1
        rows = self.lookup(table, positions.clamp(0, len(table.weight) - 1))
        return rows if padding is None else rows * (ids != padding.token)[..., None]

    def linear(self, layer: Linear, x: Tensor) -> Tensor:
        return functional.linear(x, layer.weight.to(x.dtype), layer.bias)

    def neighbours(self, x: Tensor, stride: int) -> Tensor:
        return functional.pad(x, (0, 0, 1, 1)).unfold(1, TAPS, stride).mT.flatten(2)

    def norm(self, layer: Norm, x: Tensor) -> Tensor:
        weight = self.cast(layer.weight)
        if layer.bias is None:
            return functional.rms_norm(x, weight.shape, weight, layer.epsilon)
        return functional.layer_norm(x, weight.shape, weight, self.cast(layer.bias), layer.epsilon)

    def activate(self, kind: Activation, x: Tensor) -> Tensor:
        return _ACTIVATIONS[kind](x)

    def split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        return x.chunk(parts, dim=-1)

    def split_batch(self, x: Tensor) -> Sequence[Tensor]:
        """Split a batch into batches of one row."""
        return torch.split(x, 1)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def multiply(self, a: Tensor, b: Tensor | float) -> Tensor:
        return a * b


class Float64Ops(TorchOps):
    """Computes in float64, so that rounded results are the same on every CPU. The weights stay in their own types."""

    dtype = torch.float64

    def cast(self, weight: Tensor) -> Tensor:
        return weight.double()

    def lookup(self, table: Table, indices: Tensor) -> Tensor:
        return super().lookup(table, indices).double()

    def linear(self, layer: Linear, x: Tensor) -> Tensor:
        y = x.new_empty(*x.shape[:-1], len(layer.weight))
        start = 0
        for rows in float64_blocks(layer.weight):
            y[..., start : start + len(rows)] = functional.linear(x, rows)
            start += len(rows)
        return y if layer.bias is None else y.add_(layer.bias.double())

    def neighbours(self, x: Tensor, stride: int) -> Tensor:
        return super().neighbours(x.double(), stride)


TORCH = TorchOps()
FLOAT64 = Float64Ops()


@dataclass
class Encoded:
    states: Tensor  # [batch, source, width]
    visible: Tensor  # [batch, 1, 1, source]: false on padding


@dataclass
class Trace:
    """The states and KV caches of a decoder's pass over whole outputs. The lists have an entry for each layer."""

    final: Tensor  # [batch, target, width], after the last norm
    entering: list[Tensor]  # one more entry holds the state that leaves the last layer
    self_cache: list[Sequence[Tensor]]  # keys and values
    cross_cache: list[Sequence[Tensor]]


def distance_bias(attention: Attention, distances: Tensor) -> Tensor | None:
    """Look up T5's relative position bias: [heads, *distances.shape]."""
    if attention.distance_bias is None:
        return None
    reach = len(attention.distance_bias.weight) // 2
    return TORCH.lookup(attention.distance_bias, distances.clamp(-reach, reach) + reach).movedim(-1, 0)


def attend(
    attention: Attention, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, distances: Tensor | None = None
) -> Tensor:
    """Attend with q, k and v of [batch, length, heads * size]. `distances` is key position minus query position."""
    queries, keys, values = (split_heads(attention, x) for x in (q, k, v))
    bias = None if distances is None else distance_bias(attention, distances)
    mask = visible if bias is None else torch.where(visible, bias.to(queries.dtype), -torch.inf)
    context = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=attention.scale)
    return merge_heads(context, q.dtype)


def split_heads(attention: Attention, x: Tensor) -> Tensor:
    """Reshape to [batch, heads, length, size], in at least float32. Attention is too small to gain by bfloat16."""
    split: Tensor = x.unflatten(-1, (attention.heads, -1)).transpose(1, 2)
    return split.to(torch.promote_types(x.dtype, torch.float32), memory_format=torch.contiguous_format)


def merge_heads(context: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo `split_heads`."""
    return context.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format).flatten(2)


def encode(model: Transformer, ids: Tensor, lengths: Tensor, ops: TorchOps = TORCH) -> Encoded:
    """Run the encoder. For a speech model `ids` holds features, and `lengths` counts encoder positions, not frames."""
    length = ids.shape[1] // FRAMES_PER_POSITION if model.is_speech else ids.shape[1]
    positions = torch.arange(length, device=ids.device)
    visible = (positions < lengths[:, None])[:, None, None]
    distances = positions - positions[:, None]

    def attend_self(_: int, attention: Attention, qkv: Tensor) -> Tensor:
        q, k, v = qkv.chunk(3, dim=-1)
        return attend(attention, q, k, v, visible, distances)

    x = model.encoder.embed(ops, ids, positions)
    return Encoded(model.encoder.forward(ops, x, attend_self), visible)


_encoded_windows: WeakKeyDictionary[Stack, dict[bytes, Encoded]] = WeakKeyDictionary()  # by encoder


def encode_windows(model: Transformer, windows: Sequence[Inputs], ops: TorchOps = TORCH) -> None:
    """Encode windows of features in one batch, and cache them: each takes seconds, and export asks for it often."""
    features = np.stack(windows)
    lengths = torch.full((len(features),), features.shape[1] // FRAMES_PER_POSITION)
    encoded = encode(model, torch.from_numpy(features), lengths, ops)
    known = _encoded_windows.setdefault(model.encoder, {})
    for window, states in zip(features, ops.split_batch(encoded.states), strict=True):
        known[window.tobytes()] = Encoded(states, encoded.visible[:1])


def encode_one(model: Transformer, source: Inputs, ops: TorchOps = TORCH) -> Encoded:
    """Encode one source. A window of features that was encoded before does not pass through `ops` again."""
    if not isinstance(source, np.ndarray):
        return encode(model, torch.tensor([source]), torch.tensor([len(source)]), ops)
    if source.tobytes() not in _encoded_windows.get(model.encoder, {}):
        encode_windows(model, [source], ops)
    encoded = _encoded_windows[model.encoder][source.tobytes()]
    return Encoded(encoded.states.to(ops.dtype), encoded.visible)


def trace(
    model: Transformer, source: Encoded, ids: Tensor, ops: TorchOps = TORCH, cross_queries: list[Tensor] | None = None
) -> Trace:
    """Run the decoder over whole outputs. A list given as `cross_queries` gains those of each layer."""
    positions = torch.arange(ids.shape[1], device=ids.device)
    distances = positions - positions[:, None]
    cross = [keys_values for _, _, keys_values in model.source_keys_values(ops, source.states)]
    self_cache: list[Sequence[Tensor]] = []
    entering: list[Tensor] = []

    def attend_self(_: int, attention: Attention, qkv: Tensor) -> Tensor:
        q, k, v = qkv.chunk(3, dim=-1)
        self_cache.append((k, v))
        return attend(attention, q, k, v, distances <= 0, distances)

    def attend_source(index: int, attention: Attention, q: Tensor) -> Tensor:
        if cross_queries is not None:
            cross_queries.append(q)
        return attend(attention, q, cross[index][0], cross[index][1], source.visible)

    x = model.decoder.embed(ops, ids, positions)
    final = model.decoder.forward(ops, x, attend_self, attend_source, entering)
    return Trace(final, entering, self_cache, cross)


@torch.inference_mode()
def score(model: Transformer, source: Inputs, target: Sequence[int], ops: TorchOps = TORCH) -> Tensor:
    """Compute the logits after each token of `target`, which begins with the start token: [tokens, vocabulary]."""
    encoded = encode_one(model, source, ops)
    return ops.linear(model.head, trace(model, encoded, torch.tensor([target]), ops).final)[0]


def spread(logits: Tensor) -> float:
    """Compute the mean standard deviation of a position's logits, which is the unit of every tolerance."""
    return max(float(logits.std(dim=-1).mean()), 1e-6)


def margins(logits: Tensor, tokens: Sequence[int]) -> list[float]:
    """Measure how far each token's logit is below the best at its position, in units of `spread`."""
    gaps = logits.amax(dim=-1) - logits[range(len(tokens)), list(tokens)]
    unit = spread(logits)
    return [gap / unit for gap in gaps.tolist()]
