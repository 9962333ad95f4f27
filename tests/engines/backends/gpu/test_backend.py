"""How the GPU back ends load, how they are chosen, and how they fail. All on the stand-in."""

import json
import logging
import re
import shutil
import sys

import onnx
import pytest
from support import tiny
from support.drafting import batch_of, scripted
from support.manifests import write_with_checksum

from specdec import runtime
from specdec.engines import cuda
from specdec.engines.backends.choice import CPU_BACKENDS, GPU_RUNNERS
from specdec.engines.backends.gpu.caches import PositionMajor, SlotMajor
from specdec.engines.backends.gpu.memory import device_memory
from specdec.engines.building.targets import KINDS
from specdec.engines.bundle import Bundle
from specdec.engines.cuda import Cuda
from specdec.engines.errors import install_command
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


@pytest.mark.parametrize(("length", "profile", "width"), [(0, 0, 1), (1, 1, 5), (4, 1, 5), (5, 2, 9), (16, 3, 17)])
def test_the_tightest_profile_runs(built, machine, length, profile, width):
    with runtime.Decoder(built, backend="tensorrt-rtx") as decoder, scripted(decoder, (SOURCE, [3] * 30)):
        next(decoder.stream(SOURCE, draft_length=length, forced_bos_token_id=20))
    graph, used, axes = machine.tensorrt["tensorrt-rtx"].runs[-1]
    assert (graph, used, axes["width"], axes["source"]) == ("verifier", profile, width, 64)


def test_compiled_kernels_are_kept_between_starts(built, machine):
    for _ in range(2):
        runtime.Decoder(built, backend="tensorrt-rtx").close()
    assert machine.tensorrt["tensorrt-rtx"].kernels_loaded == [b"compiled kernels"] * 3


def test_auto_takes_the_fastest_and_never_falls_back_silently(bundle, machine, caplog):
    def chosen(device="auto"):
        caplog.clear()
        with caplog.at_level(logging.WARNING), runtime.Decoder(bundle, device) as decoder:
            return decoder.backend

    machine.ort.starts = False
    assert chosen() in CPU_BACKENDS and "although this machine has a GPU" in caplog.text
    with pytest.raises(runtime.DeviceError, match="could not start its CUDA provider"):
        chosen("cuda")
    machine.ort.starts = True
    assert chosen("cuda") == "onnxruntime-cuda" and f"specdec build {bundle}" in caplog.text
    for kind in reversed(KINDS):
        machine.add_engines(bundle, kind)
        assert (chosen(), caplog.text) == (kind, "")
    assert chosen("cpu") in CPU_BACKENDS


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


