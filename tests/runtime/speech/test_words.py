"""Word times: the alignment against transformers' attention and faster-whisper, and how tokens become words."""

import copy
import dataclasses
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import speech
from support.drafting import batch_of
from support.speech import ONE_ATTEMPT, RATE, sound
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from specdec import runtime
from specdec.export import export
from specdec.export.checkpoints.checkpoint import read_checkpoint
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.parity import alignment_errors
from specdec.runtime.speech.alignment import TimedToken, median_of_seven, warp
from specdec.runtime.speech.audio import read_samples
from specdec.runtime.speech.words import TimedWord, shorten_at_pauses, timed_words

LONG = sound(7, seed=1)
TIMED = ONE_ATTEMPT | {"word_timestamps": True}


def first_window(decoder, samples, **options):
    """Decode a recording's first window, and return its search."""
    (request,) = decoder._tasks.transcriber(TIMED | {"language": "de"} | options)(samples).read().next_requests()
    batch_of(decoder).run([request])
    return request.search


def expected_times(model, samples, text, heads):
    """Time each token by OpenAI's method, from transformers' cross-attention."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    config = model.generation_config
    prompt = [config.decoder_start_token_id, config.lang_to_id["<|de|>"], config.task_to_id["transcribe"]]
    ids = torch.tensor([[*prompt, config.no_timestamps_token_id, *text, config.eos_token_id]])
    with torch.no_grad():
        output = model(speech.features(model, samples), decoder_input_ids=ids, output_attentions=True)
    weights = torch.stack([output.cross_attentions[layer][0, head] for layer, head in heads])
    weights = weights[..., : len(samples) // 320]
    weights = weights / weights.sum(dim=-1, keepdim=True)
    weights = (weights - weights.mean(dim=-2, keepdim=True)) / weights.std(dim=-2, keepdim=True, unbiased=False)
    rows, columns = _dynamic_time_warping(-_median_filter(weights, 7).mean(dim=0)[len(prompt) : -1].double().numpy())
    edges = 2 * columns[np.diff(rows, prepend=-1) > 0]
    probabilities = output.logits[0, len(prompt) :, : config.eos_token_id].softmax(dim=-1)
    return list(pairwise(edges)), [float(probabilities[index, token]) for index, token in enumerate(text)]


def check_against_transformers(decoder, model, heads, samples, **options):
    search = first_window(decoder, samples, **options)
    text = [search.tokens[index] for index in search.times]
    spans, probabilities = expected_times(model, samples, text, heads)
    assert len(text) > 5 and len(set(spans)) > 3
    assert [(each.start, each.end) for each in search.times.values()] == spans
    assert [each.probability for each in search.times.values()] == pytest.approx(probabilities, rel=2e-2, abs=1e-6)


UPPER_LAYER = [(1, 0), (1, 1), (1, 2)]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"draft_length": 3}, {"prompt": "Hello"}], ids=str)
def test_every_back_end_aligns_as_transformers_attention_does(options, open_decoder, whisper):
    decoder = open_decoder(whisper.bundle(design="attached"))
    check_against_transformers(decoder, whisper.model("small"), UPPER_LAYER, sound(1.7, seed=2), **options)


def test_a_checkpoints_own_alignment_heads_are_used_in_any_order(tmp_path):
    model = speech.make_model()
    heads = model.generation_config.alignment_heads = [[1, 2], [0, 1], [1, 0]]
    export(speech.save(model, "small", tmp_path / "model"), tmp_path / "bundle", engines="none")
    for backend in ("auto", "onnxruntime-cpu"):
        with runtime.Decoder(tmp_path / "bundle", "cpu", backend=backend) as decoder:
            check_against_transformers(decoder, model, heads, sound(2, seed=2))


@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16"])
def test_each_precision_times_words_by_nearly_the_models_own_attention(precision, open_decoder, whisper):
    """A random model's best path turns on the least rounding, so this compares the attention scores."""
    decoder = open_decoder(whisper.bundle(precision))
    searches = [first_window(decoder, sound(2, seed)) for seed in (2, 3)]
    assert len({each.start for each in searches[0].times.values()}) > 3
    model = read_checkpoint(str(whisper.folder()), LoadOptions()).model
    errors = alignment_errors(model, batch_of(decoder).verifier, [search.hypotheses[0] for search in searches])
    assert len(errors) == 6 and 0 < max(errors) < 0.2


SETTINGS = [
    {},
    {"num_beams": 3},
    {"draft_length": 3, "condition_on_prev_tokens": True},
    {"timestamps": False},
    {"temperature": [0, 0.5, 1]},
    {"max_new_tokens": 12},
]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
@pytest.mark.parametrize("vad_filter", [False, True])
def test_word_times_change_no_text_and_words_join_to_it_in_order(options, vad_filter, whisper):
    decoder = whisper.decoder("int8", "autoregressive")
    samples = np.tile(np.concatenate(list(read_samples(speech.SPOKEN["en"]))), 2) if vad_filter else LONG
    options = ONE_ATTEMPT | options | {"vad_filter": vad_filter}
    plain = decoder.transcribe(samples, **options)
    timed = decoder.transcribe(samples, word_timestamps=True, **options)
    assert {each.words for each in plain.segments} == {None}
    without_times = [dataclasses.replace(each, start=0, end=0, words=None) for each in plain.segments + timed.segments]
    assert without_times == 2 * without_times[: len(plain.segments)]
    for segment in timed.segments:
        assert "".join(word.word for word in segment.words) == segment.text
        assert not segment.words or (segment.start, segment.end) == (segment.words[0].start, segment.words[-1].end)
    times = [time for segment in timed.segments for word in segment.words for time in (word.start, word.end)]
    assert times and [0, *times, timed.duration] == sorted([0, *times, timed.duration])


