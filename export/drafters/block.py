"""The SpecDec authors' own drafter, as their fairseq checkpoints hold it.

Its decoder reads the output so far and then `block` masks, with no start token, and the logits at an index predict
the token at that index. Attention is bidirectional, so nothing but the source can be cached.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from specdec.export.model import eager
from specdec.export.model.transformer import Attend, Attention, Linear, Norm, Ops, T, Transformer


class BlockDrafter(nn.Module):
    def __init__(self, model: Transformer, copy: Linear | None, block: int, mask: int) -> None:
        super().__init__()
        self.model = model
        self.copy = copy  # makes the queries with which a mask takes its embedding from the source's
        self.block, self.mask = block, mask

    def copy_attention(self) -> Attention:
        """One head and no scaling. Only its shape is used."""
        assert self.copy is not None
        return Attention(Norm(self.copy.weight[0], None, 0.0), self.copy, self.copy, 1, 1.0)

    def copy_keys_values(self, ops: Ops[T], source_ids: T, positions: T) -> tuple[T, T]:
        encoder = self.model.encoder
        assert encoder.positions is not None
        values = ops.lookup(encoder.tokens, source_ids)
        return ops.add(values, ops.lookup(encoder.positions, positions)), values

    def states(self, ops: Ops[T], x: T, position_rows: T, attend: Attend[T], attend_source: Attend[T]) -> T:
        """The position rows join the residual stream before every layer."""
        decoder = self.model.decoder
        for index, layer in enumerate(decoder):
            x = layer.forward(ops, ops.add(x, position_rows), index, attend, attend_source)
        return x if decoder.last_norm is None else ops.norm(decoder.last_norm, x)

    @torch.no_grad()
    def logits(self, source: Sequence[int], output: Sequence[int], ops: eager.TorchOps = eager.TORCH) -> Tensor:
        """[block, vocabulary], with torch."""
        model, source_ids, ids = (
            self.model,
            torch.tensor([source]),
            torch.tensor([[*output, *[self.mask] * self.block]]),
        )
        encoded = eager.encode(model, source_ids, torch.tensor([len(source)]), ops)
        cross = [pair for _, pair in model.source_keys_values(ops, encoded.states)]
        assert model.decoder.positions is not None
        places = torch.arange(ids.shape[1]).clamp(max=len(model.decoder.positions.weight) - 1)
        x, rows = ops.lookup(model.decoder.tokens, ids), ops.lookup(model.decoder.positions, places[None])
        if self.copy is not None:
            keys, values = self.copy_keys_values(ops, source_ids, torch.arange(len(source)))
            copied = eager.attend(self.copy_attention(), ops.linear(self.copy, rows), keys, values, encoded.visible)
            x = torch.where(ids[..., None] == self.mask, copied, x)

        def attend(_: int, attention: Attention, qkv: Tensor) -> Tensor:
            q, k, v = qkv.chunk(3, dim=-1)
            return eager.attend(attention, q, k, v, torch.ones(1, ids.shape[1], dtype=torch.bool))

        def attend_source(index: int, attention: Attention, q: Tensor) -> Tensor:
            return eager.attend(attention, q, cross[index][0], cross[index][1], encoded.visible)

        return ops.linear(model.head, self.states(ops, x, rows, attend, attend_source)[:, -self.block :])[0]
