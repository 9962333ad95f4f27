"""A bundle is one movable folder that says when it is damaged."""

import json
import shutil

import onnx
import pytest
from support import tiny
from support.manifests import write_with_checksum

from specdec import runtime
from specdec.export import export


@pytest.fixture
def bundle(zoo, tmp_path):
    return shutil.copytree(zoo.bundle("t5", "int8"), tmp_path / "bundle")


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    write_with_checksum(bundle, manifest)


def output(path):
    with runtime.Decoder(path, "cpu") as decoder:
        return decoder.generate("Some text.", max_new_tokens=12).token_ids


def test_it_loads_after_a_move_read_only_and_through_symlinks(zoo, bundle, tmp_path):
    expected = output(zoo.bundle("t5", "int8"))
    moved = bundle.rename(tmp_path / "mövéd here")
    for path in [*moved.iterdir(), moved]:
        path.chmod(0o555)
    (tmp_path / "link").symlink_to(moved)
    (tmp_path / "links").mkdir()
    for index, file in enumerate(moved.iterdir()):  # as in a Hugging Face cache, but scattered
        blob = tmp_path / f"store{index}" / "blob"
        blob.parent.mkdir()
        (tmp_path / "links" / file.name).symlink_to(shutil.copy(file, blob))
    assert output(moved) == output(tmp_path / "link") == output(tmp_path / "links") == expected
    moved.chmod(0o755)


def test_weights_are_outside_the_graphs_so_that_size_has_no_limit(zoo):
    for file in zoo.bundle("bart").glob("*.onnx"):
        inline = [t for t in onnx.load(file, load_external_data=False).graph.initializer if not t.external_data]
        assert sum(len(tensor.raw_data) for tensor in inline) < 4096


def test_it_holds_no_path_of_the_exporting_machine(zoo):
    root = str(zoo.folder("t5").parent).encode()
    assert not [file.name for file in zoo.bundle("t5").iterdir() if root in file.read_bytes()]


@pytest.mark.parametrize(("kind", "size"), [("t5", {"d_model": 128}), ("t5-v1.1", {"d_model": 128}), ("bart", {})])
def test_each_weight_is_stored_once(tmp_path, kind, size):
    model = tiny.make_model(kind, vocab_size=4000, **size)
    bundle = export(tiny.save(model, kind, tmp_path / "model"), tmp_path / "bundle")
    stored = sum(file.stat().st_size for file in bundle.iterdir() if file.suffix in (".onnx", ".bin"))
    assert stored <= 1.15 * 4 * sum(parameter.numel() for parameter in model.parameters())


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no bundle at .*specdec-export"),
        (lambda b: (b / "manifest.json").unlink(), "not a bundle"),
        (lambda b: (b / "manifest.json").write_text('{"format": "specdec-bu'), "Cannot read .*manifest.json"),
        (lambda b: (b / "manifest.json").write_text('{"name": "a web app"}'), "not written by specdec-export"),
        (lambda b: (b / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda b: (b / "weights.bin").write_bytes(b"12345"), "weights.bin is truncated: 5 bytes"),
        (lambda b: flip_a_byte(b / "weights.bin"), "weights.bin is damaged"),
        (
            lambda b: [flip_a_byte(file) for file in b.glob("verifier.*.*")],
            "verifier.(cpu.onnx|native.json) is damaged",
        ),
        (lambda b: edit_manifest(b, lambda m: m.update(format_version=99, limits=0)), "format 99.*Upgrade"),
        (lambda b: edit_manifest(b, lambda m: m.pop("limits")), "missing required field `limits`"),
        (lambda b: edit_manifest(b, lambda m: m["files"].update({"../x": {"size": 0, "xxh3": ""}})), "outside"),
    ],
)
def test_damage_gets_one_clear_message(bundle, cli, damage, message):
    damage(bundle)
    with pytest.raises(runtime.BundleError, match=message):
        runtime.Decoder(bundle, "cpu")
    for done in (cli("run", bundle, "text"), cli("info", bundle)):
        assert (done.status, done.out, done.err.count("\n")) == (1, "", 1)