def test_an_output_that_fills_the_positions_has_all_its_words(whisper):
    decoder, config = whisper.decoder(), whisper.model("small").generation_config
    never_ending = [*range(config.eos_token_id, decoder.manifest.model.vocab_size)]
    (segment,) = decoder.transcribe(sound(1.3), timestamps=False, suppress_tokens=never_ending, **TIMED).segments
    assert segment.finish_reason == "length" and "".join(word.word for word in segment.words) == segment.text


@pytest.mark.parametrize("count", [1, 200, 700])
def test_a_recording_of_a_few_samples_has_words_within_it(count, whisper):
    segments = whisper.decoder().transcribe(LONG[5000:][:count], **TIMED).segments
    words = [word for segment in segments for word in segment.words]
    assert words and all(0 <= word.start <= word.end <= count / RATE for word in words)


@given(st.integers(1, 6), st.integers(1, 30), st.integers(0, 1000))
def test_the_filter_and_the_warping_are_transformers_own(rows, columns, seed):
    gains = np.random.default_rng(seed).normal(size=(rows, columns)).astype(np.float32)
    np.testing.assert_array_equal(median_of_seven(gains), _median_filter(torch.from_numpy(gains)[None], 7)[0])
    path_rows, path_columns = _dynamic_time_warping(-gains.astype(np.float64))
    assert warp(gains) == path_columns[np.diff(path_rows, prepend=-1) > 0].tolist()


def words_of(*pieces):
    """Group tokens that spell these bytes or texts. Token n lasts from 10 n to 10 n + 10."""
    spellings = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]

    def text_of(tokens):
        return b"".join(spellings[token] for token in tokens).decode(errors="replace")

    tokens = range(len(pieces))
    times = [TimedToken(10 * token, 10 * token + 10, 1 / (token + 1)) for token in tokens]
    return timed_words(text_of(tokens), tokens, times, text_of)


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([" He", " said", ",", ' "', "Don", "'t", '!"'], [" He", " said,", ' "Don\'t!"']),
        ([" ¿", "Qué", "?", " (", "No", ")"], [" ¿Qué?", " (No)"]),
        ([" 3", ".", "5", "%", " well", "-", "known"], [" 3.5%", " well-known"]),
        ([" Oui", " !", " «", " Non", " »"], [" Oui !", " « Non »"]),
        (["今日", b"\xe6", b"\x9d\xb1", "京", "。", "「", "は", "」"], ["今日", "東", "京。", "「は」"]),
        (["我", "用", "Py", "thon", "写"], ["我", "用", "Python", "写"]),
        (["ส", "ว", "ั", "ส", "ด", "ี"], ["ส", "วั", "ส", "ดี"]),
        ([" 안", "녕", " 하", "세요"], [" 안녕", " 하세요"]),
        ([" ..."], [" ..."]),
    ],
    ids=str,
)
def test_punctuation_joins_its_word_and_a_script_without_spaces_is_cut_by_character(pieces, words):
    assert [word.text for word in words_of(*pieces)] == words


def test_a_words_time_and_probability_leave_out_its_punctuation():
    assert words_of(' "', "Go", "od", '."') == [TimedWord(' "Good."', 10, 30, pytest.approx((1 / 2 + 1 / 3) / 2))]


def test_a_pause_is_taken_out_of_the_word_after_it():
    words = [TimedWord(" So", 0, 300, 1), TimedWord(" far.", 300, 330, 1), TimedWord(" Then", 330, 600, 1)]
    shorten_at_pauses(words, range(250, 600), usual=30, before=None)
    assert [(word.start, word.end) for word in words] == [(240, 300), (300, 330), (540, 600)]


@pytest.mark.hub
def test_real_words_are_where_faster_whisper_puts_them(whisper_tiny, tmp_path):
    faster_whisper = pytest.importorskip("faster_whisper")
    from ctranslate2.converters import TransformersConverter

    TransformersConverter("openai/whisper-tiny").convert(str(tmp_path / "peer"))
    shutil.copy(whisper_tiny / "tokenizer.json", tmp_path / "peer")
    peer = faster_whisper.WhisperModel(str(tmp_path / "peer"), "cpu", cpu_threads=1)
    samples = np.concatenate(list(read_samples(speech.SPOKEN["en"])))
    segments, _ = peer.transcribe(samples, "en", beam_size=1, word_timestamps=True)
    theirs = [word for segment in segments for word in segment.words]
    with runtime.Decoder(whisper_tiny, "cpu") as decoder:
        segments = decoder.transcribe(samples, word_timestamps=True).segments
    ours = [word for segment in segments for word in segment.words]
    pairs = [(one, other) for one, other in zip(ours, theirs, strict=True) if one.word == other.word]
    assert len(pairs) >= max(len(theirs) - 2, 8)
    for one, other in pairs:
        assert (one.start, one.end) == pytest.approx((other.start, other.end), abs=0.081)
        assert one.probability == pytest.approx(other.probability, abs=0.15)
