"""`specdec bench`, with its report and its peers, and `specdec run --trace`."""

import json
import re
from html.parser import HTMLParser

import pytest
from support import tiny
from support.drafting import scripted

from specdec.cli.run import _marked
from specdec.engines.bundle import Bundle
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.trace import trace
from specdec.tools.bench import peers, timing
from specdec.tools.bench.sweeps import RelaxedPoint, recommend

HOSTILE = '<script>alert("x")</script> & <img src=x> $\\frac$'
TEXTS = [HOSTILE, "the rain is near", "a b a b a b", "one more"]
SHORT = ("--max-new-tokens", 12, "--device", "cpu")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_bench_reports_both_ways(zoo, cli, monkeypatch):
    """On a clock that only steps move. Forced tokens are drafted and accepted, so 8 of them take 2 steps, not 8."""
    steps, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda *arguments: steps.append(step(*arguments)))
    monkeypatch.setattr(timing, "perf_counter", lambda: float(len(steps)))
    flags = "-i", "-", "--draft-length", 3, "--target-prefix", "abcdefg", "--max-new-tokens", 8
    report = json.loads(cli("bench", zoo.bundle("bart"), *flags, "--json", stdin=b"one\n\ntwo\nthree\n").out)
    plain, speculative = report["plain"], report["speculative"]
    assert (report["texts"], report["same_output"], report["speedup"]) == (3, 3, 4)
    assert [plain[name] for name in ("seconds", "tokens", "tokens_per_step", "acceptance")] == [24, 24, 1, None]
    assert [speculative[name] for name in ("seconds", "tokens", "tokens_per_step", "acceptance")] == [6, 24, 4, 1]

    table = cli("bench", zoo.bundle("bart"), *flags, "--batch-size", 2, stdin=b"one\ntwo\n").out.splitlines()
    assert table[3].split() == ["speculative", "1000.0", "-", "-", "-", "-", "4.00", "100%"]
    assert table[4] == "Speculation: 4.00x. Same ids on 2 of 2."


@pytest.mark.hub
def test_bench_runs_the_peers_with_the_same_settings(t5_small, cli):
    pytest.importorskip("ctranslate2")
    name, settings = "google-t5/t5-small", ("--min-new-tokens", 20, "--max-new-tokens", 20, "--device", "cpu")
    batches = "--batch-size", 2, "--threads", 2
    texts = b"Good morning.\nThank you.\nGood night.\n"
    done = cli("bench", t5_small, "-i", "-", "--against", name, "--json", *settings, *batches, stdin=texts)
    report = json.loads(done.out, parse_constant=pytest.fail)  # Infinity and NaN are not JSON
    tokens = {system["system"]: system["tokens"] for system in report["systems"]}
    assert tokens == {
        "ctranslate2": 63,
        "ctranslate2, 2 replicas of 1 thread": 63,
        "transformers": 60,
        "plain": 60,
        "speculative": 60,
    }
    assert report["same_output"] == 3
    assert report["systems"][0]["speed"] == max(peer["speed"] for peer in report["systems"][:3]) == 1


@pytest.mark.parametrize("beams", [1, 2])
def test_the_peers_table_is_relative_to_the_fastest_peer(zoo, cli, monkeypatch, beams):
    def compare(bundle, model, systems, texts, setup, advance):
        jobs = [peers.worker_job(bundle, system, setup) for system in systems[:4]]
        assert [(job["threads"], job["replicas"]) for job in jobs] == [(4, 1), (4, 2), (2, 2), (4, 1)]
        seconds = {"ctranslate2": 6, "transformers": 12, "plain": 2}
        seconds |= {"ctranslate2, 2 replicas of 2 threads": 3, "ctranslate2, 2 replicas of 1 thread": 4}
        return [peers.Measurement(s.label, seconds.get(s.label, 1), None, 9, None, 1, 50, texts) for s in systems]

    monkeypatch.setattr(peers, "compare", compare)
    flags = "--against", "model", "--device", "cpu", "--batch-size", 2, "--threads", 4, "--num-beams", beams
    lines = cli("bench", zoo.bundle("t5"), "-i", "-", *flags, stdin=b"a\nb\nc\n").out.splitlines()
    assert [re.split(r"  +", line)[:3] for line in lines[2:7]] == [
        ["ctranslate2, 2 replicas of 2 threads", "1000.0", "1.00x"],
        ["ctranslate2, 2 replicas of 1 thread", "1333.3", "0.75x"],
        ["ctranslate2", "2000.0", "0.50x"],
        ["transformers", "4000.0", "0.25x"],
        ["plain", "666.7", "1.50x"] if beams == 1 else ["beams", "333.3", "3.00x"],
    ]
    assert (lines[-1] == "Speculation: 2.00x. Same text on 3 of 3.") == (beams == 1)


