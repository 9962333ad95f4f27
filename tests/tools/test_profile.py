"""specdec profile: real tensors, command lines that work, and the cost model."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from specdec.tools.profile.prediction import predict
from specdec.tools.profile.recording import Plan
from specdec.tools.profile.trtexec import Case, EngineTiming


def put_on_path(tmp_path, monkeypatch, script):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/trtexec").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bin/trtexec").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


def test_the_inputs_come_from_a_real_decode_and_polygraphy_reads_them(zoo, cli, tmp_path, monkeypatch):
    pytest.importorskip("polygraphy")
    monkeypatch.setenv("PATH", "")
    done = cli("profile", zoo.bundle("t5-v1.1"), "-o", tmp_path / "out", "-i", "-", stdin=b"Some text to decode.\n")
    assert done.status == 0 and "not on PATH" in done.err
    decoder, step = zoo.decoder("t5-v1.1"), tmp_path / "out/verifier.0"
    assert np.fromfile(tmp_path / "out/encoder.0/source_ids.bin", np.int32).tolist() == decoder.tokenize(
        "Some text to decode."
    )
    (position,), (token,) = (np.fromfile(step / f"{name}.bin", np.int32) for name in ("positions", "ids"))
    assert position > 0 and token == decoder.generate("Some text to decode.").token_ids[position - 1]
    assert np.fromfile(step / "self.key.0.bin", np.float32).any()

    lines = [shlex.split(line) for line in (tmp_path / "out/commands.sh").read_text().splitlines()]
    comparisons = [line for line in lines if line[:1] == ["polygraphy"]]
    assert len(comparisons) == 5
    # Without a GPU only the ONNX Runtime half can run.
    arguments = ["cpu" if word == "cuda" else word for word in comparisons[2][1:] if word != "--trt"]
    ran = subprocess.run(
        [Path(sys.executable).with_name("polygraphy"), *arguments], cwd=tmp_path / "out", capture_output=True
    )
    assert ran.returncode == 0, ran.stdout.decode()[-2000:]


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_with_trtexec_it_prints_costs_layers_and_the_prediction(zoo, cli, tmp_path, monkeypatch, precision):
    put_on_path(
        tmp_path,
        monkeypatch,
        f'exec "{sys.executable}" -P "{Path(__file__).parents[1]}/support/standin/trtexec.py" "$@"',
    )
    done = cli("profile", zoo.bundle("bart", precision), "-o", tmp_path / "out")
    assert done.status == 0, done.err
    rows = [line.split() for line in done.out.splitlines() if "after the encoder" in line]
    assert [row[:2] for row in rows] == [["0", "1.000"], ["4", "1.400"], ["8", "1.800"], ["16", "2.600"]]
    assert done.out.count("Slowest layers:\n     0.500 ms  head/MatMul") == 5


def test_a_failing_trtexec_and_an_existing_folder_get_a_clear_message(zoo, cli, tmp_path, monkeypatch):
    put_on_path(tmp_path, monkeypatch, "echo '[E] no CUDA-capable device'; exit 1")
    for message in ("no CUDA-capable device", "already exists"):
        done = cli("profile", zoo.bundle("t5"), "-o", tmp_path / "out")
        assert done.status == 1 and message in done.err.splitlines()[-1]


def test_the_cost_model():
    cases = [Case("encoder", 0, {}), Case("verifier", 0, {"width": 1}), Case("verifier", 1, {"width": 5})]
    timings = {case.name: EngineTiming(ms, []) for case, ms in zip(cases, (20.0, 1.0, 1.5), strict=True)}
    plain, drafted = predict(Plan(Path(), cases, {}, tokens=60, steps={0: 60, 4: 20}), timings)
    assert (plain.speedup, drafted.tokens_per_step, drafted.decode_speedup, drafted.speedup) == (1, 3, 2, 80 / 50)
