"""Reading audio, and its features."""

import io
import os
import threading

import av
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import speech
from support.speech import RATE, sound, write_audio

from specdec.runtime import InputError
from specdec.runtime.speech import audio as audio_module
from specdec.runtime.speech.audio import read_samples
from specdec.runtime.speech.features import Spectrogram


def read(audio):
    return np.concatenate(list(read_samples(audio)))


def all_features(pieces, bins, window):
    spectrogram = Spectrogram(pieces, bins, window)
    windows = [spectrogram.window(frame) for frame in range(0, spectrogram.frames, window)]
    spectrogram.close()
    return np.concatenate([each.features[: each.frames] for each in windows])


def expected_features(samples, bins, window):
    length = max(len(samples), 160 * window)
    extractor = transformers.WhisperFeatureExtractor(bins)
    return extractor(samples, sampling_rate=RATE, max_length=length, return_tensors="np")["input_features"][0].T


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("count", [1, 199, 479_999, 480_000, 480_001, 480_160, 1_200_037])
def test_features_are_transformers_own(bins, count):
    samples = sound(76)[5000 : 5000 + count].copy()
    samples[-1000:] *= 9  # the loudest moment comes last, and sets the floor of all before it
    np.testing.assert_allclose(all_features([samples], bins, 3000), expected_features(samples, bins, 3000), atol=2e-4)


@given(st.lists(st.sampled_from([0, 1, 160, 200, 201, 399, 15_800, 15_999, 16_000, 16_160]), min_size=1, max_size=4))
def test_features_do_not_depend_on_how_the_samples_arrive(lengths):
    samples = np.random.default_rng(0).normal(0, 0.1, sum(lengths) + 1).astype(np.float32)
    pieces = np.split(samples, np.cumsum(lengths))
    np.testing.assert_allclose(all_features(pieces, 80, 10), expected_features(samples, 80, 10), atol=2e-4)


LOSSLESS = [
    ("a.wav", "pcm_f32le", RATE, "mono", 0),
    ("a.wav", "pcm_s16le", RATE, "stereo", 1e-4),
    ("a.wav", "pcm_s24le", 48_000, "5.1", 3e-3),
    ("a.wav", "pcm_s16le", RATE, "7.1", 1e-4),
    ("a.flac", "flac", 44_100, "stereo", 3e-3),
    ("a.aiff", "pcm_s16be", 11_025, "mono", 3e-3),
]


@pytest.mark.parametrize(("name", "codec", "rate", "layout", "tolerance"), LOSSLESS)
def test_any_rate_and_channel_count_give_the_same_sound(name, codec, rate, layout, tolerance, tmp_path):
    path = write_audio(tmp_path / name, sound(6, rate=rate), codec, rate, layout)
    np.testing.assert_allclose(read(path), sound(6), atol=tolerance)