def test_a_bundle_that_does_not_reproduce_its_examples_does_not_serve(bundle):
    edit_manifest(bundle, lambda manifest: manifest["examples"][0].update(best=[50.0] * 12, logits=[50.0] * 12))
    with pytest.raises(runtime.BundleError, match="does not reproduce its stored examples"):
        runtime.Decoder(bundle, "cpu")


def test_an_existing_bundle_is_replaced_only_with_force(zoo, bundle, cli):
    refused = cli("export", zoo.folder("bart"), "-o", bundle)
    assert (refused.status, refused.err.count("\n")) == (1, 1) and "--force" in refused.err
    assert cli("export", zoo.folder("bart"), "-o", bundle, "--force").status == 0
    assert json.loads(cli("info", bundle, "--json").out)["model"]["family"] == "bart"
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.parametrize("version", [2, 6])
def test_an_unreleased_format_is_refused_by_name_and_force_replaces_it(zoo, bundle, cli, version):
    edit_manifest(bundle, lambda manifest: manifest.update(format_version=version))
    with pytest.raises(runtime.BundleError, match=f"format {version}, which was never released.*--force"):
        runtime.Decoder(bundle, "cpu")
    assert cli("export", zoo.folder("t5"), "-o", bundle, "--force").status == 0
    assert output(bundle) == output(zoo.bundle("t5"))


def test_force_never_deletes_the_users_own_files(zoo, bundle, tmp_path, cli):
    (tmp_path / "work").mkdir()
    for folder in (bundle, tmp_path / "work"):
        (folder / "notes.txt").write_text("mine")
        assert cli("export", zoo.folder("t5"), "-o", folder, "--force").status == 1
        assert (folder / "notes.txt").read_text() == "mine"


def verifier_inputs(manifest):
    return manifest["cpu_graphs"]["verifier"]["inputs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: verifier_inputs(m).append({"name": "mood", "dtype": "int32", "shape": ["x"]}), "unknown input mood"),
        (lambda m: verifier_inputs(m).pop(0), "(lacks the|unknown) input ids"),
        (lambda m: verifier_inputs(m)[0].update(dtype="int64"), "another type or shape for the input ids"),
        (lambda m: verifier_inputs(m)[0].update(shape=["batch", "width"]), "another type or shape for the input ids"),
        (lambda m: verifier_inputs(m)[-1].update(name="audio.key.0"), "unknown input audio.key.0"),
        (lambda m: m["cpu_graphs"]["verifier"]["outputs"].pop(), "lacks the output logits"),
        (lambda m: m["cpu_graphs"].pop("encoder"), "encoder graph .* is missing"),
        (lambda m: m["cpu_graphs"].update(drafter=m["cpu_graphs"]["encoder"]), "drafter graph .* is unknown"),
    ],
)
def test_a_graph_that_departs_from_its_signature_does_not_load(bundle, change, message):
    edit_manifest(bundle, change)
    with pytest.raises(runtime.BundleError, match=f"{message}.*upgrade"):
        runtime.Decoder(bundle, backend="onnxruntime-cpu")


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["generation"].update(eos_token_id=2),
        lambda manifest: manifest["generation"].pop("eos_token_id"),
        lambda manifest: manifest["limits"].update(source_length=351),
        lambda manifest: manifest["tokenizer"].update(clean_up_spaces=not manifest["tokenizer"]["clean_up_spaces"]),
        lambda manifest: manifest.pop("checksum"),
        lambda manifest: manifest.update(format_version=1),
    ],
)
def test_any_edit_of_a_manifests_values_is_refused(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(runtime.BundleError, match="was edited or is damaged"):
        runtime.Decoder(bundle, "cpu")


def test_a_manifest_that_was_only_saved_again_still_opens(bundle):
    expected, manifest = output(bundle), json.loads((bundle / "manifest.json").read_text())
    text = json.dumps(manifest, indent=4, sort_keys=True).replace("\n", "\r\n")
    (bundle / "manifest.json").write_bytes(text.encode("utf-8-sig"))
    assert output(bundle) == expected
