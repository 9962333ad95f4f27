"""A job that is killed at any moment resumes to the bytes of an unbroken run, and only if it is the same job."""

import os
import random
import shutil
import signal
import subprocess
import sys
from itertools import count

import pytest
from filelock import FileLock
from support.tables import WRITE

from specdec.runtime import DeviceError
from specdec.runtime.scheduling.batch import Batch
from specdec.tools.jobs import destination

_draw = random.Random(0)
TEXTS = [" ".join(_draw.choices(["the", "rain", "é,", '"a"', "Is it?"], k=_draw.randint(0, 6))) for _ in range(60)]
TEXTS[7] = TEXTS[41] = "a " * 400  # too long
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
FORMATS = WRITE | {"txt": lambda rows: "".join(row["text"] + "\n" for row in rows).encode()}
FLAGS = ["--max-new-tokens=6", "--do-sample", "--seed=1", "--split=sentences", "--on-error=skip", "--threads=1"]

# It dies at the given line of the code that writes files, as counted while they run.
KILLED = """
import itertools, os, signal, sys
from specdec.cli.main import main
from specdec.tools.jobs import destination

lines_left, kill, *arguments = sys.argv[1:]
lines_left = int(lines_left)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
destination.monotonic = itertools.count(step=0.3).__next__  # so that it saves every few rows, on any machine

def count(frame, event, _):
    global lines_left
    lines_left -= 1
    if lines_left == 0:
        os.kill(os.getpid(), int(kill))
    return count

WRITING = "destination.py", "journal.py", "atomic.py", "job.py"
sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.endswith(WRITING) else None)
sys.exit(main(arguments))
"""


@pytest.fixture
def job(zoo, tmp_path):
    def command(suffix, output="out"):
        source = tmp_path / f"in.{suffix}"
        if not source.exists():
            source.write_bytes(FORMATS[suffix](ROWS))
        field = [] if suffix == "txt" else ["--output-field", "de"]
        return [
            "run",
            str(zoo.bundle("t5-v1.1", "int8")),
            "-i",
            str(source),
            "-o",
            str(tmp_path / f"{output}.{suffix}"),
            *FLAGS,
            *field,
        ]

    return command


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_job_that_is_killed_again_and_again_gives_the_same_bytes(job, cli, tmp_path, suffix):
    unbroken = cli(*job(suffix, "whole"))
    draw, output, resumed = random.Random(suffix), tmp_path / f"out.{suffix}", 0
    output.write_text("an older output\n")
    for attempt in count():
        kill = draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        command = [sys.executable, "-P", "-c", KILLED, str(draw.randint(1, 1500)), str(int(kill)), *job(suffix)]
        done = subprocess.run(command + ["--resume"] * (attempt > 0), capture_output=True, text=True)
        resumed += "Resuming after" in done.stderr and "after 0 rows" not in done.stderr
        if done.returncode == 0:
            break
        assert done.returncode in (-kill, 128 + kill) and attempt < 50, done.stderr
        folder = tmp_path / f".{output.name}.resume"
        if (folder / "journal.json").exists() and '"finished":null' in (folder / "journal.json").read_text():
            with (folder / "rows" if (folder / "rows").exists() else output).open("ab") as file:
                file.write(b"half a ro\xc3")  # as a kill in the middle of a write leaves it
    assert resumed and output.read_bytes() == (tmp_path / f"whole.{suffix}").read_bytes()
    assert done.stderr.splitlines()[-1] == unbroken.err.splitlines()[-1] == "Rows that were skipped: 2 of 60"


@pytest.fixture
def interrupted(job, cli, monkeypatch):
    """Run a job until Ctrl-C stops it at its 20th row."""

    def run(suffix):
        add = destination._RowFile.add

        def add_or_stop(self, row, tally):
            if tally.rows == 20:
                raise KeyboardInterrupt
            add(self, row, tally)

        with monkeypatch.context() as patch:
            patch.setattr(destination._RowFile, "add", add_or_stop)
            done = cli(*job(suffix))
        assert done.status == 130 and "Stopped after 19 rows" in done.err

    return run


