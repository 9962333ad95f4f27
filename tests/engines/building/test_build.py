"""Real engines, from the real TensorRT-RTX builder, which needs no GPU."""

import json
import re
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from support import tiny
from support.plan import build_plans, is_well_formed

from specdec import runtime
from specdec.engines.building import build
from specdec.engines.building.profiles import profiles_for
from specdec.engines.building.targets import EngineTarget, capability_of, choose_target
from specdec.engines.building.worker import BuildJob, configure, parse, sum_in_float32
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import AxisRange
from specdec.engines.errors import install_command
from specdec.export import export

trt = pytest.importorskip("tensorrt_rtx")

TARGET = ("--engines", "tensorrt-rtx", "--compute-capability", "8.9")
ONE_LAYER = {
    "t5-v1.1": {"num_layers": 1, "num_decoder_layers": 1},
    "bart": {"encoder_layers": 1, "decoder_layers": 1},
}
FEW_PROFILES = {"max_source_length": 64, "draft_lengths": [4]}


@pytest.fixture
def bundle(zoo, tmp_path):
    return shutil.copytree(zoo.bundle("t5"), tmp_path / "bundle")


def one_layer_model(kind, folder):
    """The real builder's time grows with the number of layers, and with the number of profiles."""
    return tiny.save(tiny.make_model(kind, **ONE_LAYER[kind]), kind, folder / "model")


