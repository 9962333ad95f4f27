"""A download from Hugging Face shows a progress bar, and a cached model shows none. A local server plays the hub."""

import hashlib
import io
import json
import threading
from contextlib import redirect_stderr
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import transformers
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

from specdec.export import export
from specdec.export.checkpoints.libraries import quiet_transformers
from specdec.export.training.train import train
from specdec.tools.verify.reference import Reference

MODEL = "someone/model"
COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        files = self.server.files
        path = self.path.partition("?")[0]
        if "/resolve/" in path:
            name = path.rpartition("/")[2]
            return (200, files[name]) if name in files else (404, b"")
        if path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            return 200, json.dumps(listing).encode()
        if "/tree/" in path:
            return 404, b""
        return 200, json.dumps({"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()

    def do_GET(self):
        status, body = self.answer()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(lab, tmp_path, monkeypatch):
    """Serves the toy model to an empty cache, with the libraries' bars on as they are for a user."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {file.name: file.read_bytes() for file in lab.model("bart").iterdir()}
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)  # a cached client keeps its endpoint
    transformers.logging.enable_progress_bar()
    yield
    transformers.logging.disable_progress_bar()
    server.shutdown()
    server.server_close()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def drawn_by(function, *arguments, **settings):
    with redirect_stderr(Terminal()) as terminal:
        function(*arguments, **settings)
    return terminal.getvalue()


def test_export_shows_a_download_and_then_nothing_does(lab, tmp_path):
    first = drawn_by(export, MODEL, tmp_path / "first")
    assert "100%" in first and "Fetching" not in first and first.endswith("\n")
    assert drawn_by(export, MODEL, tmp_path / "second") == ""
    assert "\r" not in drawn_by(train, MODEL, lab.texts, tmp_path / "model.pt", max_steps=1, device="cpu")
    assert drawn_by(Reference, MODEL) == ""
    assert transformers.logging.is_progress_bar_enabled() and not are_progress_bars_disabled()


def test_verify_shows_a_download_but_not_the_loading_of_weights():
    drawn = drawn_by(Reference, MODEL)
    assert "model.safetensors" in drawn and "Loading weights" not in drawn


def test_bars_that_the_user_turned_off_stay_off(tmp_path):
    disable_progress_bars()
    assert drawn_by(export, MODEL, tmp_path / "bundle") == ""
    assert are_progress_bars_disabled()


def test_a_group_of_bars_that_the_user_turned_off_stays_off():
    disable_progress_bars("huggingface_hub.http_get")
    with quiet_transformers():
        pass
    assert are_progress_bars_disabled("huggingface_hub.http_get") and not are_progress_bars_disabled()
