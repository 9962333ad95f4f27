"""fairseq checkpoints that the tests write themselves. transformers' ports of the same models are the reference."""

import io
import json
import shutil
import sys

import pytest
import sacremoses
import sentencepiece
import torch
from subword_nmt.apply_bpe import BPE
from support import fairseq_files as files
from support import tiny
from support.exporting import export_unchecked
from tokenizers.pre_tokenizers import ByteLevel

from specdec import runtime
from specdec.engines.bundle import Bundle
from specdec.export import ExportError, export
from specdec.export.training.train import train

SOURCES = [[*source, 2] for source in tiny.sources(3)]
RULES = {"max_new_tokens": 16, "suppress_tokens": [1], "no_repeat_ngram_size": 2}


def checkpoint(folder, kind="bart", layout="cfg", pieces=files.PIECES, **changes):
    tensors = files.tensors_of(files.make_model(kind))
    return files.write(folder / "verifier.pt", tensors, files.options_of(kind, **changes), layout, pieces)


@pytest.mark.parametrize(
    ("kind", "layout"), [("bart", "cfg"), ("mbart", "nested cfg"), ("m2m100", "args"), ("bart", "args")]
)
def test_each_layout_loads_without_fairseq_and_gives_the_models_output(tmp_path, kind, layout):
    model = files.make_model(kind)
    tensors = files.with_old_names(files.tensors_of(model)) if layout == "args" else files.tensors_of(model)
    path = files.write(tmp_path / "model/verifier.pt", tensors, files.options_of(kind), layout)
    with runtime.Decoder(export_unchecked(path, tmp_path / "bundle"), "cpu") as decoder:
        for beams in (1, 3):
            expected = [tiny.greedy(model, source, num_beams=beams, **RULES) for source in SOURCES]
            assert [r.token_ids for r in decoder.generate_batch(SOURCES, num_beams=beams, **RULES)] == expected
        assert decoder.tokenize(" a@@ b\tthe  zzz ") == [56, 5, 108, 3, 2]
        assert decoder.tokenizer.decode([0, 56, 5, 3, 57, 2]) == "ab <unk> b@@"
    assert not {"fairseq", "omegaconf"} & sys.modules.keys()


def test_an_untied_model_with_two_dictionaries_given_by_flag(tmp_path, cli):
    model = files.make_model("bart", tie_word_embeddings=False)
    options = files.options_of("bart", share_all_embeddings=False)
    path = files.write(tmp_path / "model/verifier.pt", files.tensors_of(model), options, pieces=None)
    assert "--source-dict" in cli("export", path, "-o", tmp_path / "bundle").err
    (tmp_path / "source").write_bytes(b"\xef\xbb\xbf" + "".join(f"{piece} 1\r\n" for piece in files.PIECES).encode())
    (tmp_path / "target").write_text("\n".join(f"w{n} 1" for n in range(4, tiny.VOCAB)))
    flags = "--source-dict", tmp_path / "source", "--target-dict", tmp_path / "target"
    assert "nothing can be copied" in cli("export", path, "-o", tmp_path / "bundle", *flags).err
    expected = tiny.greedy(model, [4, 5, 2], max_new_tokens=4, suppress_tokens=[0, 1, 2, 3])
    done = cli("run", tmp_path / "bundle", "a b", "--max-new-tokens", 4, "--suppress-tokens", "0,1,2,3")
    assert done.out.split() == [f"w{token}" for token in expected]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arch": "lightconv"}, "architecture 'lightconv'.*Supported"),
        ({"arch": "block"}, "is a drafter.*--drafter"),
        ({"cross_self_attention": True, "decoder_output_dim": 32}, "cross_self_attention=True, decoder_output_dim=32"),
        ({"decoder_layers": 1}, "does not use: decoder.layers.1"),
        ({"encoder_attention_heads": None}, "encoder_attention_heads"),
        ({"pieces": files.PIECES[:100]}, "makes 104 tokens, and the model has 272"),
        ({"pieces": ["a", "b", "a"]}, "line 3: 'a' is there twice"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, changes, message):
    with pytest.raises(ExportError, match=message):
        export(checkpoint(tmp_path / "model", **changes), tmp_path / "bundle")


@pytest.mark.parametrize("layout", ["cfg", "args"])
def test_a_checkpoint_that_would_run_code_is_refused(tmp_path, layout):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    with pytest.raises(ExportError, match="would run code"):
        export(checkpoint(tmp_path / "model", layout=layout, user_dir=Payload()), tmp_path / "bundle")
    assert not (tmp_path / "ran").exists()


def round_trip(bundle, text):
    with runtime.Decoder(bundle, "cpu") as decoder:
        ids, tokenizer = decoder.tokenize(text), decoder.tokenizer
    assert all(tokenizer.decode(ids).startswith(tokenizer.settled(ids[:count])) for count in range(len(ids)))
    return ids, tokenizer.decode(ids)


