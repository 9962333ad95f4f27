"""Random models and drafters, scaled so that the output depends on the source."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
from msgspec.structs import replace
from torch import Tensor

from specdec.engines.backends.contract import Array
from specdec.engines.bundle.manifest import ModelInfo, SpeechInfo, TokenizerInfo
from specdec.engines.verifier.replay import babble
from specdec.engines.verifier.slots import FRAMES_PER_POSITION, Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.checkpoints.generation import Generation
from specdec.export.checkpoints.speech import alignment_heads
from specdec.export.checkpoints.tokenizer import ShippedTokenizer
from specdec.export.drafters.autoregressive import AutoregressiveDesign
from specdec.export.drafters.batch import Pair, run_verifier
from specdec.export.drafters.block import BlockDesign
from specdec.export.drafters.contract import Design
from specdec.export.drafters.designs import TRAINED
from specdec.export.drafters.trained import DrafterConfig, TrainedDesign
from specdec.export.model import eager
from specdec.export.model.transformer import (
    TAPS,
    Attention,
    FeedForward,
    Layer,
    Linear,
    Norm,
    SpeechEncoder,
    Stack,
    Table,
    Transformer,
)
from specdec.export.training.learner import Learner
from specdec.runtime.speech.features import HOP, SAMPLE_RATE
from specdec.tools.selftest.report import expect

_MAX_DISTANCE = 16  # in T5's relative position bias
_BLOCK = 4
_TRAINING_STEPS = 12
_BINS = 80  # mel bins


class ModelSizes(NamedTuple):
    name: str
    family: str  # t5 has only relative position biases; bart and whisper have position tables and layer biases
    width: int
    heads: int
    layers: int
    hidden: int
    vocab_size: int
    source_length: int


# With fewer than four heads, TensorRT-RTX would choose other kernels than it does for a real model.
SMALL_T5 = ModelSizes("small T5", "t5", 128, 4, 2, 96, 300, 160)
SMALL_BART = ModelSizes("small BART", "bart", 128, 4, 2, 96, 300, 160)
SMALL_WHISPER = ModelSizes("small Whisper", "whisper", 128, 4, 2, 96, 400, 100)
T5_SMALL = ModelSizes("t5-small's size", "t5", 512, 8, 6, 2048, 32128, 512)
BART_LARGE = ModelSizes("bart-large's size", "bart", 1024, 16, 12, 4096, 50264, 1024)
WHISPER_BASE = ModelSizes("whisper-base's size", "whisper", 512, 8, 6, 2048, 51865, 1500)


def random_checkpoint(sizes: ModelSizes, seed: int = 0) -> Checkpoint:
    torch.manual_seed(seed)
    tokens = Table(torch.randn(sizes.vocab_size, sizes.width))
    model = Transformer(
        _stack(sizes, tokens, is_decoder=False),
        _stack(sizes, tokens, is_decoder=True),
        Linear(_matrix(sizes.vocab_size, sizes.width, gain=2.0)),
    )
    parameters = sum(parameter.numel() for parameter in model.parameters())
    info = ModelInfo(sizes.name, sizes.family, parameters, sizes.vocab_size, start_token=0)
    checkpoint = Checkpoint(info, model, Generation(0, {}), tokenizer=None, source_length=sizes.source_length)
    return _for_speech(checkpoint) if sizes.family == "whisper" else checkpoint


def _for_speech(checkpoint: Checkpoint) -> Checkpoint:
    """Add Whisper's convolutions and its token order: text, end, start, other special tokens, then timestamps."""
    model = checkpoint.model
    convolutions = (
        Linear(_matrix(model.width, TAPS * inputs), torch.zeros(model.width)) for inputs in (_BINS, model.width)
    )
    model.encoder = SpeechEncoder(model.encoder, *convolutions)
    model.alignment_heads = alignment_heads(model)
    no_timestamps = model.vocab_size - checkpoint.source_length - 2
    end, start, english, german, translate, transcribe, previous, no_speech = range(no_timestamps - 8, no_timestamps)
    speech = SpeechInfo(
        bins=_BINS,
        languages={"en": english, "de": german},
        language_names={"english": "en", "german": "de"},
        tasks={"translate": translate, "transcribe": transcribe},
        previous=previous,
        no_speech=no_speech,
        no_timestamps=no_timestamps,
        latest_start=10,
        alignment_heads=tuple(model.alignment_heads),
    )
    words = {f"w{token}": token for token in range(model.vocab_size)}
    file = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0")).to_str().encode()
    tokenizer = ShippedTokenizer(TokenizerInfo("tokenizer.json", "tokenizers", (), ()), {"tokenizer.json": file}, words)
    generation = Generation(start, {"eos_token_id": end, "suppress_tokens": list(range(start, no_timestamps))})
    info = replace(checkpoint.info, start_token=start)
    return Checkpoint(info, model, generation, tokenizer, checkpoint.source_length, speech)


