"""Which shapes get a context and a CUDA graph, and when. All on the stand-in."""

import random
from collections import Counter

import pytest
from support import tiny, toy
from support.drafting import batch_of

from specdec import runtime
from specdec.engines.backends.choice import GPU_RUNNERS
from specdec.engines.backends.gpu import backend as gpu
from specdec.engines.backends.gpu.shapes import Buckets
from specdec.engines.backends.gpu.tensorrt_runner import TensorRtRunner
from specdec.engines.building.targets import KINDS
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Limits

SOURCES = tiny.sources(6)


def ids(results):
    return [result.token_ids for result in results]


def captures(machine, backend):
    if backend == "tensorrt-rtx":
        return len(machine.tensorrt[backend].captures)
    return machine.driver.calls["cuGraphInstantiate"]


def test_t5_small_with_a_drafter_has_at_most_300_shapes_to_warm_up(lab):
    manifest = Bundle.open(lab.bundle("t5-v1.1", "attached", "fp32")).manifest
    t5_small = Limits(source_length=512, target_length=256, batch_size=32, draft_lengths=(4, 8, 16), edits=1280)
    buckets = Buckets(manifest.graphs, t5_small, 32, manifest.neural_drafter)
    shapes = buckets.usual(edits=1)
    assert len(shapes) <= 300 and {name for name, _ in shapes} == manifest.graphs.keys()
    assert all(buckets.shape_for(name, axes) == axes for name, axes in shapes)


@pytest.mark.parametrize("backend", GPU_RUNNERS)
def test_after_warming_up_a_job_of_64_texts_makes_no_context_and_no_graph(lab, on_gpu, machine, monkeypatch, backend):
    monkeypatch.setattr(TensorRtRunner, "runs_before_replay", 0)  # so that a shape which was left cold shows at once
    bundle = lab.bundle("bart", "attached", "fp32")
    decoder = on_gpu(bundle, backend, warm_up=True)

    def made():
        contexts = sum(each.contexts for each in machine.tensorrt.values())
        return contexts, captures(machine, backend), machine.driver.calls["cuMemAlloc"]

    warm = made()
    assert warm[1] == len(batch_of(decoder).verifier.slots.backend._launches)  # every shape has been captured
    with runtime.Decoder(bundle, "cpu") as on_cpu:
        assert ids(decoder.generate_batch(toy.TEXTS[:64])) == ids(on_cpu.generate_batch(toy.TEXTS[:64]))
        for options in ({"draft_length": 1}, {"draft_length": 8}, {"num_beams": 2}, {"do_sample": True, "seed": 0}):
            texts = toy.UNSEEN[:3]
            assert ids(decoder.generate_batch(texts, **options)) == ids(on_cpu.generate_batch(texts, **options))
    assert made() == warm


@pytest.mark.parametrize("kind", KINDS)
def test_without_warming_up_a_shape_shares_a_context_until_it_has_run_often(zoo, on_gpu, machine, kind):
    decoder, trt = on_gpu(zoo.bundle("t5-v1.1"), kind), machine.tensorrt[kind]
    at_load = trt.contexts, captures(machine, kind)
    assert at_load[1] > 0  # the shapes that the planner has timed
    options = {"max_new_tokens": 50, "eos_token_id": None, "draft_length": 0}
    expected = [tiny.greedy(zoo.model("t5-v1.1"), source, max_new_tokens=50) for source in SOURCES]
    for made in (0, 0, 1, 1):  # the third call passes 128 steps
        assert ids(decoder.generate_batch(SOURCES, **options)) == expected
        assert (trt.contexts, captures(machine, kind)) == (at_load[0] + made, at_load[1] + made)


