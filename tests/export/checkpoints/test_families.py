"""Every family against transformers: logits, greedy and beam ids, tokens, languages, engines and training."""

import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from support import tiny
from support.drafting import batch_of, scripted
from support.exporting import export_unchecked
from support.graphs import feed, verifier_for
from support.tiny import AWKWARD

from specdec import runtime
from specdec.engines.bundle import Bundle
from specdec.export import export
from specdec.export.training.train import train

SOURCES = tiny.sources(3)
PAIRS = {
    "mbart": [("en_XX", "ro_RO"), ("de_DE", "en_XX"), ("fr_XX", "ja_XX")],
    "mbart50": [("en_XX", "pl_PL"), ("de_DE", "en_XX"), ("fr_XX", "ja_XX")],
    "m2m100": [("en", "fr"), ("de", "zu"), ("af", "en")],
    "nllb": [("eng_Latn", "fra_Latn"), ("deu_Latn", "zho_Hans"), ("ace_Arab", "eng_Latn")],
}


def languages(kind, pair=0):
    """As we take them, and as transformers' generate does."""
    if kind not in PAIRS:
        return {}, {}
    source, target = PAIRS[kind][pair]
    token = tiny.make_tokenizer(kind).convert_tokens_to_ids(f"__{target}__" if kind == "m2m100" else target)
    theirs = {"decoder_start_token_id" if kind == "mbart" else "forced_bos_token_id": token}
    return {"source_lang": source, "target_lang": target}, theirs


@pytest.mark.parametrize("portable", [False, True], ids=["cpu", "portable"])
@pytest.mark.parametrize("kind", tiny.OTHERS)
def test_logits_equal_transformers(zoo, kind, portable):
    draw = np.random.default_rng(0)
    sources, targets = ([draw.integers(4, 200, n).tolist() for n in lengths] for lengths in ((330, 9), (320, 33)))
    found = feed(verifier_for(zoo.bundle(kind), portable), sources, targets, [17, 3])
    for source, target, logits in zip(sources, targets, found, strict=True):
        np.testing.assert_allclose(logits, tiny.logits(zoo.model(kind), source, target), atol=2e-3)


@pytest.mark.parametrize("kind", [*tiny.OTHERS, "mt5"])
def test_greedy_and_beam_ids_equal_transformers_and_drafts_change_nothing(zoo, kind):
    decoder, model, (ours, theirs) = zoo.decoder(kind), zoo.model(kind), languages(kind)
    rules = {"max_new_tokens": 14, "no_repeat_ngram_size": 2, "suppress_tokens": [model.config.pad_token_id]}
    expected = [tiny.greedy(model, source, **rules, **theirs) for source in SOURCES]
    flawed = [[5 if at % 5 == 4 else token for at, token in enumerate(ids)] for ids in expected]
    assert [r.token_ids for r in decoder.generate_batch(SOURCES, **rules, **ours)] == expected
    with scripted(decoder, *zip(SOURCES, flawed, strict=True)):
        assert [r.token_ids for r in decoder.generate_batch(SOURCES, draft_length=6, **rules, **ours)] == expected
    beams = [tiny.greedy(model, source, num_beams=3, **rules, **theirs) for source in SOURCES]
    assert [r.token_ids for r in decoder.generate_batch(SOURCES, num_beams=3, **rules, **ours)] == beams != expected


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize("kind", tiny.OTHERS)
def test_tokens_and_text_equal_the_tokenizers(zoo, kind):
    decoder, original = zoo.decoder(kind), transformers.AutoTokenizer.from_pretrained(zoo.folder(kind))
    ours, _ = languages(kind, 1)
    if ours:
        original.src_lang = ours["source_lang"]
    for text in [*AWKWARD, ">>fra<< it 's the rain , is n't it ?", "ends so</s>", "a <extra_id_0> b __fr__ en_XX"]:
        assert decoder.tokenize(text, **ours) == original(text)["input_ids"]
        written = original(**{"text" if ours else "text_target": text}, add_special_tokens=False)["input_ids"]
        assert decoder.tokenizer.encode_target(text) == written
    draw = random.Random(0)
    for _ in range(60):
        ids = [
            draw.randrange(min(len(original), decoder.manifest.model.vocab_size)) for _ in range(draw.randint(0, 12))
        ]
        text = decoder.tokenizer.decode(ids)
        assert text == original.decode(ids, skip_special_tokens=True)
        assert all(text.startswith(decoder.tokenizer.settled(ids[:count])) for count in range(len(ids)))