def random_sources(lengths: list[int], vocab_size: int) -> list[list[int]]:
    draw = random.Random(0)
    return [[draw.randrange(1, vocab_size) for _ in range(length)] for length in lengths]


def sample_inputs(checkpoint: Checkpoint) -> Sequence[Inputs]:
    """Make three sources: token ids, or for a speech model windows of features."""
    if checkpoint.speech is None:
        return random_sources([9, 70, 23], checkpoint.model.vocab_size)
    return [babble(number, checkpoint.source_length, _BINS) for number in range(3)]


def random_sound(positions: int, seed: int) -> Array:
    """Make audio for this many encoder positions: noise, and a tone whose pitch changes ten times a second."""
    draw = np.random.default_rng(seed)
    seconds = np.arange(positions * FRAMES_PER_POSITION * HOP) / SAMPLE_RATE
    tenths = (10 * seconds).astype(int)
    pitches = draw.uniform(100, 4000, tenths[-1] + 1)[tenths]
    samples: Array = 0.3 * np.sin(2 * np.pi * pitches * seconds) + draw.normal(0, 0.01, len(seconds))
    return samples.astype(np.float32)


def untrained_drafter(design: str, sizes: ModelSizes) -> Design:
    model = random_checkpoint(sizes._replace(layers=1), seed=1).model
    if design == BlockDesign.convention:
        return BlockDesign(model, Linear(_matrix(sizes.width, sizes.width, gain=0.1)), _BLOCK)
    return AutoregressiveDesign(model)


def trained_drafter(design: str, checkpoint: Checkpoint, device: torch.device) -> TrainedDesign:
    """Train a drafter for a few steps on outputs that count upwards, check that its loss falls, and return it."""
    model = checkpoint.model
    pairs = [(source, list(range(10, 26))) for source in random_sources([12] * 16, model.vocab_size)]
    config = DrafterConfig(design, extras=8, block=_BLOCK, hidden=64, link_rank=16)
    drafter = TRAINED[design](model, config, torch.arange(100), filler=0)
    window = eager.encode_one(model, sample_inputs(checkpoint)[0]).states if model.is_speech else None

    def read_states(some: Sequence[Pair]) -> Array:
        assert window is not None
        return np.repeat(window.numpy(), len(some), axis=0)

    @torch.no_grad()
    def loss() -> float:
        states = None if window is None else window.to(device).expand(len(pairs), -1, -1)
        batch = run_verifier(model, pairs, checkpoint.info.start_token, states=states)
        return float(drafter.loss(batch, _BLOCK, progress=1.0))

    try:
        learner = Learner(checkpoint, drafter, device, pairs, None if window is None else read_states)
        before = loss()
        batch = learner.trace(pairs)
        for step in range(_TRAINING_STEPS):
            learner.step(batch, progress=0.1 + 0.5 * step / _TRAINING_STEPS)
        after = loss()
    finally:
        model.cpu()
        drafter.cpu()
    expect(after < before, f"The drafter's loss went from {before:.3f} to {after:.3f}.")
    return drafter


def _matrix(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
    return torch.randn(outputs, inputs).mul_(gain / inputs**0.5)


def _stack(sizes: ModelSizes, tokens: Table, is_decoder: bool) -> Stack:
    is_t5 = sizes.family == "t5"
    width = sizes.width
    distance_bias = Table(torch.randn(2 * _MAX_DISTANCE + 1, sizes.heads)) if is_t5 else None

    def bias(size: int) -> Tensor | None:
        return None if is_t5 else 0.1 * torch.randn(size)

    def linear(outputs: int, inputs: int = width) -> Linear:
        return Linear(_matrix(outputs, inputs), bias(outputs))

    def norm() -> Norm:
        return Norm(0.6 + 0.8 * torch.rand(width), bias(width), 1e-5)

    def layer() -> Layer:
        scale = (width // sizes.heads) ** -0.5
        own = Attention(norm(), linear(3 * width), linear(width), sizes.heads, scale, distance_bias=distance_bias)
        cross = None
        if is_decoder:
            cross = Attention(
                norm(), linear(width), linear(width), sizes.heads, scale, project_source=linear(2 * width)
            )
        feed_forward = FeedForward(
            norm(), linear(sizes.hidden), linear(width, sizes.hidden), "relu" if is_t5 else "gelu"
        )
        return Layer(own, cross, feed_forward, norm_first=sizes.family != "bart")

    layers = [layer() for _ in range(sizes.layers)]
    if is_t5:
        return Stack(tokens, layers, last_norm=norm())
    positions = Table(torch.randn(sizes.source_length, width))
    if sizes.family == "whisper":
        return Stack(tokens, layers, positions=positions, last_norm=norm())
    return Stack(tokens, layers, positions=positions, first_norm=norm())
