"""The contract that every back end passes: on the CPU, on the stand-in, and with `-m gpu` on a real GPU.

Every back end runs fp32 bundles here. native-cpu also runs int8 ones, with other kernels: see `reference`.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, partial

import numpy as np
import pytest
import torch
from support import fairseq_files, tiny, toy
from support.drafting import batch_of, poison_inputs, record_guesses, scripted
from support.graphs import encode, feed
from support.native import need_kernels

from specdec import runtime
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.bundle import Bundle
from specdec.engines.verifier import open_verifier
from specdec.engines.verifier.contract import Row
from specdec.engines.verifier.logits import BANNED
from specdec.engines.verifier.replay import TOLERANCE
from specdec.export import export

SOURCES = tiny.sources(9)
MIN_EQUAL_SHARE = {"fp32": 1.0, "int8": 0.9}  # of drafted tokens, compared with torch's in fp32


@pytest.fixture(params=["fp32", "int8"])
def precision(request):
    name, _ = request.node.callspec.params["open_decoder"]
    if request.param == "int8" and name != NativeBackend.name:
        pytest.skip("int8 has a reference only on native-cpu")
    return request.param


def drafter_precision(decoder):
    """native-cpu runs a drafter in int8 in every bundle, except for the authors' own."""
    return "int8" if decoder.backend == NativeBackend.name else decoder.manifest.precision


@pytest.fixture
def reference(zoo, precision):
    """`reference(kind)` gives the transformers model whose ids and logits the back end must reproduce.

    int8 rounding changes ids. So in int8, the model's logits are replaced with those of the kernels for one
    row alone, while the search and the logits processors stay transformers' own. native/test_backend.py compares the
    kernels' logits with the true ones.
    """

    def with_native_logits(kind):
        need_kernels()
        model, bundle = tiny.make_model(kind), Bundle.open(zoo.bundle(kind, "int8"))
        verifier = open_verifier(opened.enter_context(closing(NativeBackend(bundle, 1))), bundle.manifest.limits)
        sources = []

        def note_source(encoder, arguments, keywords):
            sources.append(keywords["input_ids"][0].tolist())

        def replace_logits(model, arguments, keywords, output):
            for row, target in enumerate(keywords["decoder_input_ids"].tolist()):
                output.logits[row] = torch.from_numpy(feed(verifier, sources[-1:], [target], [8])[0])

        model.generation_config.use_cache = False  # so that each call is given the whole target
        model.get_encoder().register_forward_pre_hook(note_source, with_kwargs=True)
        model.register_forward_hook(replace_logits, with_kwargs=True)
        return model

    with ExitStack() as opened:
        yield cache(with_native_logits) if precision == "int8" else zoo.model


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
def test_ids_equal_transformers_with_rules_drafts_and_more_requests_than_slots(
    zoo, open_decoder, precision, reference, monkeypatch, kind
):
    decoder, sources = open_decoder(zoo.bundle(kind, precision), max_batch_size=5), [*SOURCES, [9] * 350]
    poison_inputs(decoder, monkeypatch)
    rules = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "suppress_tokens": list(range(40, 60))}
    options = {"max_new_tokens": 20, "eos_token_id": list(range(100, 130)), **rules}
    expected = [tiny.greedy(reference(kind), source, **options) for source in sources]
    assert len(set(map(len, expected))) > 3  # so that rows leave at different times, and others move
    flawed = [[3 if (row + at) % 7 == 0 else token for at, token in enumerate(ids)] for row, ids in enumerate(expected)]
    with scripted(decoder, *zip(sources, flawed, strict=True)):
        for length in (0, 3, 8, 16, "auto"):
            assert [r.token_ids for r in decoder.generate_batch(sources, draft_length=length, **options)] == expected


def test_beams_samples_and_log_probabilities(zoo, open_decoder, precision, reference):
    decoder, options = open_decoder(zoo.bundle("bart", precision)), {"max_new_tokens": 10, "no_repeat_ngram_size": 2}
    expected = [tiny.greedy(reference("bart"), source, num_beams=3, **options) for source in SOURCES[:3]]
    assert [r.token_ids for r in decoder.generate_batch(SOURCES[:3], num_beams=3, **options)] == expected
    for source, sample in zip(
        SOURCES, decoder.generate_batch(SOURCES[:2], do_sample=True, seed=1, logprobs=True, **options), strict=False
    ):
        chances = tiny.logits(reference("bart"), source, [2, *sample.token_ids[:-1]]).log_softmax(-1)
        np.testing.assert_allclose(sample.logprobs, chances[range(len(chances)), sample.token_ids], atol=0.01)


