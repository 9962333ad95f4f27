"""The contract that every back end passes: on the CPU, on the stand-in, and with `-m gpu` on a real GPU."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from support import tiny
from support.drafting import loop_of, scripted

from specdec import runtime
from specdec.engines.backends.choice import GPU_RUNNERS
from specdec.engines.building import targets
from specdec.engines.building.build import build_engines, choose_target
from specdec.engines.bundle.files import Bundle
from specdec.engines.cuda import find_gpu
from specdec.engines.verifier.contract import BANNED, Row
from specdec.engines.verifier.replay import TOLERANCE
from specdec.export import export

SOURCES = tiny.sources(9)
CASES = [
    pytest.param(("onnxruntime-cpu", False), id="cpu"),
    *(pytest.param((name, False), id=f"stand-in {name}") for name in GPU_RUNNERS),
    *(pytest.param((name, True), id=f"real {name}", marks=pytest.mark.gpu) for name in GPU_RUNNERS),
]


@pytest.fixture(params=CASES)
def open_decoder(request, tmp_path):
    name, real = request.param
    if real:
        try:
            find_gpu()
        except runtime.DeviceError as error:
            pytest.skip(str(error))
    machine = None if real or name == "onnxruntime-cpu" else request.getfixturevalue("machine")

    def open_(bundle, **options):
        precision = Bundle.open(bundle).manifest.precision
        if name == "onnxruntime-cpu" and precision in ("fp16", "bf16"):
            pytest.skip(f"{precision} is for GPUs")
        if name in targets.KINDS:
            bundle = shutil.copytree(bundle, tmp_path / f"with engines {bundle.name}")
            if machine:
                machine.add_engines(bundle, name)
            else:
                try:
                    target = choose_target(name, precision)
                except runtime.SpecDecError as error:
                    pytest.skip(str(error))
                build_engines(Bundle.open(bundle), target)
        decoder = opened.enter_context(runtime.Decoder(bundle, backend=name, **options))
        assert (decoder.backend, decoder.device) == (name, "cpu" if name == "onnxruntime-cpu" else "cuda:0")
        return decoder

    with ExitStack() as opened:
        yield open_


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
def test_ids_equal_transformers_with_rules_drafts_and_more_requests_than_slots(zoo, open_decoder, kind):
    decoder, sources = open_decoder(zoo.bundle(kind), max_batch_size=5), [*SOURCES, [9] * 350]
    rules = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "suppress_tokens": list(range(40, 60))}
    options = {"max_new_tokens": 20, "eos_token_id": list(range(100, 130)), **rules}
    expected = [tiny.greedy(zoo.model(kind), source, **options) for source in sources]
    assert len(set(map(len, expected))) > 3  # so that rows leave at different times, and others move
    flawed = [[3 if (row + at) % 7 == 0 else token for at, token in enumerate(ids)] for row, ids in enumerate(expected)]
    with scripted(decoder, *zip(sources, flawed, strict=True)):
        for length in (0, 3, 8, 16, "auto"):
            assert [r.token_ids for r in decoder.generate_batch(sources, draft_length=length, **options)] == expected


def test_beams_samples_and_log_probabilities(zoo, open_decoder):
    decoder, options = open_decoder(zoo.bundle("bart")), {"max_new_tokens": 10, "no_repeat_ngram_size": 2}
    expected = [tiny.greedy(zoo.model("bart"), source, num_beams=3, **options) for source in SOURCES[:3]]
    assert [r.token_ids for r in decoder.generate_batch(SOURCES[:3], num_beams=3, **options)] == expected
    for source, sample in zip(
        SOURCES, decoder.generate_batch(SOURCES[:2], do_sample=True, seed=1, logprobs=True, **options), strict=False
    ):
        chances = tiny.logits(zoo.model("bart"), source, [2, *sample.token_ids[:-1]]).log_softmax(-1)
        np.testing.assert_allclose(sample.logprobs, chances[range(len(chances)), sample.token_ids], atol=0.01)


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp16", "bf16"])
def test_a_verdict_matches_transformers_logits(zoo, open_decoder, precision):
    verifier = loop_of(open_decoder(zoo.bundle("bart", precision))).verifier
    source, tokens = SOURCES[0], [2, 50, 60, 70]
    logits = tiny.logits(zoo.model("bart"), source, tokens)
    tolerance = TOLERANCE[precision] * float(logits.std())
    favourites = logits.argmax(dim=1).tolist()
    edits = [{favourites[0]: BANNED}, {}, {favourites[2]: 4.0, 0: BANNED}, {}]
    logits[0, favourites[0]] = logits[2, 0] = -torch.inf
    logits[2, favourites[2]] /= 4.0
    verifier.encode([SOURCES[1], source], 0)
    _, verdict = verifier.verify([Row([2], 0), Row(tokens, 0, edits)], ranked=True)

    best, drafted = logits.amax(dim=1), logits[range(3), tokens[1:]]
    np.testing.assert_allclose(verdict.scores, best, atol=tolerance)
    np.testing.assert_allclose(logits[range(4), verdict.best], best, atol=tolerance)
    np.testing.assert_allclose(verdict.gaps, best[:3] - drafted, atol=tolerance)
    for rank, row, score in zip(verdict.ranks, logits, drafted, strict=False):
        assert (row > score + tolerance).sum() <= rank <= (row > score - tolerance).sum()


def test_each_axis_works_at_its_least_and_most_and_refuses_one_more(zoo, open_decoder):
    verifier = loop_of(open_decoder(zoo.bundle("t5"))).verifier
    limits, model = verifier.limits, zoo.model("t5")
    for batch, length, width in ((1, 1, 1), (limits.batch_size, limits.source_length, limits.draft_length + 1)):
        verifier.encode([[7] * length] * batch, 0)
        edits = [dict.fromkeys(range(limits.edits if width > 1 else 0), 1.0)]
        verdicts = verifier.verify([Row([8] * width, 0, edits)] * batch)
        assert verdicts[-1].best == tiny.logits(model, [7] * length, [8] * width).argmax(dim=1).tolist()
    verifier.verify([Row([8] * (limits.draft_length + 1), limits.target_length - 1)])
    for too_much in (
        lambda: verifier.encode([[7] * (limits.source_length + 1)], 0),
        lambda: verifier.encode([[]], 0),
        lambda: verifier.encode([[7]], limits.batch_size),
        lambda: verifier.verify([Row([8], 0)] * (limits.batch_size + 1)),
        lambda: verifier.verify([Row([8] * (limits.draft_length + 2), 0)]),
        lambda: verifier.verify([Row([8], limits.target_length)]),
    ):
        with pytest.raises(runtime.DeviceError, match="outside what the bundle was built for"):
            too_much()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_logits_that_are_not_finite_fail_that_request_alone(open_decoder, tmp_path, precision):
    model = tiny.make_model("bart-scaled")
    model.model.encoder.embed_tokens.weight.data[270] = 1e38  # overflows once it is scaled; no text has this token
    folder = tiny.save(model, "bart", tmp_path / "model")
    decoder = open_decoder(export(folder, tmp_path / "bundle", precision=precision, max_batch_size=2))
    expected = decoder.generate([5, 6], max_new_tokens=9).token_ids
    results = decoder.generate_iter([[5, 6], [9] * 30 + [270]], max_new_tokens=9)
    assert next(results).token_ids == expected
    with pytest.raises(runtime.DeviceError, match="no finite logit"):
        next(results)
    assert [r.token_ids for r in decoder.generate_batch([[5, 6]] * 2, max_new_tokens=9)] == [expected] * 2


def test_any_thread_may_run_a_step(zoo, open_decoder):
    decoder = open_decoder(zoo.bundle("t5-v1.1"))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda source: decoder.generate(source, max_new_tokens=10).token_ids, SOURCES))
    assert found == [tiny.greedy(zoo.model("t5-v1.1"), source, max_new_tokens=10) for source in SOURCES]
