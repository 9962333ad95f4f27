"""A screened int8 head gives the whole head's best tokens, whatever the rules and whatever else is in the pass."""

import json
import logging
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from support import speech, tiny
from support.drafting import batch_of
from support.exporting import export_unchecked
from support.graphs import encode
from support.native import need_kernels, rewrite

from specdec import runtime
from specdec.engines.backends.native.backend import KERNELS_VARIABLE, NativeBackend
from specdec.engines.bundle import Bundle
from specdec.engines.verifier import open_verifier
from specdec.engines.verifier.contract import Row
from specdec.engines.verifier.logits import BANNED, TopWanted
from specdec.engines.verifier.native import NativeVerifier
from specdec.export import write
from specdec.export.graphs import screen
from specdec.export.model.transformer import Linear

TOKENS = 4203  # which fills no block
WIDTH = 96
SMALL_LIMITS = {"max_source_length": 32, "max_target_length": 24, "max_batch_size": 3}


@pytest.fixture(scope="module")
def bundles(made_once):
    """A random model is unsure at every position, which is the hardest case. Export would not screen it."""
    need_kernels()
    model = tiny.make_model("bart", vocab_size=TOKENS, d_model=WIDTH, tie_word_embeddings=False)
    folder = made_once("coded-model", lambda path: tiny.save(model, "bart", path))

    def make(name, patch):
        with patch:
            return made_once(name, lambda path: export_unchecked(folder, path, precision="int8", **SMALL_LIMITS))

    screened = make("coded-screened", mock.patch.object(screen, "_MAX_SCORED_SHARE", 1.0))
    return screened, make("coded-whole", mock.patch.object(write, "make_screen", return_value=None))


def open_native(folder, threads=2):
    bundle = Bundle.open(folder)
    verifier = open_verifier(NativeBackend(bundle, threads), bundle.manifest.limits)
    encode(verifier, [[5, 6, 7, 2], [9] * 20, [8, 2]])
    return verifier


def operations(folder):
    return [each["op"] for each in json.loads((folder / "verifier.native.json").read_text())["instructions"]]


def random_edits(draw, logits):
    """Ban or penalize the best tokens, few or hundreds of them, or raise a poor one to the top."""
    order = logits.argsort()[::-1].tolist()
    choices = [
        {},
        dict.fromkeys(order[: draw.integers(1, 7)], BANNED),
        dict.fromkeys(order[:500], BANNED),
        dict.fromkeys(order[:200], 3.0),
        {order[0]: 1.5, order[900]: 1e-3},
    ]
    return choices[draw.integers(len(choices))]


def test_the_best_token_and_its_logit_are_those_of_a_bundle_without_a_screen(bundles, monkeypatch):
    assert ["coded_head" in operations(folder) for folder in bundles] == [True, False]
    draw = np.random.default_rng(0)
    for name in need_kernels():
        monkeypatch.setenv(KERNELS_VARIABLE, name)
        screened, whole = map(open_native, bundles)
        for _ in range(10):
            targets = [draw.integers(4, TOKENS, width).tolist() for width in (17, 1, 8)]
            ours, theirs = (
                each.verify([Row(ids, 0, wants_logits=True) for ids in targets]) for each in (screened, whole)
            )
            assert all(np.array_equal(a.logits, b.logits) for a, b in zip(ours, theirs, strict=True))
            rows = [
                Row(ids, 0, [random_edits(draw, logits) for logits in verdict.logits])
                for ids, verdict in zip(targets, theirs, strict=True)
            ]
            ours, theirs = ([(each.best, each.scores) for each in side.verify(rows)] for side in (screened, whole))
            assert ours == theirs


def test_a_beam_gets_the_likeliest_tokens_and_nearly_their_probabilities(bundles):
    screened, whole = map(open_native, bundles)
    errors = []
    for token in range(4, 44):
        (unedited,) = whole.verify([Row([token], 0, wants_logits=True)])
        edits = dict.fromkeys(unedited.logits[0].argsort()[-3:].tolist(), BANNED if token % 2 else 1.3)
        for wanted in (TopWanted(8, edits), TopWanted(8, edits, exact=True), TopWanted(40, edits)):
            ours, theirs = (side.verify([Row([token], 0, top=wanted)])[0].top for side in (screened, whole))
            if wanted.exact or wanted.tokens > 16:
                assert ours == theirs
            else:
                assert {each[0] for each in ours[:4]} <= {each[0] for each in theirs}
                assert {each[0] for each in theirs[:4]} <= {each[0] for each in ours}
                errors.append(abs(ours[0][2] - theirs[0][2]))
    assert 0 < np.median(errors) < 0.02


