"""The one Transformer that every family configures.

The modules hold the weights and give the order of the operations. An `Ops` carries them out: it computes with torch, or
writes ONNX nodes or native instructions. Attention is passed in as a function, because the caller owns the KV caches.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar, cast

from torch import Tensor, nn

from specdec.engines.verifier.slots import FRAMES_PER_POSITION

T = TypeVar("T")

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
TAPS = 3  # frames that a speech model's convolution reads at once


def _frozen(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = _frozen(weight)  # [out, in]
        self.bias = None if bias is None else _frozen(bias)


class Table(nn.Module):
    """An embedding table: of tokens, positions or distances."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = _frozen(weight)  # [rows, width]


class Norm(nn.Module):
    """A layer norm. Without a bias it is T5's RMS norm."""

    def __init__(self, weight: Tensor, bias: Tensor | None, epsilon: float) -> None:
        super().__init__()
        self.weight = _frozen(weight)
        self.bias = None if bias is None else _frozen(bias)
        self.epsilon = epsilon


class Padding(NamedTuple):
    """A token whose position embedding is zeros."""

    token: int
    skipped: bool  # whether the tokens after it count their positions as if it were absent


class Ops(Protocol[T]):
    """The arithmetic of a Transformer. T is a torch tensor, or a value in a graph that is being written."""

    def lookup(self, table: Table, indices: T) -> T: ...
    def lookup_positions(self, table: Table, positions: T, ids: T, padding: Padding | None) -> T:
        """Embed the `positions` of the tokens `ids`. A draft may pass the table's end, and then gets its last row."""

    def linear(self, layer: Linear, x: T) -> T: ...
    def neighbours(self, x: T, stride: int) -> T:
        """Concatenate every `stride`-th frame with the frames before and after it. Both ends are padded with zeros."""

    def norm(self, layer: Norm, x: T) -> T: ...
    def activate(self, kind: Activation, x: T) -> T: ...
    def split(self, x: T, parts: int) -> Sequence[T]: ...
    def add(self, a: T, b: T) -> T: ...
    def multiply(self, a: T, b: T | float) -> T: ...


class Attention(nn.Module):
    """An attention's weights. `project` gives concatenated queries, keys and values, or for cross-attention queries."""

    def __init__(
        self,
        norm: Norm,
        project: Linear,
        output: Linear,
        heads: int,
        scale: float,
        *,
        project_source: Linear | None = None,
        distance_bias: Table | None = None,
    ) -> None:
        super().__init__()
        self.norm = norm
        self.project = project
        self.output = output
        self.project_source = project_source  # keys and values from the encoder's states
        self.distance_bias = distance_bias  # [2 * reach + 1, heads], by key position - query position + reach
        self.heads = heads
        self.head_size = output.weight.shape[1] // heads
        self.scale = scale


# (the layer's index, its attention, the output of `project`) -> the concatenated outputs of the heads
Attend = Callable[[int, Attention, T], T]


class FeedForward(nn.Module):
    def __init__(self, norm: Norm, up: Linear, down: Linear, activation: Activation, gate: Linear | None = None):
        super().__init__()
        self.norm = norm
        self.gate = gate
        self.up = up
        self.down = down
        self.activation: Activation = activation

    def hidden(self, ops: Ops[T], x: T) -> T:
        hidden = ops.activate(self.activation, ops.linear(self.gate or self.up, x))
        return hidden if self.gate is None else ops.multiply(hidden, ops.linear(self.up, x))

    def forward(self, ops: Ops[T], x: T) -> T:
        return ops.linear(self.down, self.hidden(ops, x))


class Layer(nn.Module):
    def __init__(self, attention: Attention, cross: Attention | None, feed_forward: FeedForward, norm_first: bool):
        super().__init__()
        self.attention = attention
        self.cross = cross
        self.feed_forward = feed_forward
        self.norm_first = norm_first

    def forward(self, ops: Ops[T], x: T, index: int, attend: Attend[T], attend_source: Attend[T] | None) -> T:
        def residual(x: T, norm: Norm, branch: Callable[[T], T]) -> T:
            if self.norm_first:
                return ops.add(x, branch(ops.norm(norm, x)))
            return ops.norm(norm, ops.add(x, branch(x)))

        def through(attention: Attention, how: Attend[T]) -> Callable[[T], T]:
            return lambda x: ops.linear(attention.output, how(index, attention, ops.linear(attention.project, x)))

        x = residual(x, self.attention.norm, through(self.attention, attend))
        if self.cross is not None and attend_source is not None:
            x = residual(x, self.cross.norm, through(self.cross, attend_source))
        return residual(x, self.feed_forward.norm, lambda x: self.feed_forward.forward(ops, x))


