"""The audio routes, with the official client."""

import asyncio
import logging
import time

import openai
import pytest
from msgspec.structs import replace
from support.drafting import batch_of
from support.service import KEY, eventually, listening, metrics, openai_client, serving
from support.speech import ONE_ATTEMPT, hum, sound, write_audio

from specdec import runtime
from specdec.runtime.serving import audio as audio_routes
from specdec.runtime.serving.app import create_app
from specdec.runtime.speech.formats import lines_of

ROUTE = "/v1/audio/transcriptions"
WITH_WORDS = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}


@pytest.fixture(scope="module")
def service(whisper, zoo):
    with runtime.Decoder(whisper.bundle("int8"), "cpu", defaults=ONE_ATTEMPT) as decoder:
        app = create_app({"whisper-1": decoder, "bart": zoo.decoder("bart")}, KEY, 1000, max_audio_bytes=3_000_000)
        with listening(app) as running:
            running.decoder = decoder
            yield running


@pytest.fixture
def audio(service):
    with openai_client(service) as client:
        yield client.audio


@pytest.fixture
def talk(tmp_path):
    return write_audio(tmp_path / "talk.mp3", sound(5), "libmp3lame")


def slow_down(service, monkeypatch):
    """A tiny model could otherwise finish a recording before the client's next move."""
    verifier = batch_of(service.decoder).verifier
    verify = verifier.verify
    monkeypatch.setattr(verifier, "verify", lambda rows: time.sleep(0.002) or verify(rows))


