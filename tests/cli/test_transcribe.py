"""`specdec transcribe`, and the other commands on a speech model."""

import json
import os
import re
import shlex
import shutil

import pytest
import torch
from msgspec.structs import replace
from support import speech
from support.speech import ONE_ATTEMPT, sound, write_audio
from support.terminal import watch_bars

from specdec.engines.bundle import Bundle
from specdec.engines.bundle.files import write_manifest
from specdec.runtime.speech.formats import lines_of

FLAGS = "--temperature", "0", "--no-speech-threshold", "none"


@pytest.fixture
def talk(tmp_path):
    return write_audio(tmp_path / "talk.wav", sound(5))


def test_each_format_has_the_decoders_segments(whisper, talk, cli):
    expected = whisper.decoder().transcribe(talk, language="de", task="translate", word_timestamps=True, **ONE_ATTEMPT)
    command = "transcribe", whisper.bundle(), talk, "--language", "de", "--task", "translate", *FLAGS
    for kind in ("txt", "srt", "vtt"):
        assert cli(*command, "--output-format", kind).out == "".join(lines_of(expected.segments, kind, duration=5))
    narrow = cli(*command, "--output-format", "srt", "--max-line-width", 9).out
    assert narrow == "".join(lines_of(expected.segments, "srt", 9, duration=5))
    timed = json.loads(cli(*command, "--output-format", "json", "--word-timestamps").out)
    assert [each["words"] for each in timed["segments"]] == [list(map(vars, each.words)) for each in expected.segments]
    found = json.loads(cli(*command, "--output-format", "json").out)
    assert (found["file"], found["text"], found["language"], found["duration"]) == (str(talk), expected.text, "de", 5)
    assert {each["words"] for each in found["segments"]} == {None}
    assert [(each["start"], each["end"], each["text"], each["token_ids"]) for each in timed["segments"]] == [
        (each.start, each.end, each.text, each.token_ids) for each in expected.segments
    ]


@pytest.mark.parametrize("reason", ["flag", "default", "old bundle"])
def test_subtitles_do_without_word_times_if_they_are_off_or_missing(reason, whisper, talk, cli, tmp_path):
    bundle = shutil.copytree(whisper.bundle(), tmp_path / "bundle")
    manifest = Bundle.open(bundle).manifest
    if reason == "default":
        write_manifest(bundle, replace(manifest, defaults=manifest.defaults | {"word_timestamps": False}))
    elif reason == "old bundle":
        write_manifest(bundle, replace(manifest, speech=replace(manifest.speech, alignment_heads=())))
    done = cli(
        "transcribe", bundle, talk, "--output-format=srt", *FLAGS, *["--no-word-timestamps"] * (reason == "flag")
    )
    assert done.out == "".join(lines_of(whisper.decoder().transcribe(talk, **ONE_ATTEMPT).segments, "srt"))
    assert done.err.count("For better cues, export the model again") == (reason == "old bundle")


def test_the_outputs_suffix_chooses_the_format_and_standard_input_is_read(whisper, talk, cli, tmp_path):
    done = cli("transcribe", whisper.bundle(), "-", "-o", tmp_path / "new/talk.VTT", *FLAGS, stdin=talk.read_bytes())
    assert (done.status, done.out) == (0, "")
    expected = cli("transcribe", whisper.bundle(), talk, "--output-format", "vtt", *FLAGS).out
    assert (tmp_path / "new/talk.VTT").read_bytes().decode() == expected


def test_a_bad_recording_fails_alone_and_leaves_its_earlier_output(whisper, talk, cli, tmp_path):
    cut = tmp_path / "cut.wav"
    cut.write_bytes(talk.read_bytes()[:90_000])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/cut.srt").write_text("earlier")
    done = cli("transcribe", whisper.bundle(), cut, talk, "-o", tmp_path / "out", "--output-format", "srt")
    assert done.status == 1
    assert "cut.wav is cut short" in done.err and "1 of 2 recordings failed" in done.err
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [".srt.resume", "cut.srt", "talk.srt"]
    assert (tmp_path / "out/cut.srt").read_text() == "earlier"


