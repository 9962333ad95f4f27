"""Transcription against transformers, on tiny random checkpoints."""

import asyncio
import dataclasses
import io
import math
import os
import sys
import threading
import time
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import speech
from support.drafting import batch_of
from support.service import eventually
from support.speech import ONE_ATTEMPT, RATE, Unseekable, sound
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from specdec import runtime
from specdec.runtime.drafting.contract import Draft
from specdec.runtime.speech.timestamps import cut_window

LONG = sound(7, seed=1)
CLIPS = [sound(1.3), sound(2, seed=2), LONG]


@pytest.fixture
def model(whisper):
    return whisper.model("small")


@pytest.fixture
def decoder(whisper):
    return whisper.decoder()


SETTINGS = [
    {},
    {"language": "de", "task": "translate"},
    {"condition_on_prev_tokens": True},
    {"num_beams": 3},
    {"num_beams": 3, "condition_on_prev_tokens": True, "length_penalty": 0.5},
    {"num_beams": 3, "repetition_penalty": 1.4},
    {"max_new_tokens": 5},
    {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_segments_are_transformers_own(options, decoder, model):
    for samples in CLIPS:
        ours = decoder.transcribe(samples, **options, **ONE_ATTEMPT).segments
        theirs = speech.segments(model, samples, **options)
        assert [each.token_ids for each in ours] == [each["tokens"].tolist() for each in theirs]
        duration = len(samples) / RATE  # transformers' times may lie after it
        assert [each.start for each in ours] == pytest.approx([min(float(each["start"]), duration) for each in theirs])
        assert all(each.start <= each.end <= duration for each in ours)
        if samples is LONG and "max_new_tokens" not in options:
            ends = [min(float(each["end"]), duration) for each in theirs[:-1]]
            assert [each.end for each in ours[:-1]] == pytest.approx(ends)


def test_every_back_end_gives_transformers_ids(open_decoder, whisper, model):
    decoder = open_decoder(whisper.bundle(design="attached"))
    for options in ({"draft_length": 3, "condition_on_prev_tokens": True}, {"num_beams": 3}):
        theirs = {name: value for name, value in options.items() if name != "draft_length"}
        assert decoder.transcribe(LONG, **options, **ONE_ATTEMPT).token_ids == speech.ids(model, LONG, **theirs)
    on_the_cpu = whisper.decoder().transcribe(LONG, temperature=0.7)
    sampled = decoder.transcribe(LONG, temperature=0.7)
    assert sampled.token_ids == on_the_cpu.token_ids
    for ours, expected in zip(sampled.segments, on_the_cpu.segments, strict=True):
        assert (ours.avg_logprob, ours.no_speech_prob) == pytest.approx(
            (expected.avg_logprob, expected.no_speech_prob), rel=1e-2
        )


@pytest.mark.parametrize(("kind", "size", "bins"), [("en", 51_864, 80), ("99", 51_865, 80), ("v3", 51_866, 128)])
def test_each_vocabulary_and_bin_count(kind, size, bins, whisper):
    with runtime.Decoder(whisper.bundle(kind=kind), "cpu") as decoder:
        manifest = decoder.manifest
        assert (manifest.model.vocab_size, manifest.speech.bins) == (size, bins)
        assert (manifest.speech.no_speech, manifest.speech.no_timestamps) == (size - 1503, size - 1502)
        for timestamps in (True, False):
            expected = speech.ids(whisper.model(kind), CLIPS[0], return_timestamps=timestamps, max_new_tokens=12)
            found = decoder.transcribe(CLIPS[0], timestamps=timestamps, max_new_tokens=12, **ONE_ATTEMPT)
            assert found.token_ids == expected
        if kind == "en":
            assert found.language == decoder.transcribe([0.0], language="English").language == "en"
            for options in ({"language": "de"}, {"task": "translate"}):
                with pytest.raises(runtime.InputError, match=r"one of: en\.|cannot translate"):
                    decoder.transcribe(CLIPS[0], **options)


def test_the_language_and_the_confidence_are_the_models_own(decoder, model):
    samples = CLIPS[1]
    transcript = decoder.transcribe(samples, **ONE_ATTEMPT)
    features = speech.features(model, samples)
    config = model.generation_config
    with torch.no_grad():
        logits = model(features, decoder_input_ids=torch.tensor([[config.decoder_start_token_id]])).logits[0, 0]
    token = config.lang_to_id[f"<|{transcript.language}|>"]
    assert token == int(model.detect_language(features))
    assert transcript.language_probability == pytest.approx(
        float((logits[token] - logits[list(config.lang_to_id.values())].logsumexp(0)).exp()), rel=1e-3
    )

    first = transcript.segments[0]
    result = speech.segments(model, samples, return_dict_in_generate=True, output_scores=True)[0]["result"]
    output = result["sequences"][-len(result["scores"]) :]
    text = speech.make_tokenizer("small").decode(output[output < config.eos_token_id]).strip().encode()
    assert first.avg_logprob == pytest.approx(
        float(model._retrieve_avg_logprobs(result["scores"], output, 0)), abs=1e-3
    )
    assert first.no_speech_prob == pytest.approx(float(logits.softmax(0)[config.no_timestamps_token_id - 1]), rel=1e-3)
    assert first.compression_ratio == len(text) / len(zlib.compress(text))


@pytest.mark.parametrize("follows", [False, True])
def test_a_prompt_is_earlier_text(follows, decoder, model):
    prompt_ids = speech.make_tokenizer("small").get_prompt_ids("Zoë's talk", return_tensors="pt")
    ours = decoder.transcribe(LONG, prompt="Zoë's talk", condition_on_prev_tokens=follows, **ONE_ATTEMPT).token_ids
    assert ours == speech.ids(model, LONG, prompt_ids=prompt_ids, condition_on_prev_tokens=follows)
    assert ours != speech.ids(model, LONG, condition_on_prev_tokens=follows)


def test_a_prompt_that_spells_a_special_token_stays_text(decoder, model):
    tokenizer = speech.make_tokenizer("small")
    spelt = [tokenizer.encode(character, add_special_tokens=False)[0] for character in " <|translate|><|0.00|>"]
    prompt_ids = torch.tensor([model.generation_config.prev_sot_token_id, *spelt])
    found = decoder.transcribe(CLIPS[0], prompt="<|translate|><|0.00|>", **ONE_ATTEMPT)
    assert found.token_ids == speech.ids(model, CLIPS[0], prompt_ids=prompt_ids)


def test_the_longest_prompt_and_the_longest_output_fill_the_positions_and_say_so(decoder, model):
    never_ending = [
        model.config.eos_token_id,
        *range(model.generation_config.no_timestamps_token_id, model.config.vocab_size),
    ]
    options = {"timestamps": False, "suppress_tokens": never_ending, "prompt": "many words " * 100}
    transcript = decoder.transcribe(CLIPS[0], **options, **ONE_ATTEMPT)
    prompt_length = speech.POSITIONS // 2 + 4
    assert len(transcript.token_ids) == speech.POSITIONS - prompt_length
    assert transcript.finish_reason == transcript.segments[-1].finish_reason == "length"


def test_the_limit_leaves_no_broken_character(decoder):
    first_byte = speech.make_tokenizer("small").encode("東", add_special_tokens=False)[0]
    others = [token for token in range(decoder.manifest.model.vocab_size) if token != first_byte]
    transcript = decoder.transcribe(CLIPS[0], timestamps=False, suppress_tokens=others, max_new_tokens=1, **ONE_ATTEMPT)
    assert (transcript.token_ids, transcript.text, transcript.finish_reason) == ([first_byte], "", "length")


def test_without_timestamps_a_long_recording_goes_window_by_window(decoder, model):
    config = model.generation_config
    banned = [*config.suppress_tokens, *range(config.no_timestamps_token_id, model.config.vocab_size)]
    options = {"language": "fr", "suppress_tokens": banned}
    transcript = decoder.transcribe(LONG, timestamps=False, **options, **ONE_ATTEMPT)
    windows = torch.nn.functional.pad(speech.features(model, LONG), (0, 100)).split(200, dim=-1)
    expected = [model.generate(window, return_timestamps=False, **options)[0].tolist() for window in windows]
    assert [each.token_ids for each in transcript.segments] == expected
    assert [(each.start, each.end) for each in transcript.segments] == [(0, 2), (2, 4), (4, 6), (6, 7)]


class Adversary:
    """Drafts the true output with some tokens changed, banned timestamps among them."""

    def __init__(self, vocab_size):
        self.outputs = {}
        self.vocab_size = vocab_size
        self.draw = np.random.default_rng(0)

    def draft(self, hypotheses, limits):
        drafts = []
        for hypothesis, limit in zip(hypotheses, limits, strict=True):
            known = self.outputs.setdefault(hypothesis.source.inputs.tobytes(), hypothesis).history
            true = known[len(hypothesis.history) :][: limit.length]
            tokens = [int(self.draw.integers(self.vocab_size)) if self.draw.random() < 0.15 else each for each in true]
            drafts.append(Draft(tokens, [0.9] * len(tokens)))
        return drafts


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("options", [{}, {"timestamps": False}, {"temperature": 0.8}], ids=str)
def test_no_draft_changes_an_id(precision, options, whisper, monkeypatch):
    decoder = whisper.decoder(precision)
    adversary = Adversary(decoder.manifest.model.vocab_size)
    monkeypatch.setattr(batch_of(decoder).planner, "copier", adversary)
    plain = decoder.transcribe(LONG, **ONE_ATTEMPT | options, draft_length=4)  # from which it learns the output
    drafted = decoder.transcribe(LONG, **ONE_ATTEMPT | options, draft_length=4)
    assert plain.stats.drafted == 0
    assert 20 < drafted.stats.accepted < drafted.stats.drafted
    assert drafted.token_ids == plain.token_ids
    assert drafted.segments[0].avg_logprob == pytest.approx(plain.segments[0].avg_logprob, abs=1e-4)


@pytest.mark.parametrize("design", ["attached", "heads", "autoregressive"])
def test_a_neural_drafter_drafts_and_changes_no_id(design, whisper):
    decoder = whisper.decoder("int8", design)
    for options in (ONE_ATTEMPT, {"condition_on_prev_tokens": True}):  # and the second falls back
        plain = decoder.transcribe(LONG, draft_length=0, **options)
        drafted = decoder.transcribe(LONG, draft_length=3, **options)
        assert drafted.token_ids == plain.token_ids
        assert drafted.stats.steps < 0.9 * plain.stats.steps


@pytest.mark.parametrize("beams", [1, 3])
def test_a_window_that_fails_is_tried_hotter_without_encoding_it_again(beams, decoder, monkeypatch):
    verifier = batch_of(decoder).verifier
    encode, encoded = verifier.encode, []
    monkeypatch.setattr(verifier, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    samples = CLIPS[0]
    options = {
        "timestamps": False,
        "language": "en",
        "num_beams": beams,
        "max_new_tokens": 24,
        "no_speech_threshold": None,
    }
    options["suppress_tokens"] = list(range(decoder.manifest.speech.no_timestamps, decoder.manifest.model.vocab_size))
    (cold,) = decoder.transcribe(samples, temperature=0, **options).segments
    lenient = {"logprob_threshold": cold.avg_logprob - 0.01, "compression_ratio_threshold": cold.compression_ratio}
    assert decoder.transcribe(samples, **options, **lenient).segments == [cold]

    (hot,) = decoder.transcribe(samples, temperature=5, **options).segments
    assert hot.token_ids != cold.token_ids and hot.avg_logprob < cold.avg_logprob
    assert hot.compression_ratio < cold.compression_ratio
    for temperatures, strict, best in (
        ([0, 5], {"logprob_threshold": None, "compression_ratio_threshold": hot.compression_ratio}, hot),  # it passes
        ([0, 5], {"logprob_threshold": 0}, cold),  # both fail, so the likelier one is kept
        ([0, 5], {"compression_ratio_threshold": 0.01}, cold),
        ([0, 5], {"logprob_threshold": 0, "compression_ratio_threshold": hot.compression_ratio}, hot),  # no repeats
    ):
        encoded.clear()
        transcript = decoder.transcribe(samples, temperature=temperatures, **options, **lenient | strict)
        assert transcript.segments == [best] and transcript.stats.steps > 10
        assert len(encoded) == 1


def test_a_window_whose_every_fallback_fails_is_dropped_if_it_seems_to_hold_no_speech(decoder):
    failing = {"temperature": [0, 1], "compression_ratio_threshold": 0.01, "logprob_threshold": -100}
    assert decoder.transcribe(CLIPS[0], **failing, no_speech_threshold=1).segments
    dropped = decoder.transcribe(CLIPS[0], **failing, no_speech_threshold=0)
    assert (dropped.segments, dropped.skipped) == ([], [runtime.Skipped(0, 1.3, "no_speech")])


def test_without_a_logprob_threshold_the_no_speech_probability_decides_alone(decoder):
    probability = decoder.transcribe(CLIPS[0], **ONE_ATTEMPT).segments[0].no_speech_prob
    for factor, is_kept in ((0.99, False), (1.01, True)):
        found = decoder.transcribe(CLIPS[0], logprob_threshold=None, no_speech_threshold=factor * probability)
        assert any(each.seek == 0 for each in found.segments) == is_kept


def test_beams_give_the_same_ids_the_score_that_greedy_search_gives_them(decoder):
    compared = 0
    for seed in range(8):
        greedy, beams = (
            decoder.transcribe(sound(2, seed), max_new_tokens=2, num_beams=count, **ONE_ATTEMPT).segments[0]
            for count in (1, 3)
        )
        if greedy.token_ids == beams.token_ids:
            compared += 1
            assert beams.avg_logprob == pytest.approx(greedy.avg_logprob, abs=1e-4)
    assert compared


def test_earlier_text_is_dropped_after_a_hot_window(decoder):
    def ids(temperature, follows):
        return decoder.transcribe(LONG, temperature=temperature, condition_on_prev_tokens=follows).token_ids

    assert ids(0.6, follows=True) == ids(0.6, follows=False)
    assert ids(0.4, follows=True) != ids(0.4, follows=False)


def test_a_window_is_skipped_only_if_it_is_unlikely_and_seems_to_hold_no_speech(decoder, model):
    first = decoder.transcribe(LONG, language="de", **ONE_ATTEMPT).segments[0]
    for logprob, no_speech, skipped in ((0.01, 0.99, True), (-0.01, 0.99, False), (0.01, 1.01, False)):
        limits = {
            "language": "de",  # transformers would take it from the window that it skips
            "logprob_threshold": first.avg_logprob + logprob,
            "no_speech_threshold": first.no_speech_prob * no_speech,
        }
        transcript = decoder.transcribe(LONG, temperature=0, **limits)
        assert (first not in transcript.segments) == skipped
        assert transcript.token_ids == speech.ids(model, LONG, temperature=0.0, **limits)


def test_a_window_that_is_skipped_does_not_decide_the_language(decoder):
    opening, rest = sound(2, seed=7), sound(2)
    first, later = (decoder.transcribe(each, **ONE_ATTEMPT) for each in (opening, rest))
    between = math.sqrt(first.segments[0].no_speech_prob * later.segments[0].no_speech_prob)
    found = decoder.transcribe(
        np.concatenate([opening, rest]), temperature=0, logprob_threshold=0, no_speech_threshold=between
    )
    assert found.segments[0].seek == 200
    assert found.language == later.language != first.language


def test_no_samples_one_sample_silence_and_exactly_one_window(decoder, model):
    for count in (0, 1, 2 * RATE, 9 * RATE):
        transcript = decoder.transcribe(np.zeros(count, np.float32))
        assert (transcript.text, transcript.segments, transcript.duration) == ("", [], count / RATE)
    for samples in (np.float32([0.5]), np.zeros(2 * RATE, np.float32), sound(2), sound(2.01)):
        assert decoder.transcribe(samples, **ONE_ATTEMPT).token_ids == speech.ids(model, samples)


@given(st.lists(st.sampled_from([1, 2, 100, 101, 130, 150]), max_size=9))
def test_a_window_is_cut_as_transformers_cuts_it_and_always_advances(tokens):
    pieces, resume_at = cut_window(tokens, range(100, 200))
    theirs, offset = WhisperGenerationMixin._retrieve_segment(
        torch.tensor(tokens, dtype=torch.long),
        [None],
        torch.zeros(1),
        100,
        torch.tensor([999]),
        0.02,
        0.01,
        2,
        0,
        0,
        False,
        torch.zeros(1, 1),
    )
    if offset == 0:  # where transformers would decode the same window for ever
        assert resume_at is None
    else:
        assert (resume_at or 999) == offset
        assert [piece.tokens for piece in pieces] == [each["tokens"].tolist() for each in theirs if len(each["tokens"])]


def test_segments_come_as_their_windows_finish(decoder):
    whole = decoder.transcribe(LONG, **ONE_ATTEMPT)
    steps = []
    decoder.watch_steps(steps.append)
    try:
        with decoder.transcribe_iter(LONG, **ONE_ATTEMPT) as segments:
            assert (segments.duration, segments.language) == (7, None)
            first = next(segments)
            steps_for_the_first = len(steps)
            assert (segments.language, segments.transcript) == (whole.language, None)
            assert [dataclasses.replace(each, avg_logprob=0) for each in (first, *segments)] == [
                dataclasses.replace(each, avg_logprob=0) for each in whole.segments
            ]
    finally:
        decoder.watch_steps(None)
    assert steps_for_the_first < len(steps) / 2
    assert segments.transcript.text == whole.text == "".join(each.text for each in whole.segments)


def test_a_stream_that_is_closed_gives_no_more_and_holds_nothing(decoder):
    with decoder.transcribe_iter(LONG, **ONE_ATTEMPT) as segments:
        next(segments)
    assert (list(segments), segments.transcript, decoder.status[:2]) == ([], None, (0, 0))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_recordings_share_a_batch_and_get_what_they_get_alone(precision, whisper):
    decoder = whisper.decoder(precision, "attached")
    calls = [(sound(9, seed), {"num_beams": 1 + seed % 2, "condition_on_prev_tokens": seed > 1}) for seed in range(4)]
    alone = [decoder.transcribe(samples, **options).token_ids for samples, options in calls]

    async def together():
        return await asyncio.gather(*(decoder.atranscribe(samples, **options) for samples, options in calls))

    batches = []
    decoder.watch_steps(batches.append)
    try:
        assert [each.token_ids for each in asyncio.run(together())] == alone
    finally:
        decoder.watch_steps(None)
    assert max(batches) > 2


def test_transcribe_batch_decodes_together_and_gives_what_each_gets_alone(whisper):
    decoder = whisper.decoder("int8")
    recordings = [LONG, np.zeros(RATE, np.float32), *(sound(1 + seed, seed) for seed in range(7))]
    alone = [decoder.transcribe(samples, **ONE_ATTEMPT).segments for samples in recordings]
    batches = []
    decoder.watch_steps(batches.append)
    try:
        assert [each.segments for each in decoder.transcribe_batch(iter(recordings), **ONE_ATTEMPT)] == alone
    finally:
        decoder.watch_steps(None)
    assert max(batches) == decoder.max_batch_size and decoder.status[:2] == (0, 0)


def test_short_recordings_keep_the_batch_full_beside_a_long_one(whisper):
    with runtime.Decoder(whisper.bundle("int8"), "cpu", max_batch_size=2) as decoder:
        batches = []
        decoder.watch_steps(batches.append)
        decoder.transcribe(CLIPS[0], **ONE_ATTEMPT, draft_length=0)
        steps_for_a_clip = len(batches)
        decoder.transcribe_batch([sound(30, seed=1), *[CLIPS[0]] * 4], **ONE_ATTEMPT, draft_length=0)
    assert batches.count(2) >= 3 * steps_for_a_clip


def test_a_window_that_another_thread_finishes_at_any_moment_is_not_lost(decoder, monkeypatch):
    """The other thread is played by finishing the window just after the task has seen it unfinished."""
    expected = decoder.transcribe(CLIPS[0], **ONE_ATTEMPT).segments
    task = decoder._tasks.transcriber(ONE_ATTEMPT)(CLIPS[0]).read()
    while requests := task.next_requests():
        batch_of(decoder).run(requests)
        with monkeypatch.context() as patch:
            patch.setattr(type(requests[0]), "is_done", lambda request: False)
            assert task.next_requests() == [] and task.has_more
    assert task.result().segments == expected


def test_a_transcription_that_was_closed_early_has_no_result(decoder):
    task = decoder._tasks.transcriber(ONE_ATTEMPT)(LONG).read()
    batch_of(decoder).run(task.next_requests())
    segments, transcript = task.new_pieces()
    assert segments and transcript is None
    task.close()
    with pytest.raises(runtime.SpecDecError, match="closed before its end"):
        task.new_pieces()


def test_a_list_of_recordings_that_fails_midway_loses_no_later_one(decoder):
    def fetch(clip):
        if clip is None:
            raise runtime.InputError("This row is broken.")
        return clip

    outcomes = decoder.transcribe_batch(map(fetch, [CLIPS[0], None, CLIPS[1]]), return_exceptions=True)
    assert list(map(type, outcomes)) == [runtime.Transcript, runtime.InputError, runtime.Transcript]


def test_a_bad_recording_in_a_batch_is_named_or_fails_alone(decoder):
    recordings = [CLIPS[0], b"not audio", CLIPS[1]]
    with pytest.raises(runtime.InputError, match="Recording 1: The file is not audio"):
        decoder.transcribe_batch(recordings)
    first, error, last = decoder.transcribe_batch(recordings, return_exceptions=True)
    assert isinstance(error, runtime.InputError)
    assert [first.text, last.text] == [decoder.transcribe(clip).text for clip in CLIPS[:2]]
    late = decoder.transcribe_batch(CLIPS, return_exceptions=True, timeout=1e-9)
    assert [type(each) for each in late] == [runtime.RequestTimeoutError] * len(CLIPS)
    assert decoder.transcribe_batch([]) == [] and decoder.status[:2] == (0, 0)


@pytest.mark.parametrize("one", ["talk.mp3", b"RIFF", LONG, np.zeros((20, 2)), [0.0, 0.5], None], ids=type)
def test_one_recording_is_not_taken_for_a_batch(one, decoder):
    with pytest.raises(runtime.InputError, match="For one recording, use transcribe"):
        decoder.transcribe_batch(one)


def test_a_timeout_is_for_the_whole_recording(decoder):
    with pytest.raises(runtime.RequestTimeoutError):
        decoder.transcribe(LONG, timeout=1e-9)
    assert decoder.status[:2] == (0, 0)


def test_reading_stops_at_the_timeout_and_when_a_coroutine_is_cancelled(decoder):
    class Endless(io.RawIOBase):
        reads = 0

        def read(self, size):
            self.reads += 1
            time.sleep(0.001)
            return b"x"

    with pytest.raises(runtime.RequestTimeoutError):
        decoder.transcribe(Endless(), timeout=0.05)

    async def beside_endless_ones():
        files = [Endless() for _ in range(40)]  # more than asyncio has threads
        endless = [asyncio.ensure_future(decoder.atranscribe(file)) for file in files[:5]]
        endless += [asyncio.ensure_future(decoder.atranscribe_iter(file).astart()) for file in files[5:]]
        await asyncio.sleep(0)
        assert await asyncio.to_thread(str, 1) == "1"
        assert (await decoder.atranscribe(CLIPS[0], **ONE_ATTEMPT)).segments
        for each in endless:
            each.cancel()
        await asyncio.gather(*endless, return_exceptions=True)
        return files

    files = asyncio.run(beside_endless_ones())

    def has_stopped():
        before = [file.reads for file in files]
        time.sleep(0.1)
        return [file.reads for file in files] == before

    eventually(has_stopped)
    assert all(file.reads for file in files) and decoder.status[:2] == (0, 0)


def test_files_that_block_hold_up_no_other_recording(decoder):
    released = threading.Event()
    stalled = SimpleNamespace(read=lambda size: released.wait() and b"")

    async def beside_stalled_ones():
        waiting = [asyncio.ensure_future(decoder.atranscribe(stalled)) for _ in range(4)]
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(decoder.atranscribe(CLIPS[0], **ONE_ATTEMPT), 60)
        finally:
            released.set()
            await asyncio.gather(*waiting, return_exceptions=True)

    assert asyncio.run(beside_stalled_ones()).segments


@pytest.mark.skipif(sys.platform != "linux", reason="it opens a named pipe as only Linux can")
def test_the_timeout_ends_the_wait_for_a_pipe_that_gives_nothing(decoder, tmp_path):
    os.mkfifo(tmp_path / "named")
    with pytest.raises(runtime.RequestTimeoutError):
        decoder.transcribe(tmp_path / "named", timeout=0.05)
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe, os.fdopen(writing, "wb"), pytest.raises(runtime.RequestTimeoutError):
        decoder.transcribe(pipe, timeout=0.05)


def test_a_full_temporary_folder_is_named(decoder, full_temporary_folder):
    for audio in (sound(70), io.BufferedReader(Unseekable(bytes(3 << 20)))):
        with pytest.raises(runtime.SpecDecError, match=r"temporary folder: No space left.* TMPDIR"):
            decoder.transcribe(audio)


@pytest.mark.parametrize(
    ("spelling", "code"),
    [
        *((spelling, "de") for spelling in ("de", "DE", "German", "<|de|>", "de-AT", "de_CH", "deu", "de_DE.UTF-8")),
        *{"jv": "jw", "jw": "jw", "nb": "no", "nb-NO": "no", "nn-NO": "nn", "fil-PH": "tl", "iw": "he"}.items(),
        *{"zh-Hant-TW": "zh", "cmn": "zh", "sr-Latn": "sr", "tl-PH": "tl", "bs": "bs", "hr-HR": "hr"}.items(),
    ],
)
def test_a_language_may_be_spelt_in_any_usual_way(spelling, code, decoder):
    assert decoder.transcribe([0.0], language=spelling).language == code


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_token_timestamps": True}, "Use word_timestamps"),
        ({"multilingual": True, "language": "de"}, "Leave one out"),
        ({"vad_parameters": {}}, "voice detection has no settings"),
        ({"beam_size": 5}, "Use num_beams"),
        ({"initial_prompt": "a"}, "Use prompt"),
        ({"langauge": "en"}, "Did you mean language"),
        ({"split": "sentences"}, "no option split"),
        ({"language": "Klingon"}, "does not know the language 'Klingon'.* de, el, en"),
        ({"task": "summarize"}, "transcribe or translate"),
        ({"temperature": []}, "Bad option temperature"),
        ({"temperature": math.nan}, "Bad option temperature"),
        ({"prompt": "a" * 20_000}, "Bad option prompt"),
        ({"num_beams": 7}, "needs a slot for each"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_option_is_refused_by_name_before_the_audio_is_read(options, message, decoder):
    with pytest.raises(runtime.InputError, match=message):
        decoder.transcribe("no such file.wav", **options)


def test_a_decoders_defaults_hold_unless_a_call_overrides_them(whisper, model):
    with runtime.Decoder(
        whisper.bundle(), "cpu", defaults={"language": "german", "num_beams": 2, **ONE_ATTEMPT}
    ) as decoder:
        assert decoder.defaults["language"] == "de"
        assert decoder.transcribe(LONG).token_ids == speech.ids(model, LONG, language="de", num_beams=2)
        assert decoder.transcribe(LONG, language=None, num_beams=1).token_ids == speech.ids(model, LONG)


def test_each_kind_of_model_names_the_call_that_it_takes(decoder, zoo):
    for call in (decoder.generate, decoder.tokenize, decoder.stream, lambda text: decoder.score(text, text)):
        with pytest.raises(runtime.InputError, match=r"reads audio.*Use transcribe"):
            call("Hello")
    with pytest.raises(runtime.InputError, match="reads text"):
        zoo.decoder("bart").transcribe(LONG)