def pretend_to_build(job, environment):
    shutil.copy(job.onnx, job.output)
    return 0, ""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_there_is_a_profile_for_each_draft_length_and_for_short_and_long_sources(bundle, cli, monkeypatch):
    monkeypatch.setattr(build, "_run_worker", pretend_to_build)
    assert cli("build", bundle, *TARGET).status == 0
    (built,) = Bundle.open(bundle).manifest.engines
    profiles = built.engines["verifier"].profiles
    widths = [AxisRange(1, 1, 1), AxisRange(2, 5, 5), AxisRange(6, 9, 9), AxisRange(10, 17, 17)]
    assert [each["width"] for each in profiles] == widths
    for each in profiles:
        assert (each["batch"].min, each["batch"].max, each["source"].min, each["source"].max) == (1, 6, 1, 350)
    encoder_limits = [(each["batch"].max, each["source"].max) for each in built.engines["encoder"].profiles]
    assert encoder_limits == [(6, 128), (5, 350)]


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_gated_t5_builds(tmp_path, precision):
    """Other tests build it in fp32 and fp16, and test_plan.py builds BART."""
    folder = one_layer_model("t5-v1.1", tmp_path)
    built, plans = build_plans(export(folder, tmp_path / "bundle", precision=precision, **FEW_PROFILES))
    assert (built.kind, built.version, built.capabilities) == ("tensorrt-rtx", trt.__version__, ("8.9",))
    assert {name: len(kernels) for name, kernels in plans.items()} == {"encoder": 1, "verifier": 2, "ranking": 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_fp32_bundle_with_16_bit_weights_parses_as_it_is_and_builds_in_float32(tmp_path, dtype):
    model = tiny.make_model("bart", **ONE_LAYER["bart"]).to(dtype).float()
    bundle = export(tiny.save(model, "bart", tmp_path / "model"), tmp_path / "bundle", **FEW_PROFILES)
    _, network, _ = parse("tensorrt-rtx", str(bundle / "verifier.onnx"))
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    assert {each.get_output(0).dtype for each in layers if each.type == trt.LayerType.MATRIX_MULTIPLY} == {trt.float32}
    assert {each.get_output(0).dtype for each in layers} & {trt.bfloat16, trt.float16}
    _, plans = build_plans(bundle, graphs=["encoder"])
    constants = {tensor.dtype for kernel in plans["encoder"][0] for tensor in kernel.constants}
    assert "Float" in constants and not constants & {"BFloat16", "Half"}


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp16", "bf16"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
def test_the_parser_finds_in_place_caches_and_the_bundles_precision(zoo, kind, precision):
    path = zoo.bundle(kind, precision)
    for name, graph in Bundle.open(path).manifest.graphs.items():
        _, network, _ = parse("tensorrt-rtx", str(path / graph.file))
        layers = [network.get_layer(index) for index in range(network.num_layers)]
        declared = {spec.name: tuple(-1 if isinstance(n, str) else n for n in spec.shape) for spec in graph.inputs}
        assert {t.name: tuple(t.shape) for t in map(network.get_input, range(network.num_inputs))} == declared
        if name == "ranking":
            continue
        in_place = sum(layer.type == trt.LayerType.KV_CACHE_UPDATE for layer in layers)
        assert in_place == (4 if name == "verifier" else 0)  # two layers' keys and values
        products = [layer for layer in layers if layer.type == trt.LayerType.MATRIX_MULTIPLY]
        assert all(layer.name.startswith(("encoder.layers.", "decoder.layers.", "head")) for layer in products)
        narrow = {"fp32": trt.float32, "bf16": trt.bfloat16}.get(precision, trt.float16)
        assert {layer.get_output(0).dtype for layer in products} == {narrow}
        assert {each.get_output(0).dtype for each in layers if each.type == trt.LayerType.SOFTMAX} == {trt.float32}
        assert any(layer.type == trt.LayerType.DEQUANTIZE for layer in layers) == (precision == "int8")


def test_every_fp16_product_is_asked_to_sum_in_fp32(zoo):
    _, network, _ = parse("tensorrt-rtx", str(zoo.bundle("bart", "fp16") / "verifier.onnx"))
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    products = [layer for layer in layers if layer.type == trt.LayerType.MATRIX_MULTIPLY]
    types = [network.get_output(index).dtype for index in range(network.num_outputs)]
    sum_in_float32(trt, network, layers, products)
    assert {product.get_input(index).dtype for product in products for index in (0, 1)} == {trt.float32}
    assert [network.get_output(index).dtype for index in range(network.num_outputs)] == types


def test_export_builds_when_a_tensorrt_is_installed_and_the_engines_are_picked_up(tmp_path, cli, auto_engines, request):
    model = tiny.make_model("bart", **ONE_LAYER["bart"])
    folder = tiny.save(model, "bart", tmp_path / "model")
    done = cli("export", folder, "-o", tmp_path / "bundle", "--draft-lengths", "3", *TARGET[2:])
    assert done.status == 0 and "Building the verifier" in done.err and "--precision fp16" in done.err
    info = cli("info", tmp_path / "bundle").out
    assert f"{install_command('tensorrt-rtx', on_another_machine=True)} tensorrt-rtx=={version('tensorrt-rtx')}" in info
    full, one = map(float, re.search(r"(\S+) GB at batch 32 and (\S+) GB at batch 1 with tensorrt-rtx", info).groups())
    assert full > one
    request.getfixturevalue("machine").learn_engines(tmp_path / "bundle")
    with runtime.Decoder(tmp_path / "bundle") as decoder:
        assert decoder.backend == "tensorrt-rtx"
        assert decoder.generate([5, 6], max_new_tokens=9).token_ids == tiny.greedy(model, [5, 6], max_new_tokens=9)


def test_a_truncated_engine_is_mended_by_the_command_that_its_error_gives(cli, tmp_path, monkeypatch):
    bundle = export(one_layer_model("t5-v1.1", tmp_path), tmp_path / "bundle", **FEW_PROFILES)
    (bundle / "weights.bin").rename(tmp_path / "blob")
    (bundle / "weights.bin").symlink_to(tmp_path / "blob")
    monkeypatch.setitem(sys.modules, "torch", None)
    with monkeypatch.context() as patch:
        patch.setattr(build, "_run_worker", pretend_to_build)
        cli("build", bundle, *TARGET)
    next(bundle.rglob("encoder.plan")).write_bytes(b"cut")
    command = cli("info", bundle).err.partition("specdec build")[2].split()
    assert cli("build", *command).status == cli("info", bundle).status == 0
    assert list(map(is_well_formed, bundle.rglob("*.plan"))) == [True] * 3


@pytest.fixture
def verifier_cannot_build(monkeypatch):
    """The encoder seems to build. The real worker is then given a profile whose minimum is above its maximum."""
    real = build._run_worker

    def worker(job, environment):
        if "encoder" in job.graph.file:
            return pretend_to_build(job, environment)
        job.profiles = ({**job.profiles[0], "batch": AxisRange(5, 2, 1)},)
        return real(job, environment)

    monkeypatch.setattr(build, "_run_worker", worker)


def test_a_failed_build_leaves_the_bundle_as_it_was(bundle, cli, verifier_cannot_build):
    before = contents(bundle)
    done = cli("build", bundle, *TARGET)
    assert done.status == 1 and "could not build the verifier" in done.err.splitlines()[-1]
    assert contents(bundle) == before
    assert "--max-batch-size" not in done.err  # a smaller batch would not help


def test_under_auto_a_full_disk_during_the_build_keeps_the_export(zoo, tmp_path, cli, auto_engines, monkeypatch):
    monkeypatch.setattr(build, "parsable_graphs", lambda *_: Path("/dev/full").write_text("x"))
    done = cli("export", zoo.folder("t5"), "-o", tmp_path / "bundle")
    assert done.status == 0 and "without engines" in done.err and not Bundle.open(tmp_path / "bundle").manifest.engines


def test_under_auto_a_failed_build_keeps_the_export(zoo, tmp_path, cli, auto_engines, verifier_cannot_build):
    done = cli("export", zoo.folder("t5"), "-o", tmp_path / "kept", "--compute-capability", "l4,A10")
    assert done.status == 0 and "written without engines" in done.err and "capability 8.6, 8.9" in done.err
    assert not Bundle.open(tmp_path / "kept").manifest.engines and not (tmp_path / "kept/engines").exists()
    assert cli("run", tmp_path / "kept", "Some text.").status == 0
    assert cli("export", zoo.folder("t5"), "-o", tmp_path / "asked for", *TARGET).status == 1


def test_one_engine_builds_for_two_capabilities(bundle):
    target = choose_target("tensorrt-rtx", "fp32", ["l4", "A10"])
    manifest = Bundle.open(bundle).manifest
    ranking_only = replace(manifest, graphs={"ranking": manifest.graphs["ranking"]})
    (built,) = build.build_engines(Bundle(bundle, ranking_only), target)
    assert built.capabilities == ("8.6", "8.9") and is_well_formed(bundle / built.engines["ranking"].file)


def test_a_layer_that_needs_fp32_is_named_when_building_for_a_t4(tmp_path, cli):
    model = tiny.make_model("bart")
    model.model.encoder.layers[0].fc1.weight.data *= 1e4
    path = export(tiny.save(model, "bart", tmp_path / "model"), tmp_path / "bundle", precision="fp16")
    done = cli("build", path, "--compute-capability", "T4")
    assert done.status == 1 and re.search(r"no fp32 products.*encoder\.layers\.0.*--engines tensorrt", done.err)


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *{"T4": "7.5", "Tesla T4": "7.5", "l4": "8.9", " A10": "8.6", "NVIDIA A10G": "8.6", "8.0": "8.0"}.items(),
        *{"NVIDIA A100-SXM4-80GB": "8.0", "NVIDIA H100 80GB HBM3": "9.0", "h100-pcie": "9.0", "B200": "10.0"}.items(),
        *{"RTX 4090": "8.9", "rtx4090": "8.9", "NVIDIA GeForce RTX 3080 Ti Laptop GPU": "8.6", "L40S": "8.9"}.items(),
        *{"RTX_5090": "12.0", "NVIDIA RTX 6000 Ada Generation": "8.9", "RTX A6000": "8.6", "4090": "8.9"}.items(),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "12.0"),
    ],
)
def test_gpus_are_known_by_name(name, capability):
    assert capability_of(name) == capability


