"""T5, T5 v1.1, Flan-T5, ByT5, mT5 and UMT5."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import msgspec
import torch

from specdec.engines.bundle.manifest import Positive
from specdec.export.checkpoints.families.description import Family, activation_named, parse_config
from specdec.export.checkpoints.tensors import Tensors
from specdec.export.model.transformer import Attention, FeedForward, Layer, Linear, Norm, Stack, Table, Transformer


class T5Config(msgspec.Struct):
    vocab_size: Positive
    d_model: Positive
    d_kv: Positive
    d_ff: Positive
    num_heads: Positive
    num_layers: Positive
    num_decoder_layers: Positive
    relative_attention_num_buckets: Positive
    relative_attention_max_distance: Positive
    layer_norm_epsilon: float
    is_gated_act: bool
    dense_act_fn: str
    tie_word_embeddings: bool
    scale_decoder_outputs: bool | None = None
    biases_every_layer: ClassVar[bool] = False  # if False, all layers share the first layer's position bias

    @property
    def scales_output(self) -> bool:
        """Only the original T5 scales its output. If the config has no key for that, transformers goes by tying."""
        return self.tie_word_embeddings if self.scale_decoder_outputs is None else self.scale_decoder_outputs


class MT5Config(T5Config):
    @property
    def scales_output(self) -> bool:
        return False


class UMT5Config(T5Config):
    biases_every_layer: ClassVar[bool] = True


def _buckets(config: T5Config, bidirectional: bool) -> torch.Tensor:
    """Map each key-minus-query distance to a bucket. Near distances get one each, and far ones share on a log scale."""
    reach = config.relative_attention_max_distance
    count = config.relative_attention_num_buckets
    signed = torch.arange(-reach, reach + 1)
    if bidirectional:
        count //= 2
    distance = signed.abs() if bidirectional else (-signed).clamp(min=0)
    near = count // 2
    logs = (distance.clamp(min=1) / near).double().log().float()  # a float32 logarithm differs by CPU
    far = near + (logs / math.log(reach / near) * (count - near)).long()
    bucket = torch.where(distance < near, distance, far.clamp(max=count - 1))
    return bucket + count * (signed > 0) if bidirectional else bucket


def _stack(config: T5Config, tensors: Tensors, side: str, tokens: Table, depth: int) -> Stack:
    width = config.d_model
    heads = config.num_heads
    inner = heads * config.d_kv
    gated = config.is_gated_act
    activation = activation_named(config.dense_act_fn)

    def norm(name: str, scale: float = 1.0) -> Norm:
        return Norm(tensors.take(f"{name}.weight", width) * scale, None, config.layer_norm_epsilon)

    def project(block: str, parts: str) -> Linear:
        return tensors.linear((f"{block}.{part}" for part in parts), inner, width, bias=False)

    def attention(at: str, kind: str, parts: str, **extras: Any) -> Attention:
        output = tensors.linear([f"{at}.{kind}.o"], width, inner, bias=False)
        return Attention(norm(f"{at}.layer_norm"), project(f"{at}.{kind}", parts), output, heads, 1.0, **extras)

    def feed_forward(at: str) -> FeedForward:
        def up(name: str) -> Linear:
            return tensors.linear([f"{at}.DenseReluDense.{name}"], config.d_ff, width, bias=False)

        down = tensors.linear([f"{at}.DenseReluDense.wo"], width, config.d_ff, bias=False)
        gate = up("wi_0") if gated else None
        return FeedForward(norm(f"{at}.layer_norm"), up("wi_1" if gated else "wi"), down, activation, gate)

    buckets = _buckets(config, bidirectional=side == "encoder")
    layers = []
    for index in range(depth):
        at = f"{side}.block.{index}.layer"
        if index == 0 or config.biases_every_layer:
            name = f"{at}.0.SelfAttention.relative_attention_bias.weight"
            bias = Table(tensors.take(name, config.relative_attention_num_buckets, heads)[buckets])
        own = attention(f"{at}.0", "SelfAttention", "qkv", distance_bias=bias)
        cross = None
        if side == "decoder":
            cross = attention(
                f"{at}.1", "EncDecAttention", "q", project_source=project(f"{at}.1.EncDecAttention", "kv")
            )
        layers.append(Layer(own, cross, feed_forward(f"{at}.{1 if cross is None else 2}"), norm_first=True))
    scale = width**-0.5 if side == "decoder" and config.scales_output else 1.0  # before the head
    return Stack(tokens, layers, last_norm=norm(f"{side}.final_layer_norm", scale))


def _build(schema: type[T5Config], settings: Mapping[str, Any], tensors: Tensors) -> Transformer:
    config = parse_config(settings, schema)
    if not config.tie_word_embeddings and "lm_head.weight" not in tensors.names:
        tensors.take("lm_head.weight")  # raises: the shared matrix in its place would give nonsense
    users = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
    source, target, head = tensors.embeddings("shared.weight", users, config.vocab_size, config.d_model)
    return Transformer(
        _stack(config, tensors, "encoder", Table(source), config.num_layers),
        _stack(config, tensors, "decoder", Table(target), config.num_decoder_layers),
        Linear(head),
    )


# The first T5 checkpoints hold a cross-attention bias that was never used.
_IGNORED = (r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",)

T5 = Family(partial(_build, T5Config), _IGNORED)
MT5 = Family(partial(_build, MT5Config), _IGNORED)
UMT5 = Family(partial(_build, UMT5Config), _IGNORED)
