"""The commands, and the files that they read."""

import bz2
import json
import lzma
import re
import shlex
import subprocess
import sys
import threading

import pytest
from support import tiny

from specdec.runtime.options import TEXT_OPTIONS

TEXTS = ["First line é.", "", "東京 \u2028 third\x0cline", "   ", "The last."]
SHORT = ("--max-new-tokens", 8, "--no-repeat-ngram-size", 1)
PLAIN = "\n".join(TEXTS) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)


@pytest.fixture
def bundle(zoo):
    return zoo.bundle("t5-v1.1")


@pytest.fixture
def expected(zoo):
    decoder = zoo.decoder("t5-v1.1")
    return [decoder.generate(t, max_new_tokens=8, no_repeat_ngram_size=1).text if t.strip() else "" for t in TEXTS]


@pytest.mark.parametrize("content", [PLAIN, JSONL], ids=["text", "jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip("\n").encode(),
    ],
)
def test_however_a_file_was_saved_the_lines_stay_aligned(bundle, expected, cli, tmp_path, content, save):
    (tmp_path / "in").write_bytes(save(content))
    assert cli("run", bundle, "-i", tmp_path / "in", *SHORT).out.split("\n") == [*expected, ""]
    assert cli("run", bundle, *SHORT, stdin=save(content)).out.split("\n") == [*expected, ""]


def test_texts_as_arguments_with_json_to_a_file(zoo, bundle, expected, cli, tmp_path):
    done = cli("run", bundle, "--json", TEXTS[0], "", *SHORT, TEXTS[4], "-o", tmp_path / "out")
    records = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert (done.status, done.out) == (0, "")
    assert [record["text"] for record in records] == [expected[0], "", expected[4]]
    assert records[0]["finish_reason"] == "length" and sum(records[0]["stats"]["tokens_by_step"]) == 8
    assert "stopped at the length limit: 2" in done.err


