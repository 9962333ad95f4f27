"""The HTTP service, through real sockets on loopback."""

import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from sse_starlette.sse import AppStatus
from support.drafting import batch_of
from support.service import KEY, TEXT, events, eventually, openai_client, serving
from support.service import metrics as all_metrics

from specdec.export import export
from specdec.runtime.options import TEXT_OPTIONS

LONG = {"min_new_tokens": 250, "no_repeat_ngram_size": 2, "draft_length": 0}


@pytest.fixture
def held(zoo):
    """One slot and a queue of two, with the steps stopped at the tenth until `go` is set."""
    with serving(zoo.bundle("t5-v1.1", "int8"), max_batch_size=1, max_queue=2) as running:
        running.go, running.steps = threading.Event(), []
        running.decoder.watch_steps(
            lambda size: running.steps.append(size) or len(running.steps) < 10 or running.go.wait()
        )
        try:
            yield running
        finally:
            running.go.set()


def metrics(service):
    """Of the one model, so without its label."""
    name = service.decoder.manifest.model.name
    return {tuple(part for part in key if part != name): value for key, value in all_metrics(service).items()}


def test_generate_gives_the_decoders_result_whole_or_streamed(service, monkeypatch):
    verifier = batch_of(service.decoder).verifier
    verify = verifier.verify
    # A tiny model can outrun the event loop, which then sends several steps' text as one piece.
    monkeypatch.setattr(verifier, "verify", lambda rows: time.sleep(0.03) or verify(rows))
    options = {"max_new_tokens": 20, "no_repeat_ngram_size": 1, "logprobs": True}
    expected = service.decoder.generate(TEXT, **options)
    whole = service.http.post("/generate", json={"text": TEXT, **options}).json()
    streamed = events(service.http.post("/generate", json={"text": TEXT, "stream": True, **options}))
    for result in (whole, streamed[-1]["result"]):
        assert [result[name] for name in ("text", "token_ids", "finish_reason")] == [
            expected.text,
            expected.token_ids,
            "length",
        ]
        assert result["logprobs"] == pytest.approx(expected.logprobs)
    assert "".join(event["text"] for event in streamed) == expected.text and len(streamed) > 5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client_works(service):
    client = openai_client(service)
    expected = service.decoder.generate_batch([TEXT, "other"], max_new_tokens=12, no_repeat_ngram_size=1)
    common = {"model": client.models.list().data[0].id, "max_tokens": 12, "extra_body": {"no_repeat_ngram_size": 1}}
    both = client.completions.create(prompt=[TEXT, "other"], temperature=0, logprobs=0, n=1, **common)
    assert [(each.text, each.finish_reason) for each in both.choices] == [(each.text, "length") for each in expected]
    assert "".join(both.choices[0].logprobs.tokens) == expected[0].text and len(both.choices[0].logprobs.tokens) == 12
    assert both.usage.completion_tokens == 24

    *chunks, last = client.completions.create(
        prompt=TEXT, stream=True, stream_options={"include_usage": True}, **common
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0].text
    assert (chunks[-1].choices[0].finish_reason, last.usage.prompt_tokens) == (
        "length",
        len(service.decoder.tokenize(TEXT)),
    )
    sampled = [
        client.completions.create(prompt=TEXT, temperature=2, seed=n, **common).choices[0].text for n in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]
    with pytest.raises(openai.BadRequestError, match="echo is not supported"):
        client.completions.create(prompt=TEXT, echo=True, **common)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "JSON object"),
        (b'{"text": "\xff"}', 400, "UTF-8"),
        (b"[" * 40_000, 400, "JSON object"),
        (b"{}", 400, "missing required field text"),
        (b'{"text": "a", "self": 1}', 400, "Unknown option self"),
        (b'{"text": "a", "beam_size": 5, "stream": true}', 400, "Use num_beams"),
        (json.dumps({"text": "a " * 900}).encode(), 400, "limit of 350"),
        (b'{"text": ["a", "b"]}', 400, 'a list of them as "texts"'),
        (b'{"text": "a", "texts": ["b"]}', 400, "not both"),
        (b'{"texts": ["a"], "stream": true}', 400, "A stream takes one source"),
        (json.dumps({"texts": ["a", "a " * 900]}).encode(), 400, "Source 1:"),
        (json.dumps({"texts": ["a"] * 257}).encode(), 400, "256"),
        (b'{"texts": ["a", "b"], "do_sample": true, "num_return_sequences": 129}', 400, "256 outputs in all"),
        (b'{"text": "a", "model": 5}', 400, "must be a name"),
        (b'{"text": "a", "timeout": 1e-9}', 408, "timeout"),
        (b" " * 50_001, 413, "50,000 bytes"),
        ([b" " * 9000] * 6, 413, "50,000 bytes"),  # in chunks, with no length declared
    ],
    ids=range(17),
)
def test_a_bad_request_gets_its_cause(service, body, status, cause):
    response = service.http.post("/generate", content=iter(body) if isinstance(body, list) else body)
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_only_the_probes_and_the_docs_need_no_key(service):
    routes = {"/health": 200, "/docs": 200, "/openapi.json": 200, "/metrics": 401, "/v1/models": 401}
    routes |= {"/ready": 200, "/info": 401, "/v1/models/a": 401}
    assert {route: service.http.get(route, headers={"Authorization": ""}).status_code for route in routes} == routes
    for route in ("/generate", "/v1/completions", "/v1/chat/completions"):
        assert service.http.post(route, json={}, headers={"Authorization": b"Bearer s\xe9same"}).status_code == 401