def test_without_a_gpu_cuda_raises_and_a_16_bit_bundle_warns_that_it_runs_on_the_cpu(zoo, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    done = cli("run", zoo.bundle("t5"), "text", "--device", "cuda")
    assert (done.status, done.out) == (1, "") and install_command("cuda") in done.err
    for precision, device, warns in (("fp16", "auto", True), ("fp16", "cpu", False), ("fp32", "auto", False)):
        done = cli("run", zoo.bundle("t5", precision), "text", "--device", device, "--max-new-tokens", 3)
        assert done.status == 0 and ("bundle is made for a GPU" in done.err) == warns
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
    assert len(list(bundle.rglob("*.plan"))) == 6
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
        *("cuMemcpyDtoHAsync", "cuStreamSynchronize", "cuGraphLaunch"),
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


def test_an_engine_that_computes_something_else_does_not_serve(built, machine, caplog):
    other_weights = tiny.make_model("t5-v1.1", seed=1)
    limits = {"max_source_length": 350, "max_target_length": 340, "max_batch_size": 6}
    other = Bundle.open(export(tiny.save(other_weights, "t5", built.parent / "m"), built.parent / "other", **limits))
    machine.plans.update({plan: (other, *rest) for plan, (_, *rest) in machine.plans.items()})
    with pytest.raises(runtime.BundleError, match="does not reproduce its stored examples on tensorrt"):
        runtime.Decoder(built, backend="tensorrt")
    with runtime.Decoder(built, "cuda") as decoder:
        assert decoder.backend == "onnxruntime-cuda" and "stored examples on tensorrt-rtx" in caplog.text


@pytest.mark.parametrize("caches", [PositionMajor, SlotMajor])
def test_a_slot_that_does_not_move_shows_at_load(built, machine, monkeypatch, caches):
    monkeypatch.setattr(caches, "copy_slot", lambda *arguments: None)
    with pytest.raises(runtime.BundleError, match="does not reproduce its stored examples"):
        runtime.Decoder(built, backend="tensorrt")


@pytest.mark.parametrize("method", ["create_execution_context", "set_optimization_profile_async", "execute_async_v3"])
def test_auto_passes_over_a_back_end_that_loads_and_does_not_work(built, machine, caplog, method):
    machine.tensorrt["tensorrt"].refusing = method
    with runtime.Decoder(built) as decoder:
        assert decoder.backend == "tensorrt-rtx" and "tensorrt could not" in caplog.text


@pytest.mark.parametrize("graph", ["encoder", "verifier", "ranking", "drafter", "drafter_encoder"])
def test_any_graph_that_cannot_run_shows_at_load(lab, machine, caplog, graph):
    machine.ort.failing = graph
    with pytest.raises(runtime.DeviceError, match="cuDNN is not there"):
        runtime.Decoder(lab.bundle("bart", "independent", "fp32"), "cuda")
    with runtime.Decoder(lab.bundle("bart", "independent", "fp32")) as decoder:
        assert decoder.device == "cpu" and "although this machine has a GPU" in caplog.text


def test_a_drafters_engine_runs_in_every_profile_at_load(lab, machine, tmp_path):
    bundle = shutil.copytree(lab.bundle("bart", "attached", "fp32"), tmp_path / "bundle")
    machine.add_engines(bundle, "tensorrt-rtx")
    runtime.Decoder(bundle, backend="tensorrt-rtx").close()
    assert {profile for name, profile, _ in machine.tensorrt["tensorrt-rtx"].runs if name == "drafter"} >= {1, 2}


@pytest.mark.parametrize("backend", [*KINDS, "onnxruntime-cuda"])
def test_an_old_driver_is_named_before_anything_is_allocated(built, machine, backend):
    machine.driver.version = 12040
    with pytest.raises(runtime.DeviceError, match=r"runs CUDA 12\.4.*Install driver 580"):
        runtime.Decoder(built, backend=backend)
    assert machine.driver.calls["cuMemAlloc"] == 0


@pytest.mark.parametrize("backend", GPU_RUNNERS)
def test_too_little_memory_is_found_first_and_the_batch_that_it_names_fits(built, machine, backend):
    driver = machine.driver
    machine.add_torch()
    with runtime.Decoder(built, backend=backend):
        at_six = driver.allocated()
    driver.calls.clear()
    driver.free = at_six // 2 if backend in KINDS else at_six * 4  # the stand-in has no pools
    with pytest.raises(runtime.DeviceError, match="At a batch of 6 the bundle needs") as caught:
        runtime.Decoder(built, backend=backend)
    assert driver.calls["cuMemAlloc"] == 0
    fitting = int(re.search(r"max_batch_size=(\d+)", str(caught.value))[1])
    with runtime.Decoder(built, backend=backend, max_batch_size=fitting):
        assert driver.allocated() <= min(driver.free, at_six * (fitting + 1) // 6)
    driver.free = 1000
    with pytest.raises(runtime.DeviceError, match=r"Even one text at a time.*--precision fp16"):
        runtime.Decoder(built, backend=backend)


GRACE = {"PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES": 1}


@pytest.mark.parametrize(
    ("attributes", "fits"),
    [
        ({}, False),
        ({"INTEGRATED": 1}, True),
        (GRACE | {"NUMA_CONFIG": 1, "NUMA_ID": 1}, True),
        (GRACE | {"NUMA_CONFIG": 1, "NUMA_ID": 2}, False),  # all of the page cache lies in other memory
        (GRACE, False),  # the driver manages the GPU's memory
    ],
)
def test_the_page_cache_counts_as_free_if_it_lies_in_the_gpus_memory(
    built, machine, monkeypatch, tmp_path, attributes, fits
):
    (tmp_path / "host").write_text("MemFree:  1 kB\nActive(file):   1 kB\nInactive(file):  4194304 kB\n")
    (tmp_path / "node1").write_text("Node 1 Active(file):  4194304 kB\nNode 1 Inactive(file):  0 kB\n")
    (tmp_path / "node2").write_text("Node 2 Active(anon):  4194304 kB\nNode 2 Inactive(file):  0 kB\n")
    monkeypatch.setattr(cuda, "_HOST_MEMORY_INFO", str(tmp_path / "host"))
    monkeypatch.setattr(cuda, "_NODE_MEMORY_INFO", str(tmp_path / "node{}"))
    monkeypatch.setattr(type(machine.driver), "_cuMemGetInfo", lambda driver: 1024)
    machine.driver.attributes |= attributes
    if fits:
        runtime.Decoder(built, backend="tensorrt").close()
        assert machine.driver.calls["cuGraphInstantiate"] > 0
    else:
        with pytest.raises(runtime.DeviceError, match="Even one text at a time"):
            runtime.Decoder(built, backend="tensorrt")


def test_a_classic_engine_serves_another_model_of_gpu_only_if_it_was_built_to(bundle, machine):
    machine.add_engines(bundle, "tensorrt", gpu="NVIDIA L40S")
    with pytest.raises(runtime.DeviceError, match=r"\(only NVIDIA L40S\).*specdec build"):
        runtime.Decoder(bundle, backend="tensorrt")
    machine.driver.name = "NVIDIA L40S"
    runtime.Decoder(bundle, backend="tensorrt").close()
    machine.driver.name = "NVIDIA L4"
    machine.add_engines(bundle, "tensorrt", gpu="NVIDIA L40S", any_gpu_of_capability=True)
    runtime.Decoder(bundle, backend="tensorrt").close()


@pytest.mark.parametrize(("follows_shape", "rows"), [(True, 1), (False, 6)])
def test_a_classic_engines_scratch_shrinks_with_the_batch_only_if_it_was_built_to(bundle, machine, follows_shape, rows):
    from support.standin.tensorrt import SCRATCH_FOR_A_ROW

    machine.add_engines(bundle, "tensorrt", scratch_follows_shape=follows_shape)
    manifest = Bundle.open(bundle).manifest
    assert device_memory(manifest, manifest.engines[0], slots=1).scratch == rows * SCRATCH_FOR_A_ROW


def test_bindings_that_are_newer_than_the_driver_get_the_line_that_replaces_them(lab, machine, monkeypatch):
    def missing(*arguments):
        raise RuntimeError("function cuEventElapsedTime_v2 is not found")

    monkeypatch.setattr(type(machine.driver), "_cuEventElapsedTime", missing)
    with pytest.raises(runtime.DeviceError, match=r'too old for these CUDA bindings.*"cuda-bindings<13"'):
        runtime.Decoder(lab.bundle("bart", "attached", "fp32"), backend="onnxruntime-cuda")


def test_engines_of_another_version_get_the_line_that_installs_it(bundle, machine, monkeypatch):
    machine.add_engines(bundle, "tensorrt-rtx", version="1.8.0.9")
    line = re.escape(f"{install_command('tensorrt-rtx')} tensorrt-rtx==1.8.0.9")
    with pytest.raises(runtime.DeviceError, match=line):
        runtime.Decoder(bundle, backend="tensorrt-rtx")
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(runtime.DeviceError, match=line):
        runtime.Decoder(bundle, backend="tensorrt-rtx")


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
        cuda = batch_of(decoder).verifier.slots.backend._device
        contexts = [each for each in machine.tensorrt["tensorrt"].alive if isinstance(each, IExecutionContext)]
        with pytest.raises(Violation, match=message), cuda.current():
            for context in (each for each in contexts if each._shapes.get("ids") == (1, 1) and each._warm):
                abuse(context, lambda context=context: context.execute_async_v3(cuda.stream))
            decoder.generate(SOURCE, **PLAIN)
        with pytest.raises(Violation, match="leaked"):
            machine.assert_clean()


def test_the_stand_in_fails_a_read_before_synchronization(built, machine, monkeypatch):
    from support.standin import Violation

    monkeypatch.setattr(Cuda, "synchronize", lambda self: None)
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
    write_with_checksum(bundle, manifest)
    machine.add_engines(bundle, "tensorrt")
    with pytest.raises(runtime.DeviceError, match=r"does not update self\.key\.0 in place"):
        runtime.Decoder(bundle, backend="tensorrt")