@pytest.mark.parametrize("kind", PAIRS)
def test_three_language_pairs_share_a_batch(zoo, kind):
    decoder, original, text = zoo.decoder(kind), tiny.make_tokenizer(kind), "the rain is near"
    rules, expected, streams = {"max_new_tokens": 10, "min_new_tokens": 9, "suppress_tokens": [1]}, [], []
    for pair in range(3):
        ours, theirs = languages(kind, pair)
        original.src_lang = ours["source_lang"]
        expected.append(tiny.greedy(zoo.model(kind), original(text)["input_ids"], **rules, **theirs))
        streams.append(decoder.stream(text, **rules, **ours))
    sizes = []
    decoder.watch_steps(sizes.append)
    for stream in streams:
        list(stream)
    decoder.watch_steps(None)
    assert [stream.result.token_ids for stream in streams] == expected
    assert sizes[0] == len(set(map(tuple, expected))) == 3


@pytest.mark.parametrize("kind", PAIRS)
def test_a_missing_or_unknown_language_raises(zoo, kind):
    ours, _ = languages(kind)
    for name in ours:
        with pytest.raises(runtime.InputError, match=f"needs {name}"):
            zoo.decoder(kind).generate("text", **ours | {name: None})
        with pytest.raises(runtime.InputError, match=f"Unknown {name} 'english'.* like en"):
            zoo.decoder(kind).generate("text", **ours | {name: "english"})
    with pytest.raises(runtime.InputError, match="takes no target_lang"):
        zoo.decoder("t5").generate("text", target_lang=ours["target_lang"])


@pytest.mark.parametrize("kind", ["mbart", "nllb", "m2m100"])
def test_languages_given_at_export_are_defaults_and_verify_follows_them(zoo, tmp_path, cli, kind):
    (source, target), (_, other) = PAIRS[kind][:2]
    flags = "--source-lang", source, "--target-lang", target
    assert cli("export", zoo.folder(kind), "-o", tmp_path / "b", *flags).status == 0
    for extra in ((), ("--target-lang", other, "--num-beams", 2)):
        settings = "--max-new-tokens", 8, "--suppress-tokens", 1, *extra
        done = cli("verify", tmp_path / "b", "--against", zoo.folder(kind), "-i", "-", *settings, stdin=b"the rain\n")
        assert done.out.startswith("1 of 1 identical"), done


@pytest.mark.parametrize("kind", ["mbart", "nllb"])
def test_truncation_keeps_the_language_code(zoo, kind):
    original, (ours, _) = tiny.make_tokenizer(kind), languages(kind)
    expected = original("a b " * 400, truncation=True, max_length=350)["input_ids"]
    assert zoo.decoder(kind).tokenize("a b " * 400, truncate=True, **ours) == expected


def test_marians_target_language_goes_before_the_source(zoo):
    expected = tiny.make_tokenizer("marian")(">>deu<< the rain")["input_ids"]
    assert zoo.decoder("marian").tokenize("the rain", target_lang="deu") == expected


def test_nothing_is_copied_between_different_vocabularies(zoo):
    decoder = zoo.decoder("marian-apart")
    assert batch_of(decoder).planner.copier is None
    assert decoder.generate([250, 0], max_new_tokens=3).stats.source_tokens == 2  # an id that the output lacks