@pytest.mark.parametrize("backend", GPU_RUNNERS)
def test_no_shape_is_captured_twice_whatever_slots_its_encoder_fills(zoo, on_gpu, machine, backend):
    decoder, draw = on_gpu(zoo.bundle("t5-v1.1"), backend), random.Random(0)
    opened = batch_of(decoder).verifier.slots.backend
    with opened.replaying_at_once():
        for _ in range(25):
            sources = [[5] * draw.choice([3, 80, 120, 300]) for _ in range(draw.randint(1, 8))]
            decoder.generate_batch(sources, max_new_tokens=3, draft_length=draw.choice([0, 2]))
    graphs = Counter(name for name, *_ in opened._launches)
    assert captures(machine, backend) == graphs.total() and graphs["encoder"] > 4 and graphs["verifier"] > 10


@pytest.mark.parametrize("backend", [name for name in GPU_RUNNERS if name != "tensorrt-rtx"])
@pytest.mark.parametrize(("spoiled", "is_captured_later"), [(1, True), (1000, False)])
def test_a_spoiled_capture_fails_no_request(zoo, on_gpu, machine, caplog, backend, spoiled, is_captured_later):
    decoder, driver = on_gpu(zoo.bundle("t5-v1.1"), backend), machine.driver
    driver.forget()
    driver.spoiled_captures = spoiled
    with batch_of(decoder).verifier.slots.backend.replaying_at_once():
        found = decoder.generate_batch(SOURCES, max_new_tokens=9, draft_length=0)
    assert ids(found) == [tiny.greedy(zoo.model("t5-v1.1"), source, max_new_tokens=9) for source in SOURCES]
    assert (driver.calls["cuGraphLaunch"] > 0) == is_captured_later
    assert caplog.text.count("could not be captured") == 1
    assert driver.calls["cuStreamBeginCapture"] < 8  # it gives up


@pytest.mark.parametrize("call", ["cuStreamBeginCapture", "cuGraphInstantiate"])
def test_a_driver_that_refuses_a_capture_costs_only_that_capture(zoo, on_gpu, machine, call):
    machine.driver.failures[call] = 0
    found = on_gpu(zoo.bundle("t5-v1.1")).generate(SOURCES[0], max_new_tokens=9)
    assert found.token_ids == tiny.greedy(zoo.model("t5-v1.1"), SOURCES[0], max_new_tokens=9)
    assert machine.driver.failures[call] < -1


@pytest.mark.parametrize("backend", GPU_RUNNERS)
def test_short_of_memory_new_shapes_run_without_a_cuda_graph_and_that_is_said(zoo, on_gpu, machine, caplog, backend):
    decoder = on_gpu(zoo.bundle("t5-v1.1"), backend)
    machine.driver.free = 1 << 20
    before = captures(machine, backend)
    with batch_of(decoder).verifier.slots.backend.replaying_at_once():
        found = decoder.generate_batch(SOURCES, max_new_tokens=9)
    assert ids(found) == [tiny.greedy(zoo.model("t5-v1.1"), source, max_new_tokens=9) for source in SOURCES]
    assert captures(machine, backend) == before and caplog.text.count("run without a CUDA graph") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_no_context_reports_its_layers_as_it_runs(zoo, on_gpu, machine, kind):
    on_gpu(zoo.bundle("t5-v1.1"), kind)
    trt = machine.tensorrt[kind]
    levels = [each.nvtx_verbosity for each in trt.alive if hasattr(each, "nvtx_verbosity")]
    assert levels == [trt.ProfilingVerbosity.NONE] * trt.contexts != []


def test_warming_up_stops_in_time_and_says_so(zoo, on_gpu, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "_WARM_UP_SECONDS", -1)
    caplog.set_level("INFO", "specdec")
    on_gpu(zoo.bundle("t5-v1.1"), warm_up=True)
    assert "are left cold" in caplog.text


def test_the_server_is_warm_before_it_listens(lab, machine, cli, monkeypatch):
    from specdec.runtime.serving import server

    def serve(decoder, *address):
        machine.driver.forget()
        decoder.generate_batch(toy.UNSEEN)

    monkeypatch.setattr(server, "serve", serve)
    assert cli("serve", lab.bundle("bart", "heads", "fp32"), "--device", "cuda").status == 0
    assert machine.driver.calls["cuGraphLaunch"] > 0 == machine.driver.calls["cuGraphInstantiate"]
