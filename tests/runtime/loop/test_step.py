"""The speculative batch gives transformers' greedy output, whatever is drafted."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.drafting import batch_of, fix_costs, request_for, scripted

from specdec import runtime
from specdec.export import export
from specdec.runtime.drafting.contract import Draft

SOURCES = tiny.sources(9)
K = 4


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_ids_equal_transformers_at_any_draft_length_alone_or_batched(zoo, kind):
    decoder = zoo.decoder(kind)
    expected = [tiny.greedy(zoo.model(kind), source, max_new_tokens=30) for source in SOURCES]
    assert len(set(map(tuple, expected))) > 5  # the model does listen to its source
    for length in (0, 1, 5, 16, 100, "auto"):
        assert ids(decoder.generate(source, max_new_tokens=30, draft_length=length) for source in SOURCES) == expected
        assert ids(decoder.generate_batch(SOURCES, max_new_tokens=30, draft_length=length)) == expected


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@given(seed=st.integers(0, 10**6), noise=st.sampled_from([0.05, 0.3]), length=st.integers(1, 16))
def test_partly_right_drafts_in_a_shuffled_batch_change_nothing(zoo, precision, seed, noise, length):
    draw = random.Random(seed)
    decoder = zoo.decoder(draw.choice(["t5", "bart"]), precision)
    sources = [*tiny.sources(7, seed), [9] * 350]  # more than there are slots, and one far longer than the rest
    draw.shuffle(sources)
    options = {"max_new_tokens": 20, "eos_token_id": draw.sample(range(tiny.VOCAB), 15), "no_repeat_ngram_size": 2}
    plain = ids(decoder.generate(source, draft_length=0, **options) for source in sources)
    noisy = [[draw.randrange(tiny.VOCAB) if draw.random() < noise else token for token in row] for row in plain]
    with scripted(decoder, *zip(sources, noisy, strict=True)):
        assert ids(decoder.generate_batch(sources, draft_length=length, **options)) == plain


@pytest.mark.parametrize("end_at", range(2 * K + 2))
def test_output_stops_at_an_end_token_anywhere_in_a_draft(zoo, end_at):
    decoder, model = zoo.decoder("t5"), zoo.model("t5")
    options = {"max_new_tokens": 20, "no_repeat_ngram_size": 1}  # so that each token first occurs where we put the end
    scripts = [(source, tiny.greedy(model, source, eos_token_id=0, **options)) for source in SOURCES[:3]]
    options["eos_token_id"] = [scripts[0][1][end_at], scripts[1][1][7]]
    expected = [tiny.greedy(model, source, **options) for source in SOURCES[:3]]
    with scripted(decoder, *scripts):  # they run on past the end
        results = decoder.generate_batch(SOURCES[:3], draft_length=K, **options)
        streamed = "".join(decoder.stream(SOURCES[0], draft_length=K, **options))
    assert ids(results) == expected
    assert (results[0].finish_reason, streamed) == ("eos", results[0].text)
    assert sum(results[0].stats.tokens_by_step) == len(expected[0]) <= end_at + 1


@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("limit", range(1, 2 * K + 3))
def test_a_perfect_drafter_does_not_overshoot_the_limit(zoo, kind, limit):
    decoder, model, source = zoo.decoder(kind), zoo.model(kind), SOURCES[0]
    with scripted(decoder, (source, tiny.greedy(model, source, max_new_tokens=30))):
        result = decoder.generate(source, draft_length=K, max_new_tokens=limit)
    assert result.token_ids == tiny.greedy(model, source, max_new_tokens=limit)
    assert (len(result.token_ids), result.finish_reason) == (limit, "length")
    assert result.stats.steps == math.ceil(limit / (K + 1))


def test_decoding_to_the_models_last_position_leaves_the_decoder_sound(tmp_path):
    model = tiny.make_model("bart", max_position_embeddings=40)
    options = {"min_new_tokens": 40}
    long, short = [7] * 40, SOURCES[0][:5]
    expected = [tiny.greedy(model, source, max_new_tokens=40, **options) for source in (long, short)]
    with runtime.Decoder(export(tiny.save(model, "bart", tmp_path / "model"), tmp_path / "bundle"), "cpu") as decoder:
        late = expected[1][:1] + [5] * 20 + expected[1][21:]  # its wide steps pad the other row past the last position
        with scripted(decoder, (long, expected[0][:34]), (short, late)):
            assert ids(decoder.generate_batch([long, short], draft_length=16, **options)) == expected
        assert decoder.generate(short, **options).token_ids == expected[1]
    assert len(expected[0]) == 40


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_verifier_as_its_own_drafter_has_every_draft_accepted(zoo, precision):
    decoder, options = zoo.decoder("bart", precision), {"max_new_tokens": 40, "min_new_tokens": 40}
    plain = ids(decoder.generate_batch(SOURCES, draft_length=0, **options))
    with scripted(decoder, *zip(SOURCES, plain, strict=True)):
        for result in decoder.generate_batch(SOURCES, draft_length=7, **options):
            assert result.stats.tokens_by_step == [8] * 5
            assert (result.stats.drafted, result.stats.accepted, result.stats.tokens_per_step) == (35, 35, 8)


def test_plain_decoding_does_no_drafter_work(zoo):
    decoder = zoo.decoder("t5")
    with scripted(decoder):  # it knows no source, so any call to it would raise
        stats = decoder.generate(SOURCES[0], draft_length=0, max_new_tokens=9).stats
    assert (stats.steps, stats.drafted) == (9, 0)


def test_auto_stops_verifying_the_drafts_of_a_hopeless_drafter(zoo, monkeypatch):
    decoder = zoo.decoder("t5")
    planner = batch_of(decoder).planner
    monkeypatch.setattr(
        planner.copier, "draft", lambda _, allowed: [Draft([3] * a.length, [1e-4] * a.length) for a in allowed]
    )
    fix_costs(monkeypatch, planner, lambda width: 1 + 0.05 * width)
    stats = decoder.generate(SOURCES[0], max_new_tokens=200, min_new_tokens=200).stats
    assert stats.drafted <= 0.02 * stats.steps


def test_requests_join_and_leave_between_steps(zoo):
    decoder, options = zoo.decoder("bart"), {"max_new_tokens": 25, "draft_length": 0}
    expected = [tiny.greedy(zoo.model("bart"), source, max_new_tokens=25) for source in SOURCES[:3]]
    leaver, early, late = (request_for(decoder, source, **options) for source in SOURCES[:3])
    batch = batch_of(decoder)
    batch.join([leaver, early])
    for _ in range(5):
        batch.step()
    leaver.fail(runtime.SpecDecError("cancelled"))
    batch.release_finished()
    batch.step()
    batch.join([late])
    while batch.requests:
        batch.step()
    assert [request.search.settled_ids() for request in (leaver, early, late)] == [expected[0][:5], *expected[1:]]


@pytest.mark.parametrize(
    ("rank", "beta", "slack", "passes"),
    [(2, 3, 0.01, True), (2, 3, -0.01, False), (2, 2, 9.0, False), (1, 1, 9.0, False), (1, 2, None, True)],
)
def test_relaxed_acceptance_needs_both_the_rank_and_the_gap(zoo, rank, beta, slack, passes):
    decoder, model, source = zoo.decoder("t5-v1.1"), zoo.model("t5-v1.1"), SOURCES[1]
    top = tiny.logits(model, source, [0])[0].log_softmax(0).topk(3)
    token, gap = int(top.indices[rank]), float(top.values[0] - top.values[rank])
    with scripted(decoder, (source, [token])):
        tau = {} if slack is None else {"tau": gap + slack}
        output = decoder.generate(source, draft_length=1, beta=beta, max_new_tokens=2, **tau).token_ids
    first = token if passes else int(top.indices[0])
    assert output == [first, int(tiny.logits(model, source, [0, first])[1].argmax())]


def test_relaxed_acceptance_never_passes_a_banned_token(zoo):
    decoder, source = zoo.decoder("t5"), SOURCES[0]
    with scripted(decoder, (source, [5, 6, 7])):
        result = decoder.generate(source, draft_length=3, beta=tiny.VOCAB, suppress_tokens=[6], max_new_tokens=4)
    assert result.token_ids[0] == 5
    assert 6 not in result.token_ids
