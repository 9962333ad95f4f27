"""The native-cpu back end computes what transformers does, and the same bits for any batch and step width."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import fairseq_files, tiny, toy
from support.drafting import batch_of, poison_inputs, record_guesses, request_for
from support.graphs import encode, feed, verifier_for
from support.native import need_kernels

from specdec import runtime
from specdec.engines.backends.native import backend as native_backend
from specdec.engines.backends.native.backend import KERNELS_VARIABLE, NativeBackend
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.signatures import MAX_TOP
from specdec.engines.verifier import native, open_verifier
from specdec.engines.verifier.contract import Row
from specdec.engines.verifier.logits import BANNED, TopWanted, apply_edits, top_tokens
from specdec.export import export
from specdec.export.graphs.targets import native as native_target
from specdec.export.graphs.targets.native import NativeOps

SOURCES = tiny.sources(9)
TASKS = Path("/proc/self/task")
TEXTS = ["a b c d?", "b b a f e!", "c a?", "d e f a b c!"]


@pytest.fixture(autouse=True)
def kernels():
    return need_kernels()


def native_verifier(path, threads=2):
    bundle = Bundle.open(path)
    return open_verifier(NativeBackend(bundle, threads), bundle.manifest.limits)


def native_decoder(path, **options):
    return runtime.Decoder(path, backend="native-cpu", **options)


def assert_close(model, bundle, sources, targets, widths):
    """Compare with transformers. Random gated models magnify rounding, so ONNX Runtime's error sets the limit."""
    expected = np.concatenate([tiny.logits(model, *each) for each in zip(sources, targets, strict=True)])
    ours, theirs = (
        np.abs(np.concatenate(feed(verifier, sources, targets, widths)) - expected).mean() / expected.std()
        for verifier in (native_verifier(bundle), verifier_for(bundle))
    )
    assert 0 < ours < min(1.5 * theirs + 1e-6, 0.15)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("kind", [*tiny.CONFIGS, "umt5", "marian-apart", "pegasus", "mbart", "m2m100"])
def test_every_familys_logits_are_close_to_transformers_past_position_300(zoo, kind, precision):
    draw = np.random.default_rng(0)
    sources = [draw.integers(4, 200, length).tolist() for length in (330, 1, 37)]
    targets = [draw.integers(4, 200, length).tolist() for length in (320, 40, 33)]
    assert_close(zoo.model(kind), zoo.bundle(kind, precision), sources, targets, [17, 11, 3])


@pytest.mark.parametrize(
    ("kind", "precision"), [("t5-v1.1", "int8"), ("t5", "fp32"), ("t5", "fp16"), ("t5-v1.1", "bf16")]
)
def test_sizes_that_fill_no_vector(tmp_path, kind, precision):
    model = tiny.make_model(kind, d_model=67, d_kv=8, num_heads=3, d_ff=131, vocab_size=301)
    bundle = export(tiny.save(model, "t5", tmp_path / "model"), tmp_path / "bundle", precision=precision)
    assert_close(model, bundle, SOURCES[:3], SOURCES[3:6], [1, 2, 9])


def test_keys_and_values_beyond_float16_fit_in_the_caches(tmp_path, monkeypatch):
    model = tiny.make_model("t5-v1.1")
    for name, tensor in model.state_dict().items():
        tensor *= 1e5 if "Attention.v." in name else 1e-5 if "Attention.o." in name else 1
    folder = tiny.save(model, "t5", tmp_path / "model")
    assert_close(model, export(folder, tmp_path / "bundle", precision="int8"), SOURCES[:2], SOURCES[2:4], [1, 5])
    monkeypatch.setattr(native_target, "_SHRINK", 1.0)
    with pytest.raises(runtime.SpecDecError, match="native graphs failed"):
        export(folder, tmp_path / "unshrunk", precision="int8")


