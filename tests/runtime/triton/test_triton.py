"""A package's model repository in a real Triton server, through NVIDIA's own clients."""

import base64
import json
import queue
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support import docs, native, tiny, triton
from support.service import TEXT, events, eventually
from support.speech import SPOKEN, hum, sound, write_audio

from specdec.engines.bundle import Bundle
from specdec.tools.package import write
from specdec.tools.package.write import write_package

pytestmark = [pytest.mark.hub, pytest.mark.skipif(not triton.CAN_RUN, reason="NVIDIA's wheel has no Triton for this")]
if triton.CAN_RUN:
    from tritonclient import grpc, http
    from tritonclient.utils import InferenceServerException

KIND = "t5-v1.1"
PRECISIONS = {"t5": "int8", "lone": "fp32"}
# Millions of steps, so that a test which needs it gone cannot pass by waiting.
ENDLESS = "It rains.\n" * 8000, {"split": "sentences", "min_new_tokens": 340, "draft_length": 0}
LONE_SETTINGS = {"max_batch_size": "1", "max_queue": "0", "max_new_tokens": "340", "no_repeat_ngram_size": "1"}
SPEECH_SETTINGS = {"language": "de", "temperature": 0}


@pytest.fixture(scope="module")
def installed(zoo, whisper, made_once):
    """Triton, and a clean Python with a package's requirements. The model `lone` has one slot and no queue."""

    def prepare(folder):
        bundles = {name: zoo.bundle(KIND, precision) for name, precision in PRECISIONS.items()}
        # Whisper is in fp32. Triton has another NumPy, and int8 would magnify the last bits of its features.
        for name, bundle in (bundles | {"whisper": whisper.bundle()}).items():
            write_package([(name, Bundle.open(bundle))], folder / name)
            shutil.copytree(folder / name / "models", folder / "models", dirs_exist_ok=True)
        lone = folder / "models/lone/config.pbtxt"
        lone.write_text(lone.read_text().replace("native-cpu", "onnxruntime-cpu"))  # so that both back ends are tested
        for name, settings in (("lone", LONE_SETTINGS), ("whisper", SPEECH_SETTINGS)):
            with (folder / "models" / name / "config.pbtxt").open("a") as config:
                for key, value in settings.items():
                    config.write(f'parameters {{ key: "{key}", value: {{ string_value: "{value}" }} }}\n')
        triton.unpack(folder / "triton")
        triton.install(folder / "whisper", folder / "python")  # a text model's requirements, and PyAV

    return made_once("triton", prepare)


@pytest.fixture(scope="module")
def server(installed, tmp_path_factory):
    log = tmp_path_factory.mktemp("triton") / "log"
    with triton.running(installed / "triton", installed / "python", installed / "models", log) as running:
        assert running.process.poll() is None, log.read_text()
        yield running
    assert running.process.returncode == 0 and "Traceback" not in log.read_text(), log.read_text()


def connect(server, protocol):
    return protocol.InferenceServerClient(f"127.0.0.1:{server.http_port if protocol is http else server.grpc_port}")


def inputs(protocol, given):
    """Make the tensors for a text, or for a dict of strings and samples by the inputs' names."""
    tensors = []
    for name, value in (given if isinstance(given, dict) else {"text_input": given}).items():
        array = value if isinstance(value, np.ndarray) else np.array([value], dtype=object)
        tensors.append(protocol.InferInput(name, array.shape, "BYTES" if array.dtype == object else "FP32"))
        tensors[-1].set_data_from_numpy(array)
    return tensors


@pytest.fixture(params=["http", "grpc"])
def infer(request, server):
    protocol = http if request.param == "http" else grpc

    def call(text, model="t5_unary", timeout=None, **parameters):
        with connect(server, protocol) as client:
            return client.infer(model, inputs(protocol, text), parameters=parameters, timeout=timeout)

    return call


@contextmanager
def streaming(server, model, text, parameters, cancel=True):
    """The responses to one request on a gRPC stream. Leaving the block cancels it, or else waits for its end.

    Never cancel a stream that is about to end. Triton 2.51 then sometimes keeps the request, and cannot shut down.
    """
    responses = queue.Queue()
    with connect(server, grpc) as client:
        client.start_stream(lambda result, error: responses.put(error or result))
        client.async_stream_infer(model, inputs(grpc, text), parameters=parameters)
        try:
            yield iter(lambda: responses.get(timeout=120), None)
            client.stop_stream(cancel_requests=cancel)
        finally:
            client.stop_stream(cancel_requests=True)  # after a failure; it does nothing to a stopped stream


