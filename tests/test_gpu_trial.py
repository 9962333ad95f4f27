"""benchmarks/gpu_trial.py, rehearsed on the CPU with a toy model."""

import importlib
import json
import sys
import time
from pathlib import Path

import pytest
from support import toy

from specdec.engines.bundle import Bundle
from specdec.tools.bench import peer_worker, peers
from specdec.tools.bench.peers import Measurement
from specdec.tools.selftest import bundles
from specdec.tools.selftest.report import Check, CheckError, Evidence

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
STAGES = ["selftest", "accuracy", "training", "batch_1", "batch_32", "steps"]

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it stops a stage by its process group")


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name, texts in (("news-train.en", toy.TEXTS), ("wmt14-dev.en", toy.TEXTS[-32:]), ("wmt14-dev.de", ["x"] * 32)):
        (folder / name).write_text("\n".join(texts) + "\n")
    return folder


@pytest.fixture
def trial(monkeypatch, tmp_path, data):
    """Runs it in this process, with any further arguments."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    module = importlib.import_module("gpu_trial")
    monkeypatch.setattr(module.signal, "signal", lambda *arguments: None)

    def run(*arguments, model="model"):
        monkeypatch.setattr(sys, "argv", ["gpu_trial.py", *map(str, (model, data, "-o", tmp_path / "out", *arguments))])
        return module.main()

    run.module = module
    return run


class WorkerInThisProcess(peers._Worker):
    def __init__(self, stack, label, job):
        self._started, self.start_seconds, self.label, self.replies = 0, 0, label, []
        self._decode = getattr(peer_worker, job["system"])(json.loads(json.dumps(job)))

    def decode(self, texts):
        return {"seconds": 1.0, "outputs": self._decode(list(texts)), "peak_mb": None}


@pytest.fixture
def in_this_process(trial, stages, monkeypatch):
    """Run every stage but the last, and the systems that they time, here. Importing torch would be most of the time."""
    run_in_a_process = trial.module.run_stage

    def run_stage(name, settings, seconds, log):
        if name == STAGES[-1]:
            return run_in_a_process(name, settings, seconds, log)
        saved = Path(settings["work"], f"{name}.json")
        monkeypatch.setattr(stages, "STARTED", time.perf_counter())
        stages.STAGES[name](stages.Stage(**settings, seconds=seconds, saved=str(saved)))
        return {"status": "passed", "seconds": 0, "error": None} | json.loads(saved.read_text())

    monkeypatch.setattr(trial.module, "run_stage", run_stage)
    monkeypatch.setattr(peers, "_Worker", WorkerInThisProcess)


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")  # --small cuts the toy model short
def test_every_stage_runs(trial, in_this_process, lab, tmp_path, monkeypatch):
    # test_selftest.py runs every design. These two add the GPU's precisions, for speech and for text.
    wanted = "small Whisper, fp16, attached", "small BART, bf16, copy"
    cases = bundles.model_cases
    monkeypatch.setattr(bundles, "model_cases", lambda *given: [each for each in cases(*given) if str(each) in wanted])
    out = tmp_path / "out"
    status = trial("--device", "cpu", "--small", "--minutes", "60", model=lab.model("t5-v1.1"))
    assert status == 0, (out / "trial.log").read_text()[-3000:]
    stages = json.loads((out / "report.json").read_text())["stages"]
    assert [(name, stage["status"]) for name, stage in stages.items()] == [(name, "passed") for name in STAGES]
    checks = {check["name"] for check in stages["selftest"]["checks"] if check["status"] == "passed"}
    assert {"small Whisper, fp16, attached: drafts", "small BART, bf16, copy: greedy"} <= checks
    assert (stages["accuracy"]["sentences"], stages["accuracy"]["differences"]) == (4, [])
    assert stages["training"]["updates"] == 8
    for name, sentences in (("batch_1", 2), ("batch_32", 32)):
        stage = stages[name]
        assert (stage["backend"], stage["drafter"], stage["sentences"]) == ("torch", "trained", sentences)
        _, greedy, plain, strict, relaxed = stage["systems"]
        assert greedy["same_as_plain"] == strict["same_as_plain"] == sentences and all(plain["first_outputs"])
        assert plain["tokens_a_step"] == 1 < relaxed["tokens_a_step"]
    shapes = {(step["batch"], step["width"]): step for step in stages["steps"]["steps"]}
    assert shapes.keys() == {(batch, width) for batch in (1, 8, 32) for width in (1, 5, 9, 17)}
    assert min(shapes[32, 5][f"{part}_{side}_ms"] for part in ("step", "verifier") for side in ("host", "device")) > 0
    report = (out / "report.md").read_text()
    assert "No GPU was used" in report and "`torch`, and not TensorRT" in report and "Ours, relaxed" in report


@pytest.fixture
def stages(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("gpu_stages")


@pytest.fixture
def stage(stages, lab, data, tmp_path):
    return stages.Stage(str(lab.model("t5-v1.1")), str(data), "cpu", True, str(tmp_path), 600, str(tmp_path / "saved"))


def test_the_self_test_stage_fails_if_time_runs_out_before_whisper(stages, stage, monkeypatch):
    def cut_short(*arguments, show, **options):
        for name in ("small T5, fp16, attached: greedy", "small Whisper, fp16, attached: load"):
            show(Check("torch", name, "passed", "", 1.0))
        return Evidence("", "cpu", {})

    monkeypatch.setattr(stages, "selftest", cut_short)
    with pytest.raises(CheckError, match="No back end has decoded Whisper"):
        stages.run_selftest(stage)


def test_the_table_is_saved_after_each_round(stages, stage, lab, monkeypatch):
    def fails_in_the_second(bundle, model, systems, *arguments):
        yield [Measurement(system.label, 0.0001, None, 5, None, 1.0, None, ["x"]) for system in systems]
        raise MemoryError

    monkeypatch.setattr(stages, "compare_in_rounds", fails_in_the_second)
    monkeypatch.setattr(stages, "STARTED", time.perf_counter())
    monkeypatch.setattr(stage, "bundle", lambda: Bundle.open(lab.bundle("t5-v1.1", "attached", "fp32")))
    with pytest.raises(MemoryError):
        stages.time_systems(stage, batch_size=1)
    saved = json.loads(Path(stage.saved).read_text())
    assert (saved["sentences"], len(saved["systems"])) == (1, 5)


def test_a_drafter_that_cannot_be_exported_is_left_out(stage, caplog):
    stage.drafter.write_bytes(b"damaged")
    assert stage.bundle().manifest.drafter == stage.results["drafter"] == "copy" and "left out" in caplog.text


FAULTY_STAGES = """
import json, os, subprocess, sys, time
name, settings = sys.argv[1], json.loads(sys.argv[2])
if name == "selftest":
    os.abort()