def test_the_heads_remainders_bring_the_best_logits_nearer(tmp_path, monkeypatch):
    model = tiny.make_model("t5-v1.1")
    model.lm_head.weight.data[:, 0] = 1e4  # which leaves few levels for the rest of each row
    model.decoder.final_layer_norm.weight.data[0] = 0
    for name, tensor in model.state_dict().items():
        tensor *= 0.1 if ".wo." in name or ".o." in name else 1  # so that the layers' own rounding matters less
    folder = tiny.save(model, "t5", tmp_path / "model")
    expected = tiny.logits(model, SOURCES[0], SOURCES[1]).numpy()

    def error_of_the_best(name):
        verifier = native_verifier(export(folder, tmp_path / name, precision="int8"))
        (found,) = feed(verifier, SOURCES[:1], SOURCES[1:2], [4])
        return np.abs(found.max(axis=1) - expected.max(axis=1)).mean()

    refined = error_of_the_best("refined")
    monkeypatch.setattr(NativeOps, "head", lambda ops, layer, states, *_: ops.linear(layer, states))
    assert refined < 0.7 * error_of_the_best("rounded")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "bart", "wide"])
def test_a_rows_bits_are_the_same_at_any_width_batch_and_thread_count_on_any_kernels(
    zoo, kind, precision, kernels, monkeypatch, tmp_path
):
    if kind == "wide":  # so that threads share each product, by rows and by columns
        model = tiny.make_model("t5", d_ff=2100, vocab_size=2000, num_layers=1, num_decoder_layers=1)
        bundle = export(tiny.save(model, "t5", tmp_path / "model"), tmp_path / "bundle", precision=precision)
        assert_close(model, bundle, [SOURCES[0] * 8], SOURCES[1:2], [5])
        monkeypatch.setattr(native, "_MAX_ENCODER_TOKENS", 30)  # and the sources take two passes
    else:
        bundle = zoo.bundle(kind, precision)
    draw = np.random.default_rng(1)
    source, target, long = (draw.integers(4, tiny.VOCAB, length).tolist() for length in (21, 150, 200))
    (single,) = feed(native_verifier(bundle, threads=1), [source], [target], [1])
    for name in kernels:
        monkeypatch.setenv(KERNELS_VARIABLE, name)
        for threads, width in ((1, 17), (2, 2), (3, 7), (5, 6)):
            verifier = native_verifier(bundle, threads)
            assert verifier.slots.backend.kernels == name
            assert np.array_equal(feed(verifier, [source], [target], [width])[0], single)
            batch = feed(verifier, [long, source, [5]], [long, target, [6]], [13, width, 1])
            assert np.array_equal(batch[1], single)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_verdict_is_what_numpy_makes_of_the_logits(zoo, precision):
    verifier, tokens = native_verifier(zoo.bundle("bart", precision)), [2, 50, 60, 70]
    encode(verifier, [SOURCES[0]] * 5)
    logits = verifier.verify([Row(tokens, 0, wants_logits=True)])[0].logits
    favourites = logits.argmax(axis=1).tolist()
    everything = dict.fromkeys(range(tiny.VOCAB), BANNED)
    edits = [{favourites[0]: BANNED, 50: 1.7}, {60: BANNED}, {favourites[2]: 4.0, 0: BANNED}, everything]
    for_beams = {favourites[0]: 1.01, int(logits[0].argsort()[-2]): BANNED, int(logits[0].argmin()): 0.01}
    tops = [TopWanted(count, for_beams) for count in (3, 20, MAX_TOP + 1)]
    rows = [Row([2], 0), Row(tokens, 0, edits, wants_logits=True, wants_ranks=True)]
    plain, edited, *beams = verifier.verify([*rows, *(Row([2], 0, top=top) for top in tops)])

    assert (plain.best, plain.logits) == (favourites[:1], None)
    assert np.array_equal(edited.logits, logits)
    for top, beam in zip(tops, beams, strict=True):
        np.testing.assert_allclose(sorted(beam.top), sorted(top_tokens(logits[0], top)), atol=1e-5)
    for row, each in zip(logits, edits, strict=True):
        apply_edits(row, each)
    drafted = logits[range(3), tokens[1:]]
    assert edited.best == logits.argmax(axis=1).tolist() and edited.scores == logits.max(axis=1).tolist()
    assert edited.ranks == (logits[:3] > drafted[:, None]).sum(axis=1).tolist()
    np.testing.assert_allclose(edited.gaps, logits[:3].max(axis=1) - drafted, atol=1e-6)