def test_text_through_moses_and_bpe_codes(tmp_path):
    codes, text = "#version: 0.2\nt h\nth e</w>\ni n</w>\n", 'Is the "well-fed" cat in, then?'
    (tmp_path / "codes").write_text(codes)
    pieces = BPE(io.StringIO(codes)).segment_tokens(sacremoses.MosesTokenizer("en").tokenize(text, True))
    known = list(dict.fromkeys([*pieces, *files.PIECES]))[: tiny.VOCAB - 4]
    bundle = export(checkpoint(tmp_path / "model", pieces=known), tmp_path / "bundle", bpe_codes=tmp_path / "codes")
    assert round_trip(bundle, text) == ([4 + known.index(piece) for piece in pieces] + [2], text)
    (tmp_path / "codes").write_text("t h 99\n")
    with pytest.raises(ExportError, match="line 1: expected two pieces"):
        export(tmp_path / "model/verifier.pt", tmp_path / "other", bpe_codes=tmp_path / "codes")


def test_text_through_sentencepiece(tmp_path):
    (tmp_path / "spm").write_bytes(tiny.sentencepiece_model(0))
    known, text = [*tiny.sentencepiece_pieces(0)[::-1], *(f"w{n}" for n in range(151))], "the rain, 東é?"
    pieces = sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_model(0)).encode(text, out_type=str)
    bundle = export(checkpoint(tmp_path / "model", pieces=known), tmp_path / "bundle", sentencepiece=tmp_path / "spm")
    assert round_trip(bundle, text) == ([4 + known.index(piece) for piece in pieces] + [2], text)


def test_text_through_gpt2s_bpe(tmp_path):
    vocab = {piece: index for index, piece in enumerate([*sorted(ByteLevel.alphabet()), "Ġt", "he", "Ġthe"])}
    (tmp_path / "encoder.json").write_text(json.dumps(vocab))
    (tmp_path / "vocab.bpe").write_text("#version: 0.2\nĠ t\nh e\nĠt he\n", encoding="utf-8")
    known = [*map(str, reversed(range(259))), *(f"madeupword{n:04}" for n in range(8))]  # the model has <mask> too
    bundle = export(checkpoint(tmp_path / "model", pieces=known), tmp_path / "bundle", gpt2_bpe=tmp_path)
    ids, text = round_trip(bundle, "A the 🙂")
    assert (ids[:2], len(ids), text) == ([4 + known.index(str(vocab[piece])) for piece in ("A", "Ġthe")], 8, "A the 🙂")


def test_the_pairs_engines_build(pair, tmp_path, cli, auto_engines):
    flags = (
        "--precision",
        "int8",
        "--draft-lengths",
        files.BLOCK,
        "--max-source-length",
        64,
        "--compute-capability",
        8.9,
    )
    done = cli("export", pair[0], "--drafter", pair[1], "-o", tmp_path / "bundle", *flags)
    assert done.status == 0, done.err
    assert "span" in Bundle.open(tmp_path / "bundle").manifest.engines[0].engines["drafter"].profiles[1]
    assert cli("profile", tmp_path / "bundle", "-o", tmp_path / "profile").status == 0


def test_a_drafter_with_other_tokens_is_refused(pair, zoo, tmp_path):
    other = checkpoint(tmp_path / "model", pieces=files.PIECES[::-1])
    for verifier, message in ((other, "other tokens"), (zoo.folder("bart"), "drafts for a fairseq model")):
        with pytest.raises(ExportError, match=message):
            export(verifier, tmp_path / "bundle", drafter=pair[1])


def test_a_trained_drafter_remembers_how_its_verifier_was_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "codes").write_text("#version: 0.2\nt h\n")
    (tmp_path / "texts").write_text("\n".join(f"{a} {b}" for a in files.PIECES[:15] for b in files.PIECES[:15]))
    path = checkpoint(tmp_path / "model", "m2m100", max_target_positions=12)
    train(path, "texts", "out/model.pt", max_steps=2, device="cpu", bpe_codes="codes")
    monkeypatch.chdir(tmp_path / "model")
    assert Bundle.open(export("../out/model.pt", "bundle")).manifest.tokenizer.scheme == "subword-nmt"


def test_a_size_under_the_users_own_name_loads_and_padding_in_a_source_is_hidden(tmp_path, caplog):
    model, path = files.make_model("m2m100"), checkpoint(tmp_path / "model", "m2m100", arch="transformer_4x")
    source = torch.tensor([[9, 1, 1, 30, 1, 40, 2]])
    expected = model.generate(source, attention_mask=(source != 1).long(), **RULES)[0, 1:].tolist()
    with runtime.Decoder(export_unchecked(path, tmp_path / "bundle"), "cpu") as decoder:
        assert decoder.generate(source, **RULES).token_ids == expected
    assert "transformer_4x" in caplog.text
