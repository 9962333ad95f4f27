"""What a step costs on a GPU: its waits and its transfers. All on the stand-in."""

import numpy as np
import pytest
from support import tiny, toy
from support.drafting import batch_of, fix_costs, record_guesses, request_for

from specdec import runtime
from specdec.engines.backends.choice import GPU_RUNNERS
from specdec.engines.backends.gpu import backend as gpu
from specdec.export import export

SOURCES = tiny.sources(6)
PLAIN = {"max_new_tokens": 30, "min_new_tokens": 30, "draft_length": 0}
A_ROW_OF_LOGITS = 4 * tiny.VOCAB


def waits_by_step(decoder, driver, sources, **options):
    """Return the results, and each step's synchronizations. An encoder pass counts towards the step before it."""
    counts = []
    decoder.watch_steps(lambda _: counts.append(driver.calls["cuStreamSynchronize"]))
    results = decoder.generate_batch(sources, **options)
    return results, np.diff([*counts, driver.calls["cuStreamSynchronize"]]).tolist()


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("backend", GPU_RUNNERS)
def test_a_step_synchronizes_once_allocates_nothing_and_moves_only_ids_and_scores(zoo, on_gpu, machine, backend):
    decoder, driver = on_gpu(zoo.bundle("t5-v1.1"), backend), machine.driver
    decoder.generate(SOURCES[0], **PLAIN)
    driver.forget()
    decoder.generate(SOURCES[0], **PLAIN)
    assert driver.calls["cuStreamSynchronize"] == len(driver.uploads) == 1 + 30
    assert driver.calls["cuMemAlloc"] == driver.calls["cuMemHostAlloc"] == driver.calls["cuGraphInstantiate"] == 0
    assert len(driver.downloads) == 30 and max(driver.downloads) < A_ROW_OF_LOGITS
    assert max(driver.uploads) < 4096
    assert driver.calls["cuGraphLaunch"] == (0 if backend == "tensorrt-rtx" else 1 + 30)  # which replays by itself


@pytest.mark.parametrize("design", ["attached", "heads"])
@pytest.mark.parametrize("options", [{"draft_length": 4}, {"draft_length": 8, "logprobs": True}, {}])
def test_a_drafted_step_synchronizes_once(lab, on_gpu, machine, monkeypatch, design, options):
    bundle = lab.bundle("t5-v1.1", design, "fp32")
    decoder = on_gpu(bundle)
    fix_costs(monkeypatch, batch_of(decoder).planner, lambda width: 100 + width)  # so that "auto" drafts on any machine
    results, waits = waits_by_step(decoder, machine.driver, toy.UNSEEN[:3], **options)
    with runtime.Decoder(bundle, backend="onnxruntime-cpu") as on_cpu:
        expected = on_cpu.generate_batch(toy.UNSEEN[:3], **options)
    assert ids(results) == ids(expected) and results[0].stats.accepted
    assert waits == [2] + [1] * (len(waits) - 1)  # the first draft has no pass to follow
    if options:
        assert [r.stats.tokens_by_step for r in results] == [r.stats.tokens_by_step for r in expected]


@pytest.mark.parametrize("design", ["attached", "heads"])
def test_a_drafter_that_has_rested_costs_one_more_wait_as_it_wakes(lab, on_gpu, machine, monkeypatch, design):
    decoder = on_gpu(lab.bundle("t5-v1.1", design, "fp32"))
    planner, texts = batch_of(decoder).planner, toy.UNSEEN[:3]
    fix_costs(monkeypatch, planner, lambda width: 100 * width**2)  # at which no draft pays
    expected = ids(decoder.generate_batch(texts))
    fix_costs(monkeypatch, planner, lambda width: 100 + width)
    extra_waits = []
    for _ in range(20):  # more steps than a rest lasts
        results, waits = waits_by_step(decoder, machine.driver, texts)
        assert ids(results) == expected
        extra_waits.append(sum(waits) - len(waits))
        if results[0].stats.accepted:  # nothing of the toy task can be copied
            break
    *resting, waking = extra_waits
    assert set(resting) == {0} and waking == 1


@pytest.mark.parametrize(
    "options",
    [
        {"target_prefix": [9, 8, 7, 160, 161, 5], "forced_eos_token_id": 1},
        {"suppress_tokens": [160, 165, 171], "no_repeat_ngram_size": 2},
        {"beta": 30, "tau": 9.0},
        {"do_sample": True, "temperature": 3.0, "seed": 1},
    ],
)
def test_the_drafts_are_the_cpus_under_rules_and_where_only_the_host_can_accept(lab, on_gpu, monkeypatch, options):
    bundle, seen = lab.bundle("bart", "attached", "fp32"), record_guesses(monkeypatch)
    decoder = on_gpu(bundle)
    seen.clear()
    with runtime.Decoder(bundle, backend="onnxruntime-cpu") as on_cpu:
        expected = on_cpu.generate_batch(toy.UNSEEN[:4], draft_length=4, **options)
    expected_guesses = dict(seen)
    seen.clear()
    assert ids(decoder.generate_batch(toy.UNSEEN[:4], draft_length=4, **options)) == ids(expected)
    assert seen == expected_guesses


