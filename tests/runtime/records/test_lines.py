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


def test_a_named_encoding_gives_the_result_of_the_same_table_in_utf_8(zoo, cli):
    table = "name,text\r\nCafé – €9,the café\r\n"
    command = "run", zoo.bundle("bart"), "--output-field", "de", "--max-new-tokens", 4
    expected = cli(*command, stdin=table.encode("utf-8-sig")).out
    assert expected.startswith("\ufeffname,text,de\r\nCafé – €9,the café,")
    for encoding in ("cp1252", "utf-8-sig", "utf-16-be"):
        assert cli(*command, "--encoding", encoding, stdin=table.encode(encoding)).out == expected
    assert cli(*command, "--encoding", "cp1252", stdin=table.encode("utf-8-sig")).out == expected
    for flags, message in [
        ((), "such as --encoding cp1252"),
        (("--encoding", "ansi-ish"), "Unknown encoding 'ansi-ish'"),
        (("--encoding", "hex"), "Unknown encoding 'hex'"),
        (("--encoding", "utf-16"), "Check --encoding"),
    ]:
        refused = cli(*command, *flags, stdin=table.encode("cp1252"))
        assert refused.status == 1 and message in refused.err


def test_a_file_with_wrapped_lines_gets_one_warning(zoo, cli):
    wrapped = b"A title\nThe committee has decided that the new\nbridge will be built, and that it will be\nred.\n"
    command = "run", zoo.bundle("t5"), "--max-new-tokens", 1
    assert cli(*command, stdin=wrapped).err.count("line 2: the text seems to be wrapped") == 1
    assert "wrapped" not in cli(*command, stdin=wrapped.replace(b"\n", b".\n")).err
