"""Reading audio, and its features. test_containers.py has the formats and their damage."""

import io
import os
import threading
import wave
from types import SimpleNamespace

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
    spectrogram = Spectrogram(bins, window)
    for piece in pieces:
        spectrogram.add(piece)
    spectrogram.finish()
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


def test_a_channel_with_inverted_polarity_does_not_cancel_the_others():
    def read_channels(*channels):
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((len(channels), 2, RATE, 0, "NONE", ""))
            writer.writeframes((np.array(channels).T * 32767).astype("<i2").tobytes())
        return read(file.getvalue())

    voice, other = sound(9), sound(9, seed=1)
    swelling = np.linspace(0.8, 1.2, len(voice))  # so the louder channel changes
    np.testing.assert_allclose(read_channels(voice, -swelling * voice), voice * (1 + swelling) / 2, atol=1e-4)
    np.testing.assert_allclose(read_channels(0 * voice, voice, -voice, voice), 0.75 * voice, atol=1e-4)
    np.testing.assert_allclose(read_channels(voice, other), (voice + other) / 2, atol=1e-4)


@pytest.mark.parametrize("rate", [1, 1999, 2_000_000])
def test_a_sample_rate_that_no_speech_has_is_refused(rate, tmp_path):
    content = bytearray(write_audio(tmp_path / "a.wav", sound(0.25), "pcm_s16le").read_bytes())
    content[24:28] = rate.to_bytes(4, "little")
    with pytest.raises(InputError, match=f"sample rate is {rate:,} Hz"):
        read(bytes(content))


@pytest.mark.parametrize(("failure", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, InputError)])
def test_an_error_or_ctrl_c_in_a_files_own_code_is_never_taken_for_its_end(failure, raised, tmp_path):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() > 100_000:
                raise failure
            return super().read(min(size, 4096))

    content = write_audio(tmp_path / "a.mp3", sound(60), "libmp3lame", options={"write_xing": "0"}).read_bytes()
    with pytest.raises(raised):
        read(Failing(content))


def test_a_file_that_has_nothing_yet_is_waited_for(tmp_path):
    content = write_audio(tmp_path / "a.wav", sound(1)).read_bytes()
    blocks = iter([content[:1000], None, content[1000:], b""])
    np.testing.assert_array_equal(read(SimpleNamespace(read=lambda size: next(blocks))), sound(1))


def test_a_pipe_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(audio_module, "_LARGEST_COPY_GB", 0.001)
    with pytest.raises(InputError, match=r"over the limit .* for a pipe"):
        read(io.BufferedReader(speech.Unseekable(bytes(2 << 20))))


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
            next(filter(len, read_samples(audio)))
