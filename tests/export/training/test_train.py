"""Each drafter design learns a toy task, and training can be stopped, resumed and refused."""

import json
from itertools import islice

import pytest
import torch
from support.interrupts import interrupt
from support.toy import DESIGNS, UNSEEN

from specdec import runtime
from specdec.engines.bundle import Bundle
from specdec.export import ExportError, export
from specdec.export.model import mixed
from specdec.export.training import corpus, learner, run
from specdec.export.training.train import train


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
@pytest.mark.parametrize("design", DESIGNS)
def test_each_design_learns_and_changes_no_output(lab, kind, design, precision):
    with runtime.Decoder(lab.bundle(kind, design, precision), "cpu") as decoder:
        plain = ids(decoder.generate(text, draft_length=0) for text in UNSEEN)
        alone = [decoder.generate(text, draft_length=8) for text in UNSEEN]
        assert (
            ids(alone)
            == ids(decoder.generate_batch(UNSEEN))
            == ids(decoder.generate_batch(UNSEEN, draft_length=3))
            == plain
        )
    assert len({token for output in plain for token in output}) > 30  # the verifier has learned to count
    assert sum(map(len, plain)) / sum(result.stats.steps for result in alone) > 3  # copying gets about 1


def tokens_per_step_once_trained(lab, folder, design, device, steps=80):
    train(lab.model("t5-v1.1"), lab.texts, folder / "model.pt", design=design, max_steps=steps, device=device)
    with runtime.Decoder(export(folder / "model.pt", folder / "bundle", engines="none"), "cpu") as decoder:
        results = decoder.generate_batch(UNSEEN, draft_length=8)
    return sum(map(len, ids(results))) / sum(result.stats.steps for result in results)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and a CUDA build of torch")
@pytest.mark.parametrize("design", DESIGNS)
def test_each_design_learns_on_a_gpu(lab, tmp_path, design):
    assert tokens_per_step_once_trained(lab, tmp_path, design, "cuda") > 3


def test_a_drafter_learns_in_the_type_that_this_cpu_would_not_choose(lab, tmp_path, monkeypatch):
    """Emulated bfloat16 is slow, so the batches are small and the run is scored only at its start and end."""
    monkeypatch.setattr(learner, "_CPU_BATCH_TOKENS", 96)
    monkeypatch.setattr(run, "_REPORTS", 1)
    is_quicker = mixed._bf16_is_quicker
    monkeypatch.setattr(mixed, "_bf16_is_quicker", lambda device: not is_quicker(device))
    assert tokens_per_step_once_trained(lab, tmp_path, "attached", "cpu", steps=60) > 3


def test_the_file_is_plain_versioned_and_names_its_verifier(lab, tmp_path, cli):
    path = lab.drafter("bart", "attached")
    content = torch.load(path, weights_only=True)
    assert (content["format_version"], content["verifier"]["name"]) == (2, "toy-bart")
    assert cli("export", lab.model("bart"), "--drafter", path, "-o", tmp_path / "both").status == 0
    assert cli("verify", tmp_path / "both", "--against", path, "-i", lab.texts, "--limit", 2).status == 0
    for change, message in (
        ({}, "which is gone.*--drafter"),
        ({"format_version": 3}, "drafter format 3.*Upgrade"),
        ({"config": 5}, "damaged"),
    ):
        torch.save(content | change, tmp_path / "model.pt")
        with pytest.raises(ExportError, match=message):
            export(tmp_path / "model.pt", tmp_path / "bundle")
    torch.save(content | {"tensors": dict(islice(content["tensors"].items(), 3))}, tmp_path / "model.pt")
    with pytest.raises(ExportError, match="damaged"):
        export(lab.model("bart"), tmp_path / "bundle", drafter=tmp_path / "model.pt")


