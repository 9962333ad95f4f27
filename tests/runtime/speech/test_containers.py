"""Files as people save them: whole ones read whole and at their own times, and damaged ones never pass for whole."""

import importlib
import io
import os
import re
import struct
import subprocess
import sys
from fractions import Fraction
from importlib.metadata import requires

import av
import numpy as np
import pytest
from support.speech import RATE, Unseekable, sound, write_audio

from specdec.runtime import InputError
from specdec.runtime.speech import container as container_module
from specdec.runtime.speech.audio import Recording

FORMATS = {
    "a.mp3": ("libmp3lame", {}),
    "a.m4a": ("aac", {}),
    "a.mp4": ("aac", {"options": {"movflags": "faststart"}}),
    "a.opus": ("libopus", {}),
    "a.webm": ("libopus", {}),
    "a.flac": ("flac", {}),
    "a.wav": ("pcm_s16le", {}),
    "a.aiff": ("pcm_s16be", {}),
    "a.w64": ("pcm_s16le", {}),
    "rf64.wav": ("pcm_s16le", {"options": {"rf64": "always"}}),
}
WITHOUT_A_HEADER = {
    "a.aac": ("aac", {}),
    "a.ac3": ("ac3", {"rate": 32_000}),
    "bare.mp3": ("libmp3lame", {"options": {"write_xing": "0", "id3v2_version": "0"}}),
}


@pytest.fixture
def encode(tmp_path):
    def encode(name, seconds=8, seed=0):
        codec, settings = (FORMATS | WITHOUT_A_HEADER)[name]
        samples = sound(seconds, seed, settings.get("rate", RATE))
        return write_audio(tmp_path / name, samples, codec, **settings).read_bytes()

    return encode


def read(audio, track=None):
    recording = Recording(audio, track)
    return np.concatenate(list(recording.samples())), recording.damaged


def seconds_of(audio):
    """Get the length of a file in which nothing is found damaged."""
    samples, damaged = read(audio)
    assert damaged == []
    return len(samples) / RATE


def time_of(part, samples):
    """Find where a sound lies in the samples, in seconds."""
    size = 2 * len(samples)
    return np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(part, size).conj()).argmax() / RATE


def video(path, seconds, *tracks, codec="mpeg2video", rate=25, start=0, **settings):
    """Make a video with AAC tracks. A track is a list of stretches, and each is a time and its samples."""
    with av.open(str(path), "w", **settings) as file:
        picture = file.add_stream(codec, rate=rate, width=64, height=64)
        streams = [file.add_stream("aac", rate=RATE, layout="mono") for _ in tracks]
        packets = []
        for number in range(rate * seconds):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), number % 256, np.uint8))
            frame.pts = rate * start + number
            packets += picture.encode(frame)
        packets += picture.encode(None)
        for stream, stretches in zip(streams, tracks, strict=True):
            for time, samples in stretches:
                for first in range(0, len(samples) - 1023, 1024):
                    frame = av.AudioFrame.from_ndarray(samples[None, first : first + 1024].copy(), "fltp", "mono")
                    frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
                    frame.pts = (start + time) * RATE + first
                    packets += stream.encode(frame)
            packets += stream.encode(None)
        file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path.read_bytes()


@pytest.mark.parametrize("name", FORMATS)
def test_a_whole_file_is_read_and_one_that_is_cut_short_is_refused_even_from_a_pipe(name, encode):
    whole = encode(name)
    for opened in (bytes, lambda content: io.BufferedReader(Unseekable(content))):
        samples, damaged = read(opened(whole))
        delay = round(time_of(sound(8), samples) * RATE)  # PyAV 19 leaves some of an MP3 encoder's delay in
        assert delay < 600 and damaged == []
        assert np.corrcoef(samples[delay:][: 8 * RATE - 100], sound(8)[:-100])[0, 1] > 0.9
        for share in (0.3, 0.8):
            with pytest.raises(InputError, match="cut short"):
                read(opened(whole[: int(share * len(whole))]))


COMPRESSED = [name for name, (codec, _) in (FORMATS | WITHOUT_A_HEADER).items() if "pcm" not in codec]


