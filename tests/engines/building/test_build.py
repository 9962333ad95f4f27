"""Real engines, from the real TensorRT-RTX builder, which needs no GPU."""

import json
import re
import shutil
import sys

import pytest
from support import tiny

from specdec import runtime
from specdec.engines.building import build
from specdec.engines.building.worker import parse
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import AxisRange

trt = pytest.importorskip("tensorrt_rtx")

TARGET = ("--engines", "tensorrt-rtx", "--compute-capability", "8.9")


@pytest.fixture
def bundle(zoo, tmp_path):
    return shutil.copytree(zoo.bundle("t5"), tmp_path / "bundle")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp16", "bf16"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
def test_engines_build_with_every_profile_and_in_place_caches(zoo, tmp_path, cli, kind, precision):
    path = shutil.copytree(zoo.bundle(kind, precision), tmp_path / "bundle")
    assert cli("build", path, *TARGET).status == 0
    manifest = Bundle.open(path).manifest
    (built,) = manifest.engines
    assert (built.kind, built.version, built.capabilities) == ("tensorrt-rtx", trt.__version__, ("8.9",))
    profiles = built.engines["verifier"].profiles
    assert [each["width"] for each in profiles] == [
        AxisRange(1, 1, 1),
        AxisRange(2, 5, 5),
        AxisRange(6, 9, 9),
        AxisRange(10, 17, 17),
    ]
    for each in (*profiles, *built.engines["encoder"].profiles):
        assert (each["batch"].min, each["batch"].max, each["source"].min, each["source"].max) == (1, 6, 1, 350)

    for name, graph in manifest.graphs.items():
        _, faults = trt.Runtime(trt.Logger()).get_engine_validity((path / built.engines[name].file).read_bytes())
        assert not faults & int(trt.EngineInvalidityDiagnostics.MALFORMED_ENGINE)
        _, network, _ = parse("tensorrt-rtx", str(path / graph.file))
        layers = [network.get_layer(index) for index in range(network.num_layers)]
        assert sum(layer.type == trt.LayerType.KV_CACHE_UPDATE for layer in layers) == 4  # two layers' keys and values
        products = [layer for layer in layers if layer.type == trt.LayerType.MATRIX_MULTIPLY]
        assert all(layer.name.startswith(("encoder.layers.", "decoder.layers.", "head")) for layer in products)
        narrow = {"fp32": trt.float32, "bf16": trt.bfloat16}.get(precision, trt.float16)
        assert {layer.get_output(0).dtype for layer in products} == {narrow}
        assert {each.get_output(0).dtype for each in layers if each.type == trt.LayerType.SOFTMAX} == {trt.float32}
        assert any(layer.type == trt.LayerType.DEQUANTIZE for layer in layers) == (precision == "int8")
        declared = {spec.name: tuple(-1 if isinstance(n, str) else n for n in spec.shape) for spec in graph.inputs}
        assert {t.name: tuple(t.shape) for t in map(network.get_input, range(network.num_inputs))} == declared


def test_export_builds_when_a_tensorrt_is_installed_and_the_engines_are_picked_up(
    zoo, tmp_path, cli, auto_engines, request
):
    done = cli("export", zoo.folder("bart"), "-o", tmp_path / "bundle", "--draft-lengths", "3", *TARGET[2:])
    assert done.status == 0 and "Building the verifier" in done.err
    assert "tensorrt-rtx" in cli("info", tmp_path / "bundle").out
    request.getfixturevalue("machine").learn_engines(tmp_path / "bundle")
    with runtime.Decoder(tmp_path / "bundle") as decoder:
        assert decoder.backend == "tensorrt-rtx"
        assert decoder.generate([5, 6], max_new_tokens=9).token_ids == tiny.greedy(
            zoo.model("bart"), [5, 6], max_new_tokens=9
        )


def test_a_truncated_engine_is_mended_by_the_command_that_its_error_gives(bundle, cli, tmp_path, monkeypatch):
    (bundle / "weights.bin").rename(tmp_path / "blob")
    (bundle / "weights.bin").symlink_to(tmp_path / "blob")
    monkeypatch.setitem(sys.modules, "torch", None)
    cli("build", bundle, *TARGET)
    next(bundle.rglob("encoder.plan")).write_bytes(b"cut")
    command = cli("info", bundle).err.partition("specdec build")[2].split()
    assert cli("build", *command).status == cli("info", bundle).status == 0
    assert len(list(bundle.rglob("*.plan"))) == 2


def test_a_failed_build_leaves_the_bundle_as_it_was(bundle, cli, monkeypatch):
    before, real = contents(bundle), build.profiles_for

    def impossible(graph, limits):
        return (
            real(graph, limits)
            if "encoder" in graph.file
            else ({**real(graph, limits)[0], "batch": AxisRange(5, 2, 1)},)
        )

    monkeypatch.setattr(build, "profiles_for", impossible)
    done = cli("build", bundle, *TARGET)
    assert done.status == 1 and "could not build the verifier" in done.err.splitlines()[-1]
    assert contents(bundle) == before


@pytest.mark.parametrize(
    ("precision", "arguments", "status", "message"),
    [
        ("fp32", "--engines tensorrt-rtx --compute-capability 9.0", 1, "H100.*--engines tensorrt"),
        ("bf16", "--engines tensorrt-rtx --compute-capability 7.5", 1, "--precision fp16"),
        ("fp32", "--compute-capability sm_89", 2, "such as 8.9"),
        ("fp32", "--engines tensorrt --compute-capability 8.6", 1, "only on the GPU that will serve.*tensorrt-rtx"),
    ],
)
def test_a_target_that_cannot_work_is_refused_with_the_alternative(
    zoo, cli, machine, precision, arguments, status, message
):
    done = cli("build", zoo.bundle("t5", precision), *arguments.split())
    assert (done.status, done.err.count("\n")) == (status, 1)
    assert re.search(message, done.err)


def test_with_no_tensorrt_build_prints_the_install_line(bundle, cli, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    assert 'pip install "specdec-export[tensorrt-rtx]"' in cli("build", bundle).err


def test_tensorrt_builds_for_its_own_gpu_and_keeps_a_timing_cache(bundle, machine, cli, monkeypatch):
    jobs = []

    def worker(job, environment):
        jobs.append((job, environment["CUDA_VISIBLE_DEVICES"]))
        shutil.copy(job.onnx, job.output)
        return 0, ""

    machine.driver.count = 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(build, "_run_worker", worker)
    assert cli("build", bundle, "--device", "cuda:1").status == 0
    assert {(job.kind, visible, job.timing_cache.endswith("GPU.timings")) for job, visible in jobs} == {
        ("tensorrt", "5", True)
    }
    assert json.loads(cli("info", bundle, "--json").out)["engines"][0]["gpu"] == "Stand-in GPU"