def generate(server, model, text=TEXT, route="generate", **parameters):
    return server.http.post(f"/v2/models/{model}/{route}", json={"text_input": text, "parameters": parameters})


def test_infer_gives_transformers_ids(zoo, infer):
    decoder = zoo.decoder(KIND)
    for text in (TEXT, "Grüße, 東京"):
        expected = tiny.greedy(zoo.model(KIND), decoder.tokenize(text), max_new_tokens=9)
        answer = infer(text, model="lone_unary", max_new_tokens=9, no_repeat_ngram_size=0)
        assert answer.as_numpy("token_ids").tolist() == decoder.generate(text, max_new_tokens=9).token_ids == expected
        assert answer.as_numpy("text_output").item().decode() == decoder.tokenizer.decode(expected)
    assert infer(" ").as_numpy("text_output").item() == b""


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ({"do_sample": True, "temperature": 2.5, "seed": 1, "top_k": "none"}, {"top_k": None}),
        ({"num_beams": "3", "num_return_sequences": 2, "logprobs": True}, {"num_beams": 3}),
        ({"bad_words_ids": "[[5, 6]]", "prefix": 'a "b":\n'}, {"bad_words_ids": [[5, 6]]}),
    ],
)
def test_parameters_are_request_options_and_any_may_be_a_text(zoo, infer, parameters, options):
    expected = zoo.decoder(KIND, "int8").generate(TEXT, max_new_tokens=9, **parameters | options)
    result = json.loads(infer(TEXT, max_new_tokens=9, **parameters).as_numpy("result").item())
    assert result["token_ids"] == expected.token_ids and result["logprobs"] == pytest.approx(expected.logprobs)
    assert [each["text"] for each in result["alternatives"]] == [each.text for each in expected.alternatives]


def test_a_stream_joins_to_the_text_over_grpc_and_http(zoo, server):
    text, options = "It rains. It pours. It stops.", {"split": "sentences", "max_new_tokens": 20}
    expected = zoo.decoder(KIND, "int8").generate(text, **options)
    pieces = []
    with streaming(server, "t5", text, {"stream": True, **options}, cancel=False) as responses:
        for response in responses:
            pieces.append(response.as_numpy("text_output").item().decode())
            if response.as_numpy("finish_reason") is not None:
                break
    assert "".join(pieces) == expected.text and len(pieces) > 3
    assert response.as_numpy("token_ids").tolist() == expected.token_ids
    over_http = events(generate(server, "t5", text, "generate_stream", stream=True, **options))
    assert "".join(event["text_output"] for event in over_http) == expected.text and len(over_http) > 3
    assert generate(server, "t5", text, **options).json()["token_ids"] == expected.token_ids


def test_requests_join_a_running_batch_and_a_bad_one_fails_alone(zoo, server, infer):
    texts = [f"line {number}" for number in range(12)]
    bad = [
        ("a " * 900, {}, "limit of 350"),
        (b"\xff", {}, "not UTF-8"),
        (TEXT, {"beam_size": 2}, "Use num_beams"),
        (TEXT, {"suppress_tokens": "a"}, "Bad option suppress_tokens"),
        (TEXT, {"stream": "yes"}, "true or false"),
        (TEXT, {"stream": True}, "send the request to t5"),
    ]
    text, options = ENDLESS
    with streaming(server, "t5", text, {"stream": True, **options}) as endless, ThreadPoolExecutor(8) as pool:
        next(endless)
        good = [pool.submit(infer, text, max_new_tokens=9) for text in texts]
        for text, parameters, cause in bad:
            with pytest.raises(InferenceServerException, match=cause) as refusal:
                infer(text, **parameters)
            assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
        found = [call.result().as_numpy("token_ids").tolist() for call in good]
        assert next(endless).as_numpy("finish_reason") is None
    assert found == [result.token_ids for result in zoo.decoder(KIND, "int8").generate_batch(texts, max_new_tokens=9)]