def test_single_texts_are_timed_on_fewer_threads_but_never_on_replicas(zoo):
    bundle = Bundle.open(zoo.bundle("t5"))
    systems = peers.peer_settings(bundle, "ctranslate2", {}, peers.Setup("cpu", threads=16), texts=100)
    assert [(system.threads, system.replicas) for system in systems] == [(None, 1), (8, 1), (4, 1), (1, 1)]
    assert len(peers.peer_settings(bundle, "ctranslate2", {}, peers.Setup("cuda:0", 16, batch_size=8), texts=100)) == 1


def test_peers_can_be_timed_in_other_precisions_than_the_bundles(zoo, cli, monkeypatch):
    def compare(bundle, model, systems, texts, setup, advance):
        types.extend((system.label, peers.worker_job(bundle, system, setup)["type"]) for system in systems)
        return [peers.Measurement(system.label, 1, None, 9, None, 1, 50, texts) for system in systems]

    types = []
    monkeypatch.setattr(peers, "compare", compare)
    command = "bench", zoo.bundle("t5"), "-i", "-", "--device", "cpu", "--peer-precisions", "int8", "fp32"
    assert cli(*command, "--against", "model", stdin=b"a\n").status == 0
    assert types[:4] == [
        ("ctranslate2, int8", "int8"),
        ("ctranslate2, fp32", "float32"),
        ("transformers, fp32", "float32"),
        ("plain", "float32"),
    ]
    types.clear()
    assert cli("bench", zoo.bundle("t5", "fp16"), *command[2:6], "--against", "model", stdin=b"a\n").status == 0
    assert types[0] == ("ctranslate2", "float32")
    assert "no fp16 on a CPU" in cli(*command, "fp16", "--against", "model", stdin=b"a\n").err
    assert "is for --against" in cli(*command, stdin=b"a\n").err
    assert "has no int8" in cli(*command[:-1], "--against", "model", "--peers", "transformers", stdin=b"a\n").err


