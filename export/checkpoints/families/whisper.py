"""Whisper: mBART's layers, after two convolutions over log-mel features."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from specdec.engines.bundle.manifest import Positive
from specdec.export.checkpoints.families.bart import Architecture, LayersConfig, build_stack
from specdec.export.checkpoints.families.description import Family, parse_config
from specdec.export.checkpoints.tensors import Tensors
from specdec.export.model.transformer import TAPS, Linear, SpeechEncoder, Table, Transformer

_ARCHITECTURE = Architecture(
    lambda tensors, name, count, width: tensors.take(name, count, width),
    norm_first=True,
    embedding_norm=False,
    last_norm=True,
    key_bias=False,
)

# The parts of tensors' names in OpenAI's own .pt files, and transformers' names for them.
_FROM_OPENAI = {
    "blocks": "layers",
    "attn": "self_attn",
    "attn_ln": "self_attn_layer_norm",
    "cross_attn": "encoder_attn",
    "cross_attn_ln": "encoder_attn_layer_norm",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "out_proj",
    "mlp.0": "fc1",
    "mlp.2": "fc2",
    "mlp_ln": "final_layer_norm",
    "ln": "layer_norm",
    "ln_post": "layer_norm",
    "token_embedding": "embed_tokens",
    "positional_embedding": "embed_positions.weight",
}


def from_openai(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of OpenAI's own format. Those of any other format are returned as they are."""
    if not any(name.endswith("encoder.blocks.0.attn_ln.weight") for name in tensors):
        return tensors
    return {
        re.sub(r"mlp\.\d|\w+", lambda part: _FROM_OPENAI.get(part[0], part[0]), name): tensor
        for name, tensor in tensors.items()
    }


class WhisperConfig(LayersConfig):
    """`scale_embedding` is left out, because transformers reads it but never applies it."""

    num_mel_bins: Positive
    max_source_positions: Positive
    max_target_positions: Positive


def _build(settings: Mapping[str, Any], tensors: Tensors) -> Transformer:
    config = parse_config(settings, WhisperConfig)
    width = config.d_model
    root = "model." if any(name.startswith("model.") for name in tensors.names) else ""
    if not config.tie_word_embeddings and "proj_out.weight" not in tensors.names:
        tensors.take("proj_out.weight")  # raises
    users = f"{root}decoder.embed_tokens.weight", "proj_out.weight"
    tokens, head = tensors.embeddings(users[0], users, config.vocab_size, width)

    def convolution(name: str, inputs: int) -> Linear:
        kernel = tensors.take(f"{root}encoder.{name}.weight", width, inputs, TAPS)
        return Linear(kernel.transpose(1, 2).flatten(1), tensors.take(f"{root}encoder.{name}.bias", width))

    no_tokens = Table(torch.zeros(0, width))
    encoder_sizes = config.sizes_of("encoder", config.max_source_positions, scales_tokens=False)
    layers = build_stack(tensors, f"{root}encoder", no_tokens, _ARCHITECTURE, encoder_sizes)
    encoder = SpeechEncoder(layers, convolution("conv1", config.num_mel_bins), convolution("conv2", width))
    decoder_sizes = config.sizes_of("decoder", config.max_target_positions, scales_tokens=False)
    decoder = build_stack(tensors, f"{root}decoder", Table(tokens), _ARCHITECTURE, decoder_sizes)
    return Transformer(encoder, decoder, Linear(head))


WHISPER = Family(_build)
