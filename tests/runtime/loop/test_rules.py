"""Each generation setting is honoured at every draft position, or refused by name."""

import json
import shutil

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.drafting import scripted

from specdec import runtime
from specdec.export import ExportError, export
from specdec.export.checkpoints import generation

SOURCE = tiny.sources(1, seed=3)[0]
BASE = {"max_new_tokens": 24}

# For each setting, values that must change the output `free`, which the model gives without it.
CASES = {
    "eos_token_id": lambda free: {"eos_token_id": [free[6], 3]},
    "forced_bos_token_id": lambda free: {"forced_bos_token_id": 17},
    "forced_eos_token_id": lambda free: {"forced_eos_token_id": [19, 18]},
    "max_length": lambda free: {"max_length": 9, "max_new_tokens": None},
    "max_new_tokens": lambda free: {"max_new_tokens": 7},
    "min_length": lambda free: {"eos_token_id": free[2], "min_length": 4},
    "min_new_tokens": lambda free: {"eos_token_id": free[2], "min_new_tokens": 3},
    "no_repeat_ngram_size": lambda free: {"no_repeat_ngram_size": 2},
    "sequence_bias": lambda free: {"sequence_bias": [[free[3:5], -float("inf")], [[free[0], 30], 50.0]]},
    "repetition_penalty": lambda free: {"repetition_penalty": 1.7},
    "stop_strings": lambda free: {
        "stop_strings": [
            text for text in tiny.make_tokenizer("bart").batch_decode([[token] for token in free[2:]]) if text.isascii()
        ][:1]
    },
    "suppress_tokens": lambda free: {"suppress_tokens": [free[3], free[9]]},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": [free[0]]},
    "bad_words_ids": lambda free: {"bad_words_ids": [free[2:5], [free[12]]]},
}

# These are in test_search.py.
SEARCH = {"length_penalty", "early_stopping", "renormalize_logits", "do_sample", "temperature", "top_k", "top_p"}


def with_settings(zoo, kind, folder, **settings):
    shutil.copytree(zoo.folder(kind), folder)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings | {"_from_model_config": False}))
    return folder


@pytest.mark.parametrize("name", [name for name in generation.HONOURED if name not in SEARCH])
def test_a_checkpoints_setting_holds_inside_drafts(zoo, tmp_path, name):
    free = tiny.greedy(zoo.model("bart"), SOURCE, **BASE)
    settings = BASE | CASES[name](free)
    folder = with_settings(zoo, "bart", tmp_path / "model", **settings)
    expected = tiny.greedy(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), SOURCE, tokenizer=tiny.make_tokenizer("bart")
    )
    without = {key: value for key, value in (BASE | settings).items() if key != name and value is not None}
    assert expected != tiny.greedy(zoo.model("bart"), SOURCE, **BASE | without)

    with runtime.Decoder(export(folder, tmp_path / "bundle"), "cpu") as decoder:
        assert decoder.generate(SOURCE, draft_length=0).token_ids == expected
        for script in (free, expected):  # one drafts what the rule forbids, the other what it calls for
            with scripted(decoder, (SOURCE, script)):
                assert decoder.generate(SOURCE, draft_length=8).token_ids == expected


@given(st.data())
def test_rules_combine_as_in_transformers(zoo, data):
    kind = data.draw(st.sampled_from(["t5-v1.1", "bart"]))
    decoder, model = zoo.decoder(kind), zoo.model(kind)
    free = tiny.greedy(model, SOURCE, **BASE)
    likely = st.sampled_from(sorted(set(free) - {2}))
    optional = {
        "eos_token_id": st.lists(likely, min_size=1, max_size=2),
        "min_length": st.integers(0, 12),
        "forced_bos_token_id": st.just(3),
        "no_repeat_ngram_size": st.integers(1, 4),
        "repetition_penalty": st.sampled_from([0.5, 1.3, 3.0]),
        "suppress_tokens": st.lists(likely, min_size=1, max_size=12),
        "begin_suppress_tokens": st.lists(likely, min_size=1, max_size=4),
        "bad_words_ids": st.lists(st.lists(likely, min_size=1, max_size=2), min_size=1, max_size=9),
    }
    options = BASE | data.draw(st.fixed_dictionaries({}, optional=optional))
    expected = tiny.greedy(model, SOURCE, **options)
    with scripted(decoder, (SOURCE, data.draw(st.sampled_from([free, expected])))):
        assert decoder.generate(SOURCE, draft_length=6, **options).token_ids == expected


