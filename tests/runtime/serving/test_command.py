"""`specdec serve` as an operator sees it: its flags, its log and its way of stopping."""

import json
import logging
import os
import re
import shlex
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import native
from support.service import KEY, TEXT, events, eventually, serving_command

from specdec.runtime.serving import logs

pytestmark = pytest.mark.skipif(os.name == "nt", reason="no SIGTERM")

SECRET = "zebra"
HOSTILE_ID = 'a" status=200 \\n %s {0} <b>'


def stopped_log(service):
    service.process.terminate()
    lines = service.process.stderr.read().splitlines()
    assert service.process.wait(120) == 0
    return lines


def from_logfmt(line):
    return dict(word.split("=", 1) for word in shlex.split(line))


def begin_request(service, body):
    """A request that is in flight until the last byte of its body is sent."""
    client = socket.create_connection(("127.0.0.1", service.port))
    head = f"POST /generate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body) + 1}"
    client.sendall(f"{head}\r\nExpect: 100-continue\r\n\r\n".encode())
    assert client.recv(4096).startswith(b"HTTP/1.1 100")
    client.sendall(body.encode())
    return client


def test_request_options_become_every_models_defaults(zoo):
    native.need_kernels()
    bundles = f"a={zoo.bundle('t5-v1.1', 'int8')}", zoo.bundle("bart")
    options = {"num_beams": 2, "truncate": True, "max_new_tokens": 6}
    long = "a b " * 900
    with serving_command(*bundles, "--num-beams", 2, "--truncate", "--max-new-tokens", 6, "--batch-size", 2) as service:
        assert "a on cpu with native-cpu; bart-fp32 on cpu with native-cpu" in service.first_line
        for name, decoder in (("a", zoo.decoder("t5-v1.1", "int8")), ("bart-fp32", zoo.decoder("bart"))):
            expected = decoder.generate(long, num_return_sequences=2, **options)
            answer = service.http.post("/v1/completions", json={"model": name, "prompt": long, "n": 2}).json()
            assert [each["text"] for each in answer["choices"]] == [expected.text, expected.alternatives[0].text]
            own = service.http.post("/generate", json={"model": name, "text": long, "truncate": False})
            assert own.status_code == 400
        assert service.http.get("/info").json()["models"][0]["limits"]["batch_size"] == 4


def test_beside_a_text_model_a_speech_model_gets_the_defaults_of_its_own_kind(zoo, whisper, cli):
    flags = "--language", "de", "--no-vad-filter", "--word-timestamps", "--truncate", "--max-new-tokens", 6
    with serving_command(f"text={zoo.bundle('bart')}", f"speech={whisper.bundle()}", *flags) as service:
        text, speech = (model["defaults"] for model in service.http.get("/info").json()["models"])
    assert text.items() >= {"truncate": True, "max_new_tokens": 6}.items() and "language" not in text
    assert speech.items() >= {"language": "de", "word_timestamps": True, "max_new_tokens": 6}.items()
    done = cli("serve", zoo.bundle("bart"), "--port", 0, "--word-timestamps")  # which no model would use
    assert done.status == 2


@pytest.mark.parametrize(("log_format", "parse"), [("text", from_logfmt), ("json", json.loads)])
def test_each_request_has_one_line_with_its_id_and_none_of_its_text(zoo, log_format, parse):
    body = {"text": f"{SECRET} rain", "max_new_tokens": 5, "min_new_tokens": 5}
    with serving_command(f"m={zoo.bundle('t5-v1.1', 'int8')}", "--log-format", log_format) as service:
        http = service.http
        answers = [
            http.post("/generate", json=body, headers={"X-Request-ID": HOSTILE_ID}),
            http.post("/generate", json=body | {"stream": True, "temperature": 2}),  # which Python warns of
            http.post(f"/generate?{SECRET}", json=body | {"beta": SECRET}, headers={"X-Request-ID": "x" * 201}),
            http.post("/generate", json=body | {"model": SECRET}, headers={"X-Request-ID": b"\xe9\t\x85"}),
            http.get(f"/{SECRET}"),
            http.get(f"/v1/models/{SECRET}", headers={"Authorization": SECRET}),
            http.post("/generate", json=body | {SECRET: 1}),
        ]
        assert all(http.get(probe).is_success for probe in ("/health", "/ready", "/metrics"))  # these get no line
        lines = stopped_log(service)
    ids = [answer.headers["X-Request-ID"] for answer in answers]
    assert ids[0] == HOSTILE_ID and all(re.fullmatch("[0-9a-f]{32}", each) for each in ids[1:])
    assert SECRET not in "".join(lines) and any("has no effect" in line for line in lines)
    if log_format == "json":
        assert {json.loads(line)["level"] for line in (service.first_line, *lines)} == {"info", "warning"}
    logged = [{name: str(value) for name, value in parse(line).items()} for line in lines if "total_ms" in line]
    logged.sort(key=lambda line: ids.index(line["id"]))  # a stream's line may come after the next request's
    statuses = ["200", "200", "400", "404", "404", "401", "400"]
    assert [(line["id"], line["status"]) for line in logged] == list(zip(ids, statuses, strict=True))
    tokens = str(len(zoo.decoder("t5-v1.1", "int8").tokenize(body["text"])))
    expected = {"route": "/generate", "model": "m", "source_tokens": tokens, "output_tokens": "5"}
    for line in logged[:2]:
        assert line.items() >= expected.items() and float(line["queue_ms"]) <= float(line["total_ms"])
    assert "first_piece_ms" in logged[1] and logged[2]["finish_reason"] == "invalid"
    assert [(line["error"], line.get("param")) for line in logged[2:]] == [
        ("invalid_value", "beta"),
        ("model_not_found", "model"),
        ("unknown_url", None),
        ("invalid_api_key", None),
        ("unknown_parameter", None),
    ]


