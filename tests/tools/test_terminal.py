"""What a model writes cannot command a terminal."""

import json
import os
import sys
from unittest import mock

import pytest
from support.speech import sound, write_audio

from specdec.runtime.text.tokenizer import Tokenizer

pytestmark = pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")

HOSTILE = "a\x1b]0;title\x07b\x9b2J\x08\x7fc"
SHOWN = r"a\u001b]0;title\u0007b\u009b2J\u0008\u007fc"


@pytest.fixture
def on_terminal(cli, monkeypatch):
    """Run a command with a model that writes HOSTILE, and return what a terminal receives. TTY stands for its name."""
    monkeypatch.delenv("NO_COLOR", raising=False)

    def run(*arguments):
        monkeypatch.setattr(Tokenizer, "decode", lambda *_, **__: HOSTILE)  # only now, since export checks it
        screen, terminal = os.openpty()
        with open(terminal, "w") as stdout, mock.patch.object(sys, "stdout", stdout):  # noqa: PTH123
            assert cli(*(os.ttyname(terminal) if each == "TTY" else each for each in arguments)).status == 0
            stdout.write("\0")
        received = b""
        while not received.endswith(b"\0"):
            received += os.read(screen, 1 << 16)
        os.close(screen)
        return received[:-1].decode().strip()

    return run


def test_run_shows_control_characters_as_escapes(zoo, cli, on_terminal):
    command = "run", zoo.bundle("t5-v1.1"), "the rain", "--max-new-tokens", 2
    assert on_terminal(*command) == on_terminal(*command, "-o", "TTY") == SHOWN
    as_json = on_terminal(*command, "--json")
    assert as_json.isprintable() and json.loads(as_json)["text"] == HOSTILE
    assert SHOWN in on_terminal(*command, "--trace") and "\x1b[0m" in on_terminal(*command, "--trace")
    assert cli(*command).out == f"{HOSTILE}\n"  # a pipe or a file gets the model's own text


@pytest.mark.parametrize("kind", ["txt", "srt", "json"])
def test_transcribe_does_too(whisper, on_terminal, tmp_path, kind):
    file = write_audio(tmp_path / "talk.wav", sound(1))
    flags = "--output-format", kind, "--no-word-timestamps", "--max-new-tokens", 6, "--temperature", 0
    shown = on_terminal("transcribe", whisper.bundle(), file, *flags)
    assert "title" in shown and shown.replace("\r\n", "").isprintable()
