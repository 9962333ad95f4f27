"""The torch back end. test_contract.py runs it on the CPU too, and test_null_gpu.py with a CUDA build of PyTorch."""

import ast
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from support import speech, tiny
from support.drafting import batch_of
from support.graphs import encode, feed
from support.manifests import write_with_checksum
from torch.utils._python_dispatch import TorchDispatchMode

from specdec import runtime
from specdec.engines.backends.gpu.pytorch.operators import OPERATORS
from specdec.engines.bundle.files import describe_file
from specdec.engines.verifier.contract import Row
from specdec.engines.verifier.replay import TOLERANCE
from specdec.export import export
from specdec.runtime.speech.audio import read_samples

ROOT = Path(__file__).parents[4]
SOURCES = tiny.sources(3)
TARGETS = [[2, *range(20 + row, 36 + row)] for row in range(3)]
cpu_build = pytest.mark.skipif(torch.version.cuda is not None, reason="needs a build of torch without CUDA")


def logits_on(decoder):
    return np.stack(feed(batch_of(decoder).verifier, SOURCES, TARGETS, widths=[1, 3, 5]))


def test_it_has_exactly_the_operators_that_export_can_write():
    """Export also runs each graph that it writes on these operators, so every test of an export would fail too."""
    written = set()
    for file in (*ROOT.glob("export/graphs/**/*.py"), *ROOT.glob("export/drafters/*.py")):
        if not file.name.startswith("cpu"):
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("op", "multi"):
                    written.add(getattr(node.args[0], "value", None))
    assert written - {None, "Range"} == OPERATORS.keys()  # only the CPU's graphs call `count_to`


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda node: setattr(node, "op_type", "Hardmax"), "lacks the operator Hardmax"),
        (lambda node: setattr(node, "domain", "com.example"), "lacks the operator com.example.Softmax"),
        (
            lambda node: node.attribute.append(onnx.helper.make_attribute("scale", 2.0)),
            "lacks a form of Softmax.*scale",
        ),
    ],
)
def test_a_graph_with_anything_else_is_refused_at_load(zoo, tmp_path, change, message):
    bundle = shutil.copytree(zoo.bundle("t5"), tmp_path / "bundle")
    graph = onnx.load(bundle / "verifier.onnx", load_external_data=False)
    change(next(node for node in graph.graph.node if node.op_type == "Softmax"))
    (bundle / "verifier.onnx").write_bytes(graph.SerializeToString())
    manifest = json.loads((bundle / "manifest.json").read_text())
    described = describe_file(bundle / "verifier.onnx")
    manifest["files"]["verifier.onnx"] = {"size": described.size, "xxh3": described.xxh3}
    write_with_checksum(bundle, manifest)
    with pytest.raises(runtime.DeviceError, match=f"verifier.onnx.*{message}.*upgrade"):
        runtime.Decoder(bundle, "cpu", backend="torch")