class Stack(nn.Module):
    """An encoder or a decoder."""

    def __init__(
        self,
        tokens: Table,
        layers: Sequence[Layer],
        *,
        token_scale: float = 1.0,
        positions: Table | None = None,
        first_norm: Norm | None = None,
        last_norm: Norm | None = None,
    ) -> None:
        super().__init__()
        self.tokens = tokens
        self.token_scale = token_scale
        self.positions = positions  # row i belongs to the token at index i
        self.padding: Padding | None = None
        self.first_norm = first_norm
        self.layers = nn.ModuleList(layers)
        self.last_norm = last_norm

    def __iter__(self) -> Iterator[Layer]:
        return iter(cast(Sequence[Layer], self.layers))

    @property
    def max_length(self) -> int | None:
        return None if self.positions is None else len(self.positions.weight)

    def embed(self, ops: Ops[T], ids: T, positions: T) -> T:
        x = ops.lookup(self.tokens, ids)
        if self.token_scale != 1.0:
            x = ops.multiply(x, self.token_scale)
        if self.positions is not None:
            x = ops.add(x, self.embed_positions(ops, ids, positions))
        return x if self.first_norm is None else ops.norm(self.first_norm, x)

    def embed_positions(self, ops: Ops[T], ids: T, positions: T) -> T:
        assert self.positions is not None
        return ops.lookup_positions(self.positions, positions, ids, self.padding)

    def forward(
        self,
        ops: Ops[T],
        x: T,
        attend: Attend[T],
        attend_source: Attend[T] | None = None,
        entering: list[T] | None = None,
        first_cache: int = 0,
    ) -> T:
        """Run the layers, which use the KV caches from number `first_cache` on.

        `entering` collects the state that enters each layer, and then the state that leaves the last.
        """
        entering = [] if entering is None else entering
        for index, layer in enumerate(self, first_cache):
            entering.append(x)
            x = layer.forward(ops, x, index, attend, attend_source)
        entering.append(x)
        return x if self.last_norm is None else ops.norm(self.last_norm, x)


class SpeechEncoder(Stack):
    """An encoder of audio. Two convolutions turn a window of features, [frames, bins], into half as many positions."""

    def __init__(self, stack: Stack, first: Linear, second: Linear) -> None:
        super().__init__(stack.tokens, list(stack), positions=stack.positions, last_norm=stack.last_norm)
        self.first = first
        self.second = second
        self.bins = first.weight.shape[1] // TAPS
        self.frames = FRAMES_PER_POSITION * (self.max_length or 0)

    def embed(self, ops: Ops[T], ids: T, positions: T) -> T:
        """Embed a window of features, which is passed as `ids`."""
        x = ops.activate("gelu", ops.linear(self.first, ops.neighbours(ids, stride=1)))
        x = ops.activate("gelu", ops.linear(self.second, ops.neighbours(x, stride=FRAMES_PER_POSITION)))
        return ops.add(x, self.embed_positions(ops, ids, positions))


class Transformer(nn.Module):
    def __init__(self, encoder: Stack, decoder: Stack, head: Linear) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.head = head
        # For a speech model, the cross-attention heads that word times come from: (layer, head), in ascending order.
        self.alignment_heads: Sequence[tuple[int, int]] = ()

    @property
    def vocab_size(self) -> int:
        return len(self.head.weight)

    @property
    def is_speech(self) -> bool:
        return isinstance(self.encoder, SpeechEncoder)

    @property
    def width(self) -> int:
        """The width of the decoder's states."""
        return self.head.weight.shape[1]

    def cross_attention_heads(self) -> list[tuple[int, int]]:
        """List all the heads of the decoder's cross-attention, each as (layer, head)."""
        attentions = (layer.cross for layer in self.decoder)
        return [(layer, head) for layer, cross in enumerate(attentions) if cross for head in range(cross.heads)]

    def source_keys_values(self, ops: Ops[T], states: T) -> Iterator[tuple[int, Attention, Sequence[T]]]:
        """Yield each decoder layer's index, its cross-attention, and its keys and values for the encoder's states."""
        for index, layer in enumerate(self.decoder):
            assert layer.cross is not None and layer.cross.project_source is not None
            yield index, layer.cross, ops.split(ops.linear(layer.cross.project_source, states), 2)
