"""Exporting and training for Whisper: its settings, adapters, engines and drafters, and the real whisper-tiny."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from support import speech
from support.exporting import export_unchecked
from support.speech import ONE_ATTEMPT, sound

from specdec import runtime
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import AxisRange
from specdec.engines.errors import ExportError, InputError
from specdec.export import export
from specdec.export.training.train import train
from specdec.runtime.speech.audio import read_samples

CLIP = sound(5, seed=3)
SMALL = {"engines": "none", "max_batch_size": 2, "draft_lengths": [4]}


def exported_ids(folder, output, **settings):
    with runtime.Decoder(export_unchecked(folder, output, **SMALL | settings), "cpu") as decoder:
        return decoder.transcribe(CLIP, **ONE_ATTEMPT).token_ids


def edited(whisper, tmp_path, file="generation_config.json", **changes):
    folder = shutil.copytree(whisper.folder(), tmp_path / "model")
    saved = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    saved = {name: value for name, value in (saved | changes).items() if value is not None}
    (folder / file).write_text(json.dumps(saved))
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {"language": "hindi", "task": "translate", "forced_decoder_ids": None},
        {"forced_decoder_ids": [[1, 262], [2, 357], [3, 362]], "condition_on_prev_tokens": True},
        {"max_initial_timestamp_index": None, "prev_sot_token_id": None, "alignment_heads": [[1, 0]]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_fine_tunes_settings_are_followed_as_transformers_follows_them(changes, whisper, tmp_path):
    folder = edited(whisper, tmp_path, **changes)
    expected = speech.ids(transformers.WhisperForConditionalGeneration.from_pretrained(folder), CLIP)
    assert exported_ids(folder, tmp_path / "bundle") == expected != speech.ids(whisper.model("small"), CLIP)


def test_special_tokens_that_older_settings_lack_come_from_the_tokenizer(whisper, tmp_path):
    folder = edited(whisper, tmp_path, lang_to_id=None, task_to_id=None, no_timestamps_token_id=None)
    assert exported_ids(folder, tmp_path / "bundle") == speech.ids(whisper.model("small"), CLIP)


def test_defaults_are_stored_at_export(whisper, tmp_path, cli):
    flags = "--default", "language=french", "--default", "num_beams=2", "--default", "temperature=0,0"
    assert (
        cli(
            "export", whisper.folder(), "-o", tmp_path / "bundle", *flags, "--default", "no_speech_threshold=none"
        ).status
        == 0
    )
    with runtime.Decoder(tmp_path / "bundle", "cpu") as decoder:
        assert decoder.transcribe(CLIP).token_ids == speech.ids(
            whisper.model("small"), CLIP, language="fr", num_beams=2
        )


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"forced_decoder_ids": [[1, 5]]}, {}, "--drop-setting forced_decoder_ids"),
        ({"compression_ratio_threshold": 1.35}, {}, "--drop-setting compression_ratio_threshold"),
        ({"language": "elvish"}, {}, "does not know the language"),
        ({"no_timestamps_token_id": 300}, {}, "not this model's"),
        ({"file": "preprocessor_config.json", "feature_size": 128}, {}, "feature_size=128"),
        ({"file": "preprocessor_config.json", "sampling_rate": 8000}, {}, "sampling_rate=8000"),
        ({}, {"max_source_length": 50}, "always reads a whole window"),
        ({"forced_bos_token_id": 5}, {}, "--drop-setting forced_bos_token_id"),
        ({}, {"max_target_length": 4}, "prompt needs room"),
        ({}, {"prefix": "go: "}, "takes no prefix"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_followed_is_refused(changes, settings, message, whisper, tmp_path):
    with pytest.raises((ExportError, InputError), match=message):
        export(edited(whisper, tmp_path, **changes), tmp_path / "bundle", **SMALL, **settings)
    assert not (tmp_path / "bundle").exists()


def test_a_drafter_must_read_the_same_features(whisper, tmp_path):
    other = speech.save(speech.make_model(num_mel_bins=128), "small", tmp_path / "other")
    with pytest.raises(ExportError, match=r"reads 200 frames of 128 mel bins, and .* reads 200 frames of 80"):
        export(whisper.folder(), tmp_path / "bundle", drafter=other, **SMALL)


def test_a_lora_adapter_is_merged(whisper, tmp_path, cli):
    targets = ["q_proj", "k_proj", "v_proj", "fc1", "proj_out"]
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        copy.deepcopy(whisper.model("small")),
        peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False),
    ).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = speech.ids(adapted, CLIP)
    assert exported_ids(tmp_path / "adapter", tmp_path / "bundle", base=str(whisper.folder())) == expected
    assert expected != speech.ids(whisper.model("small"), CLIP)
    clip = speech.write_audio(tmp_path / "clip.wav", CLIP)
    done = cli("verify", tmp_path / "bundle", "-i", clip, "--against", tmp_path / "adapter", "--base", whisper.folder())
    assert done.out.startswith("1 of 1 identical")


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_engines_build_with_profiles_for_whole_windows(precision, whisper, tmp_path, cli, auto_engines):
    """The int8 bundle has a drafter. The other needs only one layer, which keeps the build short."""
    if precision == "int8":
        path = shutil.copytree(whisper.bundle(precision, "attached"), tmp_path / "bundle")
    else:
        model = speech.save(speech.make_model(encoder_layers=1, decoder_layers=1), "small", tmp_path / "model")
        path = export(model, tmp_path / "bundle", precision=precision, **SMALL)
    assert cli("build", path, "--engines", "tensorrt-rtx", "--compute-capability", "8.9").status == 0
    (built,) = Bundle.open(path).manifest.engines
    assert [each["width"] for each in built.engines["verifier"].profiles] == [AxisRange(1, 1, 1), AxisRange(2, 5, 5)]
    for name in ("encoder", "verifier"):
        assert {each["source"] for each in built.engines[name].profiles} == {AxisRange(100, 100, 100)}


def test_training_skips_a_bad_recording_and_goes_on_from_its_stored_states(whisper, tmp_path, caplog):
    recordings = shutil.copytree(whisper.recordings(), tmp_path / "recordings")
    (recordings / "notes.wav").write_text("not a recording")
    (recordings / "._0.wav").write_text("macOS")
    output = tmp_path / "model.pt"
    first = train(whisper.folder(), recordings, output, max_steps=20, device="cpu")
    assert [message for message in caplog.messages if "Skipping" in message and "notes.wav is not audio" in message]
    assert not [message for message in caplog.messages if "._0" in message]
    assert first.tokens_per_step > 1.1 * first.copy_tokens_per_step

    states = sorted((tmp_path / "model.pt.data").glob("states.*.npy"))
    assert len(states) == 44  # windows in 12 times 7.3 seconds
    assert train(whisper.folder(), recordings, output, minutes=60, max_steps=2, device="cpu").minutes
    assert sorted((tmp_path / "model.pt.data").glob("states.*.npy")) == states
    for file in states:
        file.write_bytes(b"")
    with pytest.raises(InputError, match="is damaged"):
        train(whisper.folder(), recordings, output, minutes=120, max_steps=2, device="cpu")


def test_training_names_what_it_lacks(whisper, tmp_path):
    speech.write_audio(tmp_path / "short.wav", sound(9))
    (tmp_path / "empty").mkdir()
    for given, settings, message in (
        (tmp_path / "empty", {}, "holds no recordings"),
        (tmp_path / "short.wav", {}, "has 0.2 minutes of distinct speech, and training needs at least 0.7"),
        (whisper.recordings(), {"design": "independent"}, "encoder twice"),
    ):
        with pytest.raises(InputError, match=message):
            train(whisper.folder(), given, tmp_path / "model.pt", max_steps=2, device="cpu", **settings)
    assert not (tmp_path / "model.pt").exists()


@pytest.mark.hub
def test_whisper_tiny_gives_transformers_ids_and_in_int8_the_words(whisper_tiny, tmp_path):
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    german = np.concatenate(list(read_samples(speech.SPOKEN["de"])))
    with runtime.Decoder(export_unchecked(name, tmp_path / "fp32", **SMALL), "cpu") as decoder:
        translated = decoder.transcribe(speech.SPOKEN["de"], task="translate", **ONE_ATTEMPT)
        assert translated.token_ids == speech.ids(model, german, task="translate")
    with runtime.Decoder(whisper_tiny, "cpu") as decoder:
        heard = decoder.transcribe(speech.SPOKEN["en"])
        assert (heard.language, heard.text.split()[-4:]) == ("en", ["it", "returns", "before", "dark."])
        heard = decoder.transcribe(speech.SPOKEN["de"])
        assert (heard.language, heard.text.split()[0]) == ("de", "Guten")