def test_tritons_own_timeout_is_honoured(infer):
    with pytest.raises(InferenceServerException, match=r"timeout of 0\.05 s"):
        infer(ENDLESS[0][:20_000], timeout=50_000, **ENDLESS[1])


def slot_is_taken(server):
    answers = [generate(server, model, max_new_tokens=1) for model in ("lone", "lone_unary")]
    assert all(answer.is_success or "queue is full" in answer.text for answer in answers)
    return not any(answer.is_success for answer in answers)


def test_both_models_share_one_decoder_and_cancelling_a_stream_frees_its_slot(server):
    text, options = ENDLESS
    with streaming(server, "lone", text, {"stream": True, **options}) as responses:
        next(responses)
        assert slot_is_taken(server)
    eventually(lambda: not slot_is_taken(server))


def test_closing_an_http_stream_frees_its_slot(server):
    text, options = ENDLESS
    body = {"text_input": text, "parameters": {"stream": True, **options}}
    with server.http.stream("POST", "/v2/models/lone/generate_stream", json=body) as response:
        lines = response.iter_lines()
        assert "text_output" in next(lines) and slot_is_taken(server)
    eventually(lambda: not slot_is_taken(server))


def test_cancelling_an_infer_frees_its_slot(server):
    text, options = ENDLESS
    with connect(server, grpc) as client:
        calls, refusals = [], queue.Queue()

        def holds_the_slot():
            if not calls or not refusals.empty():  # a probe may have had the slot at that moment
                refusals.queue.clear()
                note = lambda result, error: refusals.put(error)  # noqa: E731
                calls.append(client.async_infer("lone_unary", inputs(grpc, text), note, parameters=options))
            return slot_is_taken(server)

        eventually(holds_the_slot)
        calls[-1].cancel()
        eventually(lambda: not slot_is_taken(server))


def test_the_queue_limit_and_cancellation_hold_for_a_flood_of_infers(server):
    """The model `t5` has six slots, and room for 256 to wait."""
    errors, options = queue.Queue(), ENDLESS[1]
    with connect(server, grpc) as client:
        long = inputs(grpc, "It rains.\n" * 100)
        calls = [
            client.async_infer("t5_unary", long, lambda result, error: errors.put(error), parameters=options)
            for _ in range(300)
        ]
        assert errors.get(timeout=120).status() == "StatusCode.UNAVAILABLE"
        for call in calls:
            call.cancel()
        eventually(lambda: generate(server, "t5_unary", max_new_tokens=2).is_success)
        assert client.infer("t5_unary", inputs(grpc, TEXT), parameters={"num_beams": 6, "max_new_tokens": 2})


def test_the_unary_model_finds_the_other_again_once_that_is_loaded_anew(installed, tmp_path):
    flags = "--model-control-mode=explicit", "--load-model=t5_unary"
    with triton.running(
        installed / "triton", installed / "python", installed / "models", tmp_path / "log", *flags
    ) as own:
        assert "Load the model t5 too" in generate(own, "t5_unary").text
        for _ in range(2):
            assert own.http.post("/v2/repository/models/t5/load").is_success
            assert generate(own, "t5_unary", max_new_tokens=2).is_success
            assert own.http.post("/v2/repository/models/t5/unload").is_success
            eventually(lambda: "Load the model t5 too" in generate(own, "t5_unary", max_new_tokens=2).text)


def test_options_in_the_config_are_defaults(zoo, server):
    expected = zoo.decoder(KIND).generate(TEXT, max_new_tokens=9, no_repeat_ngram_size=1).token_ids
    assert generate(server, "lone", max_new_tokens=9).json()["token_ids"] == expected
    assert generate(server, "lone", max_new_tokens=9, no_repeat_ngram_size=0).json()["token_ids"] != expected


def test_each_model_runs_on_the_back_end_that_its_config_names(server):
    native.need_kernels()
    log = server.log.read_text()
    assert "t5 is on cpu with native-cpu" in log and "lone is on cpu with onnxruntime-cpu" in log


def test_the_docs_examples_for_triton_run(server, capsys):
    for_text, for_speech = (each.code for each in docs.python_examples() if "tritonclient" in each.code)
    for code in (for_text, for_speech.replace("talk.mp3", str(SPOKEN["en"]))):
        exec(code.replace("localhost:8001", f"127.0.0.1:{server.grpc_port}"), {})
        assert capsys.readouterr().out.strip()
    for route, body in docs.curl_requests("/v2/"):
        assert "text_output" in server.http.post(route, content=body).text