def test_the_schema_describes_every_option_the_answers_and_the_key(service):
    document = service.http.get("/openapi.json").json()
    operation = document["paths"]["/generate"]["post"]
    fields = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert fields.keys() == {"text", "texts", "model", "stream", *TEXT_OPTIONS}
    assert "lossless" in json.dumps(fields["beta"]) and '"minimum": 1' in json.dumps(fields["beta"])
    assert operation["responses"]["200"]["content"].keys() == {"application/json", "text/event-stream"}
    assert document["components"]["securitySchemes"] == {"key": {"type": "http", "scheme": "bearer"}}
    assert operation["security"] == [{"key": []}] and "security" not in document["paths"]["/health"]["get"]


@pytest.mark.parametrize("route", ["/generate", "/v1/completions", "/v1/chat/completions"])
def test_a_routes_page_explains_every_field_and_its_example_works(service, route):
    operation = service.http.get("/openapi.json").json()["paths"][route]["post"]
    body = operation["requestBody"]["content"]["application/json"]
    explained = re.findall(r"^\| `(\w+)` \| \S.* \| \S.* \|$", operation["description"], re.MULTILINE)
    assert explained == list(body["schema"]["properties"]) and set(explained) > set(TEXT_OPTIONS)
    assert service.http.post(route, json=body["example"]).is_success


def test_the_docs_page_loads_nothing_from_elsewhere(service):
    page = service.http.get("/docs").text
    assets = re.findall(r'(?:src|href)="(.*?)"', page)
    assert "://" not in page and {asset.rpartition(".")[2] for asset in assets} == {"js", "css", "png"}
    assert all(service.http.get(asset, headers={"Authorization": ""}).is_success for asset in assets)


def test_generate_takes_a_batch(service):
    texts = [TEXT, [5, 6, 1], " ", "other"]
    expected = [result.token_ids for result in service.decoder.generate_batch(texts, max_new_tokens=7)]
    for count in (4, 1, 0):
        answer = service.http.post("/generate", json={"texts": texts[:count], "max_new_tokens": 7}).json()
        assert [result["token_ids"] for result in answer["results"]] == expected[:count]


def test_a_stream_outlives_the_signal_that_stops_the_server(held, monkeypatch):
    """sse-starlette's default is to cut every stream within a second of it."""
    body = {"text": TEXT, "stream": True, **LONG}
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(held.http.post, "/generate", json=body)
        eventually(lambda: len(held.steps) == 10)
        monkeypatch.setattr(AppStatus, "should_exit", True)
        time.sleep(1.5)
        held.go.set()
    assert len(events(response.result())[-1]["result"]["token_ids"]) > 250


def test_metrics_follow_the_requests(service):
    before = metrics(service)
    stats = service.http.post("/generate", json={"text": TEXT, "max_new_tokens": 9, "draft_length": 2}).json()["stats"]
    service.http.post("/generate", json={"text": TEXT, "beta": 0})
    gained = {name: value - before[name] for name, value in metrics(service).items()}
    assert gained["specdec_requests_total", "length"] == gained["specdec_requests_total", "invalid"] == 1
    for name, value in {
        **dict.fromkeys(("request_seconds_count", "queue_seconds_count", "tokens_per_step_count"), 1),
        "batch_size_count": stats["steps"],
        "source_tokens_total": stats["source_tokens"],
        "first_piece_seconds_count": 0,
        "drafted_tokens_total": stats["drafted"],
        "accepted_tokens_total": stats["accepted"],
    }.items():
        assert gained[(f"specdec_{name}",)] == value
    assert len(events(service.http.post("/generate", json={"text": TEXT, "max_new_tokens": 9, "stream": True}))) > 1
    assert (
        metrics(service)[("specdec_first_piece_seconds_count",)] == before[("specdec_first_piece_seconds_count",)] + 1
    )


