"""The commands, and the files that they read."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch
from support import tiny

from specdec.export import export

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
        ("run BUNDLE a --draft-length some", 2, "expected auto or a whole number"),
        ("run BUNDLE a --beta 0", 2, "beta=0"),
        ("run BUNDLE a --max-new-tokens 9999", 2, "limit of 340"),
        ("run BUNDLE a --no-such-flag", 2, "--no-such-flag"),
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


def test_bench_reports_both_ways(bundle, cli):
    report = json.loads(
        cli("bench", bundle, "-i", "-", "--json", "--draft-length", 3, *SHORT, stdin=PLAIN.encode()).out
    )
    plain, speculative = report["plain"], report["speculative"]
    assert (report["texts"], report["same_output"], plain["tokens"], plain["tokens_per_step"]) == (3, 3, 24, 1)
    assert plain["acceptance"] is None and speculative["acceptance"] is not None
    assert report["speedup"] == plain["seconds"] / speculative["seconds"]
    assert "tokens a step" in cli("bench", bundle, "-i", "-", "--batch-size", 2, *SHORT, stdin=PLAIN.encode()).out


def verify(cli, bundle, model, *options):
    return cli("verify", bundle, "--against", model, "-i", "-", *SHORT, *options, stdin=PLAIN.encode())


@pytest.mark.parametrize("form", ["folder", "model.pt"])
def test_verify_passes_a_faithful_bundle(zoo, cli, tmp_path, form):
    model = shutil.copytree(zoo.folder("bart"), tmp_path / "model")
    if form == "model.pt":  # beside other weights, which must not be taken in its place
        tiny.make_model("bart", seed=1).save_pretrained(model)
        torch.save(zoo.model("bart").state_dict(), model := model / "model.pt")
    done = verify(cli, zoo.bundle("bart"), model)
    assert (done.status, done.out.split(",")[0]) == (0, "3 of 3 identical")


@pytest.mark.parametrize(("margin", "status", "word"), [(0.0005, 0, "near tie"), (2.0, 1, "FAIL")])
def test_verify_prints_the_references_margin_and_fails_on_a_large_one(zoo, cli, tmp_path, margin, status, word):
    """Raise the runner-up's bias in the reference until it wins the first token by `margin`."""
    top = tiny.logits(zoo.model("bart"), tiny.make_tokenizer("bart")(TEXTS[0])["input_ids"], [2])[0].topk(2)
    model = shutil.copytree(zoo.folder("bart"), tmp_path / "model")
    weights = safetensors.torch.load_file(zoo.folder("bart") / "model.safetensors")
    weights["final_logits_bias"][0, top.indices[1]] += top.values[0] - top.values[1] + margin
    safetensors.torch.save_file(weights, model / "model.safetensors")
    done = verify(cli, zoo.bundle("bart"), model, "--limit", 1)
    found = re.search(rf"line 1: token 1 is .* margin (\S+) \({word}\)", done.out)
    assert done.status == status
    assert float(found[1]) == pytest.approx(margin, abs=1e-4)


def test_verify_notices_another_tokenizer(zoo, cli, tmp_path):
    bundle = export(zoo.folder("bart"), tmp_path / "bundle", tokenizer=str(zoo.folder("t5")))
    done = verify(cli, bundle, zoo.folder("bart"))
    assert done.status == 1 and "tokenizers give different ids" in done.out
