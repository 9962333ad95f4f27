"""Ray Serve and Ray Data, on a local Ray of the tests' own."""

import json
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pytest
from support import docs
from support.service import TEXT, events, eventually, free_ports
from support.speech import ONE_ATTEMPT, sound, write_audio

from specdec import runtime
from specdec.runtime.search.greedy import GreedySearch

# Read when Ray is imported. Without cluster mode, it binds to loopback only.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
ray = pytest.importorskip("ray")

from ray import serve

from specdec.runtime.serving import ray_data, ray_serve

T5 = "t5-v1.1", "int8"


@pytest.fixture(scope="module")
def cluster():
    """Start Ray, and give the folder of its logs."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage reporting off.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", scratch)
        # Serve kills a proxy that takes 5 s to start or 10 s for its health checks, as it may on a busy machine.
        for check in ("READY", "HEALTH"):
            patch.setenv(f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S", "120")
        ray.init(
            "local",
            num_cpus=4,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=10**8,
            _temp_dir=scratch,
            _node_ip_address="127.0.0.1",
        )
        yield Path(scratch, "session_latest/logs")
        ray.shutdown()


@pytest.fixture(scope="module")
def proxy_port(cluster):
    (port,) = free_ports(1)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    yield port
    serve.shutdown()


@pytest.fixture
def http(proxy_port, monkeypatch):
    """A client of the application that the test runs, which is deleted afterwards."""
    # By default Serve takes up to 10 s to notice a dead replica, and 2 s to stop an idle one.
    prompt = partial(serve.deployment, health_check_period_s=1, graceful_shutdown_wait_loop_s=0.1)
    monkeypatch.setattr(serve, "deployment", prompt)
    with httpx.Client(base_url=f"http://127.0.0.1:{proxy_port}", timeout=120, trust_env=False) as client:
        yield client
    serve.delete("default")


def replicas():
    """The process of each running replica."""
    details = serve.context._get_global_client().get_serve_details()["applications"]["default"]["deployments"]
    return {each["pid"] for each in details["specdec"]["replicas"] if each["state"] == "RUNNING"}


def test_with_a_replica_killed_under_load_answers_are_right_or_errors_and_capacity_returns(zoo, http):
    options, outcomes, stop = {"max_new_tokens": 60, "min_new_tokens": 60}, [], threading.Event()
    expected = zoo.decoder(*T5).generate(TEXT, **options)

    def load():
        while not stop.is_set():
            response = http.post("/generate", json={"text": TEXT, **options})
            outcomes.append(response.status_code)
            if response.is_success:
                assert response.json()["token_ids"] == expected.token_ids
            else:  # Ray's own answer for the dead replica; an error of ours would be JSON
                assert (response.status_code, response.text) == (500, "Internal Server Error")
            stop.wait(0.2)

    serve.run(ray_serve.app({"bundle": str(zoo.bundle(*T5)), "min_replicas": "2", "max_replicas": "2"}))
    streamed = events(http.post("/generate", json={"text": TEXT, "stream": True, **options}))
    assert "".join(event["text"] for event in streamed) == expected.text
    assert http.post("/v1/completions", json={"prompt": TEXT, "echo": True}).status_code == 400
    assert http.get("/health").is_success and "specdec_batch_size" in http.get("/metrics").text
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            eventually(lambda: len(outcomes) > 10)
            victim, _ = replicas()
            os.kill(victim, signal.SIGKILL)
            eventually(lambda: len(replicas() - {victim}) == 2)
            recovered = len(outcomes) + 4
            eventually(lambda: len(outcomes) > recovered + 10)
        finally:
            stop.set()
        for client in clients:
            client.result()
    assert set(outcomes[:10]) == set(outcomes[recovered:]) == {200}


def test_a_replica_serves_several_models_with_defaults_chat_and_a_log(zoo, cluster, http):
    bundles = f"one={zoo.bundle(*T5)},two={zoo.bundle('bart')}"
    arguments = {"bundles": bundles, "max_new_tokens": "5", "suppress_tokens": "7,8", "log_format": "json"}
    serve.run(ray_serve.app(arguments))
    for name, decoder in (("one", zoo.decoder(*T5)), ("two", zoo.decoder("bart"))):
        body = {"model": name, "messages": [{"role": "user", "content": TEXT}]}
        answer = http.post("/v1/chat/completions", json=body, headers={"X-Request-ID": f"for-{name}"})
        expected = decoder.generate(TEXT, max_new_tokens=5, suppress_tokens=[7, 8])
        assert answer.json()["choices"][0]["token_ids"] == expected.token_ids
        assert answer.headers.get_list("X-Request-ID") == [f"for-{name}"]
    unknown = http.post("/generate", json={"model": "three", "text": TEXT})
    assert unknown.status_code == 404 and "one, two" in unknown.text
    assert [model["defaults"]["suppress_tokens"] for model in http.get("/info").json()["models"]] == [[7, 8]] * 2
    assert http.get("/ready").is_success and http.get("/docs-assets/swagger-ui-bundle.js").is_success
    assert 'specdec_output_tokens_total{model="two"} 5' in http.get("/metrics").text
    (pid,) = replicas()
    (log,) = cluster.glob(f"worker-*-{pid}.err")
    eventually(lambda: unknown.headers["X-Request-ID"] in log.read_text())
    (line,) = (json.loads(line) for line in log.read_text().splitlines() if "for-two" in line)
    assert (line["model"], line["output_tokens"]) == ("two", 5)


def test_a_replica_takes_recordings_over_http_and_through_a_handle(zoo, whisper, cluster, http, tmp_path):
    file = write_audio(tmp_path / "talk.wav", sound(5))
    bundles = f"text={zoo.bundle(*T5)},speech={whisper.bundle('int8')}"
    defaults = {"language": "de", "word_timestamps": "true", "logprob_threshold": "none", "truncate": "true"}
    handle = serve.run(ray_serve.app({"bundles": bundles, "max_audio_bytes": "400000", **defaults}))
    expected = whisper.decoder("int8").transcribe(file, language="de", word_timestamps=True, logprob_threshold=None)

    def post(content):
        form = {"model": "speech", "response_format": "verbose_json"}
        return http.post("/v1/audio/transcriptions", files={"file": content}, data=form)

    answer = post(file.read_bytes()).json()
    assert (answer["text"], answer["language"]) == (expected.text.strip(), "german") and answer["words"]
    assert post(bytes(400_001)).status_code == 413
    for audio in (file.read_bytes(), sound(5)):
        assert handle.transcribe.remote(audio, model="speech").result().text == expected.text
    with pytest.raises(runtime.InputError, match="opens no paths"):
        handle.transcribe.remote(str(file), model="speech").result()
    with pytest.raises(runtime.InputError, match="Klingon"):
        handle.transcribe.remote(sound(1), model="speech", language="Klingon").result()
    assert handle.generate.remote("a " * 900, model="text", max_new_tokens=2).result().truncated
    assert 'specdec_audio_seconds_total{model="speech"} 15' in http.get("/metrics").text
    (pid,) = replicas()
    (log,) = cluster.glob(f"worker-*-{pid}.err")
    eventually(lambda: log.read_text().count("audio_seconds=5.0") == 3)
    logs = [log, *cluster.glob("serve/replica_*.log")]
    assert len(logs) > 1 and not [each for each in logs if "Klingon" in each.read_text()]


def test_the_docs_example_for_recordings_in_ray_data_runs(whisper, cluster, tmp_path):
    (tmp_path / "recordings").mkdir()
    files = [write_audio(tmp_path / f"recordings/{seed}.wav", sound(3, seed)) for seed in range(3)]
    (tmp_path / "recordings/notes.txt").write_text(str(files[0]))
    (example,) = (each for each in docs.python_examples() if "import Transcribe" in each.code)
    exec(example.code.replace("/models/whisper", str(whisper.bundle("int8"))).replace("/data/", f"{tmp_path}/"), {})
    written = "".join(file.read_text() for file in (tmp_path / "transcripts").iterdir())
    *rows, bad = sorted(map(json.loads, written.splitlines()), key=lambda row: row["path"])
    expected = whisper.decoder("int8").transcribe_batch(files, language="en")
    assert [(row["output"], row["language"], row["duration"]) for row in rows] == [(e.text, "en", 3) for e in expected]
    assert [each["end"] for each in json.loads(rows[0]["segments"])] == [each.end for each in expected[0].segments]
    assert "is not audio" in bad["error"] and (bad["output"], bad["segments"]) == ("", "[]")


def test_a_column_of_recordings_may_hold_paths_or_samples(whisper, tmp_path):
    transcribe = ray_data.Transcribe(str(whisper.bundle("int8")), **ONE_ATTEMPT)
    expected = whisper.decoder("int8").transcribe(sound(3), **ONE_ATTEMPT).text
    paths = np.array([str(write_audio(tmp_path / "talk.wav", sound(3))), None, "missing.wav"], object)
    rows = transcribe({"audio": paths})
    assert rows["output"] == [expected, "", ""] and list(map(bool, rows["error"])) == [False, True, True]
    assert transcribe({"audio": np.stack([sound(3)] * 2)})["output"] == [expected] * 2
    with pytest.raises(runtime.InputError, match="Set column to one of: bytes, path"):
        transcribe({"bytes": [b""], "path": [""]})


def test_the_docs_example_for_ray_data_runs_and_keeps_bad_and_blank_rows(zoo, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "articles").mkdir()
    texts = [None, " ", TEXT, "a " * 900, *(f"line {n}" for n in range(8))]
    lines = [json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts)]
    for part in range(2):
        (tmp_path / f"articles/{part}.json").write_text("".join(lines[part::2]))
    (example,) = (each for each in docs.python_examples() if "import Generate" in each.code)
    exec(example.code.replace("/models/bart", str(zoo.bundle(*T5))).replace("/data/", f"{tmp_path}/"), {})
    written = "".join(file.read_text() for file in (tmp_path / "summaries").iterdir())
    bad, blank, *rest = sorted(map(json.loads, written.splitlines()), key=lambda row: row["id"])
    expected = zoo.decoder(*T5).generate_batch(texts[2:], truncate=True)
    assert [row["output"] for row in rest] == [result.text for result in expected]
    assert "is a str" in bad["error"] and blank["output"] == blank["error"] == ""


def test_ray_data_overwrites_no_column_and_keeps_arrows_types(zoo, whisper):
    table = pa.table(
        {"text": pa.array([TEXT, None]).dictionary_encode(), "output": ["mine", "too"], "id": [2**60 + 1, None]}
    )
    with pytest.raises(runtime.InputError, match=r"overwritten: output\. .*column_prefix"):
        ray_data.Generate(str(zoo.bundle(*T5)))(table.to_pydict())
    rows = ray_data.Generate(str(zoo.bundle(*T5)), column_prefix="de_", max_new_tokens=4)(table)
    assert rows.select(table.column_names) == table
    assert rows["de_output"].to_pylist() == [zoo.decoder(*T5).generate(TEXT, max_new_tokens=4).text, ""]
    transcribe = ray_data.Transcribe(str(whisper.bundle("int8")), **ONE_ATTEMPT)
    with pytest.raises(runtime.InputError, match="overwritten: language, duration"):
        transcribe(pa.table({"audio": [b""], "duration": [1], "language": ["de"]}))
    expected = whisper.decoder("int8").transcribe(sound(3), **ONE_ATTEMPT).text
    for samples in (pa.array([sound(3)]), pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([sound(3)]))):
        assert transcribe(pa.table({"audio": samples}))["output"].to_pylist() == [expected]


def test_a_null_among_one_rows_token_ids_spoils_no_other_row(zoo):
    rows = ray_data.Generate(str(zoo.bundle(*T5)), max_new_tokens=4)(pa.table({"text": [[5, 6, 1], [7, None]]}))
    assert rows["output"].to_pylist() == [zoo.decoder(*T5).generate([5, 6, 1], max_new_tokens=4).text, ""]
    assert [bool(error) for error in rows["error"].to_pylist()] == [False, True]


def test_an_unknown_argument_is_named():
    with pytest.raises(runtime.InputError, match=r"replicas.*The arguments are"):
        ray_serve.app({"bundle": "b", "replicas": "2"})
    with pytest.raises(runtime.InputError, match="Bad option num_beams"):
        ray_serve.app({"bundle": "b", "num_beams": "many"})
    with pytest.raises(runtime.InputError, match="no bundle"):
        ray_serve.app({})


def test_a_row_that_times_out_or_overflows_fails_alone(zoo, monkeypatch):
    late = ray_data.Generate(str(zoo.bundle(*T5)), timeout=1e-9)({"text": [TEXT, "", "a " * 900]})
    assert ["timeout" in late["error"][0], late["error"][1], "limit of 350" in late["error"][2]] == [True, "", True]

    generate, accept = ray_data.Generate(str(zoo.bundle(*T5)), max_new_tokens=4), GreedySearch.accept

    def overflowing(search, rows, verdicts):
        (hypothesis,) = search.hypotheses
        if hypothesis.source.encoded_length == 2:
            raise runtime.DeviceError("The logits are not finite.")
        return accept(search, rows, verdicts)

    expected = generate({"text": [TEXT]})["output"][0]
    monkeypatch.setattr(GreedySearch, "accept", overflowing)
    rows = generate({"text": [TEXT, "a", TEXT]})
    assert (rows["output"], rows["error"]) == ([expected, "", expected], ["", "The logits are not finite.", ""])
