"""BART and the other descendants of fairseq's Transformer: mBART, Marian (OPUS-MT), Pegasus, M2M100 and NLLB."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from specdec.engines.bundle.manifest import Positive
from specdec.export.checkpoints.families.description import Family, activation_named, parse_config
from specdec.export.checkpoints.tensors import Tensors
from specdec.export.model.transformer import (
    Attention,
    FeedForward,
    Layer,
    Linear,
    Norm,
    Padding,
    Stack,
    Table,
    Transformer,
)

POSITION_OFFSET = 2  # fairseq counts positions from after its padding index

Positions = Callable[[Tensors, str, int, int], Tensor]  # (tensors, name, positions, width) -> position embeddings


def learned_positions(tensors: Tensors, name: str, count: int, width: int) -> Tensor:
    return tensors.take(name, count + POSITION_OFFSET, width)[POSITION_OFFSET:]


def fairseq_sinusoids(tensors: Tensors, name: str, count: int, width: int) -> Tensor:
    return sinusoids_from(POSITION_OFFSET, count, width)


def sinusoids_from(first: int, count: int, width: int) -> Tensor:
    """Compute the sines and then the cosines, not interleaved. They are in float32, as they were in training."""
    rates = torch.exp(torch.arange(width // 2) * -(math.log(10000) / (width // 2 - 1)))
    angles = torch.arange(first, first + count)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos(), torch.zeros(count, width % 2)], dim=1)


def _sinusoids(tensors: Tensors, name: str, count: int, width: int) -> Tensor:
    """Read the table if the checkpoint stores it, or else compute the sines and then the cosines."""
    if name in tensors.names:
        return tensors.take(name, count, width)
    periods = [10000 ** (channel / width) for channel in range(0, width, 2)]  # torch's powers differ by CPU
    angles = torch.arange(count)[:, None] / torch.tensor(periods, dtype=torch.float64)
    return torch.cat([angles.sin(), angles[:, : width // 2].cos()], dim=1).float()


@dataclass(frozen=True)
class Architecture:
    positions: Positions
    norm_first: bool
    embedding_norm: bool
    last_norm: bool
    key_bias: bool = True


@dataclass(frozen=True)
class Sizes:
    layers: int
    heads: int
    hidden: int
    positions: int
    activation: str
    scales_tokens: bool


def build_stack(tensors: Tensors, root: str, tokens: Table, architecture: Architecture, sizes: Sizes) -> Stack:
    """Build an encoder or a decoder. `root` is the prefix of its tensors' names, and ends in "encoder" or "decoder"."""
    width = tokens.weight.shape[1]
    heads = sizes.heads

    def norm(name: str) -> Norm:
        return Norm(tensors.take(f"{name}.weight", width), tensors.take(f"{name}.bias", width), 1e-5)

    def project(block: str, *parts: str) -> Linear:
        unbiased = [] if architecture.key_bias else [f"{block}.k_proj"]
        return tensors.linear((f"{block}.{part}_proj" for part in parts), width, width, bias=True, unbiased=unbiased)

    def attention(block: str, parts: str, source: Linear | None = None) -> Attention:
        inputs = project(block, *parts)
        output = project(block, "out")
        scale = (width // heads) ** -0.5
        return Attention(norm(f"{block}_layer_norm"), inputs, output, heads, scale, project_source=source)

    layers = []
    for index in range(sizes.layers):
        at = f"{root}.layers.{index}"
        cross = None
        if root.endswith("decoder"):
            cross = attention(f"{at}.encoder_attn", "q", project(f"{at}.encoder_attn", "k", "v"))
        feed_forward = FeedForward(
            norm(f"{at}.final_layer_norm"),
            tensors.linear([f"{at}.fc1"], sizes.hidden, width, bias=True),
            tensors.linear([f"{at}.fc2"], width, sizes.hidden, bias=True),
            activation_named(sizes.activation),
        )
        layers.append(Layer(attention(f"{at}.self_attn", "qkv"), cross, feed_forward, architecture.norm_first))

    return Stack(
        tokens,
        layers,
        token_scale=width**0.5 if sizes.scales_tokens else 1.0,
        positions=Table(architecture.positions(tensors, f"{root}.embed_positions.weight", sizes.positions, width)),
        first_norm=norm(f"{root}.layernorm_embedding") if architecture.embedding_norm else None,
        last_norm=norm(f"{root}.layer_norm") if architecture.last_norm else None,
    )


class LayersConfig(msgspec.Struct):
    """The config keys that all of these families and Whisper have."""

    vocab_size: Positive
    d_model: Positive
    encoder_layers: Positive
    decoder_layers: Positive
    encoder_attention_heads: Positive
    decoder_attention_heads: Positive
    encoder_ffn_dim: Positive
    decoder_ffn_dim: Positive
    activation_function: str
    tie_word_embeddings: bool

    def __post_init__(self) -> None:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError("d_model is not a multiple of the number of heads")

    def sizes_of(self, side: str, positions: int, scales_tokens: bool) -> Sizes:
        layers, heads, hidden = (getattr(self, f"{side}_{name}") for name in ("layers", "attention_heads", "ffn_dim"))
        return Sizes(layers, heads, hidden, positions, self.activation_function, scales_tokens)


class BartConfig(LayersConfig):
    max_position_embeddings: Positive
    scale_embedding: bool | None

    @property
    def own_target_size(self) -> int | None:
        """The decoder's vocabulary size, if the decoder does not share the encoder's embeddings."""
        return None

    def sizes(self, side: str) -> Sizes:
        return self.sizes_of(side, self.max_position_embeddings, bool(self.scale_embedding))


class MarianConfig(BartConfig):
    decoder_vocab_size: Positive
    share_encoder_decoder_embeddings: bool

    @property
    def own_target_size(self) -> int | None:
        return None if self.share_encoder_decoder_embeddings else self.decoder_vocab_size


class M2M100Config(BartConfig):
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)]


