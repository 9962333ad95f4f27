"""Checkpoints in every form that users have them, and those that must be refused."""

import argparse
import copy
import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import tiny
from support.exporting import export_unchecked

from specdec import runtime
from specdec.export import ExportError, export

SOURCES = tiny.sources(3)


def assert_same_output(model, path, tmp_path, **options):
    with runtime.Decoder(export_unchecked(path, tmp_path / "bundle", **options), "cpu") as decoder:
        for source in SOURCES:
            assert decoder.generate(source, max_new_tokens=12).token_ids == tiny.greedy(
                model, source, max_new_tokens=12
            )


def altered(zoo, kind, tmp_path, tensors=None, **config):
    """A copy of a checkpoint. A tensor or a config value of None is removed."""
    folder = shutil.copytree(zoo.folder(kind), tmp_path / "model")
    weights = safetensors.torch.load_file(zoo.folder(kind) / "model.safetensors") | (tensors or {})
    weights = {name: tensor for name, tensor in weights.items() if tensor is not None}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return folder


@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "bart"])
@pytest.mark.parametrize("form", ["sharded", "bin", "sharded bin", "model.pt", "legacy model.pt", "saved again"])
def test_every_file_layout_gives_the_same_model(zoo, tmp_path, kind, form):
    model, path = zoo.model(kind), shutil.copytree(zoo.folder(kind), tmp_path / "model")
    (path / "model.safetensors").unlink()
    state = model.state_dict()
    if form == "sharded":
        model.save_pretrained(path, max_shard_size="100KB")
        assert len(list(path.glob("*.safetensors"))) > 2
    elif form == "bin":
        torch.save(state, path / "pytorch_model.bin")
    elif form == "sharded bin":
        shard_of = {name: f"part{index % 3}.bin" for index, name in enumerate(state)}
        for shard in set(shard_of.values()):
            torch.save({name: state[name] for name in state if shard_of[name] == shard}, path / shard)
        (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    elif form == "saved again":
        transformers.AutoModelForSeq2SeqLM.from_pretrained(zoo.folder(kind)).save_pretrained(path)
    else:
        path /= "model.pt"
        torch.save(state, path, _use_new_zipfile_serialization=form == "model.pt")
    assert_same_output(model, path, tmp_path)


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
@pytest.mark.parametrize(
    ("key", "prefix", "dtype"),
    [
        ("state_dict", "model.", torch.float32),
        ("model", "module.", torch.float16),
        ("model_state_dict", "module._orig_mod.model.", torch.bfloat16),
    ],
)
def test_a_training_scripts_file_loads_with_a_config_from_elsewhere(zoo, tmp_path, kind, key, prefix, dtype):
    model = copy.deepcopy(zoo.model(kind)).to(dtype)
    state = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    others = {
        "epoch": 3,
        "args": argparse.Namespace(lr=0.1, out=tmp_path),
        "best": np.float64(0.5),
        "losses": np.ones(2),
    }
    torch.save({key: state, "optimizer": {"state": {0: torch.ones(1)}}, **others}, tmp_path / "last.ckpt")
    with pytest.raises(ExportError, match=r"no config\.json beside.*--config"):
        export(tmp_path / "last.ckpt", tmp_path / "bundle")
    assert_same_output(copy.deepcopy(model).float(), tmp_path / "last.ckpt", tmp_path, config=zoo.folder(kind))
    assert (tmp_path / "bundle/tokenizer.json").exists()


def test_a_pickled_module_is_refused_with_the_line_that_saves_it_properly(zoo, tmp_path):
    torch.save(zoo.model("t5"), tmp_path / "model.pt")
    with pytest.raises(ExportError, match=r"T5ForConditionalGeneration.*torch.save\(model.state_dict\(\)"):
        export(tmp_path / "model.pt", tmp_path / "bundle", config=zoo.folder("t5"))


def lora(zoo, kind, folder, **settings):
    torch.manual_seed(0)
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(zoo.folder(kind))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, lora_alpha=12, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("t5-v1.1", {"target_modules": ["q", "v"], "use_rslora": True, "rank_pattern": {"v": 2}}),
        ("bart", {"target_modules": ["q_proj", "fc1"], "use_dora": True, "modules_to_save": ["layernorm_embedding"]}),
        ("bart", {"target_modules": ["lm_head"]}),  # which is tied to the embeddings
    ],
)
def test_a_lora_adapter_is_merged(zoo, tmp_path, kind, settings):
    model = lora(zoo, kind, tmp_path / "adapter", **settings).get_base_model()
    assert_same_output(model, tmp_path / "adapter", tmp_path)
    assert tiny.greedy(model, SOURCES[0], max_new_tokens=12) != tiny.greedy(
        zoo.model(kind), SOURCES[0], max_new_tokens=12
    )


def test_an_adapter_needs_its_own_base_model(zoo, tmp_path, cli):
    lora(zoo, "t5", tmp_path / "adapter", target_modules=["q"])
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(tmp_path / "gone")}))
    shallow = tiny.save(tiny.make_model("t5", num_layers=2), "t5", tmp_path / "shallow")
    for base, message in ((None, "--base MODEL"), (zoo.folder("bart"), "cannot apply"), (shallow, "does not fit")):
        with pytest.raises(ExportError, match=message):
            export(tmp_path / "adapter", tmp_path / "bundle", base=base)
    export(tmp_path / "adapter", tmp_path / "bundle", base=zoo.folder("t5"))
    flags = "--against", tmp_path / "adapter", "--base", zoo.folder("t5"), "--max-new-tokens", 8
    assert cli("verify", tmp_path / "bundle", *flags, "-i", "-", stdin=b"text").out.startswith("1 of 1 identical")


