"""Beam search, sampling, log-probabilities and a forced start, against transformers."""

import math
import random
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.drafting import scripted

from specdec import runtime
from specdec.export import export
from specdec.runtime.search import sampling

SOURCES = tiny.sources(4)
ENDS = list(range(100, 112))  # so that beams finish at different lengths


def transformers_beams(model, source, ends=ENDS, **options):
    output = model.generate(torch.tensor([source]), output_scores=True, return_dict_in_generate=True, **options)
    rows = [row[1:] for row in output.sequences.tolist()]
    cut = [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]
    return cut, output.sequences_scores.tolist()


@given(
    kind=st.sampled_from(["t5-v1.1", "bart"]),
    source=st.sampled_from(SOURCES),
    beams=st.integers(2, 6),
    options=st.fixed_dictionaries(
        {"max_new_tokens": st.integers(4, 16)},
        optional={
            "length_penalty": st.sampled_from([-1.0, 0.0, 0.6, 2.0]),
            "early_stopping": st.sampled_from([True, False, "never"]),
            "min_new_tokens": st.just(3),
            "no_repeat_ngram_size": st.integers(1, 3),
            "repetition_penalty": st.just(1.4),
            "forced_bos_token_id": st.just(7),
            "suppress_tokens": st.just(list(range(10, 90))),
            "renormalize_logits": st.just(True),
        },
    ),
)
def test_beams_and_their_scores_equal_transformers(zoo, kind, source, beams, options):
    options |= {"num_beams": beams, "num_return_sequences": beams, "eos_token_id": ENDS}
    ids, scores = transformers_beams(zoo.model(kind), source, **options)
    result = zoo.decoder(kind).generate(source, **options)
    assert [each.token_ids for each in (result, *result.alternatives)] == ids
    assert [each.score for each in (result, *result.alternatives)] == pytest.approx(scores, rel=1e-3)
    assert result.stats.drafted == 0


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_beams_give_the_same_alone_and_among_other_requests(zoo, precision):
    decoder = zoo.decoder("bart", precision)
    ways = [{"num_beams": 3}, {"draft_length": 5}, {"num_beams": 2}, {"num_beams": 4}]
    ways = [way | {"max_new_tokens": 8 + 3 * n, "eos_token_id": ENDS[:4]} for n, way in enumerate(ways)]
    alone = [decoder.generate(source, **way) for source, way in zip(SOURCES, ways, strict=True)]
    streams = [decoder.stream(source, **way) for source, way in zip(SOURCES, ways, strict=True)]
    assert ["".join(stream) for stream in streams] == [result.text for result in alone]
    assert [(each.result.token_ids, each.result.score) for each in streams] == [(r.token_ids, r.score) for r in alone]


def test_a_checkpoints_beams_are_the_default_until_a_request_sets_them_aside(zoo, tmp_path, caplog):
    model = tiny.make_model("bart")
    model.generation_config.update(
        num_beams=4, length_penalty=2.0, early_stopping=True, eos_token_id=ENDS, max_length=15
    )
    beams = [transformers_beams(model, source)[0][0] for source in SOURCES]
    greedy = [tiny.greedy(model, source) for source in SOURCES]
    assert beams != greedy
    caplog.set_level("INFO", "specdec")
    bundle = export(tiny.save(model, "bart", tmp_path / "model"), tmp_path / "bundle", max_batch_size=2)
    assert "num_beams=4" in caplog.text and "uses it by default" in caplog.text
    with runtime.Decoder(bundle, "cpu", max_batch_size=1) as decoder:
        assert [result.token_ids for result in decoder.generate_batch(SOURCES)] == beams
        assert decoder.generate(SOURCES[0], draft_length=0).token_ids == beams[0]
        for options in ({"num_beams": 1}, {"draft_length": 4}, {"beta": 2, "tau": 0}, {"do_sample": True, "top_k": 1}):
            assert [result.token_ids for result in decoder.generate_batch(SOURCES, **options)] == greedy
        assert decoder.generate({"text": SOURCES[0], "draft_length": 4}).score is None
    assert "without speculation" in caplog.text


