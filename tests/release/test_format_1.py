"""What release d3edbca stored still opens, and gives the ids that it gave. A failure here is a broken promise."""

import json
from pathlib import Path

import pytest

from specdec import runtime
from specdec.export import export

RECORDED = json.loads(Path(__file__).with_name("format_1.json").read_text())
SOURCES = RECORDED["sources"]
BUNDLES = list(dict.fromkeys(case["bundle"] for case in RECORDED["cases"]))
TRAINED = ["attached", "independent", "heads"]


def assert_gives_the_ids_of(name, decoder):
    for case in RECORDED["cases"]:
        if case["bundle"] == name:
            results = decoder.generate_batch(SOURCES, **case["options"])
            assert [result.token_ids for result in results] == case["ids"], case["options"]
            assert [result.text for result in results] == case["texts"]


def assert_its_drafter_helps(decoder):
    """The toy model's output is not in its source, so copying gains nothing."""
    results = decoder.generate_batch(SOURCES, draft_length=4)
    assert min(result.stats.tokens_per_step for result in results) > 2


@pytest.mark.parametrize("name", [name for name in BUNDLES if name != "fp16"])
def test_a_bundle_gives_its_ids_on_the_cpu(stored, name):
    with runtime.Decoder(stored / "bundles" / name, "cpu") as decoder:
        assert_gives_the_ids_of(name, decoder)
        if name in (*TRAINED, "attached-int8", "autoregressive"):
            assert_its_drafter_helps(decoder)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundles_gpu_graphs_give_its_ids(stored, machine, name):
    with runtime.Decoder(stored / "bundles" / name, backend="onnxruntime-cuda") as decoder:
        assert_gives_the_ids_of(name, decoder)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_manifest_is_read_whole(stored, cli, name):
    written = json.loads((stored / "bundles" / name / "manifest.json").read_text())
    read = json.loads(cli("info", stored / "bundles" / name, "--json").out)
    assert_contains(read, written)


def assert_contains(found, expected):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(found[key], value)
    elif isinstance(expected, list):
        for found_item, expected_item in zip(found, expected, strict=True):
            assert_contains(found_item, expected_item)
    else:
        assert found == expected


@pytest.mark.parametrize("design", TRAINED)
def test_a_drafter_file_exports(stored, design):
    limits = {"max_source_length": 32, "max_target_length": 24, "max_batch_size": 3, "draft_lengths": [4]}
    with runtime.Decoder(export(stored / f"{design}.pt", stored / "new", **limits), "cpu") as decoder:
        assert_gives_the_ids_of(design, decoder)
        assert_its_drafter_helps(decoder)


def test_a_stopped_run_resumes_on_its_distilled_data(stored, cli):
    distilled = (stored / "distilled/pairs.bin").read_bytes()
    files = "-i", stored / "texts", "-o", stored / "stopped.pt", "--data", stored / "distilled"
    done = cli("train", stored / "model", *files, "--prefix", "go: ", "--max-steps", 10, "--device", "cpu")
    assert done.status == 0 and "Resuming" in done.err, done.err
    assert (stored / "distilled/pairs.bin").read_bytes() == distilled
    assert cli("export", stored / "stopped.pt", "-o", stored / "new").status == 0
