"""specdec profile: real tensors, command lines that work, and the cost model."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import tiny

from specdec.export import export
from specdec.tools.profile import recording
from specdec.tools.profile.recording import Plan, predict
from specdec.tools.profile.trtexec import Case, EngineTiming

SHORT = {"max_new_tokens": 12}


@pytest.fixture(autouse=True)
def short_outputs(monkeypatch):
    """A random model never ends its output, so each draft length would decode hundreds of tokens."""
    resolve = recording.resolve_options
    monkeypatch.setattr(recording, "resolve_options", lambda manifest, given: resolve(manifest, given | SHORT))


def put_on_path(tmp_path, monkeypatch, script, program="trtexec"):
    (tmp_path / "bin").mkdir(exist_ok=True)
    (tmp_path / "bin" / program).write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bin" / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


STAND_IN = f'exec "{sys.executable}" -P "{Path(__file__).parents[1]}/support/standin/trtexec.py" "$0" "$@"'


def lines_of(folder, word):
    lines = [line for line in (folder / "commands.sh").read_text().splitlines() if line.endswith(" || status=1")]
    return [words for line in lines if word in (words := shlex.split(line)[:-2])]


def polygraphy(folder, *arguments):
    return subprocess.run([Path(sys.executable).with_name("polygraphy"), *arguments], cwd=folder, capture_output=True)


def test_the_inputs_come_from_a_real_decode_and_polygraphy_compares_with_its_outputs(zoo, cli, tmp_path, monkeypatch):
    pytest.importorskip("polygraphy")
    monkeypatch.setenv("PATH", "")
    bundle, out = zoo.bundle("t5-v1.1"), tmp_path / "out"
    done = cli("profile", bundle, "-o", out, "-i", "-", stdin=b"Some text to decode.\n")
    assert done.status == 0 and "not on PATH" in done.err
    decoder, step = zoo.decoder("t5-v1.1"), out / "verifier.0"
    source = decoder.tokenize("Some text to decode.")
    assert np.fromfile(out / "encoder.0/source_ids.bin", np.int32)[: len(source)].tolist() == source
    (position,), (token,) = (np.fromfile(step / f"{name}.bin", np.int32) for name in ("positions", "ids"))
    assert position > 0 and token == decoder.generate("Some text to decode.").token_ids[position - 1]
    assert np.fromfile(step / "self.key.0.bin", np.float32).any()

    comparisons = lines_of(out, "polygraphy")
    assert len(comparisons) == 5
    # Without a GPU, ONNX Runtime and the graph take the place of the engine.
    arguments = (
        "run",
        bundle / "verifier.onnx",
        "--onnxrt",
        *comparisons[2][comparisons[2].index("--data-loader-script") :],
    )
    for status in (0, 1):
        subprocess.run([sys.executable, "verifier.1/inputs.py"], cwd=out, check=True)
        ran = polygraphy(out, *arguments)
        assert ran.returncode == status, ran.stdout.decode()[-2000:]
        (np.fromfile(out / "verifier.1/logits.expected", np.float32) + 1).tofile(out / "verifier.1/logits.expected")


def test_polygraphy_reads_bf16_tensors(designs, cli, tmp_path, monkeypatch):
    pytest.importorskip("polygraphy")
    monkeypatch.setenv("PATH", "")
    assert cli("profile", designs("copy", "bf16"), "-o", tmp_path / "out").status == 0
    subprocess.run([sys.executable, "encoder.0/inputs.py"], cwd=tmp_path / "out", check=True)
    ran = polygraphy(
        tmp_path / "out", "run", "--load-outputs", *["encoder.0/expected.json"] * 2, "--check-error-stat", "mean"
    )
    assert ran.returncode == 0 and b"cross.key.0" in ran.stdout, ran.stdout.decode()[-2000:] + ran.stderr.decode()


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_with_trtexec_it_prints_costs_layers_and_the_prediction(zoo, cli, tmp_path, monkeypatch, precision):
    put_on_path(tmp_path, monkeypatch, STAND_IN)
    done = cli("profile", zoo.bundle("bart", precision), "-o", tmp_path / "out")
    assert done.status == 0, done.err
    rows = [line.split() for line in done.out.splitlines() if "after the encoder" in line]
    assert [row[:2] for row in rows] == [["0", "1.000"], ["4", "1.400"], ["8", "1.800"], ["16", "2.600"]]
    assert done.out.count("Slowest layers:\n     0.500 ms  head/MatMul") == 5


@pytest.mark.parametrize(("kind", "program"), [("tensorrt", "trtexec"), ("tensorrt-rtx", "tensorrt_rtx")])
def test_the_engines_that_ship_are_timed_with_every_pass_of_the_drafter(
    designs, machine, cli, tmp_path, monkeypatch, kind, program
):
    bundle = shutil.copytree(designs("autoregressive", "fp16"), tmp_path / "bundle")
    machine.add_engines(bundle, kind)
    put_on_path(tmp_path, monkeypatch, STAND_IN, program)
    done = cli("profile", bundle, "-o", tmp_path / "out")
    assert done.status == 0, done.err
    assert ("--onnx" in (tmp_path / "out/commands.sh").read_text()) == (kind == "tensorrt-rtx")  # only for trtexec
    loaded = {(tmp_path / "out" / line[1].partition("=")[2]).resolve() for line in lines_of(tmp_path / "out", program)}
    assert loaded == {plan.resolve() for plan in bundle.rglob("*.plan") if plan.stem != "ranking"}
    (drafted,) = (line.split() for line in done.out.splitlines() if line.startswith("4 "))
    assert float(drafted[2]) > 4  # four passes of 1 ms or more, and a share of its encoder
    other = "tensorrt" if kind == "tensorrt-rtx" else "tensorrt-rtx"
    assert f"has no {other} engines" in cli("profile", bundle, "-o", tmp_path / "other", "--engines", other).err


def test_the_script_of_an_rtx_bundle_runs_trtexec_finds_cudas_runtime_and_goes_on_after_a_failure(
    zoo, machine, cli, tmp_path, monkeypatch
):
    bundle, out = shutil.copytree(zoo.bundle("t5", "fp16"), tmp_path / "bundle"), tmp_path / "out"
    machine.add_engines(bundle, "tensorrt-rtx")
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    assert cli("profile", bundle, "-o", out).status == 0
    put_on_path(tmp_path, monkeypatch, 'echo "$@" >> trtexec.calls')
    # Each comparison fails, after it has noted where Polygraphy is told to look.
    put_on_path(tmp_path, monkeypatch, 'echo "$LD_LIBRARY_PATH" >> polygraphy.calls; exit 1', "polygraphy")
    put_on_path(tmp_path, monkeypatch, f'[ "$1" != -c ] || exec "{sys.executable}" "$@"', "python3")
    done = subprocess.run(["sh", out / "commands.sh"], capture_output=True, text=True)
    assert done.returncode == 1 and "tensorrt_rtx is not on PATH" in done.stderr
    calls = (out / "trtexec.calls").read_text()
    assert (calls.count("--onnx"), calls.count("--loadEngine=verifier.plan")) == (2, 2 * 4)
    paths = (out / "polygraphy.calls").read_text().splitlines()
    assert len(paths) == 5 and list(Path(paths[0]).glob("libcudart.so*"))


def test_trtexec_builds_from_widened_weights_as_specdec_build_does(cli, tmp_path, monkeypatch):
    model = tiny.save(tiny.make_model("bart").bfloat16().float(), "bart", tmp_path / "model")
    bundle = export(model, tmp_path / "bundle", draft_lengths=[2], max_source_length=64)
    put_on_path(tmp_path, monkeypatch, STAND_IN)
    assert cli("profile", bundle, "-o", tmp_path / "out").status == 0
    (build,) = lines_of(tmp_path / "out", "--saveEngine=verifier.plan")
    graph = onnx.load(tmp_path / "out" / build[1].removeprefix("--onnx=")).graph
    assert onnx.TensorProto.BFLOAT16 not in {tensor.data_type for tensor in graph.initializer}


def test_a_failing_trtexec_and_an_existing_folder_get_a_clear_message(zoo, cli, tmp_path, monkeypatch):
    put_on_path(tmp_path, monkeypatch, "echo '[E] no CUDA-capable device'; exit 1")
    for message in ("no CUDA-capable device", "already exists"):
        done = cli("profile", zoo.bundle("t5"), "-o", tmp_path / "out")
        assert done.status == 1 and message in done.err.splitlines()[-1]


def test_the_cost_model():
    milliseconds = {"encoder.0": 20, "verifier.0": 1, "verifier.1": 1.5, "drafter.0": 0.1, "drafter_encoder.0": 2}
    cases = [Case(name[:-2], int(name[-1]), {}) for name in milliseconds]
    runs = {
        0: {"encoder.0": 1, "verifier.0": 60},
        4: {"encoder.0": 1, "verifier.1": 20, "drafter.0": 80, "drafter_encoder.0": 1},
    }
    timings = {name: EngineTiming(each, []) for name, each in milliseconds.items()}
    plain, drafted = predict(Plan(Path(), cases, {}, tokens=60, runs=runs), timings)
    assert (plain.speedup, drafted.tokens_per_step, drafted.draft_ms) == (1, 3, 0.5)
    assert (drafted.decode_speedup, drafted.speedup) == (1.5, 80 / 60)
