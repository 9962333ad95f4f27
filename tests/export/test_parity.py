"""Export runs every graph of every target against torch, and writes no bundle if one is wrong."""

import json

import pytest
from support import tiny
from support.native import need_kernels

from specdec import runtime
from specdec.engines.backends import choice
from specdec.engines.backends.cpu import CpuBackend
from specdec.export import ExportError, export
from specdec.export.graphs import targets
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets import onnx_writer
from specdec.export.graphs.targets.cpu import CpuOps, CpuTarget


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_export_catches_a_wrong_graph_and_keeps_the_old_bundle(zoo, tmp_path, monkeypatch, precision):
    bundle = export(zoo.folder("t5"), tmp_path / "bundle")
    before = {file.name: file.read_bytes() for file in bundle.iterdir()}
    monkeypatch.setattr(CpuOps, "activate", lambda self, kind, x: x)
    with pytest.raises(ExportError, match="far from the torch model's choice"):
        export(zoo.folder("t5"), bundle, precision=precision, force=True)
    assert {file.name: file.read_bytes() for file in bundle.iterdir()} == before
    assert list(tmp_path.iterdir()) == [bundle]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_wrong_gpu_graphs_are_caught_although_no_engine_is_built(zoo, tmp_path, monkeypatch, precision):
    activate = OnnxOps.activate
    monkeypatch.setattr(OnnxOps, "activate", lambda ops, kind, x: activate(ops, kind, x) if type(ops) is CpuOps else x)
    with pytest.raises(ExportError, match="portable verifier's .* far from"):  # noqa: RUF043
        export(zoo.folder("t5"), tmp_path / "bundle", precision=precision, engines="none")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("design", ["attached", "independent", "heads", "autoregressive", "block"])
def test_a_wrong_drafter_graph_is_caught(lab, zoo, pair, tmp_path, monkeypatch, design, precision):
    """It would change no output, and only make the bundle slow."""
    if design == "block":
        model, drafter, *_ = pair
    elif design == "autoregressive":
        model = drafter = zoo.folder("t5")
    else:
        model = drafter = lab.drafter("bart", design)
    likeliest = onnx_writer._likeliest

    def least_likely(g, logits, count):
        return likeliest(g, g.op("Mul", logits, g.constant(-1, "float32")), count)

    monkeypatch.setattr(onnx_writer, "_likeliest", least_likely)
    with pytest.raises(ExportError, match="drafter's .* far from"):  # noqa: RUF043
        export(model, tmp_path / "bundle", drafter=drafter, precision=precision)
    assert not list(tmp_path.iterdir())


def test_an_old_onnx_runtime_does_not_stop_an_export_for_a_gpu(zoo, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("onnxruntime.__version__", "1.30.0")
        patch.delattr("onnxruntime.InferenceSession")
        bundle = export(zoo.folder("bart"), tmp_path / "bundle", precision="fp16")
    assert "The cpu graphs are written unchecked" in caplog.text and "1.32 or later" in caplog.text
    with runtime.Decoder(bundle, backend="onnxruntime-cpu") as decoder:
        assert decoder.generate([5, 6], max_new_tokens=3).token_ids


def test_a_head_size_that_onnx_runtime_refuses_does_not_stop_an_export_for_a_gpu(tmp_path, caplog):
    need_kernels()
    model = tiny.make_model("bart", d_model=40).half().float()
    bundle = export(tiny.save(model, "bart", tmp_path / "model"), tmp_path / "bundle", precision="fp16")
    assert "only native-cpu can run this bundle" in caplog.text
    with runtime.Decoder(bundle, backend="native-cpu") as decoder:
        assert decoder.generate([5, 6], max_new_tokens=9).token_ids == tiny.greedy(model, [5, 6], max_new_tokens=9)
    with pytest.raises(runtime.DeviceError, match="multiple of 8"):
        runtime.Decoder(bundle, backend="onnxruntime-cpu")


def test_a_new_target_is_a_class_and_a_line_in_the_table(zoo, tmp_path, monkeypatch):
    class OtherBackend(CpuBackend):
        target = "other"

    class OtherTarget(CpuTarget):
        name, suffix = "other", ".other"

        def open_backend(self, bundle, slots):
            return OtherBackend(bundle, 1, slots)

    targets.TARGETS.append(OtherTarget())
    try:
        bundle = export(zoo.folder("bart"), tmp_path / "bundle")
    finally:
        targets.TARGETS.pop()
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert manifest["other_graphs"]["other"]["verifier"]["file"] == "verifier.other.onnx"

    monkeypatch.setitem(choice.CPU_BACKENDS, "onnxruntime-cpu", OtherBackend)
    (bundle / "verifier.cpu.onnx").write_bytes((bundle / "verifier.cpu.onnx").read_bytes()[::-1])  # it is not read
    with runtime.Decoder(bundle, backend="onnxruntime-cpu") as decoder:
        found = decoder.generate([5, 6], max_new_tokens=9).token_ids
    assert found == tiny.greedy(zoo.model("bart"), [5, 6], max_new_tokens=9)
