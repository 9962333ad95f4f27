"""A drafter of format 1 and its distilled data can be trained further, and started from."""

import shutil

import pytest
import torch


def training(stored, model="model"):
    return "train", stored / model, "-i", stored / "texts", "--prefix", "go: ", "--max-steps", 3, "--device", "cpu"


@pytest.mark.parametrize("design", ["attached", "independent", "heads"])
def test_a_run_starts_from_it(stored, cli, design):
    done = cli(*training(stored), "--design", design, "--from", stored / f"{design}.pt", "-o", stored / "new.pt")
    assert done.status == 0 and "unchecked" not in done.err, done.err
    assert torch.load(stored / "new.pt")["tokens_per_step"] > 4  # three updates from nothing give under 2


def test_it_is_started_from_with_a_warning_once_its_model_is_gone(stored, cli):
    shutil.move(stored / "model", stored / "tuned")
    done = cli(*training(stored, "tuned"), "--from", stored / "attached.pt", "-o", stored / "new.pt")
    assert done.status == 0 and "token map goes unchecked" in done.err, done.err


def test_more_minutes_continue_it_on_its_data(stored, cli):
    distilled = (stored / "distilled/pairs.bin").read_bytes()
    done = cli(*training(stored), "--data", stored / "distilled", "-o", stored / "attached.pt", "--minutes", 5)
    assert done.status == 0 and "Continuing" in done.err, done.err
    assert (stored / "distilled/pairs.bin").read_bytes() == distilled
    assert torch.load(stored / "attached.pt")["tokens_per_step"] > 4


def test_its_score_reaches_a_new_bundle(stored, cli):
    score = f"{torch.load(stored / 'attached.pt')['tokens_per_step']:.2f} tokens a step on held-out text, after"
    assert cli("export", stored / "attached.pt", "-o", stored / "new", "--engines", "none").status == 0
    assert score in cli("info", stored / "new").out and score in cli("info", stored / "attached.pt").out
