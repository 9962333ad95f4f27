"""`specdec transcribe` on many recordings: folders, the order of the outputs, and resuming."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from msgspec.structs import replace
from support.speech import sound, write_audio

from specdec.engines.bundle import Bundle
from specdec.engines.bundle.files import write_manifest
from specdec.runtime import Decoder, DeviceError, InputError
from specdec.runtime.result import Segment, Stats, Transcript, TranscriptUpdate
from specdec.tools.jobs import ledger

FLAGS = "--temperature=0", "--no-speech-threshold=none", "--threads=1"
NAMES = "a/talk", "b/talk", "one", "two.v2"

# Runs the command, and sends itself a signal at the given call of one of the functions that save an output.
KILLER = """
import itertools, os, signal, sys
from specdec.cli.main import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
kill, function, call, *arguments = sys.argv[1:]
calls = itertools.count(1)

def watch(frame, *_):
    if frame.f_code.co_qualname == function and next(calls) == int(call):
        os.kill(os.getpid(), getattr(signal, kill))

sys.settrace(watch)
sys.exit(main(arguments))
"""


def files_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and ".resume" not in str(file))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def job(whisper, cli, tmp_path, monkeypatch):
    """Transcribes the folder "in" into "out". A run's `read` lists the recordings that it gave to the Decoder."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        write_audio(f"in/{name}.wav", sound(1.5, seed))
    read, transcribe = [], Decoder.transcribe_batch_iter

    def watched(decoder, recordings, **options):
        return transcribe(decoder, (read.append(Path(each).as_posix()) or each for each in recordings), **options)

    def command(*flags, files=("in",), output="out", kind="srt", bundle=None):
        return ["transcribe", str(bundle or whisper.bundle()), *files, "-o", output, f"--output-format={kind}", *flags]

    def run(*flags, **settings):
        read.clear()
        return SimpleNamespace(**vars(cli(*command(*FLAGS, *flags, **settings))), read=read.copy())

    monkeypatch.setattr(Decoder, "transcribe_batch_iter", watched)
    run.command = command
    return run


def test_a_folders_outputs_keep_their_paths_and_equal_those_of_single_runs(job):
    Path("in/notes.txt").write_text("not a recording")
    write_audio("in/one.flac", sound(1, 9), "flac")
    assert job().status == 0
    sources = {f"{name}.srt": f"{name}.wav" for name in ("a/talk", "b/talk", "two.v2")}
    sources |= {"one.wav.srt": "one.wav", "one.flac.srt": "one.flac"}
    for output, source in sources.items():
        job(files=[f"in/{source}"], output=f"alone/{output}")
    assert files_in("out") == files_in("alone") and len(set(files_in("out").values())) == 5
    assert not list(Path("alone").rglob(".*"))
    job(files=["in/a", "in/b/", "in/one.wav"], output="several")
    assert sorted(files_in("several")) == ["a/talk.srt", "b/talk.srt", "one.srt"]


def scripted(monkeypatch, script):
    """Make the Decoder follow a script. Each step is an index with a text, or with None or an error at the end."""

    def updates(decoder, recordings, **options):
        segments = [[] for _ in recordings]
        for index, step in script():
            if isinstance(step, str):
                segments[index].append(Segment(0, 1, step, []))
                yield TranscriptUpdate(index, 1.0, segments[index][-1:])
            else:
                yield TranscriptUpdate(index, 1.0, [], step or Transcript("x", "en", 1, 1.0, segments[index], Stats()))

    monkeypatch.setattr(Decoder, "transcribe_batch_iter", updates)


def test_standard_output_streams_in_input_order(job, monkeypatch, capsys):
    def script():
        yield from [(1, "b1"), (2, InputError("It is bad.")), (0, "a1"), (1, None), (3, "d1")]
        assert capsys.readouterr().out == "a1\n"
        yield from [(0, "a2"), (0, None), (3, "d2"), (3, None)]

    scripted(monkeypatch, script)
    done = job(output="-", kind="txt")
    assert (done.status, done.out) == (1, "a2\nb1\nd1\nd2\n")
    assert "one.wav: It is bad." in done.err and "1 of 4 recordings failed" in done.err


def test_a_file_appears_when_its_recording_ends_and_a_failed_device_stops_the_job(job, monkeypatch):
    def script():
        yield from [(0, "long"), (2, "short"), (2, None)]
        assert files_in("out") == {"one.txt": b"short\n"}
        yield from [(0, DeviceError("The GPU is gone.")), (1, None)]

    scripted(monkeypatch, script)
    done = job(kind="txt")
    assert done.status == 1 and "error: The GPU is gone." in done.err and list(files_in("out")) == ["one.txt"]


def test_a_short_recording_overtakes_a_long_one_unless_the_batch_size_is_one(job):
    write_audio("long.wav", sound(40))

    def order(*flags):
        job(*flags, files=["long.wav", "in/one.wav"], kind="txt")
        lines = map(json.loads, Path("out/.txt.resume/ledger.jsonl").read_text().splitlines())
        return [line["name"] for line in lines if "name" in line]

    assert order() == ["one.txt", "long.txt"]
    assert order("--batch-size=1") == ["long.txt", "one.txt"]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(
    ("kill", "function", "status"),
    [("SIGKILL", "Ledger.add", -9), ("SIGKILL", "_copy_access", -9), ("SIGINT", "_copy_access", 130)],
)
def test_a_killed_job_resumes_to_the_same_files(kill, function, status, job):
    job(output="unbroken")
    call = 3 + (function == "_copy_access")  # the third output; the ledger's own file is written once too
    command = [sys.executable, "-c", KILLER, kill, function, str(call), *job.command(*FLAGS)]
    assert subprocess.run(command, capture_output=True).returncode == status
    done = job("--resume")
    assert (done.status, len(done.read)) == (0, 2) and "already transcribed: 2 of 4" in done.err
    assert files_in("out") == files_in("unbroken")
    assert job("--resume").read == []


