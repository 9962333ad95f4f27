"""What only a speech model's programs have: the front end, the bounds, and passes that end before the head."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import speech
from support.native import need_kernels, rewrite

from specdec import runtime
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.bundle import Bundle
from specdec.engines.verifier import open_verifier
from specdec.engines.verifier.contract import Row, verdict_from_logits
from specdec.engines.verifier.logits import BANNED, NO_BOUNDS, PAST_THE_END, BoundedEdits, Bounds, TopWanted, top_tokens
from specdec.engines.verifier.slots import Source

TOKENS = [257, 258, 358, 363, 50]


@pytest.fixture(params=["fp32", "int8"])
def precision(request):
    return request.param


@pytest.fixture
def verifier(whisper, precision):
    need_kernels()
    bundle = Bundle.open(whisper.bundle(precision))
    return open_verifier(NativeBackend(bundle, threads=2), bundle.manifest.limits)


def window(whisper, seed):
    return speech.features(whisper.model("small"), speech.sound(2, seed))


def encode(verifier, windows):
    verifier.encode([Source.of_features(each[0].T.numpy()) for each in windows], 0)


def test_windows_that_are_encoded_together_are_close_to_transformers_and_keep_their_bits(verifier, whisper, precision):
    tolerance = {"fp32": 1e-5, "int8": 0.1}[precision]
    windows = [window(whisper, seed) for seed in range(3)]
    encode(verifier, windows)
    together = verifier.verify([Row(TOKENS, 0, wants_logits=True)] * 3)
    for features, verdict in zip(windows, together, strict=True):
        with torch.no_grad():
            expected = whisper.model("small")(features, decoder_input_ids=torch.tensor([TOKENS])).logits[0].numpy()
        assert 0 < np.abs(verdict.logits - expected).mean() < tolerance * expected.std()
        encode(verifier, [features])
        assert np.array_equal(verifier.verify([Row(TOKENS, 0, wants_logits=True)])[0].logits, verdict.logits)


def test_bounds_do_what_numpy_makes_of_the_logits(verifier, whisper):
    encode(verifier, [window(whisper, 0)] * 2)
    draw = np.random.default_rng(0)
    all_bounds = [NO_BOUNDS, Bounds(0, 0, 363, 375), Bounds(256, 362, 463), Bounds(0, 362), Bounds(0, 362, 464)]
    all_bounds += [Bounds(*sorted(draw.integers(0, 470, 4).tolist())) for _ in range(60)]
    outvoted = 0
    for bounds in all_bounds:
        edits = BoundedEdits({int(draw.integers(464)): BANNED})
        edits.bounds = bounds
        row = Row(TOKENS, 0, [edits] * len(TOKENS), wants_logits=True)
        wanted = TopWanted(4, edits)
        found, beam = verifier.verify([row, Row(TOKENS[:1], 0, top=wanted)])
        expected = verdict_from_logits(found.logits.copy(), row, 0)
        assert (found.best, found.scores) == (expected.best, expected.scores)
        np.testing.assert_allclose(found.best_logprobs, expected.best_logprobs, atol=1e-5)
        ours, theirs = (
            [each for each in sorted(top) if each[1] > -np.inf]
            for top in (beam.top, top_tokens(found.logits[0], wanted))
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        text = found.logits[:, bounds.first_text : bounds.end_text].max(axis=1, initial=-np.inf)
        outvoted += sum(best >= bounds.first_timestamp for best in np.array(found.best)[text > found.scores])
    assert outvoted > 5  # the best of the text lost to timestamps that were each less likely


def test_a_row_that_wants_no_verdict_still_fills_its_cache_and_takes_no_others_verdict(verifier, whisper):
    encode(verifier, [window(whisper, 0)] * 2)
    (whole,) = verifier.verify([Row(TOKENS, 0, wants_logits=True)])
    verifier.verify([Row([9] * 5, 0)] * 2)
    verifier.verify([Row(TOKENS[:3], 0, wants_verdict=False)])
    rest, _ = verifier.verify([Row(TOKENS[3:], 3, wants_logits=True), Row([9], 0, wants_verdict=False)])
    assert np.array_equal(rest.logits, whole.logits[3:])


def test_any_bounds_stay_within_the_logits(verifier, whisper):
    encode(verifier, [window(whisper, 0)])
    for bounds in np.random.default_rng(0).choice([-(2**31), -1, 0, 7, 463, 464, 465, PAST_THE_END], (200, 4)).tolist():
        edits = BoundedEdits()
        edits.bounds = Bounds(*bounds)
        assert 0 <= verifier.verify([Row([9], 0, [edits])])[0].best[0] < 464


def test_a_front_end_with_any_size_changed_is_refused(whisper, tmp_path):
    need_kernels()
    folder = shutil.copytree(whisper.bundle("int8"), tmp_path / "bundle")
    text = (folder / "encoder.native.json").read_text()
    changed = 0
    for index, instruction in enumerate(json.loads(text)["instructions"]):
        for key in {"load_frames": ("frames", "width"), "neighbours": ("stride",)}.get(instruction["op"], ()):
            for size in (-1, instruction[key] + 1, 9 * instruction[key], 1 << 24):
                program = json.loads(text)
                program["instructions"][index][key] = size
                rewrite(folder, "encoder.native.json", program)
                with pytest.raises((runtime.BundleError, runtime.DeviceError)):
                    runtime.Decoder(folder, backend="native-cpu")
                changed += 1
    assert changed == 16