@pytest.mark.parametrize("suffix", ["json", "csv.gz"])
def test_a_stop_at_any_line_of_a_jobs_end_is_resumed(job, cli, tmp_path, interrupted, suffix):
    """Random kills seldom land there. The files are copied at each line, as a kill would leave them."""
    interrupted(suffix)
    states = []

    def copy_files(frame, event, _):
        names = sorted((path.name, path.stat().st_size) for path in tmp_path.rglob("*") if path.is_file())
        if not states or states[-1][0] != names:
            states.append((names, shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name} {len(states)}"))))
        return copy_files

    def from_the_end(frame, *_):
        if frame.f_code.co_name == "finish" or (
            states and frame.f_code.co_filename.endswith(("destination.py", "atomic.py", "journal.py"))
        ):
            return copy_files
        return None

    sys.settrace(from_the_end)
    try:
        cli(*job(suffix), "--resume")
    finally:
        sys.settrace(None)
    whole = (tmp_path / f"out.{suffix}").read_bytes()
    assert len(states) > 4
    for _, state in states:
        shutil.rmtree(tmp_path)
        state.rename(tmp_path)
        assert cli(*job(suffix), "--resume").status == 0
        assert (tmp_path / f"out.{suffix}").read_bytes() == whole


def test_only_the_same_job_is_resumed(zoo, job, cli, tmp_path, interrupted):
    interrupted("csv")
    command, source, output = [*job("csv"), "--resume"], tmp_path / "in.csv", tmp_path / "out.csv"
    so_far, original = output.read_bytes(), source.read_bytes()

    def refusal(*words):
        done = cli(*words)
        assert done.status == 1 and output.read_bytes() == so_far
        return done.err.splitlines()[-1]

    assert "began: --max-new-tokens." in refusal(*command, "--max-new-tokens", 7)
    assert "began: --output-field, --on-error." in refusal(*command, "--output-field", "fr", "--on-error", "stop")
    assert "began: the bundle." in refusal("run", zoo.bundle("t5", "int8"), *command[2:])
    source.write_bytes(original[:-3] + b"x\n")
    assert "began: the input." in refusal(*command)
    source.write_bytes(original)
    with FileLock(tmp_path / ".out.csv.resume/lock"):
        assert "Another job is writing" in refusal(*command)
    output.write_bytes(so_far.replace(b"id", b"ID"))
    assert "has changed after the job wrote it" in cli(*command).err
    output.write_bytes(so_far)
    assert "Resuming after 19 rows" in cli(*command, "--batch-size", 2, "--threads", 2).err


def test_an_output_that_cannot_be_made_is_refused_before_any_row(job, cli, monkeypatch):
    monkeypatch.setattr(Batch, "step", None)
    assert "there is no folder" in cli(*job("parquet", "absent/out")).err


def test_resuming_a_finished_job_does_nothing(job, cli, tmp_path, monkeypatch):
    command = [*job("parquet"), "--resume"]
    assert cli(*command).status == 0
    whole = (tmp_path / "out.parquet").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "step", None)
        assert "The job has finished after 60 rows" in cli(*command).err
    (tmp_path / "out.parquet").unlink()
    assert "starts again" in cli(*command).err and (tmp_path / "out.parquet").read_bytes() == whole


def test_a_back_end_that_fails_is_no_rows_fault(job, cli, tmp_path, monkeypatch):
    steps, step = count(), Batch.step

    def failing(loop, front_only):
        if next(steps) >= 30:
            raise DeviceError("The device is gone.")
        step(loop, front_only)

    cli(*job("jsonl", "whole"))
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "step", failing)
        assert cli(*job("jsonl")).status == 1
    assert cli(*job("jsonl"), "--resume").status == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
