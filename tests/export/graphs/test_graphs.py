"""The graphs compute what transformers computes, at any shape."""

import numpy as np
import pytest
from support import tiny
from support.graphs import feed, verifier_for

from specdec.export import ExportError, export, write
from specdec.export.checkpoints.checkpoint import read_checkpoint
from specdec.export.exporter import choose_limits, write_bundle
from specdec.export.graphs.calibration import Overflows
from specdec.export.graphs.targets import TARGETS


@pytest.mark.parametrize("portable", [False, True], ids=["cpu", "portable"])
@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_logits_equal_transformers_past_position_300_with_padded_sources(zoo, kind, portable):
    draw = np.random.default_rng(0)
    sources = [draw.integers(4, tiny.VOCAB, length).tolist() for length in (330, 1, 37)]
    targets = [draw.integers(4, tiny.VOCAB, length).tolist() for length in (320, 310, 33)]
    found = feed(verifier_for(zoo.bundle(kind), portable), sources, targets, [17, 11, 3])
    for source, target, logits in zip(sources, targets, found, strict=True):
        np.testing.assert_allclose(logits, tiny.logits(zoo.model(kind), source, target), atol=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "bart"])
def test_a_wide_or_batched_step_gives_the_same_bits_as_single_steps(zoo, kind, precision):
    verifier = verifier_for(zoo.bundle(kind, precision))
    draw = np.random.default_rng(1)
    source, target, long = (draw.integers(4, tiny.VOCAB, length).tolist() for length in (21, 290, 340))
    (single,) = feed(verifier, [source], [target], [1])
    for width in (2, 3, 7, 17):
        assert np.array_equal(feed(verifier, [source], [target], [width])[0], single)
        assert np.array_equal(feed(verifier, [long, source], [long, target], [13, width])[1], single)


@pytest.mark.parametrize("portable", [False, True], ids=["cpu", "portable"])
@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_int8_logits_are_close_to_transformers(zoo, kind, portable):
    source, target = tiny.sources(2, seed=5)
    (found,) = feed(verifier_for(zoo.bundle(kind, "int8"), portable), [source], [target], [5])
    expected = tiny.logits(zoo.model(kind), source, target).numpy()
    assert 0 < np.abs(found - expected).mean() < 0.1 * expected.std()


def test_the_native_programs_store_no_weight_again(zoo, tmp_path):
    checkpoint, sizes = read_checkpoint(str(zoo.folder("bart"))), []
    limits = choose_limits(checkpoint, None, None, 2, [4])
    for targets in (TARGETS[:2], TARGETS):
        folder = tmp_path / str(len(targets))
        folder.mkdir()
        sizes.append(write_bundle(checkpoint, folder, "int8", limits, "", targets=targets).files["weights.bin"].size)
    remainders = checkpoint.model.head.weight.numel() // 2
    assert remainders < sizes[1] - sizes[0] < remainders + 0.02 * sizes[0]


@pytest.mark.parametrize("portable", [False, True], ids=["cpu", "portable"])
@pytest.mark.parametrize(("precision", "error"), [("fp16", 0.01), ("bf16", 0.08)])
@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "bart"])
def test_16_bit_logits_are_close_to_transformers(zoo, kind, precision, error, portable):
    source, target = tiny.sources(2, seed=5)
    (found,) = feed(verifier_for(zoo.bundle(kind, precision), portable), [source], [target], [5])
    expected = tiny.logits(zoo.model(kind), source, target).numpy()
    assert 0.01 * error < np.abs(found - expected).mean() / expected.std() < error


def overflowing(folder, scales):
    model = tiny.make_model("t5-v1.1")
    for name, tensor in model.state_dict().items():
        tensor *= next((scale for part, scale in scales.items() if part in name), 1.0)
    return model, tiny.save(model, "t5", folder)


@pytest.mark.parametrize(
    "scales",
    [
        {".wo.": 5e4},
        {".wi_1.": 3e4, ".wo.": 1e3},
        {"Attention.v.": 5e4, "Attention.o.": 2e-2},
    ],
)
def test_a_model_that_overflows_fp16_is_exported_safely(tmp_path, monkeypatch, scales):
    model, folder = overflowing(tmp_path / "model", scales)
    source, target = tiny.sources(2, seed=5)
    bundle = export(folder, tmp_path / "bundle", precision="fp16")
    (found,) = feed(verifier_for(bundle, portable=True), [source], [target], [5])
    expected = tiny.logits(model, source, target).numpy()
    assert np.abs(found - expected).mean() < 0.05 * expected.std()

    monkeypatch.setattr(write, "find_overflows", lambda *arguments: Overflows())
    with pytest.raises(ExportError, match="no bundle was written"):  # so the model does overflow, and export sees it
        export(folder, tmp_path / "unsafe", precision="fp16")


def test_weights_beyond_fp16_are_refused_with_the_alternative(tmp_path):
    with pytest.raises(ExportError, match="--precision bf16"):
        export(overflowing(tmp_path / "model", {".wo.": 1e7})[1], tmp_path / "bundle", precision="fp16")
