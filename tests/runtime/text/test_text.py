"""Tokenizing, streaming, and what a Decoder says to bad requests."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import tiny
from support.tiny import AWKWARD

from specdec import runtime
from specdec.export import export


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_the_shipped_tokenizer_is_the_models(zoo, tmp_path, kind):
    original = tiny.make_tokenizer(kind)
    original.add_tokens(["<added>"])
    original("saved state", truncation=True, max_length=3, padding="max_length")  # this sticks in tokenizer.json
    zoo.model(kind).save_pretrained(tmp_path / "model")
    original.save_pretrained(tmp_path / "model")
    with runtime.Decoder(export(tmp_path / "model", tmp_path / "bundle"), "cpu") as decoder:
        for text in [*AWKWARD, "it 's here . do n't , ok ?"]:
            ids = original(text)["input_ids"]
            assert decoder.tokenize(text) == ids
            assert decoder.tokenizer.decode(ids) == original.decode(ids, skip_special_tokens=True)


@settings(max_examples=300)
@given(kind=st.sampled_from(["t5", "bart"]), text=st.text(" '.,ntsvrem?a東🙂é", max_size=14))
@example(kind="t5", text="a n ' t . b ' s")
def test_streamed_text_is_never_taken_back(zoo, kind, text):
    tokenizer = zoo.decoder(kind).tokenizer
    ids = tokenizer.encode(text)
    final = tokenizer.decode(ids)
    assert all(final.startswith(tokenizer.settled(ids[:count])) for count in range(len(ids)))


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
def test_a_stream_comes_in_pieces_that_join_to_the_result(zoo, kind):
    decoder = zoo.decoder(kind)
    for text in AWKWARD:
        options = {"max_new_tokens": 40, "min_new_tokens": 40, "no_repeat_ngram_size": 1}
        pieces = list(decoder.stream(text, **options))
        assert "".join(pieces) == decoder.generate(text, **options).text
        assert len(pieces) > 5 if text.strip() else pieces == []


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_long_source_is_refused_or_cut_as_transformers_cuts_it(zoo, kind):
    decoder, text = zoo.decoder(kind), "x1 " * 400
    length = len(tiny.make_tokenizer(kind)(text)["input_ids"])
    with pytest.raises(runtime.InputError, match=f"{length} tokens.*limit of 350.*truncate"):
        decoder.generate(text)
    cut = tiny.make_tokenizer(kind)(text, truncation=True, max_length=350)["input_ids"]
    assert decoder.tokenize(text, truncate=True) == cut
    assert decoder.generate(text, truncate=True, max_new_tokens=1).truncated
    assert not decoder.generate(cut, max_new_tokens=1).truncated


def test_the_bundles_prefix_is_a_default(zoo, tmp_path):
    plain = zoo.decoder("t5")
    with runtime.Decoder(export(zoo.folder("t5"), tmp_path / "bundle", prefix="do: "), "cpu") as decoder:
        assert decoder.tokenize("this") == plain.tokenize("do: this")
        assert decoder.tokenize("this", prefix="") == plain.tokenize("this")
        assert decoder.tokenize(np.array([5, 1])) == [5, 1]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("a", {"max_new_token": 5}, "max_new_token. Did you mean max_new_tokens"),
        ("a", {"force_words_ids": []}, "unsupported option force_words_ids"),
        ("a", {"draft_length": -1}, 'draft_length=-1. Expected "auto" or'),
        ("a", {"draft_length": True}, "draft_length=True"),
        ("a", {"beta": 0}, "beta=0"),
        ("a", {"tau": float("nan")}, "tau=nan"),
        ("a", {"max_new_tokens": 341}, "limit of 340.*--max-target-length"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty=0"),
        ("a", {"bad_words_ids": [5]}, "list of lists"),
        ("a", {"suppress_tokens": [tiny.VOCAB]}, "suppress_tokens holds the token id 272"),
        ("a", {"suppress_tokens": [4], "forced_bos_token_id": 4}, "both forced and"),
        ([], {}, "no tokens"),
        ([5, -1], {}, "token id -1"),
        ([tiny.VOCAB], {}, "token id 272"),
        (["a", "b"], {}, "generate_batch"),
        (b"bytes", {}, "not this bytes"),
        ("\ud800", {}, "surrogate"),
    ],
)
def test_a_bad_request_says_what_is_wrong(zoo, source, options, message):
    with pytest.raises(runtime.InputError, match=message):
        zoo.decoder("t5").generate(source, **options)


def test_a_batch_names_its_bad_source(zoo):
    with pytest.raises(runtime.InputError, match=r"Source 1: .*no tokens"):
        zoo.decoder("t5").generate_batch(["a", []])
    with pytest.raises(runtime.InputError, match="use generate"):
        zoo.decoder("t5").generate_batch("one text")
    assert zoo.decoder("t5").generate_batch([]) == []


def test_an_endless_input_is_read_only_a_little_ahead(zoo):
    read = []

    def endless():
        while True:
            read.append(1)
            yield "a"

    results = zoo.decoder("t5").generate_iter(endless(), max_new_tokens=1)
    for _ in range(100):
        next(results)
    results.close()
    assert len(read) <= 100 + 4 * 6