def two_token_distribution(model, source, warpers):
    def chances(history):
        return warpers(None, tiny.logits(model, source, history)[-1:])[0].softmax(0).tolist()

    firsts = {token: chance for token, chance in enumerate(chances([0])) if chance}
    return {(a, b): first * chance for a, first in firsts.items() for b, chance in enumerate(chances([0, a])) if chance}


def misfit(zoo, samples=1200):
    """Pearson's chi-squared of sampled pairs of tokens against transformers' own chances, in standard deviations."""
    decoder, source = zoo.decoder("t5-v1.1"), SOURCES[0]
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(1.5),
            transformers.TopKLogitsWarper(5),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    expected = two_token_distribution(zoo.model("t5-v1.1"), source, warpers)
    options = {
        "do_sample": True,
        "temperature": 1.5,
        "top_k": 5,
        "top_p": 0.8,
        "max_new_tokens": 2,
        "eos_token_id": None,
    }
    with scripted(decoder, (source, list(max(expected, key=expected.get)))):
        results = [decoder.generate(source, seed=seed, draft_length=1, **options) for seed in range(samples)]
    counts = Counter(tuple(result.token_ids) for result in results)
    assert counts.keys() <= expected.keys() and len(expected) > 8
    assert sum(result.stats.accepted for result in results) > samples / 10
    squares = sum((counts[pair] - samples * chance) ** 2 / (samples * chance) for pair, chance in expected.items())
    return (squares - (len(expected) - 1)) / math.sqrt(2 * (len(expected) - 1))


def test_speculative_sampling_keeps_the_verifiers_distribution(zoo):
    assert misfit(zoo) < 3


def test_the_statistical_test_catches_a_broken_acceptance_rule(zoo, monkeypatch):
    """The classic mistake: after a rejection, draw again from the whole distribution."""
    choose = sampling.SamplingSearch.sample
    numbers = random.Random(0)

    def second_chance(search, row, verdict, index):
        token = choose(search, row, verdict, index)
        if row.tokens[index + 1 : index + 2] in ([], [token]):
            return token
        return sampling.draw(verdict.logits[index], search._options, numbers.random())

    monkeypatch.setattr(sampling.SamplingSearch, "sample", second_chance)
    assert misfit(zoo, 600) > 6


def test_a_seed_gives_one_output_whatever_is_drafted_and_obeys_the_rules(zoo):
    decoder = zoo.decoder("bart", "int8")
    options = {"do_sample": True, "max_new_tokens": 30, "min_new_tokens": 30, "no_repeat_ngram_size": 1}
    plain = [decoder.generate(source, seed=3, draft_length=0, **options).token_ids for source in SOURCES]
    with scripted(decoder, *zip(SOURCES, plain, strict=True)):
        results = decoder.generate_batch(SOURCES, seed=3, draft_length=5, **options)
    assert [(result.token_ids, result.stats.steps) for result in results] == [(ids, 5) for ids in plain]
    assert len(set(plain[0][:-1])) == 29
    assert (
        len({tuple(decoder.generate(SOURCES[0], seed=seed, **options).token_ids) for seed in (3, 4, None, None)}) == 4
    )


@pytest.mark.parametrize(
    "way", [{"draft_length": 4}, {"num_beams": 3}, {"do_sample": True, "temperature": 2.0, "seed": 1}]
)
def test_log_probabilities_are_the_models_own(zoo, way):
    decoder, source, rules = zoo.decoder("t5-v1.1"), SOURCES[1], {"max_new_tokens": 12, "no_repeat_ngram_size": 1}
    plain = decoder.generate(source, **rules, **way)
    with scripted(decoder, (source, plain.token_ids)):
        result = decoder.generate(source, logprobs=True, **rules, **way)
    expected = tiny.logits(zoo.model("t5-v1.1"), source, [0, *result.token_ids[:-1]]).log_softmax(-1)
    assert result.logprobs == pytest.approx(expected[range(12), plain.token_ids].tolist(), abs=1e-3)
    assert plain.logprobs is None


