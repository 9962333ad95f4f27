"""A recording's windows, and several recordings, in one batch."""

import asyncio
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from support import speech
from support.drafting import batch_of
from support.exporting import export_unchecked
from support.speech import RATE

from specdec import runtime
from specdec.runtime.speech.audio import read_samples

ENGLISH, GERMAN = (np.concatenate(list(read_samples(speech.SPOKEN[code]))) for code in ("en", "de"))
DETECTING = {"vad_filter": True, "temperature": 0, "no_speech_threshold": None}


def phrases(count):
    """Make a recording of phrases that each fit the tiny models' window, with short pauses between them."""
    pause = np.zeros(RATE // 2, np.float32)
    return np.concatenate([part for start in range(count) for part in (ENGLISH[1500 * start :][:18_000], pause)])


@contextmanager
def watching(decoder):
    """Yield the list of each step's batch size."""
    sizes = []
    decoder.watch_steps(sizes.append)
    try:
        yield sizes
    finally:
        decoder.watch_steps(None)


SETTINGS = [{}, {"temperature": [0, 0.6]}, {"num_beams": 2}, {"word_timestamps": True}, {"multilingual": True}]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_windows_are_decoded_together_and_the_transcript_is_the_same_at_any_batch_size(options, whisper):
    beams = options.get("num_beams", 1)
    found = []
    for size in (beams, 4, 6):
        with runtime.Decoder(whisper.bundle("int8"), "cpu", max_batch_size=size) as decoder, watching(decoder) as sizes:
            transcript = decoder.transcribe(phrases(9), **DETECTING | options)
        assert max(sizes) == size
        found.append((transcript.segments, transcript.language, transcript.skipped))
    assert found[0] == found[1] == found[2]
    seeks = [segment.seek for segment in transcript.segments]
    assert seeks == sorted(seeks) and len(set(seeks)) > 6


def test_windows_that_get_the_earlier_text_are_decoded_one_at_a_time(whisper):
    decoder = whisper.decoder("int8")
    with watching(decoder) as sizes:
        following = decoder.transcribe(phrases(5), condition_on_prev_tokens=True, **DETECTING)
    assert max(sizes) == 1
    assert following.token_ids != decoder.transcribe(phrases(5), **DETECTING).token_ids


def test_a_stream_gives_segments_in_order_long_before_the_end_and_few_windows_wait(whisper):
    decoder = whisper.decoder("int8")
    samples = np.tile(phrases(10), 4)
    whole = decoder.transcribe(samples, **DETECTING)
    in_flight = []
    with watching(decoder) as sizes, decoder.transcribe_iter(samples, **DETECTING) as stream:
        segments = [next(stream)]
        steps_for_the_first = len(sizes)
        for segment in stream:
            segments.append(segment)
            in_flight.append(len(stream._task.requests))
    assert segments == whole.segments
    assert steps_for_the_first < len(sizes) / 4 and 1 < max(in_flight) <= decoder.max_batch_size


def test_a_short_recording_finishes_before_a_long_one_that_came_first(whisper):
    decoder = whisper.decoder("int8")
    recordings = [np.tile(phrases(10), 4), phrases(1), phrases(2)]
    updates = list(decoder.transcribe_batch_iter(recordings, **DETECTING))
    assert [each.index for each in updates if each.outcome is not None][-1] == 0
    for index, samples in enumerate(recordings):
        own = [each for each in updates if each.index == index]
        segments = [segment for each in own for segment in each.segments]
        assert segments == own[-1].outcome.segments == decoder.transcribe(samples, **DETECTING).segments
        assert {each.duration for each in own} == {len(samples) / RATE}


def test_a_short_call_does_not_wait_for_a_long_one_that_fills_the_batch(whisper):
    decoder = whisper.decoder("int8")

    async def steps_until_each_ends(sizes):
        async with decoder.atranscribe_iter(np.tile(phrases(10), 20), **DETECTING) as long:
            await anext(long)
            rest = asyncio.ensure_future(long.finish())
            await decoder.atranscribe(phrases(1), **DETECTING)
            for_the_short = len(sizes)
            await rest
        return for_the_short, len(sizes)

    with watching(decoder) as sizes:
        short, long = asyncio.run(steps_until_each_ends(sizes))
    assert max(sizes) == decoder.max_batch_size and short < long / 2


def test_a_recording_is_decoded_while_a_slow_one_after_it_is_still_being_read(whisper):
    finished = []

    def read(size):
        time.sleep(0.01)
        return b"" if finished else b"x"

    recordings = [phrases(1), SimpleNamespace(read=read)]
    for update in whisper.decoder("int8").transcribe_batch_iter(recordings, **DETECTING):
        finished += [] if update.outcome is None else [type(update.outcome)]
    assert finished == [runtime.Transcript, runtime.InputError]


def test_with_a_timeout_no_recording_spends_its_time_on_another(whisper):
    updates = whisper.decoder("int8").transcribe_batch_iter([phrases(5), phrases(1)] * 2, timeout=600, **DETECTING)
    indices = [update.index for update in updates]
    assert indices == sorted(indices) and set(indices) == {0, 1, 2, 3}


def test_a_streams_first_window_does_not_wait_for_the_others(whisper):
    decoder = whisper.decoder("int8")
    with watching(decoder) as sizes, decoder.transcribe_iter(phrases(9), language="en", **DETECTING) as stream:
        next(stream)
        assert set(sizes) == {1}
        assert list(stream) and max(sizes) > 1


def test_a_later_language_overrides_a_default_of_multilingual(whisper, tmp_path):
    bundle = export_unchecked(whisper.folder(), tmp_path / "bundle", defaults={"multilingual": True}, engines="none")
    with runtime.Decoder(bundle, "cpu", defaults={"language": "de"}) as decoder:
        assert {each.language for each in decoder.transcribe(phrases(3), **DETECTING).segments} == {"de"}
        detected = decoder.transcribe(phrases(3), multilingual=True, **DETECTING)
        assert "de" not in {each.language for each in detected.segments}


def test_closing_the_updates_early_frees_the_batch(whisper):
    decoder = whisper.decoder("int8")
    updates = decoder.transcribe_batch_iter([phrases(9)] * 3, **DETECTING)
    next(update for update in updates if update.segments)
    updates.close()
    assert decoder.status[:2] == (0, 0)


def test_a_gpu_encodes_several_windows_in_one_pass_and_gives_the_cpus_ids(whisper, monkeypatch):
    options = DETECTING | {"language": "en"}
    expected = whisper.decoder().transcribe(phrases(8), **options)
    with runtime.Decoder(whisper.bundle(), "cpu", backend="emulated") as decoder:
        slots = batch_of(decoder).verifier.slots
        monkeypatch.setattr(slots, "bind_encoder", spy := Mock(wraps=slots.bind_encoder))
        assert decoder.transcribe(phrases(8), **options).token_ids == expected.token_ids
    assert max(len(call.args[1]) for call in spy.call_args_list) >= decoder.manifest.limits.encoder_windows == 4


@pytest.mark.hub
def test_each_window_can_have_its_own_language(whisper_tiny):
    samples = np.concatenate([ENGLISH, ENGLISH, np.zeros(4 * RATE, np.float32), GERMAN])
    with runtime.Decoder(whisper_tiny, "cpu") as decoder:
        assert {each.language for each in decoder.transcribe(samples).segments} == {"en"}
        mixed = decoder.transcribe(samples, multilingual=True)
        alone = decoder.transcribe(GERMAN, language="de")
    assert (mixed.language, mixed.segments[0].language, mixed.segments[-1].language) == ("en", "en", "de")
    german = "".join(each.text for each in mixed.segments if each.language == "de")
    assert len(set(german.split()) & set(alone.text.split())) > len(alone.text.split()) / 2


@pytest.mark.hub
def test_a_long_talk_loses_no_sentence_and_its_windows_start_once_the_language_is_known(whisper_tiny):
    samples = np.tile(np.concatenate([ENGLISH, np.zeros(RATE // 2, np.float32)]), 8)
    with runtime.Decoder(whisper_tiny, "cpu") as decoder, watching(decoder) as sizes:
        transcript = decoder.transcribe(np.concatenate([samples, GERMAN]))
    assert sizes[0] == 1 and sizes[2] > 1
    assert {each.language for each in transcript.segments} == {"en"}
