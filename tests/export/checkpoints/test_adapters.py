"""Adapters of each kind, against PEFT running them unmerged."""

import peft
import pytest
import torch
import transformers
from support import tiny
from support.exporting import export_unchecked

from specdec import runtime
from specdec.export import ExportError, export
from specdec.export.checkpoints import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SOURCES = tiny.sources(3)
TASK = {"task_type": "SEQ_2_SEQ_LM"}


def adapted(zoo, kind, folder, settings, vocab_size=None):
    """With weights that have moved, as after training."""
    torch.manual_seed(0)
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(zoo.folder(kind))
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(base, settings)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval().get_base_model()


def lora(*modules, **settings):
    return peft.LoraConfig(**TASK, r=4, target_modules=list(modules), **settings)


KINDS = {
    "ia3": ("t5", peft.IA3Config(**TASK), None),
    "loha": ("bart", peft.LoHaConfig(**TASK, target_modules=["v_proj"]), None),
    "resized": ("t5", lora("q"), tiny.VOCAB + 8),
    "resized and saved": ("bart", lora("q_proj", modules_to_save=["embed_tokens", "lm_head"]), tiny.VOCAB + 8),
    "tied embeddings": ("t5", lora("q", "embed_tokens"), None),
    "new trainable tokens": ("t5", lora("q", trainable_token_indices=list(range(150, 280))), tiny.VOCAB + 8),
    "trainable tokens": ("marian", lora("q_proj", trainable_token_indices=list(range(4, 150))), None),
}


@pytest.mark.parametrize("name", KINDS)
def test_an_adapter_gives_pefts_output_and_verify_agrees(zoo, tmp_path, cli, name):
    kind, settings, vocab_size = KINDS[name]
    model = adapted(zoo, kind, tmp_path / "adapter", settings, vocab_size)
    rules = {"max_new_tokens": 10, "no_repeat_ngram_size": 1}
    sources = [*SOURCES, [9, vocab_size - 1, 9]] if vocab_size else SOURCES
    expected = [tiny.greedy(model, source, **rules) for source in sources]
    assert expected[:3] != [tiny.greedy(zoo.model(kind), source, **rules) for source in SOURCES]
    with runtime.Decoder(export_unchecked(tmp_path / "adapter", tmp_path / "bundle"), "cpu") as decoder:
        assert [result.token_ids for result in decoder.generate_batch(sources, **rules)] == expected
    flags = "--against", tmp_path / "adapter", "--max-new-tokens", 8, "-i", "-"
    assert cli("verify", tmp_path / "bundle", *flags, stdin=b"the rain").out.startswith("1 of 1 identical")


def test_an_adapter_that_changes_no_weight_is_refused_by_name(zoo, tmp_path):
    adapted(zoo, "t5", tmp_path / "adapter", peft.PromptTuningConfig(**TASK, num_virtual_tokens=4))
    with pytest.raises(ExportError, match=r"cannot merge.*PROMPT_TUNING"):
        export(tmp_path / "adapter", tmp_path / "bundle")


def test_verify_catches_a_fault_in_our_own_merge(zoo, tmp_path, cli, monkeypatch):
    adapted(zoo, "bart", tmp_path / "adapter", lora("v_proj", "fc1"))
    monkeypatch.setattr(checkpoint, "merged_model", lambda _, config: (config, zoo.model("bart").state_dict()))
    export(tmp_path / "adapter", tmp_path / "bundle")
    flags = "--against", tmp_path / "adapter", "--max-new-tokens", 8, "-i", "-"
    done = cli("verify", tmp_path / "bundle", *flags, stdin=b"the rain")
    assert done.status == 1 and "FAIL" in done.out