def test_a_log_that_nobody_reads_holds_up_no_request_nor_the_exit(whisper):
    headers = {"X-Request-ID": "x" * 200, "Content-Type": "multipart/form-data; boundary=B"}
    with serving_command(whisper.bundle(), "--log-format", "json") as service:
        for _ in range(400):  # far more than a pipe holds. The library that parses the form logs each one too
            assert service.http.post("/v1/audio/transcriptions", content="--C\r\n", headers=headers).status_code == 400
        service.process.terminate()
        assert service.process.wait(120) == 0
        assert len([json.loads(line) for line in service.process.stderr.read().splitlines()[:-1]]) > 100


def test_whatever_a_library_logs_or_prints_is_json_too(capfd):
    with logs.logging_to_stderr("json"):
        logging.getLogger("another.library").warning("two\nlines")
        logging.getLogger("asyncio").error("%d", "no number")
        print("printed", "in parts", file=sys.stderr)
    messages = [json.loads(line)["message"] for line in capfd.readouterr().err.splitlines()]
    assert (messages[0], messages[-1]) == ("two\nlines", "printed in parts") and "TypeError" in str(messages)


def test_lines_that_were_dropped_are_counted_once_the_log_is_read_again(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(logs, "_STDERR", writing)
    monkeypatch.setattr(logs, "_MAX_WAITING_LINES", 5)
    log = logging.getLogger()
    with open(reading) as pipe, ThreadPoolExecutor(1) as pool:  # noqa: PTH123
        with logs.logging_to_stderr("text"):
            for _ in range(100):
                log.warning("x" * 20_000)
            read = pool.submit(pipe.readlines)
            eventually(log.handlers[0]._lines.empty)
            log.warning("last")
        os.close(writing)
        lines = read.result()
    lost = [int(line.rpartition(" ")[2]) for line in lines if line.startswith("Lines lost")]
    assert lines[-1] == "last\n" and lost and sum(lost) + sum(line[0] == "x" for line in lines) == 100


def test_it_listens_on_loopback_and_finishes_its_streams_on_sigterm(zoo, cli):
    """In fp32, which is slow enough that the streams are still running at the signal."""
    with serving_command(zoo.bundle("t5-v1.1"), "--batch-size", 1) as service:
        assert "Choose another" in cli("serve", zoo.bundle("t5"), "--port", service.port).err
        http = service.http
        assert http.post("/generate", json={}, headers={"Authorization": ""}).status_code == 401
        body = {"text": TEXT, "stream": True, "min_new_tokens": 250, "no_repeat_ngram_size": 2, "draft_length": 0}
        responses = [http.send(http.build_request("POST", "/generate", json=body), stream=True) for _ in range(3)]
        service.process.send_signal(signal.SIGTERM)
        assert [len(events(each)[-1]["result"]["token_ids"]) > 250 for each in responses] == [True] * 3
        assert service.process.wait(120) == 0


def test_while_it_drains_it_is_alive_but_not_ready_and_takes_nothing_new(zoo):
    with (
        serving_command(zoo.bundle("t5-v1.1", "int8")) as service,
        begin_request(service, json.dumps({"text": TEXT})) as client,
    ):
        assert service.http.get("/ready").json() == {"ready": True, "draining": False}
        service.process.terminate()
        eventually(lambda: service.http.get("/ready").status_code == 503)
        refused = service.http.post("/generate", json={"text": TEXT})
        assert (refused.status_code, refused.headers["Connection"]) == (503, "close") and "stopping" in refused.text
        assert service.http.get("/health").is_success
        client.sendall(b" ")
        assert client.recv(4096).startswith(b"HTTP/1.1 200")
        assert service.process.wait(120) == 0


def test_for_the_drain_delay_it_still_takes_requests(zoo):
    with serving_command(zoo.bundle("t5-v1.1", "int8"), "--drain-delay", 3600) as service:
        service.process.terminate()
        eventually(lambda: service.http.get("/ready").status_code == 503)
        assert service.http.post("/generate", json={"text": TEXT, "max_new_tokens": 2}).is_success
        service.process.send_signal(signal.SIGINT)  # after a first signal, Ctrl-C does not wait
        assert service.process.wait(120) == 130


def test_an_idle_connection_outlasts_uvicorns_five_seconds_unless_told_otherwise(zoo):
    def answers(client):
        client.sendall(b"HEAD /docs HTTP/1.1\r\nHost: x\r\n\r\n")
        return client.recv(4096).startswith(b"HTTP/1.1")

    def connect(service):
        return socket.create_connection(("127.0.0.1", service.port), timeout=120)

    bundle = zoo.bundle("t5-v1.1", "int8")
    with serving_command(bundle) as usual, connect(usual) as kept:
        assert answers(kept)
        uvicorn_would_close = time.monotonic() + 5.5
        with serving_command(bundle, "--keep-alive", 1) as impatient, connect(impatient) as closed:
            assert answers(closed) and closed.recv(1) == b""
        eventually(lambda: time.monotonic() > uvicorn_would_close)
        assert answers(kept)