def bart_like(architecture: Architecture, schema: type[BartConfig] = BartConfig) -> Family:
    def build(settings: Mapping[str, Any], tensors: Tensors) -> Transformer:
        config = parse_config(settings, schema)
        root = "model." if any(name.startswith("model.") for name in tensors.names) else ""  # bart-base has no head
        if not config.tie_word_embeddings and "lm_head.weight" not in tensors.names:
            tensors.take("lm_head.weight")  # raises
        users = (f"{root}encoder.embed_tokens.weight", f"{root}decoder.embed_tokens.weight", "lm_head.weight")
        if config.own_target_size is None:
            source, target, head = tensors.embeddings(f"{root}shared.weight", users, config.vocab_size, config.d_model)
        else:
            (source,) = tensors.embeddings(users[0], users[:1], config.vocab_size, config.d_model)
            target, head = tensors.embeddings(users[1], users[1:], config.own_target_size, config.d_model)
        bias = tensors.take("final_logits_bias", 1, len(head))[0] if "final_logits_bias" in tensors.names else None
        return Transformer(
            build_stack(tensors, f"{root}encoder", Table(source), architecture, config.sizes("encoder")),
            build_stack(tensors, f"{root}decoder", Table(target), architecture, config.sizes("decoder")),
            Linear(head, bias if bias is not None and bias.any() else None),
        )

    # Checkpoints may hold fairseq's version marker and its cache of sinusoids.
    return Family(build, (r"(model\.)?(en|de)coder\.(version|embed_positions\.weights)",))


def _build_m2m100(settings: Mapping[str, Any], tensors: Tensors) -> Transformer:
    """M2M100 and NLLB count positions from after the padding token's id, and give that token no position."""
    config = parse_config(settings, M2M100Config)
    model = _M2M100.build(settings, tensors)
    for stack in (model.encoder, model.decoder):
        stack.positions = Table(sinusoids_from(config.pad_token_id + 1, config.max_position_embeddings, config.d_model))
        # In transformers' generate, an output token's position is the length of the cache, which counts padding too.
        stack.padding = Padding(config.pad_token_id, skipped=stack is model.encoder)
    return model


BART = bart_like(Architecture(learned_positions, norm_first=False, embedding_norm=True, last_norm=False))
MBART = bart_like(Architecture(learned_positions, norm_first=True, embedding_norm=True, last_norm=True))
MARIAN = bart_like(Architecture(_sinusoids, norm_first=False, embedding_norm=False, last_norm=False), MarianConfig)
PEGASUS = bart_like(Architecture(_sinusoids, norm_first=True, embedding_norm=False, last_norm=True))
_M2M100 = bart_like(Architecture(fairseq_sinusoids, norm_first=True, embedding_norm=False, last_norm=True))
M2M100 = Family(_build_m2m100, _M2M100.ignored)