def test_resuming_does_what_failed_is_new_or_is_gone(job):
    good = Path("in/one.wav").read_bytes()
    Path("in/one.wav").write_text("not audio")
    assert job().status == 1
    Path("in/one.wav").write_bytes(good)
    Path("out/a/talk.srt").unlink()
    shutil.copy("in/one.wav", "in/new.wav")
    with Path("out/.srt.resume/ledger.jsonl").open("a") as file:
        file.write('{"type":"outp')  # as a kill may leave it
    done = job("--resume", "--batch-size=2", "--timeout=600")
    assert (done.status, done.read) == (0, ["in/a/talk.wav", "in/new.wav", "in/one.wav"])
    assert job("--resume").read == []


def test_a_recording_is_known_by_its_content_and_is_read_again_only_if_it_may_have_changed(job, monkeypatch):
    job()
    shutil.copytree("in", "copy")
    assert job("--resume", files=["copy"]).read == []
    hashed, describe = [], ledger.describe_file
    monkeypatch.setattr(ledger, "describe_file", lambda path: hashed.append(path) or describe(path))
    before, status = files_in("out"), Path("copy/one.wav").stat()
    write_audio("copy/one.wav", sound(1.5, seed=1))
    os.utime("copy/one.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    done = job("--resume", files=["copy"])
    assert done.read == ["copy/one.wav"] and "recording has changed" in done.err
    assert files_in("out") == before | {"one.srt": before["b/talk.srt"]}
    assert {path for path in hashed if path.suffix == ".wav"} == {Path("copy/one.wav")}


def test_json_is_written_again_for_a_recording_with_another_path(job):
    job(kind="json")
    Path("in").rename("moved")
    assert len(job("--resume", files=["moved"], kind="json").read) == 4
    assert Path(json.loads(Path("out/one.json").read_bytes())["file"]) == Path("moved/one.wav")


def test_an_unknown_output_is_written_again_and_an_edited_one_is_reported_and_kept(job):
    job(output="unbroken")
    job(files=["in/one.wav", "in/two.v2.wav"])
    expected = files_in("unbroken")
    edits = {"one.srt": expected["one.srt"][:20], "two.v2.srt": b"corrected by hand"}
    for name, content in edits.items():
        Path("out", name).write_bytes(content)
    Path("out/a").mkdir()
    Path("out/a/talk.srt").write_text("from another program")
    for count in (2, 0):
        done = job("--resume")
        assert (done.status, len(done.read)) == (0, count) and "that are kept: 2" in done.err
        assert files_in("out") == expected | edits
    for name in edits:
        Path("out", name).unlink()
    assert job("--resume").status == 0 and files_in("out") == expected


def test_other_settings_are_refused_until_the_job_starts_again(job, whisper):
    job()
    before = files_in("out")
    for flag in ("--language=de", "--max-line-width=20", "--no-word-timestamps"):
        done = job("--resume", flag)
        assert (done.status, done.read) == (1, []) and f"began: {flag.partition('=')[0].replace('no-', '')}" in done.err
    other = shutil.copytree(whisper.bundle(), Path("other"))
    manifest = Bundle.open(other).manifest
    write_manifest(other, replace(manifest, defaults=manifest.defaults | {"timestamps": True}))
    assert "began: the bundle." in job("--resume", bundle=other).err
    assert files_in("out") == before
    assert len(job("--language=de").read) == 4 and job("--resume", "--language=de").read == []


def test_jobs_with_other_recordings_or_formats_share_a_folder(job):
    jobs = [("--language=de", "in/a", "srt"), ("--language=en", "in/a", "txt"), ("--language=fr", "in/one.wav", "srt")]
    for expected in (1, 0):
        for flag, name, kind in jobs:
            done = job("--resume", flag, files=[name], kind=kind)
            assert (done.status, len(done.read)) == (0, expected)


def test_one_file_can_be_resumed_but_not_in_another_format(job):
    one = {"files": ["in/one.wav"], "output": "talk.out"}
    assert [len(job("--resume", **one).read) for _ in range(2)] == [1, 0]
    assert "began: --output-format." in job("--resume", kind="vtt", **one).err


def test_a_damaged_ledger_is_refused_until_the_job_starts_again(job):
    job()
    Path("out/.srt.resume/ledger.jsonl").write_bytes(b"\xff\n")
    assert "is damaged, or from a later release" in job("--resume").err
    assert job().status == 0 and job("--resume").read == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is not UTF-8")
def test_a_name_that_is_not_unicode_can_be_resumed(job):
    Path("in/a/talk.wav").rename(os.fsdecode(b"in/a/caf\xe9.wav"))
    assert [len(job("--resume", "-q", files=["in/a"]).read) for _ in range(2)] == [1, 0]


def test_two_jobs_can_write_to_one_folder_but_the_second_cannot_resume(job):
    Path("out/.srt.resume").mkdir(parents=True)
    with FileLock("out/.srt.resume/lock"):
        refused = job("--resume")
        assert (refused.status, files_in("out")) == (1, {}) and "Another job is writing out." in refused.err
        done = job()
        assert Path("out/.srt.resume/lock").exists()
    assert (done.status, len(files_in("out"))) == (0, 4) and "keeps no record" in done.err