@pytest.mark.parametrize("precision", ["fp32", "int8", "fp16", "bf16"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
def test_fused_or_not_it_computes_what_onnx_runtime_does(zoo, on_gpu, kind, precision):
    bundle = zoo.bundle(kind, precision)
    expected = logits_on(on_gpu(bundle, "onnxruntime-cuda"))
    allowed = {"fp32": 1e-4, "int8": TOLERANCE["fp16"]}.get(precision, TOLERANCE[precision]) * expected.std()
    for backend in ("torch", "emulated"):
        with runtime.Decoder(bundle, "cpu", backend=backend) as decoder:
            assert (decoder.backend, decoder.device) == (backend, "cpu")
            assert np.abs(logits_on(decoder) - expected).mean() < allowed / 4


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_all_attention_is_fused_and_no_step_reads_a_value_back(zoo, kind, precision):
    with runtime.Decoder(zoo.bundle(kind, precision), "cpu", backend="torch") as decoder, Calls() as calls:
        verifier = batch_of(decoder).verifier  # called directly, since `calls` sees only this thread
        encode(verifier, SOURCES[:1])
        verifier.verify([Row([2], 0, wants_logits=True, ranking_size=1)])
    attention = sum(count for name, count in calls.counts.items() if "scaled_dot_product" in name)
    assert attention == (3 if "t5" in kind else 2) + 2 * 2  # the encoder's layers, and twice the decoder's
    assert not {"bmm", "_softmax", "_local_scalar_dense", "nonzero"} & calls.counts.keys()


def test_an_applications_autocast_changes_nothing_and_its_threads_are_left_alone(zoo):
    threads = torch.get_num_threads()
    with runtime.Decoder(zoo.bundle("bart"), "cpu", threads + 1, backend="torch") as decoder:
        expected = logits_on(decoder)
        with torch.autocast("cpu", torch.bfloat16):
            np.testing.assert_array_equal(logits_on(decoder), expected)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("error", "message"),
    [(torch.OutOfMemoryError("long advice"), "lower max_batch_size"), (RuntimeError("CUDA error\nmore"), "CUDA error")],
)
def test_a_failure_in_pytorch_is_a_device_error_and_the_next_request_works(zoo, monkeypatch, error, message):
    def fail(*arguments):
        raise error

    with runtime.Decoder(zoo.bundle("bart"), "cpu", backend="torch") as decoder:
        with monkeypatch.context() as patch, pytest.raises(runtime.DeviceError, match=message):
            patch.setattr(torch.nn.functional, "layer_norm", fail)
            decoder.generate(SOURCES[0])
        found = decoder.generate(SOURCES[0], max_new_tokens=5).token_ids
    assert found == tiny.greedy(zoo.model("bart"), SOURCES[0], max_new_tokens=5)


@pytest.mark.parametrize("fault", ["no provider", "old driver"])
def test_auto_takes_it_after_the_other_gpu_back_ends_and_before_the_cpu(zoo, machine, caplog, cli, fault):
    machine.add_torch()
    with runtime.Decoder(zoo.bundle("t5")) as decoder:
        assert decoder.backend == "onnxruntime-cuda"
    if fault == "no provider":
        machine.ort.available = False
    else:
        machine.driver.version = 12040
    with runtime.Decoder(zoo.bundle("t5")) as decoder:
        assert (decoder.backend, decoder.device) == ("torch", "cuda:0") and "Running on torch" in caplog.text
    done = cli("doctor", zoo.bundle("t5"))
    assert done.status == 0 and "on torch\n" in done.out


@cpu_build
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_torch_that_cannot_use_the_gpu_is_an_error_and_never_the_cpu(zoo, machine, monkeypatch, device):
    with pytest.raises(runtime.DeviceError, match=r"built without CUDA.*pytorch\.org"):
        runtime.Decoder(zoo.bundle("t5"), device, backend="torch")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(runtime.DeviceError, match="needs the torch extra"):
        runtime.Decoder(zoo.bundle("t5"), device, backend="torch")
    machine.driver.count = 0
    with pytest.raises(runtime.DeviceError, match="no cuda:0"):
        runtime.Decoder(zoo.bundle("t5"), device, backend="torch")


@pytest.mark.hub
def test_t5_small_gives_transformers_ids(t5_small):
    texts = ["The train leaves at nine.", "Please close the window before you leave the office this evening."]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    with runtime.Decoder(t5_small, "cpu", backend="torch", max_batch_size=2) as decoder:
        expected = [tiny.greedy(model, decoder.tokenize(text), max_new_tokens=40) for text in texts]
        for length in (0, 4):
            assert [result.token_ids for result in decoder.generate_batch(texts, draft_length=length)] == expected


@pytest.mark.hub
def test_whisper_tiny_in_fp16_gives_transformers_ids(tmp_path):
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    samples = np.concatenate(list(read_samples(speech.SPOKEN["en"])))
    bundle = export(name, tmp_path / "bundle", precision="fp16", max_batch_size=1, draft_lengths=[4])
    with runtime.Decoder(bundle, "cpu", backend="torch") as decoder:
        assert decoder.transcribe(samples, **speech.ONE_ATTEMPT).token_ids == speech.ids(model, samples)