@pytest.mark.parametrize("kind", ["txt", "json"])
def test_the_bar_counts_the_seconds_of_all_recordings(kind, whisper, talk, cli, tmp_path, monkeypatch):
    command = "transcribe", whisper.bundle(), talk, write_audio(tmp_path / "more.wav", sound(3)), *FLAGS
    expected, bars = cli(*command, "--output-format", kind).out, watch_bars(monkeypatch)
    done = cli(*command, "--output-format", kind)
    assert done.out == expected and re.search(r"[1-7] of 8 s of audio \[.* left]", done.err)
    positions = [position for position, _ in bars]
    assert positions == sorted(positions) and any(0 < each < 5 for each in positions)
    assert bars[-1] == pytest.approx((8, 8))


def test_export_names_transcribe_as_the_next_command(whisper, cli, tmp_path):
    done = cli("export", whisper.folder(), "-o", tmp_path / "whisper", "--max-batch-size", 1, "--draft-lengths", 4)
    assert shlex.split(done.err.splitlines()[-1]) == ["specdec", "transcribe", done.out.strip(), "recording.wav"]


def test_silence_and_text_that_was_cut_off_get_a_warning(whisper, talk, cli, tmp_path):
    done = cli("transcribe", whisper.bundle(), write_audio(tmp_path / "quiet.wav", 0 * sound(1)))
    assert (done.status, done.out, "no speech was found" in done.err) == (0, "", True)
    assert "cut off the text" in cli("transcribe", whisper.bundle(), talk, "--max-new-tokens", "2", *FLAGS).err


def test_the_command_says_what_was_damaged_and_what_was_skipped(whisper, cli, tmp_path):
    path = write_audio(tmp_path / "hum.flac", speech.hum(20), "flac")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + content[len(content) * 3 // 4 :])
    done = cli("transcribe", whisper.bundle(), path, "--vad-filter", "--output-format", "json", "-q")
    skipped = json.loads(done.out)["skipped"]
    assert [each["reason"] for each in skipped] == ["no_speech", "damaged", "no_speech"]
    assert f"damaged or missing sound, which is read as silence: {skipped[1]['start']:.1f} to" in done.err
    assert "does not seem to be speech was skipped: 0.0 to" in done.err


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_a_private_transcript_stays_private(whisper, talk, cli, tmp_path):
    output = tmp_path / "talk.txt"
    output.touch(0o600)
    assert cli("transcribe", whisper.bundle(), talk, "-o", output, *FLAGS).status == 0
    assert output.stat().st_size and output.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-line-width", "30"], "is for subtitles"),
        (["--resume"], "none may be a pipe"),
        (["-", "-o", "out", "--resume"], "none may be a pipe"),
        (["empty"], "empty holds no recordings. Give a folder of audio or video files"),
        (["--audio-track", "1"], "has no audio_track 1"),
        (["--initial-prompt", "a"], "Use --prompt"),
        (["--language", "xx"], "does not know the language"),
        (["missing.wav"], "no file at missing.wav"),
        (["-o", "talk.wav"], "is a recording, and would be lost"),
        (["other/talk.wav", "-o", "out"], "several recordings would be written to"),
        (["other/talk.wav", "-o", "all.srt"], "Name a folder"),
        (["other/talk.wav", "--output-format", "srt"], "a subtitle file of its own"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_command_is_refused_and_writes_nothing(arguments, message, whisper, talk, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "empty").mkdir()
    shutil.copy(talk, "other")
    before = {file: file.stat().st_size for file in tmp_path.rglob("*")}
    done = cli("transcribe", whisper.bundle(), "talk.wav", *arguments)
    assert done.status != 0 and message in done.err
    assert {file: file.stat().st_size for file in tmp_path.rglob("*")} == before


def test_run_and_transcribe_each_name_the_other(whisper, zoo, talk, cli):
    assert "Use specdec transcribe" in cli("run", whisper.bundle(), "Hello").err
    assert "Use specdec run" in cli("transcribe", zoo.bundle("bart"), talk).err


def test_info_describes_the_audio(whisper, cli):
    out = cli("info", whisper.bundle()).out
    assert "audio, in windows of 2 s with 80 mel bins" in out and " de el en " in out


@pytest.fixture
def listed(tmp_path):
    """JSON Lines, whose paths start from its own folder."""
    (tmp_path / "clips").mkdir()
    for seed, seconds in enumerate((1.5, 5)):
        write_audio(tmp_path / f"clips/{seed}.wav", sound(seconds, seed))
    (tmp_path / "dev.jsonl").write_text('{"audio": "clips/0.wav"}\n{"audio": "clips/1.wav"}\n')
    return tmp_path / "dev.jsonl"


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--no-timestamps", "--max-new-tokens", "2"],
        ["--num-beams", "2", "--prompt", "Hi", "--condition-on-prev-tokens"],
    ],
    ids=str,
)
def test_verify_passes_the_models_own_bundle(flags, whisper, listed, cli):
    done = cli("verify", whisper.bundle(), "-i", listed, "--against", whisper.folder(), *flags)
    assert (done.status, done.out) == (0, "2 of 2 identical, 0 differ at a near tie (margin up to 0.001), 0 wrong\n")


