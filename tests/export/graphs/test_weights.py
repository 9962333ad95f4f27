"""An fp32 bundle stores each matrix in the narrowest type that holds it exactly, and every back end widens it."""

import copy
import logging

import numpy as np
import onnx
import pytest
import torch
from support import tiny
from support.graphs import feed, verifier_for
from support.native import need_kernels

from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.building.graphs import parsable_graphs
from specdec.engines.bundle import Bundle
from specdec.engines.verifier import open_verifier
from specdec.export import export
from specdec.export.graphs import weights

LIMITS = {"max_source_length": 64, "max_target_length": 40, "max_batch_size": 2, "engines": "none"}
SOURCE, TARGET = [5, 9, 77, 30, 2], [2, 50, 60, 70, 7, 9]


@pytest.fixture(scope="session")
def mixed():
    """A BART whose tied table and attention fit bfloat16, and whose fc1 fit float16. The rest needs 32 bits."""
    model = tiny.make_model("bart")
    for name, tensor in model.state_dict().items():
        if "shared" in name or "_proj." in name:
            tensor.copy_(tensor.bfloat16())
        elif "fc1." in name:
            tensor.copy_(tensor.half())
    return model


@pytest.fixture
def bundles(mixed, made_once):
    """The bundle of `mixed`, and one that stores everything in 32 bits."""
    folder = made_once("mixed", lambda path: tiny.save(mixed, "bart", path))

    def export_wide(path):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(weights, "narrowest_exact_type", lambda matrix: torch.float32)
            export(folder, path, **LIMITS)

    return made_once("mixed-narrow", lambda path: export(folder, path, **LIMITS)), made_once("mixed-wide", export_wide)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.5, torch.bfloat16),
        (2.0**100, torch.bfloat16),
        (1 + 2**-10, torch.float16),
        (1023 * 2.0**-24, torch.float16),  # subnormal
        (1023 * 2.0**-25, torch.float32),
        (1025 * 2.0**6, torch.float32),  # beyond float16's range
        (1 + 2**-11, torch.float32),
    ],
)
def test_one_value_in_the_last_row_decides_the_type(value, expected):
    matrix = torch.ones(5000, 3)
    matrix[-1, -1] = value
    assert weights.narrowest_exact_type(matrix) == expected


def test_the_bundle_shrinks_and_export_and_info_say_why(mixed, bundles, cli, tmp_path, caplog):
    def count(*parts):
        named = mixed.named_parameters()
        return sum(each.numel() for name, each in named if each.ndim == 2 and any(part in name for part in parts))

    narrow, wide = (Bundle.open(path).manifest for path in bundles)
    in_bfloat16, in_float16 = count("shared", "_proj."), count("fc1.")
    assert (narrow.weight_types["bfloat16"], narrow.weight_types["float16"]) == (in_bfloat16, in_float16)
    assert wide.files["weights.bin"].size - narrow.files["weights.bin"].size == 2 * (in_bfloat16 + in_float16)
    assert narrow.graphs["verifier"].weight_bytes == wide.graphs["verifier"].weight_bytes  # a GPU holds them widened
    assert f"{in_float16:,} weights in float16" in cli("info", bundles[0]).out

    with caplog.at_level(logging.INFO, "specdec"):
        export(tiny.save(copy.deepcopy(mixed), "bart", tmp_path / "model"), tmp_path / "bundle", **LIMITS)
    assert f"{in_bfloat16:,} weights in bfloat16" in caplog.text


def test_the_stored_type_changes_no_bit_of_the_logits(bundles):
    def on_native_cpu(path):
        bundle = Bundle.open(path)
        return open_verifier(NativeBackend(bundle, threads=2), bundle.manifest.limits)

    need_kernels()
    for open_ in (on_native_cpu, verifier_for, lambda path: verifier_for(path, portable=True)):
        narrow, wide = (feed(open_(path), [SOURCE], [TARGET], [4])[0] for path in bundles)
        assert np.array_equal(narrow, wide)


def test_every_back_end_gives_transformers_ids(mixed, bundles, open_decoder):
    found = open_decoder(bundles[0]).generate(SOURCE, max_new_tokens=20).token_ids
    assert found == tiny.greedy(mixed, SOURCE, max_new_tokens=20)


def test_tensorrt_is_given_the_weights_in_float32(bundles, tmp_path):
    def weights_in(folder, file):
        return {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(folder / file).graph.initializer}

    narrow, wide = bundles
    widened = parsable_graphs(Bundle.open(narrow), tmp_path / "copies")
    for file in ("encoder.onnx", "verifier.onnx"):
        onnx.checker.check_model(widened / file)
        found, expected = weights_in(widened, file), weights_in(wide, file)
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_array_equal(found[name], values, strict=True)