def test_a_line_break_in_an_output_does_not_shift_the_lines(zoo, cli):
    newline = tiny.make_tokenizer("bart")("\n")["input_ids"][1]
    done = cli("run", zoo.bundle("bart"), "a", "b", "--forced-bos-token-id", newline, *SHORT)
    assert len(done.out.splitlines()) == 2


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"txt": "a"}', 'no "text" string'),
        (b'{"text": 5}', 'no "text" string'),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "%s"}' % (b"a " * 400), "limit of 350"),
    ],
)
def test_a_bad_line_is_named_and_the_results_before_it_are_kept(bundle, expected, cli, tmp_path, bad, message):
    (tmp_path / "in.jsonl").write_bytes(JSONL.encode() + b"\n" + bad + b'\n{"text": "after"}\n')
    done = cli("run", bundle, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out", *SHORT)
    assert done.status == 1
    assert re.search(f"in.jsonl, line 7: .*{message}", done.err.splitlines()[-1])
    assert (tmp_path / "out").read_text().split("\n") == [*expected, "", ""]


def test_no_file_is_lost_to_a_mistake(bundle, cli, tmp_path):
    file = tmp_path / "file"
    file.write_text("precious\n")
    assert cli("run", bundle, "-i", file, "-o", file).status == 2
    assert cli("run", bundle, "-i", tmp_path / "absent", "-o", file).status == 1
    assert cli("run", bundle, "-o", file, stdin=b"\xff\n").status == 1
    assert file.read_text() == "precious\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("run BUNDLE a --draft-length some", 2, 'Expected "auto" or a whole number'),
        ("run BUNDLE a --draft-length none", 2, 'Expected "auto" or a whole number'),
        ("run BUNDLE a --top-k 1.5", 2, "top_k=1.5"),
        ("run BUNDLE a --suppress-tokens a,b", 2, "whole numbers separated by commas"),
        ("train MODEL -i - -o model.pt --design wide", 2, "attached, independent, heads"),
        ("run BUNDLE a --beta 0", 2, "beta=0"),
        ("run BUNDLE a --max-new-tokens 9999", 2, "limit of 340"),
        ("run BUNDLE a --no-such-flag", 2, "--no-such-flag"),
        ("run BUNDLE a --json --trace", 2, "not both"),
        ("run BUNDLE a -i file", 2, "not both"),
        ("run BUNDLE a --batch-size 7", 2, "limit of 6"),
        ("bench BUNDLE -i -", 1, "holds no text"),
        ("translate", 2, "invalid choice"),
        ("export MODEL --precision int4", 2, "invalid choice"),
        ("export MODEL --draft-lengths 0", 2, "Bad draft lengths"),
        ("export MODEL -q --max-source-length 401", 1, "more than this model's 400 positions"),
        ("export ./absent/model.pt -q", 1, "no file or folder"),
    ],
)
def test_a_mistake_is_one_line_and_a_status(zoo, bundle, cli, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    done = cli(*({"BUNDLE": bundle, "MODEL": zoo.folder("bart")}.get(word, word) for word in arguments.split()))
    assert (done.status, done.out, done.err.count("\n")) == (status, "", 1)
    assert message in done.err
    assert not list(tmp_path.iterdir())


def test_info_describes_the_bundle(zoo, cli):
    out = cli("info", zoo.bundle("bart", "int8")).out
    assert all(fact in out for fact in ("bart", "int8", "350 source tokens", "forced_eos_token_id=2", "4, 8, 16"))


def test_a_stray_carriage_return_ends_no_line(zoo, bundle, cli):
    done = cli("run", bundle, *SHORT, stdin=b"one\rtext\r\r\nanother\n")
    results = zoo.decoder("t5-v1.1").generate_batch(["one\rtext", "another"], max_new_tokens=8, no_repeat_ngram_size=1)
    assert done.out.splitlines() == [result.text for result in results]


def test_a_pipe_gets_each_answer_before_its_next_line(bundle, expected):
    command = [sys.executable, "-P", "-m", "specdec", "run", bundle, "--batch-size", "1", *map(str, SHORT)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        watchdog = threading.Timer(120, process.kill)  # only so that a failure ends
        watchdog.start()
        try:
            for index in (0, 4):
                print(TEXTS[index], file=process.stdin, flush=True)
                assert process.stdout.readline() == expected[index] + "\n"
        finally:
            watchdog.cancel()
    assert process.returncode == 0


@pytest.mark.parametrize("command", ["run", "verify", "bench"])
def test_every_request_option_is_a_flag(cli, command):
    flags = re.findall(r"^  (--[\w-]+)", cli(command, "--help").out, re.MULTILINE)
    assert {f"--{name.replace('_', '-')}" for name in TEXT_OPTIONS} <= set(flags)


def test_none_switches_a_bundles_setting_off(zoo, cli):
    flags = "a", "--json", "--max-new-tokens", 3, "--min-length", "none"
    forced, free = (
        cli("run", zoo.bundle("bart"), *flags, *more).out for more in ((), ("--forced-eos-token-id", "none"))
    )
    assert json.loads(forced)["token_ids"][-1] == 2 != json.loads(free)["token_ids"][-1]


def test_a_timeout_names_its_line(bundle, cli):
    done = cli("run", bundle, "--timeout", "1e-9", stdin=b"\nsome text\n")
    assert done.status == 1 and "line 2: The request exceeded its timeout" in done.err


def test_characters_that_the_vocabulary_lacks_are_reported(bundle, cli):
    done = cli("run", bundle, "--json", "-q", *SHORT, stdin="fine\n\nЖ a Ж\n🙂\n".encode())
    assert [json.loads(line)["unknown_tokens"] for line in done.out.splitlines()] == [0, 0, 2, 1]
    assert "Inputs with characters that the model cannot read: 2 (line 3, line 4)" in done.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bz2.compress(b"text\n", 1), "compressed with bzip2"),
        (lzma.compress(b"text\n"), "compressed with xz"),
        (b"\x28\xb5\x2f\xfd\x00", "compressed with zstd"),
        (b"PAR1\x15\x04", "Cannot read standard input as Parquet"),
    ],
    ids=range(4),
)
def test_a_file_that_is_not_lines_of_text_is_named_for_what_it_is(bundle, cli, content, message):
    done = cli("run", bundle, stdin=content)
    assert (done.status, done.out) == (1, "") and message in done.err and "UTF-8" not in done.err


def test_a_format_that_is_named_overrides_the_files_name(bundle, cli, tmp_path):
    (tmp_path / "table.csv").write_text("id,text\n1,a coat\n")
    as_lines = cli("run", bundle, "-i", tmp_path / "table.csv", "--format", "text", *SHORT)
    assert as_lines.out == cli("run", bundle, "id,text", "1,a coat", *SHORT).out


def test_an_array_of_strings_is_its_texts(bundle, expected, cli):
    assert cli("run", bundle, *SHORT, stdin=json.dumps(TEXTS).encode()).out.split("\n") == [*expected, ""]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sh and /dev/full")
@pytest.mark.parametrize(
    ("rest", "status", "message"),
    [
        ("-i in >> in", 2, "goes to the input"),
        ("< in >> in", 2, "goes to the input"),
        ("-o in < in", 2, "is the input"),
        ("<&-", 1, "Standard input is closed"),
        ("-i in >&-", 2, "standard output is closed"),
        ("-i in -o out <&- >&-", 0, ""),
        ("-i in 2>&- > out", 0, ""),
        ("-i in -o /dev/full", 1, "The disk is full"),
    ],
)
def test_redirections_lose_nothing_and_give_no_traceback(bundle, expected, tmp_path, rest, status, message):
    (tmp_path / "in").write_text(TEXTS[4] + "\n")
    command = shlex.join(map(str, [sys.executable, "-P", "-m", "specdec", "run", bundle, *SHORT]))
    done = subprocess.run(f"{command} {rest}", shell=True, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == status and message in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "in").read_text() == TEXTS[4] + "\n"
    if status == 0:
        assert (tmp_path / "out").read_text() == expected[4] + "\n"
