"""`specdec verify`."""

import re
import shutil

import pytest
import safetensors.torch
import torch
from support import tiny

from specdec.export import export
from specdec.export.checkpoints import checkpoint

TEXTS = ["First line é.", "", "東京 \u2028 third\x0cline", "   ", "The last."]
SHORT = ("--max-new-tokens", 8, "--no-repeat-ngram-size", 1)
PLAIN = "\n".join(TEXTS) + "\n"


def verify(cli, bundle, model, *options):
    return cli("verify", bundle, "--against", model, "-i", "-", *SHORT, *options, stdin=PLAIN.encode())


@pytest.mark.parametrize("form", ["folder", "model.pt"])
def test_verify_passes_a_faithful_bundle(zoo, cli, tmp_path, form):
    model = shutil.copytree(zoo.folder("bart"), tmp_path / "model")
    if form == "model.pt":  # beside other weights, which must not be taken in its place
        tiny.make_model("bart", seed=1).save_pretrained(model)
        torch.save(zoo.model("bart").state_dict(), model := model / "model.pt")
    done = verify(cli, zoo.bundle("bart"), model)
    assert (done.status, done.out.split(",")[0]) == (0, "3 of 3 identical")


@pytest.mark.parametrize(("margin", "status", "word"), [(0.0005, 0, "near tie"), (2.0, 1, "FAIL")])
def test_verify_prints_the_references_margin_and_fails_on_a_large_one(zoo, cli, tmp_path, margin, status, word):
    """Raise the runner-up's bias in the reference until it wins the first token by `margin`."""
    top = tiny.logits(zoo.model("bart"), tiny.make_tokenizer("bart")(TEXTS[0])["input_ids"], [2])[0].topk(2)
    model = shutil.copytree(zoo.folder("bart"), tmp_path / "model")
    weights = safetensors.torch.load_file(zoo.folder("bart") / "model.safetensors")
    weights["final_logits_bias"][0, top.indices[1]] += top.values[0] - top.values[1] + margin
    safetensors.torch.save_file(weights, model / "model.safetensors")
    done = verify(cli, zoo.bundle("bart"), model, "--limit", 1)
    found = re.search(rf"line 1: token 1 is .* margin (\S+) \({word}\)", done.out)
    assert done.status == status
    assert float(found[1]) == pytest.approx(margin, abs=1e-4)


def test_verify_notices_another_tokenizer(zoo, cli, tmp_path):
    bundle = export(zoo.folder("bart"), tmp_path / "bundle", tokenizer=str(zoo.folder("t5")))
    done = verify(cli, bundle, zoo.folder("bart"))
    assert done.status == 1 and "tokenizers give different ids" in done.out


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_without_a_gpu_a_16_bit_bundle_is_emulated_and_that_is_said(zoo, cli, tmp_path, precision):
    bundle = zoo.bundle("bart", precision)
    done = verify(cli, bundle, zoo.folder("bart"), "--device", "cpu", "--quiet")
    assert done.status == 0 and "0 wrong (by emulation, not on a GPU)" in done.out and "emulated" in done.err
    on_cpu = verify(cli, bundle, zoo.folder("bart"), "--backend", "onnxruntime-cpu")
    assert on_cpu.status == 0 and on_cpu.out.endswith(" 0 wrong\n")
    other = tiny.save(tiny.make_model("bart", seed=1), "bart", tmp_path / "other")
    assert verify(cli, bundle, other, "--device", "cpu").status == 1


def test_a_gpu_is_used_if_there_is_one_and_never_emulated_if_it_was_asked_for(zoo, cli, machine):
    bundle, model = zoo.bundle("bart", "fp16"), zoo.folder("bart")
    assert "0 wrong\n" in verify(cli, bundle, model).out
    machine.driver.count = 0
    assert "by emulation" in verify(cli, bundle, model).out
    assert "no cuda:0" in verify(cli, bundle, model, "--device", "cuda").err


def test_verify_does_not_share_exports_reading_of_a_checkpoint(zoo, cli, tmp_path, monkeypatch):
    settings = checkpoint.architecture_settings
    monkeypatch.setattr(
        checkpoint, "architecture_settings", lambda *given: settings(*given) | {"scale_embedding": True}
    )
    done = verify(cli, export(zoo.folder("bart"), tmp_path / "bundle"), zoo.folder("bart"))
    assert done.status == 1 and "FAIL" in done.out
