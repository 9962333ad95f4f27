"""A manifest of format 1 is brought up to date as its bundle is opened."""

import json
import tarfile
from pathlib import Path

import msgspec
import pytest

from specdec import runtime
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.files import describe_file


@pytest.fixture
def first_release(tmp_path):
    """Unpacks one of the first release's bundles, and lets `change` edit its manifest."""

    def unpack(name, change=lambda manifest: None):
        with tarfile.open(Path(__file__).parents[2] / "release/format_1.tar.xz") as archive:
            members = (each for each in archive if f"bundles/{name}/" in each.name)
            archive.extractall(tmp_path, members, filter="data")
        folder = tmp_path / "bundles" / name
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))
        return folder

    return unpack


@pytest.mark.parametrize("name", ["fp32", "multilingual", "fairseq-block"])
def test_the_padding_token_is_found_in_the_tokenizer(first_release, name):
    with runtime.Decoder(first_release(name), "cpu") as decoder:
        padding = decoder.manifest.model.pad_token
        assert padding is not None and padding == decoder.tokenizer.first_known("<pad>")


def test_the_padding_token_is_found_among_added_tokens(first_release):
    """The first release stored them so for Marian, M2M100 and ByT5."""
    folder = first_release("fairseq-block")
    file = folder / "vocabulary.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"added": {"<pad>": [7, False, False]}}))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][file.name] = msgspec.to_builtins(describe_file(file))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with runtime.Decoder(folder, "cpu") as decoder:
        assert decoder.manifest.model.pad_token == decoder.tokenizer.first_known("<pad>") == 7


def test_info_prints_the_manifest_as_it_is_stored(first_release, cli):
    printed = json.loads(cli("info", first_release("fp32"), "--json").out)
    assert printed["format_version"] == 1 and "has_first_padded_layout" not in printed


@pytest.mark.parametrize(("family", "padding"), [("t5", 0), ("m2m_100", 1)])
def test_without_a_tokenizer_the_family_decides_about_padding(first_release, family, padding):
    def change(manifest):
        manifest["tokenizer"] = None
        manifest["model"]["family"] = family

    manifest = Bundle.open(first_release("fp32", change)).manifest
    assert (manifest.model.pad_token, manifest.misreads_inner_padding) == (padding, family == "m2m_100")


def test_a_missing_end_token_is_the_tokenizers_with_a_warning(first_release, caplog):
    folder = first_release("fp32", lambda manifest: manifest["generation"].pop("eos_token_id"))
    for _ in range(2):
        manifest = Bundle.open(folder).manifest
        assert manifest.generation["eos_token_id"] == manifest.tokenizer.after[-1]
    assert caplog.text.count("its tokenizer's is used") == 1


def test_with_no_end_token_anywhere_there_is_only_a_warning(first_release, caplog):
    def change(manifest):
        manifest["tokenizer"] = None
        del manifest["generation"]["eos_token_id"]

    assert "eos_token_id" not in Bundle.open(first_release("fp32", change)).manifest.generation
    assert "every output runs to the length limit" in caplog.text


def test_adding_engines_stores_nothing_of_the_upgrade(first_release, machine):
    folder = first_release("fp16")
    before = Bundle.open(folder).manifest
    assert sum(graph.weight_bytes or 0 for graph in before.graphs.values()) == 2 * before.model.parameters
    machine.add_engines(folder, "tensorrt-rtx")
    stored = json.loads((folder / "manifest.json").read_text())
    assert stored["format_version"] == 1 and stored["model"]["pad_token"] is None
    assert not {"has_first_padded_layout", "misreads_inner_padding"} & stored.keys()
    with runtime.Decoder(folder, backend="tensorrt-rtx") as decoder:
        assert decoder.manifest.graphs == before.graphs and decoder.manifest.model == before.model
