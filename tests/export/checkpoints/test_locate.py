"""Where a model and its tokenizer are found, and what is recognized as no checkpoint."""

import json
import shutil

import huggingface_hub
import pytest
import transformers
from support import tiny

from specdec import runtime
from specdec.export import ExportError, export

SOURCE = [0, 9, 8, 7, 2]


@pytest.fixture
def hub(zoo, tmp_path, monkeypatch):
    """An offline cache. Its model differs by revision, and one revision keeps it in a subfolder."""
    repository = tmp_path / "hub/models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("main", "1" * 40), ("fixed", "2" * 40)):
        (repository / "refs" / name).write_text(commit)
    shutil.copytree(zoo.folder("t5"), repository / "snapshots" / ("1" * 40))
    zoo.model("bart").save_pretrained(repository / "snapshots" / ("2" * 40) / "best")
    tiny.make_tokenizer("bart").save_pretrained(repository / "snapshots" / ("2" * 40))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return "someone/model"


def test_a_revision_and_a_subfolder_are_read_recorded_and_verified(zoo, hub, tmp_path, cli):
    where = "--revision", "fixed", "--subfolder", "best"
    assert cli("export", hub, "-o", tmp_path / "bundle", *where).status == 0
    with runtime.Decoder(tmp_path / "bundle", "cpu") as decoder:
        assert (decoder.manifest.model.commit, decoder.manifest.model.subfolder) == ("2" * 40, "best")
        expected = zoo.decoder("bart").generate("the rain", max_new_tokens=8)
        assert decoder.generate("the rain", max_new_tokens=8).text == expected.text
    assert "2" * 40 in cli("info", tmp_path / "bundle").out
    done = cli("verify", tmp_path / "bundle", "--against", hub, *where, "-i", "-", "--max-new-tokens", 8, stdin=b"a")
    assert done.out.startswith("1 of 1 identical"), done.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "absent"}, "Check the name, --revision"),
        ({"revision": "fixed"}, "no config.json.*--subfolder"),
        ({"subfolder": "absent"}, "no subfolder absent"),
        ({"subfolder": "../.."}, "not inside the model"),
    ],
)
def test_a_wrong_revision_or_subfolder_is_named(hub, tmp_path, options, message):
    with pytest.raises(ExportError, match=message):
        export(hub, tmp_path / "bundle", **options)


def test_a_revision_of_a_local_folder_is_not_ignored(zoo, tmp_path):
    with pytest.raises(ExportError, match="--revision is for a name on Hugging Face"):
        export(zoo.folder("t5"), tmp_path / "bundle", revision="main")


def test_a_converted_model_is_recognized_and_the_original_asked_for(zoo, tmp_path):
    converters = pytest.importorskip("ctranslate2.converters")
    converters.TransformersConverter(str(zoo.folder("t5"))).convert(str(tmp_path / "ct2"))
    shutil.copytree(zoo.folder("t5"), tmp_path / "onnx", ignore=shutil.ignore_patterns("*.safetensors"))
    graph = shutil.copy(zoo.bundle("t5") / "encoder.onnx", tmp_path / "onnx/encoder_model.onnx")
    for path, kind in (
        (tmp_path / "ct2", "a CTranslate2 model"),
        (tmp_path / "ct2/model.bin", "a CTranslate2 model"),
        (tmp_path / "onnx", "an ONNX export"),
        (graph, "an ONNX graph"),
        (zoo.bundle("t5"), "a bundle"),
    ):
        with pytest.raises(ExportError, match=f"is {kind}.*original checkpoint"):
            export(path, tmp_path / "bundle")


def assert_reads_text_as_transformers(folder, tmp_path, text):
    original = transformers.AutoTokenizer.from_pretrained(folder)
    with runtime.Decoder(export(folder, tmp_path / "bundle"), "cpu") as decoder:
        result = decoder.generate(text, max_new_tokens=8)
        assert decoder.tokenize(text) == original(text)["input_ids"]
    assert result.text == original.decode(result.token_ids, skip_special_tokens=True) != ""


def test_a_tokenizer_that_only_the_config_names_is_found(tmp_path):
    tiny.make_model("byt5", tokenizer_class="ByT5Tokenizer").save_pretrained(tmp_path / "model")
    assert_reads_text_as_transformers(tmp_path / "model", tmp_path, "naïve")


def test_a_tokenizer_that_is_only_a_list_of_word_pieces_is_found(zoo, tmp_path):
    zoo.model("bart").save_pretrained(tmp_path / "model")
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "山", "水", "it", "##s"]
    pieces += [f"w{index}" for index in range(tiny.VOCAB - len(pieces))]
    (tmp_path / "model/vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    assert_reads_text_as_transformers(tmp_path / "model", tmp_path, "山水 Its")