def test_under_numpy_2_it_refuses_to_load_where_it_would_abort_later(installed, tmp_path):
    assert not np.__version__.startswith("1.")
    with triton.running(installed / "triton", Path(sys.prefix), installed / "t5/models", tmp_path / "log") as running:
        assert running.process.poll() and "pip install -r requirements-triton.txt" in running.log.read_text()


def test_a_translation_is_split_and_protected_and_its_losses_are_counted(zoo, infer):
    options = {"prefix": "translate English to German: ", "max_new_tokens": 3}
    text = "Go to {place} now. We stay."
    expected = zoo.decoder(KIND, "int8").generate(text, **options).text
    assert "{place}" in expected and infer(text, **options).as_numpy("text_output").item().decode() == expected
    answer = infer("Ж a Ж " + "a " * 400, truncate=True, protect="false", forced_bos_token_id=2, max_new_tokens=1)
    counts = [answer.as_numpy(name).item() for name in ("truncated", "unknown_tokens", "unknown_output_tokens")]
    assert counts == [True, 2, 1]


def output(answer, name):
    return answer.as_numpy(name).item().decode()


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def assert_same_segments(found, expected):
    """The numbers that are left out may differ in their last bits between versions of NumPy."""
    fields = "start", "end", "text", "token_ids"
    assert expected and [[each[name] for name in fields] for each in found] == [
        [getattr(each, name) for name in fields] for each in expected
    ]


def test_a_recording_is_a_files_bytes_or_samples_and_the_config_has_its_defaults(whisper, infer, tmp_path):
    samples = np.concatenate([sound(5), np.zeros(1600, np.float32)])  # a string tensor must keep its last zero bytes
    file = write_audio(tmp_path / "talk.wav", samples).read_bytes()
    expected = whisper.decoder().transcribe(samples, **SPEECH_SETTINGS)
    for given in ({"audio_input": file}, {"audio_base64": base64.encodebytes(file)}, {"audio_samples": samples}):
        answer = infer(given, "whisper_unary")
        assert (output(answer, "text_output"), output(answer, "language")) == (expected.text, "de")
        assert (answer.as_numpy("duration").item(), answer.as_numpy("token_ids").tolist()) == (5.1, expected.token_ids)
        assert_same_segments(json.loads(output(answer, "segments")), expected.segments)
    result = json.loads(output(infer(given, "whisper_unary", language="French"), "result"))
    assert result["language"] == "fr" and result["stats"]["steps"] > 0


def test_skipped_sound_is_reported_and_a_recording_may_be_empty(infer):
    answer = infer({"audio_samples": hum(6)}, "whisper_unary", vad_filter=True)
    assert json.loads(output(answer, "skipped")) == [{"start": 0, "end": 6, "reason": "no_speech"}]
    assert output(infer({"audio_samples": sound(0)}, "whisper_unary"), "segments") == "[]"


def counters(server, name):
    """The values, by each counter's labels."""
    url = f"http://127.0.0.1:{server.metrics_port}/metrics"
    eventually(lambda: triton.is_ready(server.http, url))  # this port opens after the others
    found = re.findall(rf"^specdec_{name}_total{{(.*)}} (.*)", server.http.get(url).text, re.M)
    return {labels: float(value) for labels, value in found}


def audio_counters(server):
    return counters(server, "audio_seconds")


@pytest.mark.parametrize("model", ["t5", "t5_unary"])
def test_tritons_documented_requests_work_and_a_refusal_is_counted_as_one(zoo, server, model):
    def counts():
        own = {labels: count for labels, count in counters(server, "requests").items() if f'model="{model}"' in labels}
        return [sum(own[labels] for labels in own if re.search(each, labels)) for each in ("eos|length", "invalid")]

    answered, refused = counts()
    expected = zoo.decoder(KIND, "int8").generate(TEXT).token_ids
    for body in (
        {"id": "42", "parameters": {"stream": False, "temperature": 0}},
        {"max_tokens": 4096, "bad_words": "", "stop_words": ""},
    ):
        answer = server.http.post(f"/v2/models/{model}/generate", json={"text_input": TEXT, **body})
        assert answer.json()["token_ids"] == expected
    assert "stop_words" in generate(server, model, stop_words="near").json()["error"]
    eventually(lambda: counts() == [answered + 2, refused + 1])