@pytest.mark.parametrize(("kind", "precision"), [("t5-v1.1", "int8"), ("bart", "int8"), ("bart", "fp32")])
def test_beams_that_share_and_copy_caches_score_as_their_outputs_do_alone(zoo, kind, precision):
    options = {"num_beams": 3, "num_return_sequences": 3, "no_repeat_ngram_size": 2, "logprobs": True}
    with native_decoder(zoo.bundle(kind, precision)) as decoder:  # two requests at a time, in six slots
        results = decoder.generate_batch(SOURCES[:5], max_new_tokens=40, eos_token_id=list(range(100, 104)), **options)
        start = decoder.manifest.model.start_token
    verifier = native_verifier(zoo.bundle(kind, precision))
    assert max(len(result.token_ids) for result in results) > 33  # so that copies skip whole blocks
    for source, result in zip(SOURCES, results, strict=False):
        for output in (result, *result.alternatives):
            ids = output.token_ids
            (logits,) = feed(verifier, [source], [[start, *ids[:-1]]], [1])
            logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            np.testing.assert_allclose(output.logprobs, logprobs[range(len(ids)), ids], atol=1e-4)


def test_drafts_rules_and_moving_slots_change_no_id(zoo, monkeypatch):
    options = {"max_new_tokens": 40, "eos_token_id": list(range(95, 115)), "repetition_penalty": 1.1}
    with native_decoder(zoo.bundle("bart", "int8"), max_batch_size=4) as decoder:
        poison_inputs(decoder, monkeypatch)
        alone = [decoder.generate(source, draft_length=0, **options).token_ids for source in SOURCES]
        assert len(set(map(len, alone))) > 2
        for length in (0, 3, 16, "auto"):
            assert [r.token_ids for r in decoder.generate_batch(SOURCES, draft_length=length, **options)] == alone


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("design", toy.DESIGNS)
def test_a_trained_drafters_program_drafts_what_torch_does(released, drafting, monkeypatch, design, precision):
    with native_decoder(drafting(design, precision)) as decoder:
        seen = record_guesses(monkeypatch)
        poison_inputs(decoder, monkeypatch)
        results = decoder.generate_batch(TEXTS, draft_length=4)
        plain = decoder.generate_batch(TEXTS, draft_length=0)
        sources = [tuple(decoder.tokenize(text)) for text in TEXTS]
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]
    assert min(result.stats.tokens_per_step for result in results) > 2
    expected = {
        source: toy.torch_drafts(released / f"{design}.pt", source, result.token_ids)
        for source, result in zip(sources, results, strict=True)
    }
    same = [draft == expected[source][position][: len(draft)] for (source, position), draft in seen.items()]
    assert sum(same) > 0.9 * len(same) > 8


@pytest.mark.parametrize("design", ["attached", "heads"])
def test_one_call_verifies_and_drafts(drafting, monkeypatch, design):
    calls, run_pass = [], native_backend._run_pass

    def spy(name, *arguments):
        calls.append((name, run_pass(name, *arguments)))
        return calls[-1][1]

    monkeypatch.setattr(native_backend, "_run_pass", spy)
    with native_decoder(drafting(design)) as decoder:
        batch_of(decoder).planner.copier = None
        calls.clear()
        result = decoder.generate(max(TEXTS, key=len), draft_length=1)
        steps = result.stats.steps
        assert [name for name, _ in calls] == ["encoder", "drafter", *["verifier"] * steps]
        assert [seconds is None for _, seconds in calls[2:]] == [False] * (steps - 1) + [True]  # no draft after the end


@pytest.mark.parametrize(
    "wish", [{"forced": {0: 9}}, {"wants_logits": True}, {"wants_ranks": True}, {"wants_verdict": False}]
)
def test_a_chained_drafter_spares_the_keys_of_tokens_that_python_may_accept(drafting, wish):
    with native_decoder(drafting("attached")) as decoder:
        batch = batch_of(decoder)
        batch.join([request_for(decoder, decoder.tokenize(TEXTS[0]))])
        tokens = [decoder.manifest.model.start_token, 9, 9, 9]

        def next_score(chains, **wishes):
            batch.planner.chained.queue(batch.hypotheses, [tokens[1:]], 4 * chains)
            batch.verifier.verify([Row(tokens, 0, **wishes)])
            return batch.verifier.verify([Row([9], len(tokens))])[0].scores

        assert next_score(False) == next_score(True, **wish) != next_score(True)
        batch.abandon()


