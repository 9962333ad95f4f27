"""`specdec selftest`: whole on the CPU, and on the stand-in with faults that it must find."""

import json
import sys
from contextlib import closing

import pytest

from specdec.engines.backends.gpu.opening import open_on_host
from specdec.engines.bundle import Bundle
from specdec.engines.cuda import Cuda
from specdec.engines.errors import install_command
from specdec.engines.verifier import padded, ranking
from specdec.engines.verifier.logits import NO_BOUNDS
from specdec.engines.verifier.slots import Slots
from specdec.export.exporter import choose_limits, write_bundle
from specdec.export.graphs.targets.portable import PortableTarget
from specdec.runtime.opening import open_batch
from specdec.tools.selftest import bundles, contract, models, run
from specdec.tools.selftest.report import CheckError

DESIGNS = ["attached", "heads", "independent", "autoregressive", "block", "copy"]


@pytest.fixture
def selftest(cli, tmp_path):
    def run_(*arguments):
        done = cli("selftest", "-o", tmp_path / "report.json", *arguments)
        done.report = json.loads((tmp_path / "report.json").read_text())
        done.named = lambda status: {(c["subject"], c["name"]) for c in done.report["checks"] if c["status"] == status}
        return done

    return run_


@pytest.fixture
def one_case(machine, monkeypatch):
    model_cases = bundles.model_cases
    monkeypatch.setattr(bundles, "model_cases", lambda *arguments: model_cases(*arguments)[:1])
    monkeypatch.setattr(bundles, "build_engines", lambda bundle, target: machine.add_engines(bundle.path, target.kind))


def test_on_the_cpu_every_design_runs_on_every_back_end_and_steps_are_timed(selftest, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(models, "T5_SMALL", models.SMALL_T5._replace(name="timed T5"))
    monkeypatch.setattr(contract, "_TIMED_STEPS", 1)
    done = selftest("--device", "cpu")
    assert done.status == 0 and done.report["finished"] and not done.named("failed"), done.out
    passed = done.named("passed")
    for backend in ("onnxruntime-cpu", "torch"):
        assert (backend, "small Whisper, fp32, attached: timestamps, beams, sampling") in passed
        for design in DESIGNS:
            assert any(subject == backend and name.endswith(f"{design}: greedy") for subject, name in passed)
    assert ("training", "attached on cpu") in passed
    timed = {(step["batch"], step["width"]) for step in done.report["steps"] if step["milliseconds"] > 0}
    assert timed == {(batch, width) for batch in (1, 8, 32) for width in (1, 5, 9, 17)} and "width 17" in done.out


def test_on_a_gpu_it_checks_the_driver_and_names_what_is_not_installed(selftest, one_case, machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    machine.add_torch()
    done = selftest("--device", "cuda")
    assert done.status == 0 and done.report["device"] == "cuda:0 (Stand-in GPU)", done.out
    assert ("tensorrt", "every check") in done.named("not run") and install_command("tensorrt") in done.out
    assert {("driver", "capture and replay"), ("tensorrt-rtx", "small T5, fp16, attached: drafts")} <= done.named(
        "passed"
    )
    for backend in ("onnxruntime-cuda", "torch"):
        assert (backend, "small T5, fp16, attached: greedy") in done.named("passed")


@pytest.mark.parametrize(
    ("owner", "method", "finding"),
    [
        (Cuda, "zero_rows", ("driver", "strided copies")),
        (Slots, "copy_output", ("tensorrt", "small T5, fp16, attached: beams, sampling, logprobs")),
    ],
)
def test_it_finds_a_fault_and_goes_on(selftest, one_case, machine, monkeypatch, owner, method, finding):
    machine.ort.available = False
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    monkeypatch.setattr(owner, method, lambda *arguments: None)
    done = selftest("--device", "cuda")
    assert done.status == 1 and finding in done.named("failed") and done.report["finished"]


def test_a_capture_that_fails_is_a_finding(selftest, one_case, machine, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    machine.driver.spoiled_captures = 10**6
    done = selftest("--device", "cuda")
    assert ("onnxruntime-cuda", "small T5, fp16, attached: drafts") in done.named("failed")
    assert "CUDA graphs could not be captured" in done.out


@pytest.mark.parametrize(
    ("owner", "method"), [(padded, "fill_bounds"), (ranking, "fill_bounds"), (Slots, "copy_output")]
)
def test_it_finds_a_fault_in_speech(tmp_path, monkeypatch, owner, method):
    checkpoint = models.random_checkpoint(models.SMALL_WHISPER)
    limits = choose_limits(checkpoint, None, 32, 4, (4,))
    bundle = Bundle(tmp_path, write_bundle(checkpoint, tmp_path, "fp32", limits, "", checked=[PortableTarget()]))
    with closing(open_batch(bundle, open_on_host(bundle, "torch"))) as batch:
        contract.check_windows(bundle, batch, checkpoint.model)
        no_bounds = lambda array, edits: array.__setitem__(..., NO_BOUNDS)  # noqa: E731
        monkeypatch.setattr(owner, method, no_bounds if method == "fill_bounds" else lambda *arguments: None)
        with pytest.raises(CheckError, match="far from what torch gives"):
            contract.check_windows(bundle, batch, checkpoint.model)


def test_without_torch_it_checks_the_driver_and_says_what_the_rest_needs(selftest, machine, monkeypatch):
    monkeypatch.setitem(sys.modules, bundles.__name__, None)
    done = selftest("--device", "cuda")
    assert {subject for subject, _ in done.named("passed")} == {"driver"}
    assert ("training", "every check") in done.named("not run") and install_command("export") in done.out
    assert "No back end has decoded" in done.out


def test_what_does_not_fit_in_the_time_is_named(selftest, monkeypatch):
    monkeypatch.setattr(run, "_STARTING_SHARE", 0)
    done = selftest("--device", "cpu", "--small")
    assert not done.named("passed") and ("export", "small BART, fp32, block") in done.named("not run")


def test_no_gpu_and_a_bad_path_are_refused_at_once(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    assert cli("selftest", "--device", "cuda", "-o", tmp_path / "report.json").status == 1
    assert cli("selftest", "-o", tmp_path / "missing/report.json").status == 2
    assert not list(tmp_path.iterdir())