def test_the_likeliest_tokens_at_each_position_are_the_models_own(zoo, open_decoder, precision, reference):
    decoder, options = open_decoder(zoo.bundle("bart", precision)), {"max_new_tokens": 8, "no_repeat_ngram_size": 1}
    for way in ({"draft_length": 4}, {"num_beams": 3}, {"do_sample": True, "seed": 1}):
        way |= {"num_return_sequences": 1 if "draft_length" in way else 2}
        plain = decoder.generate(SOURCES[0], **options, **way)
        with scripted(decoder, (SOURCES[0], plain.token_ids)):
            result = decoder.generate(SOURCES[0], top_logprobs=3, **options, **way)
        assert (result.token_ids, plain.top_logprobs) == (plain.token_ids, None)
        for output in (result, *result.alternatives):
            expected = tiny.logits(reference("bart"), SOURCES[0], [2, *output.token_ids[:-1]]).log_softmax(-1).topk(3)
            ids, logprobs = np.moveaxis(np.array(output.top_logprobs), 2, 0)
            assert ids.tolist() == expected.indices.tolist() and len(output.logprobs) == len(ids)
            np.testing.assert_allclose(logprobs, expected.values, atol=0.01)


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp16", "bf16"])
def test_a_verdict_matches_transformers_logits(zoo, open_decoder, precision):
    verifier = batch_of(open_decoder(zoo.bundle("bart", precision))).verifier
    source, tokens = SOURCES[0], [2, 50, 60, 70]
    logits = tiny.logits(zoo.model("bart"), source, tokens)
    tolerance = TOLERANCE[precision] * float(logits.std())
    favourites = logits.argmax(dim=1).tolist()
    edits = [{favourites[0]: BANNED}, {}, {favourites[2]: 4.0, 0: BANNED}, {}]
    logits[0, favourites[0]] = logits[2, 0] = -torch.inf
    logits[2, favourites[2]] /= 4.0
    encode(verifier, [SOURCES[1], source])
    _, verdict = verifier.verify([Row([2], 0), Row(tokens, 0, edits, wants_ranks=True)])

    best, drafted = logits.amax(dim=1), logits[range(3), tokens[1:]]
    np.testing.assert_allclose(verdict.scores, best, atol=tolerance)
    np.testing.assert_allclose(logits[range(4), verdict.best], best, atol=tolerance)
    np.testing.assert_allclose(verdict.gaps, best[:3] - drafted, atol=tolerance)
    for rank, row, score in zip(verdict.ranks, logits, drafted, strict=False):
        assert (row > score + tolerance).sum() <= rank <= (row > score - tolerance).sum()


def test_each_axis_works_at_its_least_and_most_and_refuses_one_more(zoo, open_decoder, precision, reference):
    verifier = batch_of(open_decoder(zoo.bundle("t5", precision))).verifier
    limits, model = verifier.slots.limits, reference("t5")
    for batch, length, width in ((1, 1, 1), (limits.batch_size, limits.source_length, limits.draft_length + 1)):
        encode(verifier, [[7] * length] * batch, 0)
        edits = [dict.fromkeys(range(limits.edits if width > 1 else 0), 1.0)]
        verdicts = verifier.verify([Row([8] * width, 0, edits)] * batch)
        assert verdicts[-1].best == tiny.logits(model, [7] * length, [8] * width).argmax(dim=1).tolist()
    verifier.verify([Row([8] * (limits.draft_length + 1), limits.target_length - 1)])
    for too_much in (
        lambda: encode(verifier, [[7] * (limits.source_length + 1)], 0),
        lambda: encode(verifier, [[]], 0),
        lambda: encode(verifier, [[7]], limits.batch_size),
        lambda: verifier.verify([Row([8], 0)] * (limits.batch_size + 1)),
        lambda: verifier.verify([Row([8] * (limits.draft_length + 2), 0)]),
        lambda: verifier.verify([Row([8], limits.target_length)]),
    ):
        with pytest.raises(runtime.DeviceError, match="outside what the bundle was built for"):
            too_much()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_logits_that_are_not_finite_fail_that_request_alone(open_decoder, made_once, tmp_path, precision):
    def make(path):
        model = tiny.make_model("bart-scaled")
        model.model.encoder.embed_tokens.weight.data[270] = 1e38  # overflows once it is scaled; no text has this token
        export(tiny.save(model, "bart", tmp_path / "model"), path, precision=precision, max_batch_size=2)

    decoder = open_decoder(made_once(f"overflowing-{precision}", make))
    expected = decoder.generate([5, 6], max_new_tokens=9).token_ids
    results = decoder.generate_iter([[5, 6], [9] * 30 + [270]], max_new_tokens=9)
    assert next(results).token_ids == expected
    with pytest.raises(runtime.DeviceError, match="no finite logit"):
        next(results)
    assert [r.token_ids for r in decoder.generate_batch([[5, 6]] * 2, max_new_tokens=9)] == [expected] * 2