@pytest.mark.parametrize("kind", tiny.OTHERS)
def test_a_drafter_trains_and_changes_no_output(zoo, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("specdec.export.training.learner._CPU_BATCH_TOKENS", 60)
    draw, folder = random.Random(0), shutil.copytree(zoo.folder(kind), tmp_path / "model")
    transformers.GenerationConfig.from_pretrained(folder, max_new_tokens=6).save_pretrained(folder)
    (tmp_path / "texts").write_text("\n".join("".join(draw.choices("abcdefgh ", k=9)) for _ in range(210)))
    train(folder, tmp_path / "texts", tmp_path / "model.pt", max_steps=3, device="cpu", **languages(kind)[0])
    # Export's own check compares the drafter's graphs with torch. These four have every layer that T5 and BART lack.
    export_it = export if kind in ("umt5", "marian-apart", "mbart50", "nllb") else export_unchecked
    bundle = export_it(tmp_path / "model.pt", tmp_path / "bundle", precision="int8")
    with runtime.Decoder(bundle, "cpu") as decoder:
        drafted, plain = (decoder.generate("a bad egg", draft_length=n, min_new_tokens=5) for n in (4, 0))
    assert drafted.token_ids == plain.token_ids and drafted.stats.drafted > 0


@pytest.mark.parametrize("kind", ["umt5", "marian-apart", "mbart50", "nllb"])
def test_engines_build(tmp_path, cli, auto_engines, kind):
    """These four have every layer that T5 and BART lack. One layer and one source profile keep the build short."""
    depths = ("num_layers", "num_decoder_layers") if kind == "umt5" else ("encoder_layers", "decoder_layers")
    model = tiny.save(tiny.make_model(kind, **dict.fromkeys(depths, 1)), kind, tmp_path / "model")
    flags = "--precision", "fp16", "--draft-lengths", 4, "--engines", "tensorrt-rtx", "--compute-capability", 8.9
    done = cli("export", model, "-o", tmp_path / "bundle", "--max-source-length", 64, *flags)
    assert done.status == 0, done.err
    assert set(Bundle.open(tmp_path / "bundle").manifest.engines[0].engines) == {"encoder", "verifier", "ranking"}


def test_a_users_own_language_codes_may_have_any_shape(zoo, tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz"]
    vocab, codes = {piece: index for index, piece in enumerate(pieces)}, ["en", "<Plattdüütsch>", "zh-Hant-TW"]
    original = transformers.NllbTokenizer(vocab=vocab, merges=[], extra_special_tokens=codes, src_lang="en")
    zoo.model("nllb").save_pretrained(tmp_path / "model")
    original.save_pretrained(tmp_path / "model")
    with runtime.Decoder(export(tmp_path / "model", tmp_path / "bundle"), "cpu") as decoder:
        assert set(decoder.manifest.languages.codes) == set(codes)
        result = decoder.generate("the rain", source_lang=codes[1], target_lang=codes[2], max_new_tokens=6)
    original.src_lang, first = codes[1], original.convert_tokens_to_ids(codes[2])
    source = original("the rain")["input_ids"]
    assert result.token_ids == tiny.greedy(zoo.model("nllb"), source, forced_bos_token_id=first, max_new_tokens=6)


def test_forcing_a_first_token_keeps_marians_default_language(zoo, tmp_path):
    with runtime.Decoder(export(zoo.folder("marian"), tmp_path / "bundle", target_lang="deu"), "cpu") as decoder:
        expected = tiny.make_tokenizer("marian")(">>deu<< the rain")["input_ids"]
        assert decoder.tokenize("the rain", forced_bos_token_id=9) == expected


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_nllb_counts_positions_past_padding_as_transformers_does(zoo, open_decoder, precision):
    source, target = [9, 1, 1, 1, 30, 1, 40, 50, 2], [7, 1, 1, 20, 1, 30]
    decoder, model = open_decoder(zoo.bundle("nllb", precision)), zoo.model("nllb")
    options = {"forced_bos_token_id": target[0], "target_prefix": target[1:], "max_new_tokens": len(target)}
    found = decoder.generate(source, logprobs=True, **options).logprobs
    output = model.generate(
        torch.tensor([source]),
        attention_mask=torch.ones(1, len(source), dtype=torch.long),
        prefix_allowed_tokens_fn=lambda _, ids: [target[len(ids) - 1]],
        max_new_tokens=len(target),
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = [float(row[0].log_softmax(-1)[token]) for row, token in zip(output.logits, target, strict=True)]
    assert found == pytest.approx(expected, abs=1e-3 if precision == "fp32" else 0.06)
