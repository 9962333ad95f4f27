"""Lines are the same however their bytes arrive, and one endless line is refused."""

import io
import sys
from types import SimpleNamespace

import pytest

from specdec import runtime
from specdec.runtime.records import files


class Pipe(io.RawIOBase):
    def __init__(self, chunks):
        self.chunks = list(chunks)

    def readable(self):
        return True

    def readinto(self, buffer):
        chunk = self.chunks.pop(0) if self.chunks else b""
        buffer[: len(chunk)] = chunk
        return len(chunk)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([b"one\rtwo", b" rest\nsecond\n"], ["one\rtwo rest", "second"]),
        ([b"one\r", b"two\r", b"three\r"], ["one", "two", "three"]),
        ([b"one\r", b"\ncaf\xc3", b"\xa9"], ["one", "café"]),
        ([], []),
    ],
)
def test_a_pipes_timing_changes_no_line_and_the_pipe_stays_open(monkeypatch, chunks, expected):
    pipe = Pipe(chunks)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(pipe)))
    with files.open_lines("-") as lines:
        assert [line.text for line in lines] == expected
    assert not pipe.closed


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_the_limit_is_on_a_line_and_not_on_the_file(tmp_path, monkeypatch, ending):
    monkeypatch.setattr("specdec.runtime.records.lines.MAX_LINE_LENGTH", 20)
    texts = [f"text {number}" for number in range(30)]
    (tmp_path / "in").write_bytes(ending.join([*texts, "x" * 99, "after"]).encode())
    found = []
    with pytest.raises(runtime.InputError, match="line 31: the line is over"):  # noqa: SIM117
        with files.open_lines(str(tmp_path / "in")) as lines:
            found.extend(line.text for line in lines)
    assert found == texts


@pytest.mark.parametrize("line", ['["Hello," he said. "Bye"]', "[music] {laughs}", '{"unquoted" text}'])
def test_text_that_only_looks_like_json_is_text(tmp_path, line):
    (tmp_path / "in").write_text(line)
    assert [each.text for each in files.read_lines(str(tmp_path / "in"))] == [line]


def test_the_end_of_input_is_not_asked_for_again_and_again(monkeypatch):
    """At a terminal, each time takes a Ctrl-D."""
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(Pipe([b"", b"", b"typed later\n"]))))
    with files.open_lines("-") as lines:
        assert list(lines) == []
