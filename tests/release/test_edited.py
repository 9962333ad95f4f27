"""Format 1 has no checksum of its manifest, so an edit must show against the bundle's other contents."""

import json

import pytest

from specdec import runtime


def verifier(manifest):
    return manifest["cpu_graphs"]["verifier"]


def first_cache(tensors):
    return next(tensor for tensor in tensors if tensor.get("role") == "cache")


def edited(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_an_edit_that_can_be_seen_is_refused(stored):
    changes = [
        ("attached", lambda m: m["examples"][0].update(spread=0)),
        ("attached", lambda m: m.update(examples=[])),
        ("attached", lambda m: m.update(neural_drafter=None)),
        ("attached", lambda m: m["cpu_graphs"].pop("verifier")),
        ("attached", lambda m: m["model"].update(start_token=9999)),
        ("attached", lambda m: m["limits"].update(target_length=100)),
        ("attached", lambda m: m["generation"].update(prefix="other: ")),
        ("attached", lambda m: m["generation"].update(max_new_tokens="many")),
        ("attached", lambda m: m["tokenizer"].update(before=[5])),
        ("attached", lambda m: m["files"].pop("tokenizer.json")),
        ("attached", lambda m: first_cache(verifier(m)["outputs"]).pop("aliases")),
        ("attached", lambda m: first_cache(m["cpu_graphs"]["drafter"]["inputs"])["shape"].__setitem__(1, 4)),
        ("multilingual", lambda m: m["languages"]["codes"].update(fra_Latn=150)),
    ]
    for name, change in changes:
        file = stored / "bundles" / name / "manifest.json"
        original = file.read_bytes()
        with pytest.raises(runtime.BundleError):
            runtime.Decoder(edited(file.parent, change), "cpu")
        file.write_bytes(original)


def test_a_bundle_without_an_end_token_takes_its_tokenizers_and_says_so(stored, caplog):
    folder = edited(stored / "bundles/attached", lambda manifest: manifest["generation"].pop("eos_token_id"))
    with runtime.Decoder(folder, "cpu") as decoder:
        assert decoder.generate("a b?").finish_reason == "eos"
        assert decoder.generate("a b?", eos_token_id=None).finish_reason == "length"
    assert "no end token, so its tokenizer's is used: 1" in caplog.text