def test_any_thread_may_run_a_step(zoo, open_decoder, precision, reference):
    decoder = open_decoder(zoo.bundle("t5-v1.1", precision))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda source: decoder.generate(source, max_new_tokens=10).token_ids, SOURCES))
    assert found == [tiny.greedy(reference("t5-v1.1"), source, max_new_tokens=10) for source in SOURCES]


def share_of_equal_tokens(drafts, expected_draft):
    equal = []
    for (source, position), draft in drafts.items():
        expected = expected_draft(source, position)[: len(draft)]
        equal += [ours == theirs for ours, theirs in zip(draft, expected, strict=True)]
    return np.mean(equal)


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
@pytest.mark.parametrize("design", toy.DESIGNS)
def test_a_trained_drafters_graph_drafts_what_torch_does(lab, open_decoder, precision, monkeypatch, kind, design):
    decoder, seen = open_decoder(lab.bundle(kind, design, precision)), record_guesses(monkeypatch)
    poison_inputs(decoder, monkeypatch)
    results = decoder.generate_batch(toy.UNSEEN, draft_length=8)  # five texts in four slots, so rows move
    sources = [tuple(decoder.tokenize(text)) for text in toy.UNSEEN]
    expected = {
        source: toy.torch_drafts(lab.drafter(kind, design), source, result.token_ids)
        for source, result in zip(sources, results, strict=True)
    }
    assert len(seen) > 12
    assert (
        share_of_equal_tokens(seen, lambda source, at: expected[source][at])
        >= MIN_EQUAL_SHARE[drafter_precision(decoder)]
    )


def test_the_verifier_as_its_own_drafter_has_every_draft_accepted(
    zoo, open_decoder, precision, reference, made_once, monkeypatch
):
    model, options = zoo.folder("t5-v1.1"), {"max_new_tokens": 30, "eos_token_id": None}
    make = partial(export, model, drafter=model, precision=precision, max_batch_size=2)
    decoder = open_decoder(made_once(f"own-drafter-{precision}", make))
    poison_inputs(decoder, monkeypatch)
    results = decoder.generate_batch(SOURCES[:3], draft_length=5, **options)
    assert [r.token_ids for r in results] == [tiny.greedy(reference("t5-v1.1"), s, **options) for s in SOURCES[:3]]
    if precision == "int8":  # only the verifier refines its best logits, so a near tie can go the other way
        assert min(result.stats.tokens_per_step for result in results) >= 5
    elif drafter_precision(decoder) == precision:
        assert [result.stats.tokens_by_step for result in results] == [[6] * 5] * 3
    else:  # only the drafter is rounded, and a random model magnifies that
        assert min(result.stats.tokens_per_step for result in results) > 3


def test_the_authors_drafter_drafts_alone_at_its_block_size(pair, open_decoder, precision, made_once, monkeypatch):
    verifier, drafter, model, copy = pair
    sources = [[*source, 2] for source in SOURCES[:3]]
    options = {"max_new_tokens": 16, "suppress_tokens": [1], "no_repeat_ngram_size": 2, "target_prefix": [9, 3, 9]}
    make = partial(export, verifier, drafter=drafter, precision=precision, max_batch_size=2, draft_lengths=[2])
    decoder = open_decoder(made_once(f"authors-drafter-{precision}", make))
    seen = record_guesses(monkeypatch)
    poison_inputs(decoder, monkeypatch)
    results = decoder.generate_batch(sources, draft_length=fairseq_files.BLOCK, **options)
    plain = decoder.generate_batch(sources, draft_length=0, **options)
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]
    outputs = {tuple(source): result.token_ids for source, result in zip(sources, results, strict=True)}
    assert len(seen) >= sum(result.stats.steps - 1 for result in results) > 20

    def authors_draft(source, position):
        return fairseq_files.authors_draft(model, copy, source, outputs[source][:position])

    assert share_of_equal_tokens(seen, authors_draft) >= MIN_EQUAL_SHARE[precision]
