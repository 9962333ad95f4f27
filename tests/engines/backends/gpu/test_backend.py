"""What the GPU back ends ask of the machine, how they are chosen, and how they fail. All on the stand-in."""

import json
import logging
import shutil
import sys

import onnx
import pytest
from support import tiny
from support.drafting import loop_of, scripted

from specdec import runtime
from specdec.engines.backends.choice import GPU_RUNNERS
from specdec.engines.backends.gpu import backend as gpu
from specdec.engines.building.targets import KINDS
from specdec.engines.bundle import Bundle
from specdec.export import export

SOURCE = tiny.sources(1)[0]
PLAIN = {"max_new_tokens": 30, "min_new_tokens": 30, "draft_length": 0}


@pytest.fixture
def bundle(zoo, tmp_path):
    return shutil.copytree(zoo.bundle("t5-v1.1"), tmp_path / "bundle")


@pytest.fixture
def built(bundle, machine):
    for kind in KINDS:
        machine.add_engines(bundle, kind)
    return bundle


@pytest.mark.parametrize("backend", GPU_RUNNERS)
def test_a_step_synchronizes_once_allocates_nothing_and_moves_only_ids_and_scores(built, machine, backend):
    driver = machine.driver
    with runtime.Decoder(built, "cuda", backend=backend) as decoder:
        decoder.generate(SOURCE, **PLAIN)
        for record in (driver.calls, driver.downloads, driver.uploads, machine.tensorrt["tensorrt"].runs):
            record.clear()
        replays = machine.ort.replays
        decoder.generate(SOURCE, **PLAIN)
        assert driver.calls["cuStreamSynchronize"] == len(driver.uploads) == 1 + 30
        assert driver.calls["cuMemAlloc"] == driver.calls["cuMemHostAlloc"] == driver.calls["cuGraphInstantiate"] == 0
        assert len(driver.downloads) == 30 and max(driver.downloads) < 4 * tiny.VOCAB  # not even one row of logits
        assert max(driver.uploads) < 4096
        if backend == "tensorrt":
            assert (driver.calls["cuGraphLaunch"], len(machine.tensorrt[backend].runs)) == (30, 1)
        assert machine.ort.replays - replays == (30 if backend == "onnxruntime-cuda" else 0)


@pytest.mark.parametrize(("length", "profile", "width"), [(0, 0, 1), (1, 1, 5), (4, 1, 5), (5, 2, 9), (16, 3, 17)])
def test_the_tightest_profile_runs(built, machine, length, profile, width):
    with runtime.Decoder(built, backend="tensorrt-rtx") as decoder, scripted(decoder, (SOURCE, [3] * 30)):
        next(decoder.stream(SOURCE, draft_length=length, forced_bos_token_id=20))
    graph, used, axes = machine.tensorrt["tensorrt-rtx"].runs[-1]
    assert (graph, used, axes["width"], axes["source"]) == ("verifier", profile, width, 64)


@pytest.mark.parametrize("backend", GPU_RUNNERS)
def test_old_shapes_are_released(built, machine, monkeypatch, zoo, backend):
    monkeypatch.setattr(gpu, "_KEPT_CALLS", 2)
    sources = [[5] * length for length in (3, 80, 120, 3)]
    with runtime.Decoder(built, backend=backend) as decoder:
        for source in sources:
            assert decoder.generate(source, max_new_tokens=4).token_ids == tiny.greedy(
                zoo.model("t5-v1.1"), source, max_new_tokens=4
            )
        assert len(machine.driver._graphs) <= 2


def test_compiled_kernels_are_kept_between_starts(built, machine):
    for _ in range(2):
        runtime.Decoder(built, backend="tensorrt-rtx").close()
    assert machine.tensorrt["tensorrt-rtx"].kernels_loaded == [b"compiled kernels"] * 2


