"""Whatever a checkpoint's three JSON files say, export gives transformers' output or refuses by name."""

import json
import os
import random
import shutil
from collections import Counter

import pytest
import torch
import transformers
from support import tiny

from specdec import runtime
from specdec.export import ExportError, export
from specdec.export.graphs.targets.portable import PortableTarget

CASES = int(os.environ.get("SPECDEC_SETTINGS_CASES", "12"))  # for each kind of model
ABSENT = object()
TEXTS = ["The rain is near , is n't it ?", " ÉTÉ 東京 a </s> b <pad> <new> c", "a b " * 40]

GENERATION = {
    "eos_token_id": [ABSENT, None, 7, [1, 2, *range(40, 90)]],
    "decoder_start_token_id": [ABSENT, 5, [5, 6]],
    "bos_token_id": [ABSENT, 9],
    "pad_token_id": [ABSENT, 8],
    "forced_bos_token_id": [0, 11],
    "forced_eos_token_id": [ABSENT, 12, [12, 13]],
    "max_length": [6, 20],
    "max_new_tokens": [5],
    "min_length": [0, 9],
    "min_new_tokens": [4],
    "no_repeat_ngram_size": [0, 1, 2],
    "repetition_penalty": [0.8, 1.0, 2.5],
    "suppress_tokens": [[], list(range(100, 190))],
    "begin_suppress_tokens": [list(range(20, 180))],
    "bad_words_ids": [[[token] for token in range(20, 120)], [[5, 6]]],
    "num_beams": [1, 3],
    "length_penalty": [0.6, 2.0],
    "early_stopping": [True, "never"],
    "renormalize_logits": [True],
    "temperature": [0, 0.7],
    "top_k": [0, 5],
    "top_p": [0.5],
    "use_cache": [False],
    "encoder_no_repeat_ngram_size": [0, 1],
    "encoder_repetition_penalty": [1.0, 3.0],
    "sequence_bias": [[[[30], 50.0]]],
    "exponential_decay_length_penalty": [[2, 3.0]],
    "guidance_scale": [1.0, 3.0],
    "remove_invalid_values": [False],
    "a_key_of_the_users": [True],
}
_EITHER = {"tie_word_embeddings": [ABSENT, True, False], "dtype": ["float16"], "is_encoder_decoder": [ABSENT, False]}
T5 = _EITHER | {
    "feed_forward_proj": [ABSENT, "relu", "gelu", "gated-gelu", "gated-silu"],
    "dense_act_fn": [ABSENT, "gelu", "relu", "gelu_new"],
    "is_gated_act": [ABSENT, True, False],
    "scale_decoder_outputs": [ABSENT, True, False],
    "layer_norm_epsilon": [ABSENT, 0.1],
    "relative_attention_max_distance": [ABSENT, 20],
    "num_decoder_layers": [ABSENT],
    "hidden_size": [48],
    "n_positions": [512],
}
BART = _EITHER | {
    "activation_function": [ABSENT, "relu", "gelu_new", "swish", "tanh"],
    "scale_embedding": [ABSENT, True, False],
    "normalize_before": [True],
    "add_final_layer_norm": [True],
    "static_position_embeddings": [True],
    "force_bos_token_to_be_generated": [True],
    "num_attention_heads": [4],
    "decoder_attention_heads": [2],
    "encoder_layerdrop": [0.5],
}
TOKENIZER = {
    "clean_up_tokenization_spaces": [ABSENT, True, False],
    "add_prefix_space": [True, False],
    "split_special_tokens": [True],
    "truncation_side": ["left", "right"],
    "padding_side": ["left"],
    "model_max_length": [ABSENT, 16, 10**30],
    "legacy": [True, False],
    "do_lower_case": [True],
    "add_bos_token": [True, False],
    "add_eos_token": [True, False],
    "extra_special_tokens": [["a"], ["<new>"]],
    "tokenizer_class": [ABSENT, "PreTrainedTokenizerFast"],
    "sp_model_kwargs": [{}, {"enable_sampling": True}],
}


def change(file, choices, count, draw):
    """Set some keys at random, and return them."""
    changes = {name: draw.choice(choices[name]) for name in draw.sample(sorted(choices), count)}
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({name: value for name, value in content.items() if value is not ABSENT}))
    return changes


