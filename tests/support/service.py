"""The HTTP service on a real socket, on loopback."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import uvicorn

from specdec import runtime
from specdec.runtime.serving.app import create_app

KEY = "sesame"
TEXT = "the rain is near"


def eventually(condition):
    deadline = time.monotonic() + 120  # only so that a failure ends
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(bundle, **options):
    with runtime.Decoder(bundle, "cpu", **options) as decoder, socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(decoder, KEY, 50_000), log_level="warning"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"Authorization": f"Bearer {KEY}"}
        thread.start()
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield SimpleNamespace(decoder=decoder, url=url, http=http, headers=headers)
        finally:
            server.should_exit = True
            thread.join()


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line]