def test_auto_takes_the_fastest_and_never_falls_back_silently(bundle, machine, caplog):
    def chosen(device="auto"):
        caplog.clear()
        with caplog.at_level(logging.WARNING), runtime.Decoder(bundle, device) as decoder:
            return decoder.backend

    machine.ort.starts = False
    assert chosen() == "onnxruntime-cpu" and "although this machine has a GPU" in caplog.text
    with pytest.raises(runtime.DeviceError, match="could not start its CUDA provider"):
        chosen("cuda")
    machine.ort.starts = True
    assert chosen("cuda") == "onnxruntime-cuda" and f"specdec build {bundle}" in caplog.text
    for kind in reversed(KINDS):
        machine.add_engines(bundle, kind)
        assert (chosen(), caplog.text) == (kind, "")
    assert chosen("cpu") == "onnxruntime-cpu"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda machine: setattr(machine.ort, "available", False), "no CUDA provider.*pip uninstall"),
        (lambda machine: setattr(machine.ort, "on_cpu", ["Shape", "MatMul"]), "MatMul on the CPU"),
        (lambda machine: setattr(machine.driver, "count", 0), "no cuda:0"),
        (lambda machine: machine.driver.failures.update(cuInit=0), "cuInit failed"),
    ],
)
def test_cuda_runs_there_or_raises(bundle, machine, fault, message):
    fault(machine)
    with pytest.raises(runtime.DeviceError, match=message):
        runtime.Decoder(bundle, "cuda")