def test_ten_times_the_queue_gets_answers_or_503s(held):
    body = {"text": TEXT, "max_new_tokens": 15, "min_new_tokens": 15, "draft_length": 0}
    with ThreadPoolExecutor(30) as pool:
        calls = [pool.submit(held.http.post, "/generate", json=body) for _ in range(30)]
        eventually(
            lambda: sum(call.done() for call in calls) + sum(held.decoder.status[:2]) == 30 and len(held.steps) == 10
        )
        held.go.set()
    responses = [call.result() for call in calls]
    assert sorted(response.status_code for response in responses) == [200] * 3 + [503] * 27
    assert {each.headers.get("retry-after") for each in responses if each.status_code == 503} == {"1"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(held, stream):
    body = json.dumps({"text": TEXT, "stream": stream, **LONG})
    with socket.create_connection(("127.0.0.1", int(held.url.rpartition(":")[2]))) as client:
        head = f"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        eventually(lambda: len(held.steps) == 10)
    eventually(lambda: metrics(held)["specdec_requests_total", "cancelled"] == 1)
    assert held.decoder.status.active == 0


def test_a_failing_back_end_shows_in_answers_streams_and_health(zoo, monkeypatch):
    with serving(zoo.bundle("t5-v1.1", "int8")) as broken:
        monkeypatch.setattr(batch_of(broken.decoder).verifier, "verify", lambda *_: 1 / 0)
        assert [broken.http.post("/generate", json={"text": TEXT}).status_code for _ in range(3)] == [500] * 3
        (event,) = events(broken.http.post("/generate", json={"text": TEXT, "stream": True}))
        assert (event["error"]["type"], broken.http.get("/health").status_code) == ("DeviceError", 503)
        assert broken.http.get("/ready").status_code == 503


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("route", ["/generate", "/v1/completions", "/v1/chat/completions", "/v1/models/{name}"])
def test_schemathesis_finds_no_server_error(service, route, mode):
    schema = schemathesis.openapi.from_url(f"{service.url}/openapi.json")
    schema.validate()

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(case=schema[route]["GET" if "{" in route else "POST"].as_strategy(generation_mode=mode))
    def check(case):
        case.call_and_validate(headers=service.headers, checks=[schemathesis.checks.not_a_server_error], timeout=120)

    check()


@pytest.mark.parametrize("route", ["/info", "/ready"])
def test_schemathesis_accepts_the_answer_of_a_route_that_takes_nothing(service, route):
    case = schemathesis.openapi.from_url(f"{service.url}/openapi.json")[route]["GET"].Case()
    checks = [schemathesis.checks.not_a_server_error, schemathesis.checks.response_schema_conformance]
    assert case.call_and_validate(headers=service.headers, checks=checks, timeout=120).status_code == 200


def test_blank_text_gives_an_empty_answer_on_every_route(service):
    assert service.http.post("/generate", json={"text": " "}).json()["token_ids"] == []
    (event,) = events(service.http.post("/generate", json={"text": "", "stream": True}))
    assert event["result"]["text"] == ""
    answer = service.http.post("/v1/completions", json={"prompt": ["", TEXT], "max_tokens": 5, "logprobs": 0}).json()
    assert [bool(choice["text"]) for choice in answer["choices"]] == [False, True]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/generate", {"text": "a " * 9000, "truncate": True}),
        ("/generate", {"text": "a " * 9000, "truncate": True, "stream": True}),
        ("/generate", {"text": "a", "bad_words_ids": [[5, 6]] * 3000}),
        ("/v1/completions", {"prompt": ["a", "b"]}),
    ],
    ids=range(4),
)
def test_health_answers_while_a_heavy_request_is_prepared(service, monkeypatch, route, body):
    encode, answers = service.decoder.tokenizer.encode, []

    def ask_for_health_first(text):  # on the event loop, this would wait for itself
        answers.append(service.http.get("/health", timeout=30).status_code)
        return encode(text)

    monkeypatch.setattr(service.decoder.tokenizer, "encode", ask_for_health_first)
    assert service.http.post(route, json=body | {"max_new_tokens": 2}).is_success
    assert set(answers) == {200}


def test_a_full_queue_is_noticed_before_a_body_is_parsed(held):
    streams = [held.decoder.stream(TEXT) for _ in range(3)]
    assert held.http.post("/generate", content=b"{").status_code == 503
    for stream in streams:
        stream.close()


def test_no_client_may_take_every_slot_of_a_large_batch_for_its_beams(zoo, tmp_path):
    with serving(export(zoo.folder("t5"), tmp_path / "bundle", max_batch_size=17)) as large:
        answers = [large.http.post("/generate", json={"text": "a", "num_beams": n, "max_length": 3}) for n in (16, 17)]
    assert [answer.status_code for answer in answers] == [200, 400] and "The limit is 16" in answers[1].text
