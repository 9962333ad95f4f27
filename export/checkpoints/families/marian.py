"""Marian (OPUS-MT), and Pegasus, which has the same positions."""

import torch
from torch import Tensor

from specdec.engines.bundle.manifest import Positive
from specdec.export.checkpoints.families.bart import Architecture, BartConfig, bart_like
from specdec.export.checkpoints.tensors import Tensors


class MarianConfig(BartConfig):
    decoder_vocab_size: Positive
    share_encoder_decoder_embeddings: bool

    @property
    def own_target_size(self) -> int | None:
        return None if self.share_encoder_decoder_embeddings else self.decoder_vocab_size


def _sinusoids(tensors: Tensors, name: str, count: int, width: int) -> Tensor:
    """Sines and then cosines. Some checkpoints store the table, and some leave it out."""
    if name in tensors.names:
        return tensors.take(name, count, width)
    angles = torch.arange(count).double()[:, None] / 10000 ** (torch.arange(0, width, 2).double() / width)
    return torch.cat([angles.sin(), angles[:, : width // 2].cos()], dim=1).float()


MARIAN = bart_like(Architecture(_sinusoids, norm_first=False, embedding_norm=False, last_norm=False), MarianConfig)
PEGASUS = bart_like(Architecture(_sinusoids, norm_first=True, embedding_norm=False, last_norm=True))