COMPRESSED = {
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


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_whole_file_is_read_and_one_that_is_cut_short_is_refused(name, tmp_path):
    codec, settings = COMPRESSED[name]
    path = write_audio(tmp_path / name, sound(8), codec, **settings)
    assert np.corrcoef(read(path)[: 8 * RATE - 100], sound(8)[:-100])[0, 1] > 0.9
    whole = path.read_bytes()
    for share in (0.3, 0.8):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(InputError, match=f"{name} .*cut short"):
            read(path)


def test_files_that_only_seem_cut_short_are_read(tmp_path):
    piped = bytearray(write_audio(tmp_path / "a.wav", sound(3), "pcm_s16le").read_bytes())
    for at in (4, piped.index(b"data") + 4):
        piped[at : at + 4] = b"\xff" * 4
    assert len(read(bytes(piped))) == 3 * RATE

    # Without a header an MP3's duration is guessed from its first frames, which are small here.
    with av.open(str(tmp_path / "a.mp3"), "w", options={"write_xing": "0"}) as container:
        stream = container.add_stream("libmp3lame", rate=RATE, layout="mono")
        stream.codec_context.qscale = 2
        frame = av.AudioFrame.from_ndarray(np.pad(sound(9), (3 * RATE, 0))[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert len(read(tmp_path / "a.mp3")) == pytest.approx(12 * RATE, abs=3000)


def test_padding_and_tags_among_an_mp3s_frames_are_skipped_but_not_much_damage(tmp_path, caplog):
    whole = write_audio(tmp_path / "a.mp3", sound(4), "libmp3lame").read_bytes()
    assert len(read(whole + bytes(2000))) == pytest.approx(4 * RATE, abs=2000)
    assert len(read(whole + whole)) == pytest.approx(8 * RATE, abs=4000)
    assert "not audio, which is skipped" in caplog.text
    damaged = bytearray(write_audio(tmp_path / "a.m4a", sound(8), "aac").read_bytes())
    damaged[len(damaged) // 4 : len(damaged) // 2] = b"\x21" * (len(damaged) // 2 - len(damaged) // 4)
    with pytest.raises(InputError, match="is damaged"):
        read(bytes(damaged))


def test_an_ogg_that_ends_between_two_pages_gets_a_warning(tmp_path, caplog):
    whole = write_audio(tmp_path / "a.opus", sound(4), "libopus").read_bytes()
    read(whole)
    assert not caplog.text
    read(whole[: whole.rindex(b"OggS")])
    assert "lacks its mark of an end" in caplog.text


def write_video(path, seconds, samples=None):
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", rate=5, width=32, height=32)
        audio = None if samples is None else container.add_stream("flac", rate=RATE, layout="mono")
        for _ in range(5 * seconds):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(video.encode(None))
        if audio is not None:
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux([*audio.encode(frame), *audio.encode(None)])
    return path


def test_a_video_gives_its_sound_even_if_the_picture_lasts_longer(tmp_path):
    np.testing.assert_allclose(read(write_video(tmp_path / "a.mkv", 6, sound(2))), sound(2), atol=1e-4)
    with pytest.raises(InputError, match="holds no audio"):
        read(write_video(tmp_path / "b.mkv", 1))


def test_a_stream_may_change_its_rate(tmp_path):
    bare = {"options": {"write_xing": "0", "id3v2_version": "0"}}
    parts = [
        write_audio(tmp_path / f"{rate}.mp3", sound(2, rate=rate), "libmp3lame", rate, **bare)
        for rate in (32_000, 48_000)
    ]
    assert len(read(b"".join(part.read_bytes() for part in parts))) == pytest.approx(4 * RATE, abs=3000)


def test_a_path_a_file_a_pipe_and_samples_are_all_the_same(tmp_path):
    path = write_audio(tmp_path / "tâlk: 1.wav", sound(1))
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe, path.open("rb") as file:
        writer = threading.Thread(target=lambda: (os.write(writing, path.read_bytes()), os.close(writing)))
        writer.start()
        for audio in (path, str(path), file, pipe, path.read_bytes(), sound(1).astype(float), sound(1).tolist()):
            np.testing.assert_array_equal(read(audio), sound(1))
        writer.join()


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (b"", "not audio"),
        (b"Minutes of the meeting\n" * 200, "not audio|holds no audio"),
        (np.random.default_rng(0).bytes(3000), "not audio"),
        ("no such file.wav", "Cannot read no such file.wav: No such file"),
        (".", "Is a directory"),
        (io.StringIO("RIFF"), 'mode "rb"'),
        (np.zeros((2, 100), np.float32), r"shape \(2, 100\)\. Average"),
        (np.zeros(100, np.int16), "int16 .* divide 16-bit samples by 32768"),
        (np.float32([0, 9000]), "far outside -1 to 1"),
        (np.float32([0, np.nan]), "NaN"),
        (None, "NoneType"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else type(value).__name__,
)
def test_what_is_not_audio_is_refused_with_its_cause(audio, cause):
    with pytest.raises(InputError, match=cause):
        read(audio)


def test_a_playlist_reads_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "private.wav", sound(1))
    playlist = tmp_path / "list.wav"
    playlist.write_text("ffconcat version 1.0\nfile private.wav\n")
    with av.open(io.BytesIO(playlist.read_bytes())) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    for audio in (playlist, playlist.read_bytes()):
        with pytest.raises(InputError, match="not audio"):
            read(audio)


def test_a_recording_over_the_limit_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_module, "LONGEST_HOURS", 2 / 3600)
    assert len(read(sound(2))) == 2 * RATE
    for audio in (speech.write_audio(tmp_path / "a.flac", sound(30), "flac"), sound(2.1)):
        with pytest.raises(InputError, match="over the limit"):
            next(read_samples(audio))