def test_the_report_holds_three_plots_and_keeps_users_text_as_text(zoo, tmp_path, cli):
    results = zoo.decoder("t5-v1.1").generate_batch(TEXTS, max_new_tokens=12)
    (tmp_path / "texts").write_text("\n".join(["", *TEXTS]))
    (tmp_path / "references").write_text("\n".join(["of a blank line", *(result.text for result in results)]))
    files = "-i", tmp_path / "texts", "--references", tmp_path / "references", "--report", tmp_path / "out.html"
    study = json.loads(cli("bench", zoo.bundle("t5-v1.1"), *files, "--json", "--budget", 0, *SHORT).out)
    assert [point["draft_length"] for point in study["lengths"]] == [0, 1, 2, 3, 4, 6, 8, 16, "auto"]
    assert [point["batch_size"] for point in study["batches"]] == [1, 1, 4, 4]
    assert study["recommended"]["bleu"] == study["relaxations"][0]["bleu"] == pytest.approx(100)
    page = Page((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert page.tags.count("svg") == 3 and not {"script", "img", "link"} & set(page.tags)
    assert HOSTILE in page.text and results[1].text in page.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--report", "texts"), "must name an .html file"),
        (("--report", "no/out.html"), "a folder that exists"),
        (("--report", "out.html", "--references", "fewer"), "texts, line 2 has no partner"),
        (("--references", "fewer"), "is for --report"),
    ],
)
def test_a_report_that_cannot_be_made_is_refused_at_once(zoo, tmp_path, cli, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").write_text("a\nb\n")
    (tmp_path / "fewer").write_text("a\n")
    assert message in cli("bench", zoo.bundle("t5"), "-i", "texts", *flags).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fewer", "texts"]


def test_the_advice_is_the_fastest_within_the_budget():
    points = [
        RelaxedPoint(beta, 1, 2, speed, bleu, 0) for beta, speed, bleu in ((1, 1.5, 24), (2, 1.7, 23.6), (3, 2, 23))
    ]
    assert [recommend(points, budget).beta for budget in (0, 0.5, 1)] == [1, 2, 3]


def test_a_trace_tells_accepted_drafts_from_the_verifiers_tokens(zoo, cli):
    decoder, source = zoo.decoder("bart"), tiny.sources(1)[0]
    options = {"max_new_tokens": 9, "forced_eos_token_id": None, "target_prefix": "abcdefghi"}
    with scripted(decoder, (source, decoder.tokenizer.encode_target("abXdefXhi"))):
        spans = trace(decoder, decoder.generate(source, draft_length=4, **options))
    assert _marked(spans, in_colour=False) == "[ab]c[def]g[h]i"
    assert _marked(spans[:2], in_colour=True) == "\x1b[32mab\x1b[0m\x1b[1;35mc\x1b[0m"
    flags = "--target-prefix", "abcdef", "--max-new-tokens", 7, "--draft-length", 2, "--trace"
    assert cli("run", zoo.bundle("bart"), "some text", *flags).out == "[ab]c[de]f\n"


def test_bench_shows_a_checkpoints_beams_beside_speculative_greedy_decoding(cli, tmp_path):
    model = tiny.make_model("t5-v1.1")
    model.generation_config.update(num_beams=3)
    folder = tiny.save(model, "t5-v1.1", tmp_path / "model")
    sources = [tiny.make_tokenizer("t5-v1.1")(text)["input_ids"] for text in TEXTS]
    beams, greedy = (
        [tiny.text_of("t5-v1.1", tiny.greedy(model, ids, num_beams=count, max_new_tokens=12)) for ids in sources]
        for count in (3, 1)
    )
    (tmp_path / "in").write_text("\n".join(TEXTS))
    (tmp_path / "wanted").write_text("\n".join(greedy))
    for flags, advice in [((), "pass --num-beams 1."), (("--drafter", folder), "For beams, pass --num-beams 3.")]:
        assert cli("export", folder, "-o", tmp_path / "bundle", "--force", *flags).status == 0
        command = "bench", tmp_path / "bundle", "-i", tmp_path / "in", *SHORT
        shown = cli(*command).out
        assert advice in shown and "speculative greedy" in shown and "against the beams' output" in shown
        first, second = json.loads(cli(*command, "--references", tmp_path / "wanted", "--json").out)["beams_or_greedy"]
        assert first["rouge_l"] < second["rouge_l"] == 100
        assert (first["same"], second["same"]) == (4, sum(a == b for a, b in zip(beams, greedy, strict=True)))
    assert "speculative greedy" in cli(*command, "--beta", 3, "--tau", 1, "--draft-length", 2).out
    assert "beam" not in cli(*command, "--num-beams", 1).out


def test_the_peers_are_compared_without_splitting_or_protection(zoo, cli):
    bundle = Bundle.open(zoo.bundle("marian"))
    job = peers.worker_job(bundle, peers.System("ours", "specdec", {}), peers.Setup("cpu", 1))
    assert job["options"] == {"split": "none", "protect": False}
    for command in ("bench", "verify"):
        refused = cli(command, bundle.path, "-i", "-", "--against", "model", "--split", "sentences")
        assert refused.status == 2 and "Leave out --split" in refused.err