@pytest.mark.parametrize("name", COMPRESSED)
@pytest.mark.parametrize("hole", [(0.4, 0.6), (0.5, 1), (0.7, 0.9)], ids=str)
def test_a_damaged_stretch_is_refused_or_keeps_its_place_and_is_listed(name, hole, encode):
    content = bytearray(encode(name, 20))
    first, last = (int(share * len(content)) for share in hole)
    content[first:last] = bytes(last - first)
    try:
        samples, (stretch,) = read(bytes(content))
    except InputError as error:
        assert re.search("damaged|cut short", str(error))
        assert hole[1] == 1 or name not in ("a.m4a", "a.mp4", "a.webm", "a.flac")  # their clocks show what is missing
        return
    is_estimated = hole[1] == 1 and name in WITHOUT_A_HEADER
    assert len(samples) / RATE == pytest.approx(20, abs=2 if is_estimated else 0.1)
    assert stretch.reason == "damaged" and stretch.end - stretch.start > 3
    assert not samples[round(stretch.start * RATE) + 10 : round(stretch.end * RATE) - 10].any()
    if hole[1] < 1 and stretch.end < 19.5:
        assert time_of(sound(20)[-RATE // 2 :], samples) == pytest.approx(19.5, abs=0.02)


def test_a_streamed_webm_that_turns_to_zeros_has_its_end_listed(tmp_path):
    content = write_audio(tmp_path / "a.webm", sound(20), "libopus", options={"live": "1"}).read_bytes()
    assert seconds_of(content) == pytest.approx(20, abs=0.1)
    _, (stretch,) = read(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert (stretch.start, stretch.end) == pytest.approx((10, 20), abs=1)


def test_a_large_unfinished_download_is_refused_before_it_is_decoded(encode):
    with pytest.raises(InputError, match="ends in zeros"):
        read(encode("bare.mp3") + bytes(2 << 20))


@pytest.mark.parametrize(("name", "codec"), [("a.opus", "libopus"), ("a.mka", "flac")])
def test_a_piece_of_a_recording_starts_at_0_but_a_file_that_lost_its_start_does_not(name, codec, tmp_path):
    piece = write_audio(tmp_path / name, sound(20), codec, options={"output_ts_offset": "40"}).read_bytes()
    assert seconds_of(piece) == pytest.approx(20, abs=0.1)
    content = bytearray(write_audio(tmp_path / name, sound(20), codec).read_bytes())
    with av.open(io.BytesIO(content)) as whole:
        first = next(whole.demux()).pos - (0 if name == "a.opus" else 30)
    content[first : first + 30_000] = bytes(30_000)
    samples, (stretch,) = read(bytes(content))
    assert stretch.start == 0 and stretch.end > 1 and len(samples) / RATE == pytest.approx(20, abs=0.1)


def test_a_flac_file_that_was_cut_between_two_frames_is_read_with_a_warning(encode, caplog):
    content = encode("a.flac")
    with av.open(io.BytesIO(content)) as whole:
        packet = next(packet for packet in whole.demux() if packet.pts >= 4 * RATE)
    assert seconds_of(content[: packet.pos]) == packet.pts / RATE and "shorter than its header says" in caplog.text


def test_one_bad_packet_is_listed_and_warned_of_and_moves_nothing(encode, caplog):
    content = bytearray(encode("a.ac3"))
    with av.open(io.BytesIO(content)) as container:
        offset = [packet.pos for packet in container.demux()][60]
    expected = time_of(sound(8)[-RATE:], read(bytes(content))[0])
    content[offset + 4 : offset + 12] = b"\xff" * 8
    samples, (stretch,) = read(bytes(content))
    assert 2.7 < stretch.start < stretch.end < 3.1 and "damaged or missing sound" in caplog.text
    assert time_of(sound(8)[-RATE:], samples) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("name", [name for name in FORMATS | WITHOUT_A_HEADER if name not in ("a.w64", "rf64.wav")])
def test_joined_files_are_read_whole(name, encode):
    samples, damaged = read(b"".join(encode(name, 2, seed) for seed in range(20)))
    assert 39.9 < len(samples) / RATE < 43 and sum(each.end - each.start for each in damaged) < 0.5
    assert time_of(sound(2, 19), samples) > 37.9


def test_a_joined_file_that_is_cut_short_is_refused(encode):
    for name in ("a.mp3", "a.m4a", "a.wav", "a.opus", "a.flac", "a.webm"):
        with pytest.raises(InputError, match=r"cut short|damaged"):
            read(encode(name) + encode(name)[:9000])
    for name in ("a.mp3", "a.wav", "a.opus", "a.flac"):
        with pytest.raises(InputError, match=r"cut short|damaged"):
            read(encode(name)[:9000] + encode(name))


def test_tags_covers_and_padding_in_an_mp3_are_not_sound(encode):
    cover = np.random.default_rng(0).bytes(200_000)
    header, footer = (b"APETAGEX" + struct.pack("<4I8x", 2000, len(cover) + 32, 1, flag << 29) for flag in (5, 4))
    id3 = b"ID3\3\0\0" + bytes(len(cover) >> shift & 127 for shift in (21, 14, 7, 0)) + cover
    old_tag = b"TAG".ljust(128)
    for whole in (encode("a.mp3"), encode("bare.mp3")):
        for extra in (header + cover + footer + old_tag, cover + footer, id3, old_tag, bytes(2000)):
            assert seconds_of(whole + extra) == pytest.approx(8, abs=0.15)
        assert seconds_of(id3 + whole + old_tag + id3 + whole) == pytest.approx(16, abs=0.3)


@pytest.mark.parametrize("size", [0, 4000, 100_000, 0x7FFF_FFFF, 0xFFFF_FFFF])
def test_a_wav_whose_header_is_stale_or_a_placeholder_is_read_whole(size, encode):
    content = bytearray(encode("a.wav"))
    at = content.index(b"data") + 4
    content[at : at + 4] = size.to_bytes(4, "little")
    content[4:8] = min(size + at - 4, 0xFFFF_FFFF).to_bytes(4, "little")
    np.testing.assert_allclose(read(bytes(content))[0], sound(8), atol=1e-4)


def test_an_rf64_file_whose_header_counts_nothing_is_read_whole(encode):
    content = bytearray(encode("rf64.wav"))
    content[20:44] = bytes(24)
    np.testing.assert_allclose(read(bytes(content))[0], sound(8), atol=1e-4)


def test_the_chunks_and_tags_after_a_wavs_samples_are_not_sound(encode):
    for extra in (b"LIST" + struct.pack("<I", 4000) + b"\x7f" * 4000, b"TAG".ljust(128)):
        assert seconds_of(encode("a.wav") + extra) == 8


def test_a_duration_that_ffmpeg_only_guesses_is_not_believed(tmp_path, monkeypatch):
    """It guesses from the first frames, which are small here."""
    monkeypatch.setattr("specdec.runtime.speech.audio.LONGEST_HOURS", 40 / 3600)
    content = write_audio(tmp_path / "a.aac", np.pad(sound(12), (20 * RATE, 0)), "aac").read_bytes()
    with av.open(io.BytesIO(content)) as container:
        assert container.duration / av.time_base > 40
    assert seconds_of(content) == pytest.approx(32, abs=0.2)


def test_an_ogg_that_ends_between_two_pages_gets_a_warning(encode, caplog):
    whole = encode("a.opus")
    read(whole)
    assert not caplog.text
    read(whole[: whole.rindex(b"OggS")])
    assert "lacks its mark of an end" in caplog.text


def test_a_stream_may_change_its_rate(tmp_path):
    bare = WITHOUT_A_HEADER["bare.mp3"][1]
    parts = [
        write_audio(tmp_path / "a.mp3", sound(2, rate=rate), "libmp3lame", rate, **bare).read_bytes()
        for rate in (32_000, 48_000)
    ]
    assert seconds_of(b"".join(parts)) == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
@pytest.mark.parametrize("start", [0, 100])
def test_a_late_start_and_a_gap_keep_their_places(name, start, tmp_path):
    samples, (gap,) = read(video(tmp_path / name, 30, [(12, sound(2)), (26, sound(2, seed=1))], start=start))
    assert (time_of(sound(2), samples), time_of(sound(2, seed=1), samples)) == pytest.approx((12, 26), abs=0.15)
    assert (gap.start, gap.end) == pytest.approx((14, 26), abs=0.15)


def test_a_video_whose_sound_starts_late_is_refused_if_it_is_cut_short(tmp_path):
    whole = video(tmp_path / "a.mp4", 20, [(12, sound(8))], options={"movflags": "faststart"})
    with pytest.raises(InputError, match="cut short"):
        read(whole[: len(whole) * 9 // 10])


def test_a_broadcasts_clock_may_jump(tmp_path):
    parts = [video(tmp_path / "a.ts", 2, [(0, sound(2))], start=start) for start in (5000, 0, 20_000)]
    assert seconds_of(b"".join(parts)) == pytest.approx(6, abs=0.3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_slide_show_may_outlast_its_sound_but_half_a_video_is_refused(name, tmp_path):
    settings = {"options": {"movflags": "faststart"}} if name == "a.mp4" else {}
    for seconds in range(7, 11):
        whole = video(tmp_path / name, seconds, [(0, sound(5))], codec="libx264", rate=1, **settings)
        assert seconds_of(whole) == pytest.approx(5, abs=0.15)
        with pytest.raises(InputError, match="cut short"):
            read(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="holds no audio"):
        read(video(tmp_path / name, 1))


def test_other_streams_after_the_sound_do_not_end_it(tmp_path):
    """A timecode is a stream of data, as chapters are."""
    with av.open(str(tmp_path / "a.mov"), "w") as file:
        file.metadata["timecode"] = "00:00:00:00"
        stream = file.add_stream("aac", rate=RATE, layout="mono")
        picture = file.add_stream("mpeg4", rate=25, width=32, height=32)
        frame = av.AudioFrame.from_ndarray(sound(3)[None], "fltp", "mono")
        frame.sample_rate = RATE
        file.mux([*stream.encode(frame), *stream.encode(None)])
        file.mux([*picture.encode(av.VideoFrame(32, 32, "yuv420p")), *picture.encode(None)])
    with av.open(str(tmp_path / "a.mov")) as written:
        assert [stream.type for stream in written.streams] == ["audio", "video", "data"]
    assert seconds_of(tmp_path / "a.mov") == pytest.approx(3, abs=0.1)


def test_the_first_sound_track_is_read_unless_another_is_chosen(tmp_path, caplog):
    content = video(tmp_path / "a.mp4", 4, [(0, sound(2))], [(0, sound(4, seed=1))])
    assert [round(len(read(content, number)[0]) / RATE) for number in (0, 1)] == [2, 4] and not caplog.text
    assert seconds_of(content) == pytest.approx(2, abs=0.1) and "has 2 sound tracks" in caplog.text
    with pytest.raises(InputError, match=r"no audio_track 2\. The first is 0, and the last 1"):
        read(content, 2)


def test_a_tag_that_is_not_utf_8_does_no_harm(encode):
    content = encode("a.wav")
    assert b"Lavf" in content and seconds_of(content.replace(b"Lavf", b"\xe9\xff\xfe\xe9")) == 8


def test_pyav_19_is_not_given_the_argument_that_it_has_lost(monkeypatch):
    """PyAV 19 needs Python 3.12, so only its version is imitated here."""
    monkeypatch.setattr(av, "__version__", "19.1.0")
    try:
        assert "metadata_errors" not in importlib.reload(container_module)._ARGUMENTS
    finally:
        monkeypatch.undo()
        importlib.reload(container_module)


@pytest.mark.hub
def test_all_this_holds_with_the_oldest_pyav_that_is_declared(tmp_path, request):
    (oldest,) = {found[1] for each in requires("specdec-export") if (found := re.match(r"av>=([\d.]+)", each))}
    install = "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--target", tmp_path, f"av=={oldest}"
    if subprocess.run([sys.executable, *install], capture_output=True).returncode and sys.version_info >= (3, 14):
        pytest.skip("it has no wheel for this Python")
    assert (tmp_path / "av").is_dir()
    tests = "-P", "-m", "pytest", "-q", "-m", "not hub", "--basetemp", tmp_path / "tests", request.path
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, *tests], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