def test_a_model_that_was_packaged_for_a_gpu_does_not_load_without_one(zoo, installed, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(write, "_wants_gpu", lambda manifest: True)  # as for a bundle with engines
    write_package([("m", Bundle.open(zoo.bundle(KIND)))], tmp_path / "package")
    models, log = tmp_path / "package/models", tmp_path / "log"
    with triton.running(installed / "triton", installed / "python", models, log) as own:
        assert own.process.poll() and "DeviceError" in log.read_text() and "Signal (11)" not in log.read_text()


def test_a_stream_gives_each_segment_with_its_words_and_the_audio_is_counted(whisper, server):
    ((labels, before),) = audio_counters(server).items()
    assert 'model="whisper"' in labels and 'version="1"' in labels
    samples = sound(5)
    expected = whisper.decoder().transcribe(samples, word_timestamps=True, **SPEECH_SETTINGS)
    body = {"audio_samples": samples.tolist(), "parameters": {"stream": True, "word_timestamps": True}}
    streamed = events(server.http.post("/v2/models/whisper/generate_stream", json=body))
    assert [event["text_output"] for event in streamed] == [*(each.text for each in expected.segments), ""]
    segments = [segment for event in streamed for segment in json.loads(event["segments"])]
    assert_same_segments(segments, expected.segments)
    found = [word for each in segments for word in each["words"]]
    words = [word for each in expected.segments for word in each.words]
    assert words and [word["word"] for word in found] == [word.word for word in words]
    # Triton has another NumPy, whose rounding can move a random model's alignment.
    assert np.median([abs(one["end"] - other.end) for one, other in zip(found, words, strict=True)]) < 0.03
    assert (streamed[-1]["language"], streamed[-1]["duration"]) == ("de", 5)
    assert audio_counters(server) == {labels: pytest.approx(before + 5)}


def test_a_speech_model_still_counts_after_it_is_reloaded(installed, tmp_path):
    model = shutil.copytree(installed / "models/whisper", tmp_path / "models/whisper")
    flags = "--model-control-mode=explicit", "--load-model=whisper"
    with triton.running(installed / "triton", installed / "python", model.parent, tmp_path / "log", *flags) as own:
        (old,) = audio_counters(own)
        (model / "1/model.py").touch()
        assert own.http.post("/v2/repository/models/whisper/load").is_success
        eventually(lambda: old not in audio_counters(own))
        assert own.http.post("/v2/models/whisper/generate", json={"audio_samples": sound(1).tolist()}).is_success
        assert list(audio_counters(own).values()) == [1]


def test_a_bad_recording_fails_alone_and_a_path_is_never_opened(infer, tmp_path):
    path = str(write_audio(tmp_path / "talk.wav", sound(1))).encode()
    for given, parameters, cause in [
        ({"audio_input": path}, {}, "is not audio"),
        ({"audio_base64": base64.b64encode(path)}, {}, "is not audio"),
        ({"audio_base64": b"data:audio/wav;base64,AAAA"}, {}, "not Base64"),
        ({"audio_samples": sound(1) * 32768}, {}, "far outside -1 to 1"),
        ({"audio_input": path, "audio_samples": sound(1)}, {}, "exactly one of"),
        ({"audio_samples": sound(1)}, {"truncate": True}, "A transcription has no option truncate"),
    ]:
        with pytest.raises(InferenceServerException, match=cause) as refusal:
            infer(given, "whisper_unary", **parameters)
        assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_a_speech_model_runs_with_tritons_metrics_switched_off(installed, tmp_path):
    models, log = installed / "whisper/models", tmp_path / "log"
    flags = "--model-control-mode=explicit", "--load-model=whisper", "--allow-metrics=false"
    with triton.running(installed / "triton", installed / "python", models, log, *flags) as own:
        assert own.process.poll() is None, log.read_text()
        answer = own.http.post("/v2/models/whisper/generate", json={"audio_samples": sound(1).tolist()})
        assert answer.json()["duration"] == 1