@pytest.mark.parametrize(("kind", "tied"), [("t5", True), ("t5", None), ("t5-v1.1", False)])
def test_t5_configs_from_before_transformers_5_scale_the_output_by_tying(zoo, tmp_path, kind, tied):
    folder = altered(zoo, kind, tmp_path, scale_decoder_outputs=None, tie_word_embeddings=tied)
    # The scale does not move the argmax, so look at the logits.
    example = json.loads((export(folder, tmp_path / "bundle") / "manifest.json").read_text())["examples"][0]
    expected = tiny.logits(zoo.model(kind), example["source"], [0, *example["target"][:-1]]).amax(dim=1)
    assert example["best"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_model_without_a_tokenizer_takes_ids_and_can_be_given_one(zoo, tmp_path, caplog):
    zoo.model("t5").save_pretrained(tmp_path / "model")
    assert_same_output(zoo.model("t5"), tmp_path / "model", tmp_path)
    assert "only token ids" in caplog.text
    with runtime.Decoder(tmp_path / "bundle", "cpu") as decoder, pytest.raises(runtime.InputError, match="--tokenizer"):
        decoder.generate("text")
    with runtime.Decoder(export(tmp_path / "model", tmp_path / "b", tokenizer=str(zoo.folder("t5"))), "cpu") as decoder:
        assert decoder.generate("text").text == zoo.decoder("t5").generate("text", max_new_tokens=256).text


@pytest.mark.parametrize(
    ("kind", "tensors", "config", "message"),
    [
        ("bart", {"model.decoder.adapter.weight": torch.ones(2)}, {}, "does not use: model.decoder.adapter.weight"),
        ("bart", {}, {"decoder_layers": 1}, "does not use: model.decoder.layers.1"),
        ("bart", {"model.encoder.layers.0.fc1.bias": None}, {}, "no tensor model.encoder.layers.0.fc1.bias"),
        ("t5-v1.1", {"lm_head.weight": None}, {"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ("t5", {}, {"d_ff": 81}, r"shape \(48, 80\), and its config implies \(48, 81\)"),
        ("t5", {"encoder.final_layer_norm.weight": torch.full([48], torch.nan)}, {}, "NaN"),
        ("t5", {}, {"model_type": "gpt2"}, "'gpt2', which is not supported.*t5, mt5, umt5, bart.*fairseq"),
        ("t5", {}, {"num_heads": "four"}, "config.json is not valid.*num_heads"),
        ("bart", {}, {"activation_function": "mish"}, "'mish' is not supported"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(zoo, tmp_path, kind, tensors, config, message):
    with pytest.raises(ExportError, match=message):
        export(altered(zoo, kind, tmp_path, tensors, **config), tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(zoo, tmp_path, name):
    folder = shutil.copytree(zoo.folder("t5"), tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(ExportError, match=name.removesuffix(".json")):
        export(folder, tmp_path / "bundle")


def test_a_checkpoint_that_would_run_code_is_refused(zoo, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (str(folder / "config.json"), str(tmp_path / "ran"))

    folder = shutil.copytree(zoo.folder("t5"), tmp_path / "model")
    torch.save({"shared.weight": Payload()}, folder / "model.pt")
    with pytest.raises(ExportError, match=r"would run code.*state_dict\(\)"):
        export(folder / "model.pt", tmp_path / "bundle")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
@pytest.mark.parametrize("wrapper", ["summarizer.", "net.backbone.", "pretrained_model.model."])
def test_a_wrapper_of_any_name_is_taken_off_and_its_own_head_left_out(zoo, tmp_path, caplog, kind, wrapper):
    state = {wrapper + name: tensor for name, tensor in zoo.model(kind).state_dict().items()}
    torch.save({"state_dict": state | {"v_head.summary.weight": torch.ones(1, 4)}}, tmp_path / "last.ckpt")
    assert_same_output(zoo.model(kind), tmp_path / "last.ckpt", tmp_path, config=zoo.folder(kind))
    assert "generation never uses them: (wrapper).v_head.summary.weight" in caplog.text


def test_a_head_that_generation_never_uses_is_left_out_with_a_notice(zoo, tmp_path, caplog):
    folder = altered(zoo, "bart", tmp_path, {"classification_head.dense.weight": torch.ones(2, 2)})
    assert_same_output(zoo.model("bart"), folder, tmp_path)
    assert "generation never uses them: classification_head.dense.weight" in caplog.text


def test_a_file_with_two_models_is_refused_with_both_names(zoo, tmp_path):
    state = zoo.model("t5").state_dict()
    torch.save({f"{role}.{name}": state[name] for role in ("student", "teacher") for name in state}, tmp_path / "a.pt")
    with pytest.raises(ExportError, match=r"several models, under 'student\.' and 'teacher\.'"):
        export(tmp_path / "a.pt", tmp_path / "bundle", config=zoo.folder("t5"))