def test_a_drafter_that_was_chained_in_an_interrupted_step_does_not_run_later(drafting):
    with native_decoder(drafting("attached")) as decoder:
        expected = decoder.generate_batch(TEXTS[:2], draft_length=0)
        batch = batch_of(decoder)
        batch.join([request_for(decoder, decoder.tokenize(TEXTS[0]))])
        batch.planner.chained.queue(batch.hypotheses, [[]], 4)
        batch.abandon()
        assert [each.text for each in decoder.generate_batch(TEXTS[:2], draft_length=0)] == [e.text for e in expected]


def test_rows_that_sat_out_a_step_of_the_fast_lane_still_get_drafts(drafting):
    with native_decoder(drafting("attached")) as decoder:
        batch, source = batch_of(decoder), decoder.tokenize(max(TEXTS, key=len))
        batch.planner.copier = None
        slow, fast = (request_for(decoder, source, draft_length=1) for _ in range(2))
        batch.join([slow])
        batch.join_fast_lane([fast])
        for step in (batch.step, batch.step_fast_lane, batch.step):
            step()
        assert slow.stats.drafted == 2
        batch.run([])
        assert slow.outputs()[0].token_ids == fast.outputs()[0].token_ids == decoder.generate(source).token_ids


def test_the_verifier_as_its_own_drafter_has_nearly_every_draft_accepted(drafting):
    with native_decoder(drafting("autoregressive")) as decoder:
        results = decoder.generate_batch([source[:30] for source in SOURCES], draft_length=4, eos_token_id=None)
    assert sum(r.stats.accepted for r in results) > 0.9 * sum(r.stats.drafted for r in results) > 50


def test_the_authors_drafter_drafts_what_their_code_does(pair, drafting, monkeypatch):
    sources = [[*source[:30], 2] for source in SOURCES[:4]]
    with native_decoder(drafting("block")) as decoder:
        seen = record_guesses(monkeypatch)
        poison_inputs(decoder, monkeypatch)
        results = decoder.generate_batch(sources, draft_length=fairseq_files.BLOCK, suppress_tokens=[1])
    outputs = {tuple(source): result.token_ids for source, result in zip(sources, results, strict=True)}
    same = [
        ours == theirs
        for (source, position), draft in seen.items()
        for ours, theirs in zip(
            draft, fairseq_files.authors_draft(*pair[2:], source, outputs[source][:position]), strict=False
        )
    ]
    assert sum(same) > 0.9 * len(same) > 50


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_threads_sleep_and_end_at_close(zoo):
    bundle, before = zoo.bundle("t5", "int8"), set(TASKS.iterdir())
    decoder = native_decoder(bundle, threads=4)
    decoder.generate(SOURCES[0], max_new_tokens=3)
    workers = set(TASKS.iterdir()) - before
    assert len(workers) == 3

    def eventually(holds):
        return any(time.sleep(0.05) or all(map(holds, workers)) for _ in range(600))

    assert eventually(lambda worker: "(sleeping)" in (worker / "status").read_text())
    assert decoder.generate(SOURCES[0], max_new_tokens=3).token_ids
    decoder.close()
    assert eventually(lambda worker: not worker.exists())


def test_a_pass_runs_without_the_gil(zoo):
    verifier, stop, switches = native_verifier(zoo.bundle("t5", "int8"), threads=1), threading.Event(), []
    call = verifier.slots.backend.bind("encoder", {"batch": 1, "sources_tokens": 350})
    call.host["source_lengths"][:] = 350

    def count_switches():
        while not stop.wait(1e-4):
            switches.append(None)

    other, interval = threading.Thread(target=count_switches), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the other thread runs only when this one lets go
    try:
        other.start()
        before = len(switches)
        assert any(call.run() or len(switches) > before for _ in range(2000))
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        other.join()


def test_a_forked_child_can_drop_a_decoder_and_open_its_own(zoo, tmp_path):
    code = """
import gc, os, sys, specdec
decoder = specdec.Decoder(sys.argv[1], threads=2, backend="native-cpu")
expected = decoder.generate([5, 6], max_new_tokens=5).token_ids
assert "onnxruntime" not in sys.modules
if os.fork() == 0:
    decoder._batch.close()
    gc.collect()
    own = specdec.Decoder(sys.argv[1], threads=2, backend="native-cpu")
    sys.exit(own.generate([5, 6], max_new_tokens=5).token_ids != expected)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", code, zoo.bundle("t5", "int8")], check=True, timeout=120, cwd=tmp_path)
