"""M2M100 and NLLB, which count positions from after the padding token's id, and give that token none."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from specdec.export.checkpoints.families.bart import (
    Architecture,
    BartConfig,
    bart_like,
    fairseq_sinusoids,
    sinusoids_from,
)
from specdec.export.checkpoints.families.description import Family, parse_config
from specdec.export.checkpoints.tensors import Tensors
from specdec.export.model.transformer import Padding, Table, Transformer

_LIKE_BART = bart_like(Architecture(fairseq_sinusoids, norm_first=True, embedding_norm=False, last_norm=True))


class M2M100Config(BartConfig):
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)]


def _build(settings: Mapping[str, Any], tensors: Tensors) -> Transformer:
    config = parse_config(settings, M2M100Config)
    model = _LIKE_BART.build(settings, tensors)
    for stack in (model.encoder, model.decoder):
        stack.positions = Table(sinusoids_from(config.pad_token_id + 1, config.max_position_embeddings, config.d_model))
        # In generate, an output token's position is the length of the cache, which counts padding too.
        stack.padding = Padding(config.pad_token_id, skipped=stack is model.encoder)
    return model


M2M100 = Family(_build, _LIKE_BART.ignored)