@pytest.mark.parametrize(
    ("flags", "difference"), [([], "the language is|token 1"), (["--language", "en"], r"token \d+ is")]
)
def test_verify_fails_another_model_and_measures_a_slightly_other_one(
    flags, difference, whisper, listed, cli, tmp_path
):
    def margins(noise):
        model = speech.make_model()
        with torch.no_grad():
            model.proj_out.weight += noise * torch.randn_like(model.proj_out.weight)
        other = speech.save(model, "small", tmp_path / str(noise))
        done = cli("verify", whisper.bundle(), "-i", listed.parent / "clips", "--against", other, *flags)
        assert done.status == 1 and re.search(difference if noise > 0.1 else "", done.out)
        return [float(margin) for margin in re.findall(r"margin (\S+) \(FAIL", done.out)]

    assert 0 < max(margins(0.01)) < 0.5 < max(margins(0.4)) < 50


@pytest.mark.parametrize("batch", [1, 2])
def test_bench_times_plain_and_speculative_transcription(batch, whisper, listed, cli):
    done = cli("bench", whisper.bundle("int8", "attached"), "-i", listed, "--json", "--batch-size", batch, *FLAGS)
    report = json.loads(done.out)
    assert (report["texts"], report["same_output"]) == (2, 2)
    assert report["plain"]["tokens"] == report["speculative"]["tokens"] > 0


@pytest.mark.hub
def test_bench_runs_faster_whisper_with_the_same_settings(whisper_tiny, cli):
    pytest.importorskip("faster_whisper")
    flags = "--json", "--no-timestamps", "--max-new-tokens", "7", "--language", "en", *FLAGS
    done = cli("bench", whisper_tiny, "-i", speech.SPOKEN["en"], "--against", "openai/whisper-tiny", *flags)
    tokens = {each["system"]: each["tokens"] for each in json.loads(done.out)["systems"]}
    assert tokens.keys() == {"faster-whisper", "faster-whisper, batched", "plain", "speculative"}
    assert all(0 < count <= 7 for count in tokens.values()) and tokens["plain"] == 7


@pytest.mark.parametrize("with_input", [False, True])
def test_profile_records_every_profile(with_input, whisper, talk, cli, tmp_path):
    pytest.importorskip("polygraphy")
    done = cli("profile", whisper.bundle(), "-o", tmp_path / "profile", *(["-i", talk] if with_input else []))
    assert done.status == 0
    (features,) = (tmp_path / "profile").glob("encoder*/source_features.bin")
    assert features.stat().st_size == 200 * 80 * 4
    assert len(list((tmp_path / "profile").glob("verifier*/bounds.bin"))) == 2