@pytest.mark.parametrize("way", [{"draft_length": 0}, {"draft_length": 8}, {"num_beams": 3}])
def test_a_target_prefix_continues_as_decoder_input_ids_do(zoo, way):
    decoder, prefix = zoo.decoder("bart"), tiny.make_tokenizer("bart")("in the", add_special_tokens=False)["input_ids"]
    given = {"decoder_input_ids": torch.tensor([[2, 0, *prefix]]), "num_beams": way.get("num_beams", 1)}
    rules = {"max_length": 16, "eos_token_id": ENDS, "no_repeat_ngram_size": 2}
    expected = tiny.greedy(zoo.model("bart"), SOURCES[0], **given, **rules)
    for form in ("in the", prefix):
        result = decoder.generate(SOURCES[0], target_prefix=form, forced_bos_token_id=0, **rules, **way)
        assert result.token_ids == expected and result.text.startswith("in the")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 7}, "has 6.*max_batch_size"),
        ({"num_beams": 2, "draft_length": 4}, "without speculation"),
        ({"num_beams": 2, "do_sample": True}, "Sampling with beams"),
        ({"num_return_sequences": 2}, "needs as many beams"),
        ({"do_sample": True, "beta": 2}, "greedy decoding only"),
        ({"do_sample": True, "temperature": 0}, "leave do_sample off"),
        ({"target_prefix": [5] * 9, "max_new_tokens": 8}, "does not fit"),
        ({"target_prefix": [tiny.VOCAB]}, "target_prefix holds token id 272"),
        ({"no_repeat_ngram_size": 1, "min_new_tokens": 300}, "ban every token"),
    ],
)
def test_options_that_cannot_hold_together_are_refused(zoo, options, message):
    with pytest.raises(runtime.InputError, match=message):
        zoo.decoder("t5").generate("a", **options)


def test_an_option_without_effect_is_pointed_out(zoo):
    with pytest.warns(UserWarning, match="temperature has no effect without do_sample"):
        zoo.decoder("t5").generate("a", temperature=0.5, max_new_tokens=1)


def test_a_checkpoints_sampling_settings_are_the_defaults(zoo, tmp_path):
    model, settings = tiny.make_model("bart"), {"do_sample": True, "temperature": 3.0, "top_k": 9, "top_p": 0.7}
    model.generation_config.update(**settings)
    with runtime.Decoder(export(tiny.save(model, "bart", tmp_path / "model"), tmp_path / "bundle"), "cpu") as decoder:

        def sample(**options):
            return decoder.generate(SOURCES[0], seed=1, max_new_tokens=20, eos_token_id=None, **options).token_ids

        assert sample() == sample(**settings)
        for other in ({"do_sample": False}, {"temperature": 0.1}, {"top_k": 50}, {"top_p": 1.0}):
            assert sample(**other) != sample()


def test_a_neural_drafter_or_a_default_takes_the_place_of_a_checkpoints_beams(tmp_path, caplog):
    model = tiny.make_model("bart")
    model.generation_config.update(num_beams=4, eos_token_id=ENDS, max_length=15)
    folder = tiny.save(model, "bart", tmp_path / "model")
    for number, settings in enumerate([{"drafter": folder}, {"defaults": {"draft_length": 4}}]):
        with runtime.Decoder(export(folder, tmp_path / str(number), **settings), "cpu") as decoder:
            assert decoder.generate(SOURCES[0]).token_ids == tiny.greedy(model, SOURCES[0])
            assert decoder.generate(SOURCES[0]).score is None
    assert caplog.text.count("decodes greedily by default, since the drafter takes the place of beams") == 1
