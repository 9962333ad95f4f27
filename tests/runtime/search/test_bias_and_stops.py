"""`sequence_bias`, `stop_strings` and `skip_special_tokens`, against transformers."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.drafting import scripted

from specdec import runtime
from specdec.runtime.trace import token_texts

SOURCES = tiny.sources(4, seed=2)
KINDS = st.sampled_from(["t5-v1.1", "bart"])
VARIED = {"max_new_tokens": 20, "no_repeat_ngram_size": 1}


@given(
    kind=KINDS,
    source=st.sampled_from(SOURCES),
    beams=st.integers(1, 3),
    penalty=st.sampled_from([1.0, 1.5]),
    data=st.data(),
)
def test_biases_hold_at_every_position_of_a_draft_and_in_beams(zoo, kind, source, beams, penalty, data):
    model, decoder = zoo.model(kind), zoo.decoder(kind)
    options = {"max_new_tokens": 16, "repetition_penalty": penalty, "num_beams": beams}
    free = tiny.greedy(model, source, **options)
    word = st.builds(
        lambda at, size, last: (*free[at : at + size], last),
        st.integers(0, 12),
        st.integers(0, 2),
        st.sampled_from([30, 31, *free]),
    )
    biases = data.draw(st.dictionaries(word, st.sampled_from([-math.inf, -2.0, 1.5, 9.0]), min_size=1, max_size=4))
    expected = tiny.greedy(model, source, sequence_bias=biases, **options)
    form = data.draw(st.sampled_from([biases, [[list(word), bias] for word, bias in biases.items()]]))
    with scripted(decoder, (source, data.draw(st.sampled_from([free, expected])))):
        drafting = {"draft_length": 6} if beams == 1 else {}
        assert decoder.generate(source, sequence_bias=form, **drafting, **options).token_ids == expected


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_every_back_end_takes_biases_and_leaves_them_out_of_logprobs(zoo, open_decoder, precision):
    decoder = open_decoder(zoo.bundle("t5-v1.1", precision))
    options = {"sequence_bias": [[[30], 100], [[30, 31], 200]], "max_new_tokens": 6, "logprobs": True}
    model_own = decoder.score(SOURCES[0], [30, 31] * 3).logprobs
    for search in ({}, {"do_sample": True}, {"num_beams": 2}, {"beta": 3, "tau": 1.0}):
        result = decoder.generate(SOURCES[0], **options, **search)
        assert result.token_ids == [30, 31] * 3
        assert result.logprobs == pytest.approx(model_own, abs=0.05)


@given(kind=KINDS, source=st.sampled_from(SOURCES), beams=st.integers(1, 3), data=st.data())
def test_an_output_stops_at_the_token_where_transformers_does(zoo, kind, source, beams, data):
    model, decoder, tokenizer = zoo.model(kind), zoo.decoder(kind), tiny.make_tokenizer(kind)
    free = tiny.greedy(model, source, num_beams=beams, **VARIED)
    text = tokenizer.decode(free, clean_up_tokenization_spaces=False)
    pieces = [text[at : at + size] for at in range(len(text)) for size in (1, 2, 5)]
    stops = data.draw(
        st.lists(st.sampled_from([each for each in pieces if "\ufffd" not in each]), min_size=1, max_size=2)
    )
    expected = tiny.greedy(model, source, stop_strings=stops, tokenizer=tokenizer, num_beams=beams, **VARIED)
    with scripted(decoder, (source, free)):
        stream = decoder.stream(
            source, stop_strings=stops, **({"num_beams": beams} if beams > 1 else {"draft_length": 8}), **VARIED
        )
        assert "".join(stream) == tiny.text_of(kind, expected)
    assert stream.result.token_ids == expected
    assert beams > 1 or len(expected) == len(free) or stream.result.finish_reason == "stop"


@given(kind=KINDS, source=st.sampled_from(SOURCES), data=st.data())
def test_stop_before_cuts_transformers_text_where_the_first_begins_whole_or_streamed(zoo, kind, source, data):
    decoder, free = zoo.decoder(kind), tiny.greedy(zoo.model(kind), source, **VARIED)
    text = tiny.text_of(kind, free)
    pieces = [text[at : at + size] for at in range(len(text)) for size in (1, 2, 7)]
    almost = [piece + "\0" for piece in pieces]
    usable = [each for each in (*pieces, *almost, "<", "s>", " " + text[:2]) if "\ufffd" not in each]
    stops = data.draw(st.lists(st.sampled_from(usable), min_size=1, max_size=2))
    with scripted(decoder, (source, free)):
        stream = decoder.stream(source, stop_before=stops, draft_length=data.draw(st.sampled_from([0, 8])), **VARIED)
        streamed = "".join(stream)
    result = stream.result
    assert result.token_ids == free[: len(result.token_ids)]
    assert streamed == result.text == "".join(token_texts(decoder.tokenizer, result))
    assert result.text in [text.partition(stop)[0] for stop in stops]
    assert not any(stop in result.text for stop in stops)
    assert not any(stop in decoder.tokenizer.settled(result.token_ids[:-1]) for stop in stops)


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
def test_stop_before_does_not_steer_beams(zoo, kind):
    decoder, options = zoo.decoder(kind), {"num_beams": 3, "length_penalty": 0.0, **VARIED}
    free = decoder.generate(SOURCES[0], **options)
    for stop in sorted(set(free.text))[:8]:
        result = decoder.generate(SOURCES[0], stop_before=stop, **options)
        assert (result.text, result.finish_reason) == (free.text.partition(stop)[0], "stop")


def test_stop_before_sees_only_the_text_and_not_the_special_tokens(zoo):
    options = {"forced_bos_token_id": 0, "max_new_tokens": 6}
    free = zoo.decoder("bart").generate("a", **options)
    assert zoo.decoder("bart").generate("a", stop_before="<s>", **options).token_ids == free.token_ids
    assert zoo.decoder("bart").generate("a", stop_before="s>", skip_special_tokens=False, **options).text == "<"


def test_a_stop_string_may_span_bytes_and_is_not_looked_for_in_the_target_prefix(zoo):
    spelt = tiny.make_tokenizer("bart")("a東b東c", add_special_tokens=False)["input_ids"]
    dictated = [[spelt[: count + 1], 100.0 * (count + 1)] for count in range(len(spelt))]
    options = {"sequence_bias": dictated, "stop_strings": "東", "max_new_tokens": 12}
    assert zoo.decoder("bart").generate("x", **options).text == "a東"
    assert zoo.decoder("bart").generate("x", target_prefix="a東", **options).text == "a東b東"


@pytest.mark.parametrize("kind", ["t5", "bart", "byt5", "marian", "marian-apart", "m2m100", "nllb", "pegasus"])
def test_special_tokens_are_spelt_as_transformers_spells_them(zoo, kind):
    original, ours, draw = tiny.make_tokenizer(kind), zoo.decoder(kind).tokenizer, random.Random(0)
    known = range(min(len(original), zoo.decoder(kind).manifest.model.vocab_size))
    special = [token for token in original.all_special_ids if token in known]
    for _ in range(50):
        ids = [draw.choice(draw.choice([known, known, special])) for _ in range(8)]
        assert ours.with_special_tokens.decode(ids) == original.decode(ids, skip_special_tokens=False)


def test_a_result_and_its_stream_keep_special_tokens_if_asked(zoo):
    options = {"forced_bos_token_id": 0, "max_new_tokens": 6, "skip_special_tokens": False}
    result = zoo.decoder("bart").generate("a", **options)
    assert (
        result.text
        == tiny.make_tokenizer("bart").decode(result.token_ids)
        == "".join(zoo.decoder("bart").stream("a", **options))
    )
    assert result.text.startswith("<s>") and result.text.endswith("</s>")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_bias": [[[5], math.nan]]}, "pairs of token ids and a bias"),
        ({"sequence_bias": [[[5], math.inf]]}, "pairs of token ids and a bias"),
        ({"sequence_bias": [[[], 1.0]]}, "pairs of token ids and a bias"),
        ({"sequence_bias": [5]}, "pairs of token ids and a bias"),
        ({"sequence_bias": {(999,): 1.0}}, "holds the token id 999"),
        ({"sequence_bias": {(5,) * 65: 1.0}}, "limit of 64"),
        ({"stop_strings": ""}, "1 to 256 characters"),
        ({"stop_before": ["a"] * 65}, "limit of 64"),
        ({"top_logprobs": 21}, "<= 20"),
        ({"stop_strings": ["a"] * 65}, "limit of 64"),
    ],
)
def test_a_bad_value_is_refused(zoo, options, message):
    with pytest.raises(runtime.InputError, match=message):
        zoo.decoder("t5").generate("a", **options)