def test_every_response_format_has_the_decoders_transcript(service, audio, talk):
    expected = service.decoder.transcribe(talk, language="de", prompt="Zoë")
    asked = {"file": talk, "model": "whisper-1", "language": "de", "prompt": "Zoë"}
    found = audio.transcriptions.create(**asked)
    assert (found.text, found.usage.seconds) == (expected.text.strip(), 5)
    assert audio.transcriptions.create(**asked, response_format="text") == f"{expected.text.strip()}\n"
    for kind in ("srt", "vtt"):
        subtitles = audio.transcriptions.create(**asked, response_format=kind, extra_body={"word_timestamps": False})
        assert subtitles == "".join(lines_of(expected.segments, kind))
    verbose = audio.transcriptions.create(**asked, response_format="verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.language, verbose.duration, verbose.words) == ("german", expected.duration, None)
    assert [(each.start, each.end, each.text, each.tokens) for each in verbose.segments] == [
        (each.start, each.end, each.text, each.token_ids) for each in expected.segments
    ]


def test_timestamp_granularities_choose_words_segments_or_both(service, audio, talk):
    segments = service.decoder.transcribe(talk, word_timestamps=True).segments
    expected = [(word.word.strip(), word.start, word.end) for each in segments for word in each.words]
    asked = {"file": talk, "model": "whisper-1", "response_format": "verbose_json"}
    for fields, count in [
        ({"timestamp_granularities": ["word"]}, 0),
        ({"timestamp_granularities": ["segment", "word"]}, len(segments)),
        ({"extra_body": {"word_timestamps": True}}, len(segments)),
    ]:
        verbose = audio.transcriptions.create(**asked, **fields)
        openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
        assert expected and [(each.word, each.start, each.end) for each in verbose.words] == expected
        assert len(verbose.segments or ()) == count
    # The form on /docs repeats the field, without brackets.
    form = {"model": "whisper-1", "response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    assert service.http.post(ROUTE, files={"file": talk.read_bytes()}, data=form).json().keys() >= {"words", "segments"}


def test_subtitles_are_cut_by_words_unless_a_default_or_the_bundle_rules_that_out(service, audio, talk, monkeypatch):
    def has_words(kind="srt"):
        audio.transcriptions.create(file=talk, model="whisper-1", response_format=kind)
        return written.pop()[0].words is not None

    written = []
    monkeypatch.setattr(audio_routes, "lines_of", lambda segments, *_, **__: written.append(segments) or ())
    assert has_words("srt") and has_words("vtt")
    decoder = service.decoder
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "defaults", {**decoder.defaults, "word_timestamps": False})
        assert not has_words()
    speech = replace(decoder.manifest.speech, alignment_heads=())
    monkeypatch.setattr(decoder, "manifest", replace(decoder.manifest, speech=speech))
    assert not has_words()


def test_multilingual_gives_each_segment_its_language(service, audio, tmp_path):
    file = write_audio(tmp_path / "long.wav", sound(12))
    expected = [each.language for each in service.decoder.transcribe(file, multilingual=True).segments]
    asked = {"file": file, "model": "whisper-1", "response_format": "verbose_json"}
    found = audio.transcriptions.create(**asked, extra_body={"multilingual": True})
    assert len(set(expected)) > 1 and [each.language for each in found.segments] == expected


def test_translation_and_our_own_options(service, audio, talk):
    options = {"num_beams": 2, "condition_on_prev_tokens": True, "temperature": [0.8, 0], "suppress_tokens": [55, 187]}
    expected = service.decoder.transcribe(talk, task="translate", **options).text.strip()
    assert audio.translations.create(file=talk, model="whisper-1", extra_body=options).text == expected
    assert expected != service.decoder.transcribe(talk, **options).text.strip()
    hot = audio.transcriptions.create(file=talk, model="whisper-1", temperature=0.9).text
    assert hot == service.decoder.transcribe(talk, temperature=0.9).text.strip()


def test_a_translations_language_is_english(audio, talk):
    asked = {"file": talk, "model": "whisper-1", "response_format": "verbose_json", "extra_body": {"language": "de"}}
    assert audio.translations.create(**asked).language == "english"


def test_a_temperature_of_0_has_the_fallback_as_at_openai_and_a_list_of_it_has_none(service, audio, talk):
    def temperatures(**given):
        """The checks refuse the first attempt's repeats, and nothing else."""
        extra = {"logprob_threshold": "none", "compression_ratio_threshold": 0.8, **given.pop("extra", {})}
        asked = {"file": talk, "model": "whisper-1", "response_format": "verbose_json", "extra_body": extra}
        return [each.temperature for each in audio.transcriptions.create(**asked, **given).segments]

    assert max(temperatures(temperature=0)) > 0
    assert max(temperatures(extra={"temperature": [0]})) == max(temperatures(extra={"temperature": "[0]"})) == 0


def test_skipped_sound_is_reported_in_every_format(service, audio, tmp_path):
    asked = {"file": write_audio(tmp_path / "hum.wav", hum(6)), "model": "whisper-1", "chunking_strategy": "auto"}
    expected = [{"start": 0, "end": 6, "reason": "no_speech"}]
    for kind in ("json", "verbose_json"):
        answer = audio.transcriptions.create(**asked, response_format=kind)
        assert (answer.text, answer.skipped) == ("", expected)
    assert [event.skipped for event in audio.transcriptions.create(**asked, stream=True)] == [expected]
    answer = audio.transcriptions.with_raw_response.create(**asked, response_format="srt")
    assert answer.headers["x-skipped-seconds"] == "6"


def test_a_full_temporary_folder_is_a_clear_error(service, full_temporary_folder):
    answer = service.http.post(ROUTE, files={"file": bytes(2_000_000)}, data={"model": "whisper-1"})
    assert answer.status_code == 500 and "temporary folder: No space left" in answer.json()["error"]["message"]


def test_a_stream_gives_each_segment(service, audio, talk):
    expected = service.decoder.transcribe(talk)
    *deltas, done = audio.transcriptions.create(file=talk, model="whisper-1", stream=True)
    assert [event.delta for event in deltas] == [each.text for each in expected.segments]
    assert (done.type, done.text) == ("transcript.text.done", expected.text)


def test_text_that_was_cut_off_is_reported(service, talk):
    answer = service.http.post(
        ROUTE, files={"file": talk.read_bytes()}, data={"model": "whisper-1", "max_new_tokens": 2}
    )
    assert answer.headers["x-finish-reason"] == "length"


def test_concurrent_recordings_share_a_batch(service, monkeypatch, tmp_path):
    files = [write_audio(tmp_path / f"{seed}.wav", sound(6, seed)) for seed in range(3)]
    alone = [service.decoder.transcribe(file).text.strip() for file in files]

    async def together():
        async with openai.AsyncOpenAI(base_url=f"{service.url}/v1", api_key=KEY, max_retries=0) as client:
            return await asyncio.gather(
                *(client.audio.transcriptions.create(file=file, model="whisper-1") for file in files)
            )

    def shared_steps():
        found = metrics(service)
        return found["specdec_batch_size_sum", "whisper-1"] - found["specdec_batch_size_count", "whisper-1"]

    slow_down(service, monkeypatch)
    before = shared_steps()
    assert [each.text for each in asyncio.run(together())] == alone
    assert shared_steps() > before


def test_a_client_that_leaves_stops_its_transcription(service, monkeypatch, audio, tmp_path):
    slow_down(service, monkeypatch)
    long = write_audio(tmp_path / "long.mp3", sound(120), "libmp3lame")
    before = metrics(service)["specdec_requests_total", "cancelled", "whisper-1"]
    with audio.transcriptions.create(file=long, model="whisper-1", stream=True) as events:
        next(events)
    eventually(lambda: metrics(service)["specdec_requests_total", "cancelled", "whisper-1"] == before + 1)
    assert service.decoder.status[:2] == (0, 0)


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"timestamp_granularities": ["word"]}, 400, "Only verbose_json lists words"),
        ({"timestamp_granularities": ["token"]}, 400, "Bad timestamp_granularities"),
        (WITH_WORDS | {"extra_body": {"word_timestamps": False}}, 400, "contradicts word_timestamps"),
        ({"chunking_strategy": {"type": "server_vad"}}, 400, "Voice detection has no settings"),
        ({"extra_body": {"audio_track": 1}}, 400, "has no audio_track 1"),
        ({"include": ["logprobs"]}, 400, "Leave out include"),
        ({"response_format": "diarized_json"}, 400, "json, text, srt, vtt or verbose_json"),
        ({"response_format": "srt", "stream": True}, 400, "A stream has only text"),
        ({"extra_body": {"bad_words_ids": [[1, 2], [3]]}}, 400, "a list of lists as JSON text"),
        ({"language": "xx"}, 400, "does not know the language"),
        ({"temperature": -1}, 400, "Bad option temperature"),
        ({"file": b"not a recording", "stream": True}, 400, "is not audio"),
        ({"file": bytes(3_000_001)}, 413, "limit of 3,000,000 bytes"),
        ({"model": "bart"}, 400, "reads text"),
        ({"model": "other"}, 404, "The models are: whisper-1, bart"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_refused(fields, status, message, audio, talk):
    with pytest.raises(openai.APIStatusError, match=message) as refused:
        audio.transcriptions.create(**{"file": talk, "model": "whisper-1"} | fields)
    assert refused.value.status_code == status


def test_a_body_that_is_no_form_with_a_file_is_refused(service):
    form = {"content-type": "multipart/form-data; boundary=x"}
    for request in ({"json": {}}, {"content": b"junk", "headers": form}, {"files": {"model": (None, "whisper-1")}}):
        answer = service.http.post(ROUTE, **request)
        assert (answer.status_code, '"file"' in answer.json()["error"]["message"]) == (400, True)
    assert service.http.post(ROUTE, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert "reads audio" in service.http.post("/generate", json={"model": "whisper-1", "text": "a"}).text


def test_a_server_without_a_speech_model_takes_no_upload(zoo):
    with serving(zoo.bundle("bart")) as text_only:
        assert "No model of this server reads audio" in text_only.http.post(ROUTE, content=b"").text


def test_the_log_the_metrics_and_info_describe_it_without_the_clients_words(service, audio, talk, caplog):
    def logged():
        lines = (record.fields for record in caplog.records if record.name == "specdec.requests")
        return [fields for fields in lines if fields["route"] == ROUTE]

    before = metrics(service)["specdec_audio_seconds_total", "whisper-1"]
    with caplog.at_level(logging.INFO, "specdec.requests"):
        audio.transcriptions.create(file=talk, model="whisper-1", prompt="secret")
        eventually(logged)
    (fields,) = logged()
    assert (fields["route"], fields["status"], fields["output_tokens"] > 0) == (ROUTE, 200, True)
    counted = metrics(service)["specdec_audio_seconds_total", "whisper-1"] - before
    assert (fields["audio_seconds"], counted) == pytest.approx((5, 5), abs=0.1)
    assert "secret" not in str(fields) and "talk" not in str(fields)
    assert [model["input"] for model in service.http.get("/info").json()["models"]] == ["audio", "text"]