def test_a_stopped_run_resumes_to_the_same_weights(lab, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(learner, "_CPU_BATCH_TOKENS", 96)
    command = ("train", lab.model("bart"), "-i", lab.texts, "--max-steps", 12, "--prefix", "go: ", "--device", "cpu")
    assert cli(*command, "-o", tmp_path / "whole.pt").status == 0
    interrupt(monkeypatch, runtime.Decoder, "tokenize", at=300)
    interrupt(monkeypatch, learner.Learner, "step", at=7)
    assert cli(*command, "-o", tmp_path / "model.pt").status == 130  # while distilling
    with (tmp_path / "model.pt.data/pairs.bin").open("ab") as file:
        file.write(b"half a record, as a kill leaves")
    assert cli(*command, "-o", tmp_path / "model.pt").status == 130  # while learning
    assert "had another design" in cli(*command, "-o", tmp_path / "model.pt", "--design", "heads").err
    done = cli(*command, "-o", tmp_path / "model.pt")
    assert done.status == 0 and "Resuming" in done.err and "Distil" not in done.err

    whole, resumed = (torch.load(tmp_path / name)["tensors"] for name in ("whole.pt", "model.pt"))
    torch.testing.assert_close(resumed, whole)
    assert "--force" in cli(*command, "-o", tmp_path / "model.pt").err
    assert Bundle.open(export(tmp_path / "model.pt", tmp_path / "bundle")).manifest.generation["prefix"] == "go: "


def test_training_fits_itself_to_the_time(lab, tmp_path, monkeypatch):
    """On a clock that only training steps move."""
    from specdec.export.training import train as training

    clock, progress, step = [0.0], [], learner.Learner.step

    def timed(self, batch, done):
        clock[0] += 10
        progress.append(done)
        step(self, batch, done)

    for module in (training, run):
        monkeypatch.setattr(module, "monotonic", lambda: clock[0])
    monkeypatch.setattr(learner.Learner, "step", timed)
    monkeypatch.setattr(learner, "_CPU_BATCH_TOKENS", 96)
    assert train(lab.model("bart"), lab.texts, tmp_path / "model.pt", minutes=2, device="cpu").minutes == 2
    assert progress == pytest.approx([n / 12 for n in range(12)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"one\ntwo\n", "2 distinct texts"),
        (b"same\n" * 999, "1 distinct"),
        (b"...\n---\n", "0 distinct"),
        (b"a\n\xff", "line 2"),
    ],
)
def test_unusable_text_is_refused_before_the_weights_are_read(cli, tmp_path, text, message):
    config = tmp_path / "config.json"
    config.write_text('{"model_type": "t5"}')
    done = cli("train", tmp_path, "-i", "-", "-o", tmp_path / "model.pt", stdin=text)
    assert (done.status, done.err.count("\n")) == (1, 1) and message in done.err
    assert list(tmp_path.iterdir()) == [config]


def test_training_overwrites_no_checkpoint_and_mixes_no_data(lab, cli, tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pt")
    command = ("train", lab.model("bart"), "-i", lab.texts)
    assert "not a drafter" in cli(*command, "-o", tmp_path / "model.pt", "--force").err
    data = lab.drafter("t5-v1.1", "heads").with_name("t5-v1.1.data")
    assert "data for another model" in cli(*command, "-o", tmp_path / "new.pt", "--data", data).err


def test_held_out_text_is_never_trained_on(lab):
    folder = lab.drafter("bart", "heads").with_name("bart.data")
    pairs = corpus.Corpus(folder, json.loads((folder / "corpus.json").read_text())["identity"])
    held = {tuple(source) for source, _ in pairs.held_out()}
    batches = corpus.Feed(pairs, corpus.FeedPosition(), 320, list, lambda: None)
    trained = {tuple(source) for batch in islice(batches, 100) for source, _ in batch}
    assert len(held) > 30 and len(trained) > 250 and not held & trained


def test_texts_that_all_have_the_same_tokens_are_refused(lab, cli, tmp_path):
    texts = "\n".join(chr(0x4E00 + number) for number in range(300))  # each is one unknown token
    command = "train", lab.model("t5-v1.1"), "-i", "-", "-o", tmp_path / "model.pt", "--max-steps", 2, "--device", "cpu"
    done = cli(*command, stdin=texts.encode())
    assert done.status == 1 and "none is left to learn from" in done.err
