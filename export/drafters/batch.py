"""Drafting in torch: a batch with the verifier's pass over it, and a drafter's pass over that batch.

In training a drafter drafts from every *anchor* at once. Anchor t is the moment when t tokens have been output. The
verifier has then cached the positions below t, and has not yet been fed the last token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specdec.engines.verifier.slots import Inputs
from specdec.export.model import eager
from specdec.export.model.transformer import Attend, Attention, Stack, Transformer

Pair = tuple[Sequence[int], Sequence[int]]  # a source, and the verifier's output for it

NO_TOKEN = -1
_SOURCE_MULTIPLE = 4


@dataclass
class Batch:
    source_ids: Tensor  # [batch, source]
    source_lengths: Tensor
    last: Tensor  # [batch, anchors]: the last token at each anchor. At anchor 0 it is the start token
    targets: Tensor  # [batch, anchors]: the token that follows it; NO_TOKEN on padding
    source: eager.Encoded
    trace: eager.Trace

    def __len__(self) -> int:
        return len(self.targets)

    def split(self, parts: int) -> Iterator["Batch"]:
        """Divide the rows evenly among at most this many batches."""
        parts = min(parts, len(self))
        for part in range(parts):
            yield self._take(slice(part * len(self) // parts, (part + 1) * len(self) // parts))

    def _take(self, rows: slice) -> "Batch":
        def of_layers(caches: list[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
            return [[x[rows] for x in keys_values] for keys_values in caches]

        whole = self.trace
        entering = [x[rows] for x in whole.entering]
        trace = eager.Trace(whole.final[rows], entering, of_layers(whole.self_cache), of_layers(whole.cross_cache))
        source = eager.Encoded(self.source.states[rows], self.source.visible[rows])
        return Batch(
            self.source_ids[rows], self.source_lengths[rows], self.last[rows], self.targets[rows], source, trace
        )


def run_verifier(
    model: Transformer,
    pairs: Sequence[Pair],
    start_token: int,
    ops: eager.TorchOps = eager.TORCH,
    anchors: int = 0,
    states: Tensor | None = None,
) -> Batch:
    """Run the verifier over whole outputs. With `anchors`, pad them to that length, and round the source length up.

    For a speech model, pass the encoder's `states`. The source of a pair then only lists tokens that may be drafted.
    """
    device = model.head.weight.device

    def padded(rows: list[Sequence[int]], length: int, value: int) -> Tensor:
        return send(torch.tensor([[*row, *[value] * (length - len(row))] for row in rows]), device)

    sources = [source for source, _ in pairs]
    outputs = [output for _, output in pairs]
    longest = max(map(len, sources))
    ids = padded(sources, longest + (-longest % _SOURCE_MULTIPLE if anchors else 0), 0)
    targets = padded(outputs, anchors or max(map(len, outputs)), NO_TOKEN)
    lengths = send(torch.tensor([len(source) for source in sources]), device)
    last = functional.pad(targets[:, :-1].clamp(min=0), (1, 0), value=start_token)
    with torch.no_grad():
        if states is None:
            source = eager.encode(model, ids, lengths, ops)
        else:
            all_visible = torch.ones(len(states), 1, 1, states.shape[1], dtype=torch.bool, device=device)
            source = eager.Encoded(states, all_visible)
        return Batch(ids, lengths, last, targets, source, eager.trace(model, source, last, ops))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. For a GPU it is pinned first, so that the copy does not wait for earlier work."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def run_on_one(model: Transformer, source: Inputs, history: Sequence[int], ops: eager.TorchOps = eager.TORCH) -> Batch:
    """Run the verifier over one source, and the start token and output in `history`."""
    if isinstance(source, np.ndarray):
        no_token = [model.vocab_size]
        states = eager.encode_one(model, source, ops).states
        return run_verifier(model, [(no_token, history[1:])], history[0], ops, states=states)
    return run_verifier(model, [(source, history[1:])], history[0], ops)


def ahead(x: Tensor, length: int, fill: int = 0) -> Tensor:
    """[batch, anchors, ...] -> [batch, anchors, length, ...], where [:, t, i] is x[:, t + i]."""
    longer = torch.cat([x, x.new_full((len(x), length - 1, *x.shape[2:]), fill)], dim=1)
    return longer.unfold(1, length, 1).movedim(-1, 2)


def previous_states(x: Tensor) -> Tensor:
    """Give each anchor the state that produced its last token. The first anchor has none, and gets zeros."""
    return functional.pad(x[:, :-1], (0, 0, 1, 0))


class TorchStep:
    """A drafter's pass in torch, for `length` draft positions. It is a `DraftStep`, with the graph's `inputs` by name.

    In a `batch`, each anchor is a row. A value for each row is then [batch, anchors, width], and a value for each token
    broadcasts to [batch, anchors, length, width].
    """

    def __init__(self, ops: eager.TorchOps, inputs: dict[str, Tensor], length: int, batch: Batch | None = None) -> None:
        self.inputs = inputs
        self._ops = ops
        self._length = length
        self._cross_cache: dict[int, Sequence[Tensor]] = {}
        if batch is not None:  # the source's caches are the verifier's, until `encode` replaces them
            self._trace = batch.trace
            self._source_visible = batch.source.visible
            self._cross_cache.update(enumerate(batch.trace.cross_cache))

    def input(self, name: str) -> Tensor:
        return self.inputs[name]

    def positions(self, name: str) -> Tensor:
        ids = self.inputs[name]
        positions = torch.arange(ids.shape[1], device=ids.device)
        if name == "ids":  # [batch, anchors, length]
            positions = positions[:, None] + torch.arange(self._length, device=ids.device)
        return positions.expand_as(ids)

    def verifier_state(self, width: int, layer: int | None = None) -> Tensor:
        return previous_states(self._trace.final if layer is None else self._trace.entering[layer])

    def spread(self, x: Tensor) -> Tensor:
        return x[:, :, None]

    def spread_parts(self, x: Tensor, parts: int, width: int) -> Tensor:
        split: Tensor = x.unflatten(-1, (parts, width))
        return split[:, :, : self._length]

    def encode(self, model: Transformer) -> None:
        source = eager.encode(model, self.inputs["source_ids"], self.inputs["source_lengths"], self._ops)
        self._source_visible = source.visible
        for index, attention, keys_values in model.source_keys_values(self._ops, source.states):
            self.cache_source(index, attention, keys_values)

    def cache_source(self, index: int, attention: Attention, keys_values: Sequence[Tensor]) -> None:
        self._cross_cache[index] = keys_values

    def attend_source(self, index: int, attention: Attention, q: Tensor) -> Tensor:
        keys, values = self._cross_cache[index]
        return eager.attend(attention, q, keys, values, self._source_visible)

    def decode(self, decoder: Stack, x: Tensor, verifier_layer: int | None = None) -> Tensor:
        """Run the layers over the blocks of all anchors, and return [batch, anchors * length, width]."""

        def attend(index: int, attention: Attention, qkv: Tensor) -> Tensor:
            cached = None if verifier_layer is None else self._trace.self_cache[index]
            return _attend_blocks(attention, qkv, self._length, cached)

        return decoder.forward(self._ops, x.flatten(1, 2), attend, self.attend_source, first_cache=verifier_layer or 0)

    def attend_all(self, block: int) -> Attend[Tensor]:
        def attend(_: int, attention: Attention, qkv: Tensor) -> Tensor:
            q, k, v = qkv.chunk(3, dim=-1)
            return eager.attend(attention, q, k, v, q.new_ones(1, q.shape[1], dtype=torch.bool))

        return attend

    def replace(self, x: Tensor, replacement: Tensor, ids: Tensor, token: int) -> Tensor:
        return torch.where(ids[..., None] == token, replacement, x)

    def mask_states(self, x: Tensor, width: int) -> Tensor:
        return x[:, -self._length :]


def _attend_blocks(attention: Attention, qkv: Tensor, length: int, cached: Sequence[Tensor] | None) -> Tensor:
    """Attend within a block of `length` draft positions at every anchor. qkv is [batch, anchors * length, ...].

    A position sees the cache below its anchor, and its own block up to itself. If no keys and values are `cached`,
    those of the first position of each earlier block serve as the cache.
    """
    q, k, v = (eager.split_heads(attention, x).unflatten(2, (-1, length)) for x in qkv.chunk(3, dim=-1))
    anchors = q.shape[2]  # q, k, v: [batch, heads, anchors, length, size]
    if cached is None:
        keys, values = k[:, :, :, 0], v[:, :, :, 0]
    else:
        keys, values = (eager.split_heads(attention, x) for x in cached)
    anchor = torch.arange(anchors, device=q.device)[:, None, None]
    offset = torch.arange(length, device=q.device)
    places = torch.cat([anchor.view(-1).expand(anchors, 1, -1), anchor + offset], dim=2)  # [anchors, 1, keys]
    distances = places - (anchor + offset[:, None])
    in_cache = (places[..., :anchors] < anchor).expand(-1, length, -1)
    in_block = distances[..., anchors:] <= 0
    visible = torch.cat([in_cache, in_block], dim=2)

    q = q * attention.scale
    past = (q.flatten(2, 3) @ keys.mT).unflatten(2, (anchors, length))
    bias = eager.distance_bias(attention, distances)
    scores = torch.cat([past, q @ k.mT], dim=-1) + torch.where(visible, 0.0 if bias is None else bias, -torch.inf)
    on_cache, on_block = scores.softmax(dim=-1).split([anchors, length], dim=-1)
    return eager.merge_heads(on_cache.flatten(2, 3) @ values + (on_block @ v).flatten(2, 3), qkv.dtype)
