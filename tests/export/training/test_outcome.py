"""Training says whether it paid, and the other commands show it."""

import json
import logging
import re
from pathlib import Path

import pytest
import torch
from support import toy

from specdec import runtime
from specdec.export.checkpoints.checkpoint import read_checkpoint
from specdec.export.drafters.file import DrafterFile, VerifierInfo
from specdec.export.drafters.trained import DrafterConfig
from specdec.export.training import distillation, learner
from specdec.export.training.run import RunState, copy_tokens_per_step, report_outcome


@pytest.mark.parametrize(
    ("halfway", "score", "copying", "passes", "expected"),
    [
        (2.5, 3.0, 1.1, 0, ["3.00, against 1.10", "more time would still help", "--minutes 30"]),
        (2.98, 3.0, 1.1, 2, ["levelled off"]),
        (2.5, 3.0, 1.1, 9, ["9 times, so more data would help"]),
        (1.3, 1.55, 1.1, 0, ["is poor", "more time would still help"]),
        (2.5, 3.0, 2.4, 0, ["is poor"]),  # as for summaries
        (None, 1.2, 1.1, 0, ["is poor", "hardly any time"]),
    ],
)
def test_the_outcome_is_judged_beside_copying(caplog, halfway, score, copying, passes, expected):
    config = DrafterConfig("attached", 16)
    figures = {"minutes": 14.9, "minutes_allowed": 15, "tokens_per_step": score, "copy_tokens_per_step": copying}
    final = DrafterFile(verifier=VerifierInfo("model", True, ""), config=config, prefix="", **figures)
    state = RunState(identity={}, config=config, first_update_at=0, spent=0, halfway_score=halfway)
    with caplog.at_level(logging.INFO, "specdec"):
        report_outcome(Path("my drafter.pt"), final, state, passes)
    assert all(words in caplog.text for words in [*expected, "Next: specdec-export 'my drafter.pt' -o"])
    assert ("poor" in caplog.text) == ("is poor" in expected)


@pytest.mark.hub
def test_the_copy_drafters_score_is_what_decoding_gives(t5_small):
    texts = ["translate English to German: Barack Obama and Angela Merkel visit the Hotel Adlon in Berlin today."]
    with runtime.Decoder(t5_small, "cpu") as decoder:
        (result,) = decoder.generate_batch(texts, draft_length=8)
        pairs = [(decoder.tokenize(texts[0]), result.token_ids)]
    score = copy_tokens_per_step(read_checkpoint("google-t5/t5-small"), pairs, 8)
    assert score == result.stats.tokens_per_step > 1.2


def test_a_run_whose_time_is_too_short_says_so_and_counts_no_further_than_its_aim(lab, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(distillation, "_LOG_INTERVAL", 0)
    threads, step = set(), learner.Learner.step
    monkeypatch.setattr(learner.Learner, "step", lambda *given: threads.add(torch.get_num_threads()) or step(*given))
    before = torch.get_num_threads()
    flags = "--minutes", 0.001, "--max-steps", 1, "--threads", 3, "--device", "cpu"
    done = cli("train", lab.model("bart"), "-i", lab.texts, "-o", tmp_path / "model.pt", *flags)
    assert done.status == 0 and "hardly any time" in done.err and "--minutes 10" in done.err, done.err
    counts = re.findall(r"([\d.]+)(?: texts)? of (?:the )?([\d.]+)", done.err)
    assert counts and all(float(count) <= float(aim) for count, aim in counts)
    assert (threads, torch.get_num_threads()) == ({3}, before)


def test_info_shows_the_score_that_decoding_reaches(lab, cli):
    drafter, bundle = lab.drafter("t5-v1.1", "attached"), lab.bundle("t5-v1.1", "attached", "fp32")
    saved = json.loads(cli("info", drafter, "--json").out)
    line = (
        f"{saved['tokens_per_step']:.2f} tokens a step on held-out text (copying: {saved['copy_tokens_per_step']:.2f})"
    )
    assert line in cli("info", drafter).out and line in cli("info", bundle).out
    with runtime.Decoder(bundle, "cpu") as decoder:
        results = decoder.generate_batch(toy.TEXTS[9::10], draft_length=8)
    reached = sum(len(each.token_ids) for each in results) / sum(each.stats.steps for each in results)
    assert saved["tokens_per_step"] == pytest.approx(reached, rel=0.1)


def test_bench_compares_plain_decoding_copying_and_the_drafter(lab, cli):
    command = "bench", lab.bundle("t5-v1.1", "attached", "int8"), "-i", lab.texts, "--limit", 3, "--draft-length", 8
    report = json.loads(cli(*command, "--json").out)
    plain, copying, trained = (report[way] for way in ("plain", "copying", "speculative"))
    assert plain["tokens_per_step"] == copying["tokens_per_step"] == 1 < 3 < trained["tokens_per_step"]
    assert (plain["acceptance"], copying["acceptance"], report["same_output"]) == (None, 0, 3)
    table = cli(*command).out.splitlines()
    assert [line.split()[0] for line in table[2:5]] == ["plain", "copying", "speculative"]
    assert "x over the copy drafter alone" in table[5]


@pytest.mark.parametrize(
    ("kind", "flags", "advised"),
    [
        ("marian", (), True),
        ("t5", ("--prefix", "translate English to German: "), True),
        ("t5", ("--prefix", "summarize: "), False),
        ("bart", (), False),
    ],
)
def test_exporting_a_translation_model_advises_training(zoo, tmp_path, cli, kind, flags, advised):
    done = cli("export", zoo.folder(kind), "-o", tmp_path / "bundle", "--engines", "none", *flags)
    assert done.status == 0 and ("specdec train" in done.err) == advised