def test_without_a_gpu_cuda_raises_and_16_bit_bundles_name_the_alternative(zoo, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    done = cli("run", zoo.bundle("t5"), "text", "--device", "cuda")
    assert (done.status, done.out) == (1, "") and "specdec-export[cuda]" in done.err
    for device in ("auto", "cpu"):
        with pytest.raises(runtime.DeviceError, match="--precision int8 or fp32"):
            runtime.Decoder(zoo.bundle("t5", "fp16"), device)
    for device, backend in (("gpu", "auto"), ("cpu", "tensorrt"), ("cuda", "onnxruntime-cpu"), ("auto", "fast")):
        with pytest.raises(runtime.InputError):
            runtime.Decoder(zoo.bundle("t5"), device, backend=backend)


def test_bf16_is_refused_on_a_gpu_without_it(zoo, machine):
    machine.driver.capability = (7, 5)
    with pytest.raises(runtime.DeviceError, match="--precision fp16"):
        runtime.Decoder(zoo.bundle("t5", "bf16"), "cuda")


@pytest.mark.parametrize(
    ("kind", "capability", "engines", "command"),
    [
        ("tensorrt-rtx", (8, 6), {}, "--engines tensorrt-rtx --compute-capability 8.6"),
        ("tensorrt-rtx", (8, 9), {"version": "1.6.0"}, "--engines tensorrt-rtx --compute-capability 8.9"),
        ("tensorrt-rtx", (9, 0), {}, "--engines tensorrt"),
        ("tensorrt", (8, 9), {"version": "10.15.0"}, "--engines tensorrt"),
    ],
)
def test_an_engine_for_another_machine_gets_the_rebuild_command(bundle, machine, kind, capability, engines, command):
    machine.add_engines(bundle, kind, **engines)
    machine.driver.capability = capability
    with pytest.raises(runtime.DeviceError, match=f"It has: {kind} {engines.get('version', '')}.* 8.9") as caught:
        runtime.Decoder(bundle, backend=kind)
    assert str(caught.value).endswith(f"specdec build {bundle} {command}")


def test_a_bundle_holds_engines_for_several_gpus_and_a_rebuild_replaces_its_own(bundle, machine):
    for capability in ("8.6", "8.9", "8.6"):
        machine.add_engines(bundle, "tensorrt-rtx", capability)
    assert [built.capabilities for built in Bundle.open(bundle).manifest.engines] == [("8.9",), ("8.6",)]
    assert len(list(bundle.rglob("*.plan"))) == 4
    for machine.driver.capability in ((8, 6), (8, 9)):
        runtime.Decoder(bundle, backend="tensorrt-rtx").close()


@pytest.mark.parametrize(("content", "state"), [(lambda old: old[:9], "truncated"), (bytes.upper, "damaged")])
def test_a_damaged_engine_is_caught_before_it_is_loaded(built, content, state):
    for plan in built.rglob("verifier.plan"):
        plan.write_bytes(content(plan.read_bytes()))
    with pytest.raises(runtime.BundleError, match=f"verifier.plan is {state}.*specdec build"):
        runtime.Decoder(built, "cuda")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "method",
    [
        "deserialize_cuda_engine",
        "get_aliased_input_tensor",
        "create_execution_context",
        "set_optimization_profile_async",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_every_failure_that_tensorrt_reports_raises_and_leaks_nothing(built, machine, kind, method):
    machine.tensorrt[kind].refusing = method
    with pytest.raises(
        runtime.DeviceError, match="old cuda driver" if kind != "tensorrt" and "deser" in method else None
    ):
        runtime.Decoder(built, backend=kind)


@pytest.mark.parametrize(
    "call",
    [
        *("cuStreamCreate", "cuMemAlloc", "cuMemHostAlloc", "cuMemsetD8Async", "cuMemcpyHtoDAsync"),
        *("cuMemcpyDtoHAsync", "cuStreamSynchronize", "cuStreamBeginCapture", "cuGraphInstantiate", "cuGraphLaunch"),
    ],
)
def test_every_failure_that_the_driver_reports_raises_and_leaks_nothing(built, machine, call):
    machine.driver.failures[call] = 3 if call == "cuMemAlloc" else 0
    with pytest.raises(runtime.DeviceError, match=f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY.*max_batch_size"):
        runtime.Decoder(built, backend="tensorrt")


def test_a_failed_step_fails_its_requests_and_the_next_request_works(built, machine):
    with runtime.Decoder(built, backend="tensorrt") as decoder:
        expected = decoder.generate(SOURCE, **PLAIN).token_ids
        machine.tensorrt["tensorrt"].refusing = "set_input_shape"
        with pytest.raises(runtime.DeviceError):
            decoder.generate_batch([SOURCE] * 3, **PLAIN)
        machine.tensorrt["tensorrt"].refusing = None
        assert decoder.generate(SOURCE, **PLAIN).token_ids == expected


def test_an_engine_that_computes_something_else_does_not_serve(built, machine):
    other_weights = tiny.make_model("t5-v1.1", seed=1)
    limits = {"max_source_length": 350, "max_target_length": 340, "max_batch_size": 6}
    other = Bundle.open(export(tiny.save(other_weights, "t5", built.parent / "m"), built.parent / "other", **limits))
    machine.plans.update({plan: (other, *rest) for plan, (_, *rest) in machine.plans.items()})
    with pytest.raises(runtime.BundleError, match="does not reproduce its stored examples on tensorrt"):
        runtime.Decoder(built, "cuda")


def misalign(context, name):
    context.set_tensor_address(name, context._addresses[name] + 4)


@pytest.mark.parametrize(
    ("abuse", "message"),
    [
        (lambda context, _: context.set_input_shape("ids", (1, 2)), "outside the profile"),
        (lambda context, run: (context._addresses.pop("ids"), run()), "not set"),
        (lambda context, run: (misalign(context, "ids"), run()), "misaligned"),
        (lambda context, run: (context.set_tensor_address("self.key.0.out", 256), run()), "not aliased"),
        (lambda context, _: misalign(context, "ids"), "replayed after its context got other"),
    ],
)
def test_the_stand_in_is_strict(built, machine, abuse, message):
    from support.standin import Violation
    from support.standin.tensorrt import IExecutionContext

    with runtime.Decoder(built, backend="tensorrt") as decoder:
        decoder.generate(SOURCE, **PLAIN)
        cuda = loop_of(decoder).verifier.slots.backend._cuda
        contexts = [each for each in machine.tensorrt["tensorrt"].alive if isinstance(each, IExecutionContext)]
        with pytest.raises(Violation, match=message), cuda.current():
            for context in (each for each in contexts if each._shapes.get("ids") == (1, 1)):
                abuse(context, lambda context=context: context.execute_async_v3(cuda.stream))
            decoder.generate(SOURCE, **PLAIN)
        with pytest.raises(Violation, match="leaked"):
            machine.assert_clean()


def test_the_stand_in_fails_a_read_before_synchronization(built, machine, monkeypatch):
    from support.standin import Violation

    monkeypatch.setattr(gpu.Cuda, "synchronize", lambda self: None)
    with pytest.raises((runtime.BundleError, Violation)):
        runtime.Decoder(built, backend="tensorrt")
    machine.driver.__init__()  # the violation struck while memory was being freed


def test_an_engine_that_would_copy_a_cache_does_not_load(bundle, machine):
    graph = onnx.load(bundle / "verifier.onnx", load_external_data=False)
    scatter = next(node for node in graph.graph.node if node.op_type == "TensorScatter")
    graph.graph.node.insert(0, onnx.helper.make_node("Identity", [scatter.input[0]], ["copied"]))
    scatter.input[0] = "copied"
    (bundle / "verifier.onnx").write_bytes(graph.SerializeToString())
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"]["verifier.onnx"]["size"] = (bundle / "verifier.onnx").stat().st_size
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    machine.add_engines(bundle, "tensorrt")
    with pytest.raises(runtime.DeviceError, match=r"does not update self\.key\.0 in place"):
        runtime.Decoder(bundle, backend="tensorrt")