@pytest.mark.parametrize(
    ("precision", "arguments", "status", "message"),
    [
        ("fp32", "--engines tensorrt-rtx --compute-capability 9.0", 1, "H100.*--engines tensorrt"),
        ("fp16", "--compute-capability L4,H100", 1, r"the H100 \(compute capability 9.0\).*need classic TensorRT"),
        ("fp32", "--compute-capability T4", 1, "no fp32 products for the T4.*--precision fp16"),
        ("int8", "--compute-capability T4", 1, "no int8 products for the T4.*--precision fp16"),
        ("fp16", "--compute-capability V100", 1, "older than a T4.*--engines none"),
        ("fp16", "--compute-capability A1000", 2, "such as T4, L4"),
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
    assert install_command("tensorrt-rtx") in cli("build", bundle).err


def test_tensorrt_builds_for_its_own_gpu_and_keeps_a_timing_cache(bundle, machine, cli, monkeypatch):
    jobs = []

    def worker(job, environment):
        jobs.append((job, environment["CUDA_VISIBLE_DEVICES"]))
        return pretend_to_build(job, environment)

    machine.driver.count = 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(build, "_run_worker", worker)
    assert cli("build", bundle, "--device", "cuda:1").status == 0
    assert {(job.kind, visible, job.timing_cache.endswith("GPU.timings")) for job, visible in jobs} == {
        ("tensorrt", "5", True)
    }
    (built,) = json.loads(cli("info", bundle, "--json").out)["engines"]
    assert built["gpu"] == "Stand-in GPU" and built["any_gpu_of_capability"] and built["scratch_follows_shape"]


def test_tensorrt_is_asked_for_a_whole_capability_and_for_scratch_that_follows_the_shape(zoo, monkeypatch):
    """TensorRT-RTX's builder stands in for TensorRT's. It ignores the compatibility level, so that is recorded here."""
    levels = [trt.HardwareCompatibilityLevel.NONE]
    noted = property(lambda config: levels[-1], lambda config, level: levels.append(level))
    monkeypatch.setattr(trt.IBuilderConfig, "hardware_compatibility_level", noted)
    bundle = Bundle.open(zoo.bundle("t5"))
    graph = bundle.manifest.graphs["ranking"]
    job = BuildJob("tensorrt", ("8.9",), graph, profiles_for(graph, bundle.manifest.limits), "", "")
    builder, network, _ = parse("tensorrt-rtx", str(bundle.path / graph.file))
    config = configure(trt, job, builder, network)
    assert config.hardware_compatibility_level == trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY
    assert config.get_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10)


def test_a_t4_is_built_apart_from_newer_gpus_and_replaces_engines_that_they_shared(zoo, tmp_path, cli, monkeypatch):
    targets = set()

    def worker(job, environment):
        targets.add(job.capabilities)
        return pretend_to_build(job, environment)

    bundle = shutil.copytree(zoo.bundle("t5", "fp16"), tmp_path / "bundle")
    monkeypatch.setattr(build, "_run_worker", worker)
    with monkeypatch.context() as earlier:
        earlier.setattr(EngineTarget, "built_apart", lambda target: [target])
        assert cli("build", bundle, "--compute-capability", "T4,L4").status == 0
    targets.clear()
    assert cli("build", bundle, "--compute-capability", "T4,L4,A10").status == 0
    listed = [built.capabilities for built in Bundle.open(bundle).manifest.engines]
    assert sorted(targets) == listed == [("7.5",), ("8.6", "8.9")] and len(list(bundle.rglob("*.plan"))) == 6