def test_a_request_replaces_or_switches_off_the_checkpoints_settings(zoo, tmp_path):
    folder = with_settings(zoo, "t5", tmp_path / "model", max_new_tokens=5, forced_bos_token_id=9)
    with runtime.Decoder(export(folder, tmp_path / "bundle"), "cpu") as decoder:
        result = decoder.generate(SOURCE, max_length=12, forced_bos_token_id=None)
    assert result.token_ids == tiny.greedy(zoo.model("t5"), SOURCE, max_length=12)


def test_with_no_length_set_a_request_runs_to_the_bundles_limit(zoo):
    result = zoo.decoder("t5").generate(SOURCE, suppress_tokens=[1])
    assert (len(result.token_ids), result.finish_reason) == (340, "length")


def test_without_a_generation_config_the_model_config_decides(zoo, tmp_path):
    folder = shutil.copytree(zoo.folder("bart"), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text()) | {"forced_bos_token_id": 0, "max_length": 11}
    (folder / "config.json").write_text(json.dumps(config))
    expected = tiny.greedy(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), SOURCE)
    with runtime.Decoder(export(folder, tmp_path / "bundle"), "cpu") as decoder:
        assert decoder.generate(SOURCE).token_ids == expected
    assert (expected[0], len(expected)) == (0, 10)


def test_every_other_key_of_a_generation_config_is_refused_unless_it_cannot_matter(zoo, tmp_path):
    harmless = {*generation.HONOURED, *generation._INERT, "num_beams"}
    names = sorted(transformers.GenerationConfig().to_dict().keys() - harmless)
    assert {"force_words_ids", "encoder_no_repeat_ngram_size", "max_time"} <= set(names)
    for name in names:
        with pytest.raises(ExportError, match=f"sets {name}=2.*--drop-setting {name}"):
            export(with_settings(zoo, "t5", tmp_path / name, **{name: 2}), tmp_path / "bundle")


def test_a_key_that_transformers_does_not_know_is_ignored_and_named(zoo, tmp_path, caplog):
    folder = with_settings(zoo, "t5", tmp_path / "model", input_ids=[[1, None]], max_new_tokens=9)
    expected = tiny.greedy(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), SOURCE)
    with runtime.Decoder(export(folder, tmp_path / "bundle"), "cpu") as decoder:
        assert decoder.generate(SOURCE).token_ids == expected
    assert "as transformers ignores them: input_ids" in caplog.text


def test_a_refused_setting_can_be_dropped_by_name(zoo, tmp_path, cli):
    folder = with_settings(zoo, "t5", tmp_path / "model", encoder_no_repeat_ngram_size=3, num_return_sequences=1)
    assert cli("export", folder, "-o", tmp_path / "b", "--drop-setting", "encoder_no_repeat_ngram_size").status == 0


def test_export_lists_the_settings_and_says_when_the_checkpoint_wants_beams(zoo, tmp_path, cli):
    folder = with_settings(zoo, "bart", tmp_path / "model", num_beams=4, length_penalty=2.0, min_length=5)
    done = cli("export", folder, "-o", tmp_path / "bundle")
    assert done.status == 0
    assert "min_length=5" in done.err
    assert "num_beams=4" in done.err and "uses it by default" in done.err and "--num-beams 1" in done.err
