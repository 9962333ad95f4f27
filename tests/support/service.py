"""The HTTP service on a real socket, on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from specdec import runtime
from specdec.runtime.serving.app import create_app

KEY = "sesame"
TEXT = "the rain is near"


def eventually(condition):
    deadline = time.monotonic() + 120  # only so that a failure ends
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


@contextmanager
def serving(bundle, **options):
    with runtime.Decoder(bundle, "cpu", **options) as decoder, listening(create_app(decoder, KEY, 50_000)) as service:
        service.decoder = decoder
        yield service


@contextmanager
def listening(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"Authorization": f"Bearer {KEY}"}
        thread.start()
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield SimpleNamespace(url=url, http=http, headers=headers)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving_command(*arguments, program=(sys.executable, "-P", "-m", "specdec", "serve"), **variables):
    """`specdec serve` in a process of its own. `process.stderr` has the log, after `first_line`."""
    command = [*program, *map(str, arguments), "--port", "0"]
    environment = os.environ | {"SPECDEC_API_KEY": KEY} | variables
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            first = next(line for line in process.stderr if "Serving" in line)
            url, port = re.search(r"(http://127\.0\.0\.1:(\d+))", first).groups()
            headers = {"Authorization": f"Bearer {KEY}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield SimpleNamespace(process=process, first_line=first, url=url, port=int(port), http=http)
        finally:
            process.kill()


def openai_client(service):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key=KEY, max_retries=0)


def metrics(service):
    """By the sample's name and its labels' values."""
    families = text_string_to_metric_families(service.http.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line]