def test_a_request_that_joins_costs_no_drafter_pass_unless_its_output_depends_on_its_drafts(lab, on_gpu, machine):
    bundle = lab.bundle("bart", "attached", "fp32")
    decoder, loop_options = on_gpu(bundle), {"draft_length": 4}
    relaxed = {"beta": 30, "tau": 9.0, **loop_options}
    for options, waits in ((loop_options, 1), (relaxed, 2)):
        alone = decoder.generate(toy.UNSEEN[1], **options)
        loop = batch_of(decoder)
        first, second = (
            request_for(decoder, text, **each)
            for text, each in ((toy.UNSEEN[0], loop_options), (toy.UNSEEN[1], options))
        )
        loop.join([first])
        loop.step()
        loop.join([second])
        machine.driver.forget()
        loop.step()
        assert machine.driver.calls["cuStreamSynchronize"] == waits
        loop.run([])
        assert second.search.outputs[0].token_ids == alone.token_ids
        assert second.stats.tokens_by_step[0] == (1 if waits == 1 else alone.stats.tokens_by_step[0])


def test_a_drafter_that_is_told_wrong_positions_changes_no_output(lab, on_gpu, monkeypatch):
    decoder = on_gpu(lab.bundle("t5-v1.1", "attached", "fp32"), "onnxruntime-cuda")
    expected = decoder.generate_batch(toy.UNSEEN, draft_length=0, logprobs=True)
    monkeypatch.setitem(gpu.FROM_VERIFIER, "positions", "draft_lengths")
    batch_of(decoder).verifier.slots.backend._steps.clear()
    found = decoder.generate_batch(toy.UNSEEN, draft_length=8, logprobs=True)
    np.testing.assert_allclose([r.logprobs for r in found], [r.logprobs for r in expected], atol=1e-4)


@pytest.fixture(scope="module")
def large_vocabulary(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    folder = tiny.save(tiny.make_model("bart", vocab_size=6000), "bart", root / "model")
    return export(folder, root / "bundle", engines="none", max_batch_size=6, draft_lengths=[4])


@pytest.mark.parametrize(
    ("options", "needs_all"),
    [
        ({"logprobs": True, "forced_bos_token_id": 7}, False),
        ({"logprobs": True, "beta": 3000, "draft_length": 4}, False),
        ({"num_beams": 3, "logprobs": True, "forced_bos_token_id": 7, "no_repeat_ngram_size": 1}, False),
        (
            {"num_beams": 2, "renormalize_logits": True, "repetition_penalty": 1.5, "suppress_tokens": [*range(3, 99)]},
            False,
        ),
        ({"do_sample": True, "seed": 3, "logprobs": True, "repetition_penalty": 1.5, "draft_length": 4}, False),
        ({"do_sample": True, "seed": 3, "top_k": 4, "top_p": 0.7, "temperature": 2.0}, False),
        ({"do_sample": True, "seed": 3, "top_k": 0, "top_p": 0.9, "logprobs": True}, True),
        ({"do_sample": True, "seed": 3, "top_k": 500}, True),
    ],
)
def test_a_search_is_sent_what_it_needs_in_one_wait(large_vocabulary, on_gpu, machine, options, needs_all):
    options = {"max_new_tokens": 10, **options}
    decoder = on_gpu(large_vocabulary)
    machine.driver.forget()
    found, waits = waits_by_step(decoder, machine.driver, SOURCES[:2], **options)
    assert set(waits) == {1}
    assert (max(machine.driver.downloads) >= 4 * 6000) == needs_all
    with runtime.Decoder(large_vocabulary, "cpu") as on_cpu:
        expected = on_cpu.generate_batch(SOURCES[:2], **options)
    assert ids(found) == ids(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.score == pytest.approx(theirs.score, abs=1e-4)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_tokens_that_tie_with_the_last_of_the_top_k_are_all_drawn_from(tmp_path, on_gpu):
    model = tiny.make_model("bart-scaled")
    model.lm_head.weight.data[:] = 0
    model.final_logits_bias[:] = 0
    bundle = export(tiny.save(model, "bart", tmp_path / "model"), tmp_path / "flat", max_batch_size=2)
    options = {"do_sample": True, "top_k": 2, "seed": 0, "max_new_tokens": 20, "logprobs": True}
    found = on_gpu(bundle).generate([5, 6], **options)
    with runtime.Decoder(bundle, backend="onnxruntime-cpu") as on_cpu:
        assert found.token_ids == on_cpu.generate([5, 6], **options).token_ids
    assert found.logprobs == pytest.approx([-np.log(tiny.VOCAB)] * 20)


def test_a_slot_moves_in_a_call_for_each_kind_and_only_as_far_as_it_is_filled(zoo, on_gpu, machine):
    slots = batch_of(decoder := on_gpu(zoo.bundle("bart"))).verifier.slots
    decoder.generate_batch([[5] * 20] * 3, max_new_tokens=2)
    machine.driver.forget()
    slots.copy(2, 0, position=7)
    slots.copy_output(0, 1, position=3)
    a_position = 2 * 2 * 64 * 4  # layers, keys and values, the model's width, float32
    assert sorted(machine.driver.copies) == [3 * a_position, 7 * a_position, 20 * a_position]
