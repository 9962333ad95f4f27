"""The screened head gives the full product's best token and logit, bit for bit, also where int8 would mislead."""

import json

import numpy as np
import pytest
import torch
from support import tiny
from support.exporting import export_unchecked
from support.graphs import encode
from support.native import need_kernels, rewrite

from specdec.engines.backends.native.backend import KERNELS_VARIABLE, NativeBackend
from specdec.engines.bundle import Bundle
from specdec.engines.verifier import open_verifier
from specdec.engines.verifier.contract import Row
from specdec.engines.verifier.logits import BANNED

TOKENS = 1003  # which fills no panel
WIDTH = 96
SMALL_LIMITS = {"max_source_length": 32, "max_target_length": 24, "max_batch_size": 3}


def plain(model):
    pass


def set_head(model, weights):
    model.lm_head.weight.data = weights
    model.final_logits_bias.zero_()


def only_the_weights_round(model):
    """Every state is the same, and int8 holds it exactly. Tokens far apart differ by less than int8 can show."""
    last_norm = model.model.decoder.layers[-1].final_layer_norm
    last_norm.weight.data.zero_()
    last_norm.bias.data = torch.tensor([1.0, -1.0]).repeat(WIDTH // 2)
    weights = model.lm_head.weight.data
    set_head(model, weights[torch.arange(TOKENS) % 100] + 5e-3 * weights)


def only_the_states_round(model):
    """int8 holds the weights exactly. All tokens are alike, so the rounding of a state reorders them."""
    levels = torch.randint(-100, 100, (WIDTH,)).sign() * 100 + torch.randint(-27, 28, (TOKENS, WIDTH))
    levels[:, 0] = 127
    set_head(model, levels / 128)
    last_norm = model.model.decoder.layers[-1].final_layer_norm
    last_norm.weight.data[0], last_norm.bias.data[0] = 0, 100  # which leaves few levels for the other channels


def exact_ties(model):
    set_head(model, model.lm_head.weight.data[torch.arange(TOKENS) % 100])


def uneven_tokens_and_channels(model):
    weights = model.lm_head.weight.data * torch.logspace(-6, 0, TOKENS)[:, None] * torch.logspace(-4, 4, WIDTH)
    weights[::7] = 0
    set_head(model, weights)


def huge_states(model):
    """The int8 product overflows for the best token, because it applies that token's small scale only at the end."""
    last_norm = model.model.decoder.layers[-1].final_layer_norm
    last_norm.weight.data.zero_()
    last_norm.bias.data.fill_(1e35)
    weights = -torch.eye(WIDTH)[torch.arange(TOKENS) % WIDTH]
    weights[500] = -1e-6
    set_head(model, weights)


def make_bundle(folder, change, precision):
    model = tiny.make_model("bart", vocab_size=TOKENS, d_model=WIDTH, tie_word_embeddings=False)
    change(model)
    saved = tiny.save(model, "bart", folder / "model")
    return export_unchecked(saved, folder / "bundle", precision=precision, **SMALL_LIMITS)


def random_edits(draw, logits):
    """Ban or penalize the best tokens, raise a poor one to the top, or ban all."""
    order = logits.argsort()[::-1].tolist()
    choices = [
        {},
        dict.fromkeys(order[: draw.integers(1, 30)], BANNED),
        dict.fromkeys(order[:10], float(draw.uniform(0.9, 1.1))),
        {order[0]: 1.5, order[40]: 1e-3},
        dict.fromkeys(order, BANNED),
    ]
    return choices[draw.integers(len(choices))]


@pytest.mark.parametrize(
    ("change", "precision"),
    [
        (plain, "fp32"),
        (plain, "fp16"),
        (only_the_weights_round, "fp32"),
        (exact_ties, "bf16"),
        (only_the_states_round, "fp32"),
        (uneven_tokens_and_channels, "fp32"),
        (huge_states, "fp32"),
    ],
)
def test_the_best_token_and_its_logit_are_the_full_products(tmp_path, monkeypatch, change, precision):
    kernels = need_kernels()
    bundle = Bundle.open(make_bundle(tmp_path, change, precision))
    draw = np.random.default_rng(0)
    for name in kernels:
        monkeypatch.setenv(KERNELS_VARIABLE, name)
        verifier = open_verifier(NativeBackend(bundle, threads=2), bundle.manifest.limits)
        for _ in range(12):
            encode(verifier, [draw.integers(4, TOKENS, 9).tolist() for _ in range(3)])
            targets = [draw.integers(4, TOKENS, width).tolist() for width in (17, 1, 8)]
            unedited = verifier.verify([Row(tokens, 0, wants_logits=True) for tokens in targets])
            edits = [[random_edits(draw, logits) for logits in verdict.logits] for verdict in unedited]
            screened, full = (
                verifier.verify([Row(tokens, 0, own, wants_logits) for tokens, own in zip(targets, edits, strict=True)])
                for wants_logits in (False, True)
            )
            assert [(each.best, each.scores) for each in screened] == [(each.best, each.scores) for each in full]


def test_most_logits_are_never_computed(tmp_path):
    need_kernels()
    folder = make_bundle(tmp_path, plain, "fp32")
    program = json.loads((folder / "verifier.native.json").read_text())
    program["instructions"].append({"op": "save", "input": program["instructions"][-1]["input"], "tensor": "logits"})
    rewrite(folder, "verifier.native.json", program)
    bundle = Bundle.open(folder)
    verifier = open_verifier(NativeBackend(bundle, threads=1), bundle.manifest.limits)
    encode(verifier, [[5, 6, 7]])
    (verdict,) = verifier.verify([Row([2], 0)])
    (logits,) = verifier.slots.backend.bind("verifier", {"batch": 1, "tokens": 1, "top": 1}).host["logits"]
    assert logits.argmax() == verdict.best[0] and np.isfinite(logits).mean() < 0.2