if name == "accuracy":
    saved = {"sentences": 1, "near_tie": 0.1, "differences": [{"place": "1", "difference": "<b>|", "margin": None}]}
    with open(settings["saved"], "w") as file:
        json.dump(saved, file)
    child = subprocess.Popen(["sleep", "600"])
    print("child", child.pid, flush=True)
    time.sleep(600)
if name == "training":
    print("so far", json.load(open(os.environ["REPORT"]))["stages"]["accuracy"]["status"])
"""


def test_a_crash_or_a_hang_costs_only_its_stage(trial, tmp_path, monkeypatch):
    (tmp_path / "stages.py").write_text(FAULTY_STAGES)
    monkeypatch.setattr(trial.module, "STAGES_SCRIPT", tmp_path / "stages.py")
    monkeypatch.setenv("REPORT", str(tmp_path / "out/report.json"))
    monkeypatch.setattr(trial.module, "SHARES", dict.fromkeys(STAGES, 0.199) | {"accuracy": 0.005})
    assert trial("--device", "cpu") == 1
    stages = json.loads((tmp_path / "out/report.json").read_text())["stages"]
    assert [stage["status"] for stage in stages.values()] == ["failed", "timed out", *["passed"] * 4]
    assert r"\<b\>\|" in (tmp_path / "out/report.md").read_text()  # what it had saved, and as text
    log = (tmp_path / "out/trial.log").read_text()
    assert "so far timed out" in log
    child = Path("/proc", log.split("child ")[1].split()[0], "cmdline")
    for _ in range(100):
        if not (is_alive := child.exists() and child.read_bytes()):
            break
        time.sleep(0.1)
    assert not is_alive


def test_without_a_gpu_or_its_data_it_is_refused_at_once(trial, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(SystemExit, match="CUDA bindings are not installed"):
        trial()
    (data / "wmt14-dev.de").unlink()
    with pytest.raises(SystemExit):
        trial("--device", "cpu")
    assert "lacks wmt14-dev.de" in capsys.readouterr().err and not (tmp_path / "out").exists()
