"""Whisper: mBART's layers, behind two convolutions over log-mel features."""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from specdec.engines.bundle.manifest import Positive
from specdec.export.checkpoints.families.bart import Architecture, Sizes, build_stack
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


class WhisperConfig(msgspec.Struct):
    vocab_size: Positive
    num_mel_bins: Positive
    d_model: Positive
    encoder_layers: Positive
    decoder_layers: Positive
    encoder_attention_heads: Positive
    decoder_attention_heads: Positive
    encoder_ffn_dim: Positive
    decoder_ffn_dim: Positive
    max_source_positions: Positive
    max_target_positions: Positive
    activation_function: str
    tie_word_embeddings: bool

    def __post_init__(self) -> None:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError("d_model is not a multiple of the number of heads")

    def sizes(self, side: str, positions: int) -> Sizes:
        """transformers reads `scale_embedding`, and then applies it nowhere."""
        layers, heads, hidden = (getattr(self, f"{side}_{name}") for name in ("layers", "attention_heads", "ffn_dim"))
        return Sizes(layers, heads, hidden, positions, self.activation_function, scales_tokens=False)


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
    encoder_sizes = config.sizes("encoder", config.max_source_positions)
    layers = build_stack(tensors, f"{root}encoder", no_tokens, _ARCHITECTURE, encoder_sizes)
    encoder = SpeechEncoder(layers, convolution("conv1", config.num_mel_bins), convolution("conv2", width))
    decoder_sizes = config.sizes("decoder", config.max_target_positions)
    decoder = build_stack(tensors, f"{root}decoder", Table(tokens), _ARCHITECTURE, decoder_sizes)
    return Transformer(encoder, decoder, Linear(head))


WHISPER = Family(_build)
