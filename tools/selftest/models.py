"""Random models and drafters, at a scale at which the output depends on the source."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.engines.bundle.manifest import ModelInfo
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.checkpoints.generation import Generation
from specdec.export.drafters.autoregressive import AutoregressiveDesign
from specdec.export.drafters.batch import run_verifier
from specdec.export.drafters.block import BlockDesign
from specdec.export.drafters.contract import Design
from specdec.export.drafters.designs import TRAINED
from specdec.export.drafters.trained import DrafterConfig, TrainedDesign
from specdec.export.model.transformer import Attention, FeedForward, Layer, Linear, Norm, Stack, Table, Transformer
from specdec.export.training.learner import Learner
from specdec.tools.selftest.report import expect

_REACH = 16  # of a distance bias
_BLOCK = 4
_TRAINING_STEPS = 12


class Blueprint(NamedTuple):
    name: str
    family: str  # t5 has distance biases and no other; bart has position tables and biases
    width: int
    heads: int
    layers: int
    hidden: int
    vocab_size: int
    source_length: int


# With fewer than four heads, TensorRT-RTX would choose other kernels than it does for a real model.
SMALL_T5 = Blueprint("small T5", "t5", 128, 4, 2, 96, 300, 160)
SMALL_BART = Blueprint("small BART", "bart", 128, 4, 2, 96, 300, 160)
T5_SMALL = Blueprint("t5-small's size", "t5", 512, 8, 6, 2048, 32128, 512)
BART_LARGE = Blueprint("bart-large's size", "bart", 1024, 16, 12, 4096, 50264, 1024)


def random_checkpoint(sizes: Blueprint, seed: int = 0) -> Checkpoint:
    torch.manual_seed(seed)
    tokens = Table(torch.randn(sizes.vocab_size, sizes.width))
    model = Transformer(
        _stack(sizes, tokens, is_decoder=False),
        _stack(sizes, tokens, is_decoder=True),
        Linear(_matrix(sizes.vocab_size, sizes.width, gain=2.0)),
    )
    parameters = sum(parameter.numel() for parameter in model.parameters())
    info = ModelInfo(sizes.name, sizes.family, parameters, sizes.vocab_size, start_token=0)
    return Checkpoint(info, model, Generation(0, {}), tokenizer=None, source_length=sizes.source_length)


def random_sources(lengths: list[int], vocab_size: int) -> list[list[int]]:
    draw = random.Random(0)
    return [[draw.randrange(1, vocab_size) for _ in range(length)] for length in lengths]


def untrained_drafter(design: str, sizes: Blueprint) -> Design:
    model = random_checkpoint(sizes._replace(layers=1), seed=1).model
    if design == BlockDesign.convention:
        return BlockDesign(model, Linear(_matrix(sizes.width, sizes.width, gain=0.1)), _BLOCK)
    return AutoregressiveDesign(model)


def trained_drafter(design: str, checkpoint: Checkpoint, device: torch.device) -> TrainedDesign:
    """After a few steps on outputs that merely count, in which its loss must fall. It comes back to the CPU."""
    model = checkpoint.model
    pairs = [(source, list(range(10, 26))) for source in random_sources([12] * 16, model.vocab_size)]
    config = DrafterConfig(design, extras=8, block=_BLOCK, hidden=64, link_rank=16)
    drafter = TRAINED[design](model, config, torch.arange(100), filler=0)
    try:
        learner = Learner(checkpoint, drafter, device, pairs)
        with torch.no_grad():
            before = float(drafter.loss(run_verifier(model, pairs, 0), _BLOCK, progress=1.0))
        batch = learner.trace(pairs)
        for step in range(_TRAINING_STEPS):
            learner.step(batch, progress=0.1 + 0.5 * step / _TRAINING_STEPS)
        with torch.no_grad():
            after = float(drafter.loss(run_verifier(model, pairs, 0), _BLOCK, progress=1.0))
    finally:
        model.cpu()
        drafter.cpu()
    expect(after < before, f"Its loss went from {before:.3f} to {after:.3f}.")
    return drafter


def _matrix(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
    return torch.randn(outputs, inputs).mul_(gain / inputs**0.5)


def _stack(sizes: Blueprint, tokens: Table, is_decoder: bool) -> Stack:
    is_t5 = sizes.family == "t5"
    width = sizes.width
    distance_bias = Table(torch.randn(2 * _REACH + 1, sizes.heads)) if is_t5 else None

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
        return Layer(own, cross, feed_forward, norm_first=is_t5)

    layers = [layer() for _ in range(sizes.layers)]
    if is_t5:
        return Stack(tokens, layers, last_norm=norm())
    return Stack(tokens, layers, positions=Table(torch.randn(sizes.source_length, width)), first_norm=norm())