def test_a_position_has_the_same_bits_alone_and_beside_rows_that_want_other_things(bundles):
    alone, together = open_native(bundles[0], threads=1), open_native(bundles[0], threads=3)
    for token in range(4, 14):
        for row in (Row([token, 7, 9], 0), Row([token], 0, top=TopWanted(8, {}))):
            others = [Row([11] * 9, 0, wants_logits=True), Row([token + 1], 0, top=TopWanted(12, {}))]
            assert alone.verify([row])[0] == together.verify([row, *others])[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": 1 << 40}, "outside the weights file"),
        ({"weights": -1}, "outside the weights file"),
        ({"width": 1 << 24}, "outside the weights file"),
        ({"deviations": -1.0}, "margins are impossible"),
        ({"trust": 1.0}, "margins are impossible"),
    ],
)
def test_a_damaged_screen_is_refused_at_load(bundles, tmp_path, change, message):
    folder = shutil.copytree(bundles[0], tmp_path / "bundle")
    program = json.loads((folder / "verifier.native.json").read_text())
    program["instructions"][operations(folder).index("coded_head")].update(change)
    rewrite(folder, "verifier.native.json", program)
    with pytest.raises(runtime.BundleError, match=message):
        runtime.Decoder(folder, backend="native-cpu")


def test_export_keeps_widens_or_drops_a_screen_by_what_it_measures(caplog):
    torch.manual_seed(0)
    weights = torch.randn(4096, 256)
    noise = torch.randn(64, 256).double()
    sure = weights[:64] + 0.3 * noise
    assert screen.make_screen(Linear(weights), sure).deviations == 5

    logits = torch.randn(4096, 64).index_fill(0, torch.tensor(9), 30.0)
    shortfalls, units = torch.randn(4096, 64), torch.ones(4096, 64)
    shortfalls[9, 5] = 8.0  # one guess of the best token is far too low
    assert screen._choose_deviations(logits, shortfalls, units) == 9

    with caplog.at_level(logging.INFO, "specdec"):
        assert screen.make_screen(Linear(weights), noise) is None
    assert "not screened" in caplog.text
    assert screen.make_screen(Linear(weights), noise * torch.nan) is None


@pytest.fixture
def compared(monkeypatch):
    """Run every pass with the whole head too, and collect the pairs of verdicts."""
    pairs, verify = [], NativeVerifier.verify

    def verify_twice(verifier, rows):
        whole = verify(verifier, [Row(row.tokens, row.position, row.edits, wants_ranks=True) for row in rows])
        verdicts = verify(verifier, rows)
        pairs.extend(both for row, *both in zip(rows, verdicts, whole, strict=True) if row.wants_verdict)
        return verdicts

    need_kernels()
    monkeypatch.setattr(NativeVerifier, "verify", verify_twice)
    return pairs


@pytest.mark.hub
def test_t5_small_misses_nothing_on_text_unlike_its_samples(tmp_path, compared):
    bundle = export_unchecked("google-t5/t5-small", tmp_path / "bundle", precision="int8", engines="none")
    assert "coded_head" in operations(bundle)
    texts = [
        "translate English to Romanian: The harbour master counted 4,017 herring gulls on Shrove Tuesday.",
        "translate English to French: Knead the dough until it squeaks, then let it sulk overnight.",
        "cola sentence: zq 77 ;; xv blorp",
    ]
    with runtime.Decoder(bundle, backend="native-cpu") as decoder:
        compared.clear()
        for rules in ({}, {"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 1}, {"suppress_tokens": [*range(900)]}):
            options = {"min_new_tokens": 30, "max_new_tokens": 30} | rules
            plain = [decoder.generate(text, draft_length=0, **options).token_ids for text in texts]
            assert [each.token_ids for each in decoder.generate_batch(texts, draft_length=4, **options)] == plain
        assert len(compared) > 500 and all(ours.best == whole.best for ours, whole in compared)

        verifier = batch_of(decoder).verifier  # a beam's softmax is estimated, unless it asks for the exact one
        (verdict,) = verifier.verify([Row([0], 0, top=TopWanted(4, {}))])
        (exact,) = verifier.verify([Row([0], 0, top=TopWanted(4, {}, exact=True))])
        assert verdict.top != exact.top and verdict.top[0] == pytest.approx(exact.top[0], abs=0.1)


@pytest.mark.hub
def test_whisper_keeps_its_tokens_and_timestamps_and_nearly_its_confidence(whisper_tiny, compared):
    assert "coded_head" in operations(whisper_tiny)
    with runtime.Decoder(whisper_tiny, backend="native-cpu") as decoder:
        compared.clear()
        decoder.transcribe_batch(list(speech.SPOKEN.values()))
    assert len(compared) > 20 and all(ours.best == whole.best for ours, whole in compared)
    errors = [abs(ours.best_logprobs[0] - whole.best_logprobs[0]) for ours, whole in compared]
    assert 0 < np.mean(errors) < 0.02