def generated_checkpoint(original, folder, kind, draw):
    shutil.copytree(original, folder)
    changes = change(folder / "config.json", T5 if "t5" in kind else BART, draw.randint(0, 2), draw)
    generation = folder / "generation_config.json"
    if draw.random() < 0.3:  # as before there was such a file
        generation.unlink()
        generation = folder / "config.json"
    changes |= change(generation, GENERATION, draw.randint(0, 4), draw)
    return changes | change(folder / "tokenizer_config.json", TOKENIZER, draw.randint(0, 3), draw)


def transformers_outputs(folder, limit):
    """For each text: its ids, the output's ids and the output. None if transformers itself fails on the files."""
    try:
        model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        settings = model.generation_config
        length = {} if settings.max_length or settings.max_new_tokens else {"max_new_tokens": 10}
        outputs = []
        for text in TEXTS:
            source = tokenizer(text, truncation=True, max_length=min(tokenizer.model_max_length, limit))["input_ids"]
            ids = tiny.greedy(model, source, num_beams=settings.num_beams or 1, **length)
            outputs.append((source, ids, tokenizer.decode(ids, skip_special_tokens=True)))
    except Exception:
        return None, {}
    return None if report["missing_keys"] else outputs, length


def outcome_of(folder, changes):
    try:
        bundle = export(folder, folder / "bundle", max_batch_size=3, draft_lengths=[4])
    except ExportError as error:
        names = [*changes, *(repr(value) for value in changes.values() if isinstance(value, str))]
        names += ["has no tensor", "does not use"]  # a config that contradicts the weights: the tensor is named
        assert any(name in str(error) for name in names), (changes, error)
        return "refused"
    with runtime.Decoder(bundle, "cpu") as decoder:
        expected, length = transformers_outputs(folder, decoder.manifest.limits.source_length)
        if expected is None:
            return "not comparable"
        options = {"truncate": True, "split": "none", "protect": False, **length}
        for text, outputs in zip(TEXTS, expected, strict=True):
            result = decoder.generate(text, **options)
            assert (decoder.tokenize(text, **options), result.token_ids, result.text) == outputs, changes
    return "equal"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "bart", "marian", "pegasus"])
def test_export_equals_transformers_or_refuses_by_name(zoo, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(PortableTarget, "why_not_here", lambda _: "Emulating the GPU graphs is slow.")
    outcomes = Counter()
    for seed in range(CASES):
        folder = tmp_path / str(seed)
        changes = generated_checkpoint(zoo.folder(kind), folder, kind, random.Random(f"{kind} {seed}"))
        outcomes[outcome_of(folder, changes)] += 1
        shutil.rmtree(folder)
    assert outcomes["equal"] >= CASES / 4, outcomes  # refusing everything is no pass


def with_generation(zoo, kind, tmp_path, **settings):
    folder = shutil.copytree(zoo.folder(kind), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_settings_without_an_end_token_are_refused_with_two_fixes_that_work(zoo, tmp_path):
    folder = with_generation(zoo, "t5", tmp_path, decoder_start_token_id=0)
    with pytest.raises(ExportError, match=r'Add "eos_token_id": 1 to its generation_config.json.*--drop-setting'):
        export(folder, tmp_path / "bundle")
    with runtime.Decoder(export(folder, tmp_path / "endless", drop_settings=["eos_token_id"]), "cpu") as decoder:
        assert decoder.generate("a", forced_bos_token_id=1, max_new_tokens=3).finish_reason == "length"
    (folder / "generation_config.json").write_text('{"decoder_start_token_id": 0, "eos_token_id": 1}')
    with runtime.Decoder(export(folder, tmp_path / "bundle"), "cpu") as decoder:
        assert decoder.generate("a", forced_bos_token_id=1, max_new_tokens=3).token_ids == [1]


def test_settings_without_any_special_token_take_the_configs_and_say_so(zoo, tmp_path, caplog):
    folder = with_generation(zoo, "bart", tmp_path, max_new_tokens=6, temperature=0)
    with runtime.Decoder(export(folder, tmp_path / "bundle"), "cpu") as decoder:
        expected = tiny.greedy(zoo.model("bart"), [0, 9, 2], max_new_tokens=6, forced_eos_token_id=None)
        assert decoder.generate([0, 9, 2]).token_ids == expected
    assert "the config's are used: start 2, end 2" in caplog.text


def test_a_request_may_set_the_start_token(zoo):
    source, model = [5, 6, 7, 1], zoo.model("t5-v1.1")
    expected = tiny.greedy(model, source, max_new_tokens=6, decoder_start_token_id=9)
    assert zoo.decoder("t5-v1.1").generate(source, max_new_tokens=6, decoder_start_token_id=9).token_ids == expected
    assert expected != tiny.greedy(model, source, max_new_tokens=6)
