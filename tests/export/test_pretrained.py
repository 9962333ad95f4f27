"""Real checkpoints from Hugging Face. benchmarks/accuracy.py does the same on more text."""

import json
from pathlib import Path

import pytest
import transformers
from support import tiny
from support.exporting import export_unchecked
from support.tiny import AWKWARD

from specdec import runtime
from specdec.export import export

pytestmark = pytest.mark.hub

LINES = (Path(__file__).parents[2] / "examples/articles.jsonl").read_text().splitlines()
ARTICLES = [json.loads(line)["text"] for line in LINES]
TEXTS = [f"summarize: {ARTICLES[0]}", *(f"translate English to German: {a.split('. ')[0]}." for a in ARTICLES[1:3])]
OPTIONS = {"max_new_tokens": 32, "prefix": ""}


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base"])
def test_a_pretrained_model_gives_transformers_output(name, request, tmp_path):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = [tiny.greedy(model, tokenizer(text)["input_ids"], max_new_tokens=32) for text in TEXTS]
    bundle = (
        request.getfixturevalue("t5_small") if name == "google-t5/t5-small" else export_unchecked(name, tmp_path / "b")
    )
    with runtime.Decoder(bundle, "cpu") as decoder:
        results = decoder.generate_batch(TEXTS, draft_length=8, **OPTIONS)
        assert [result.token_ids for result in results] == expected
        assert [result.text for result in results] == tokenizer.batch_decode(expected, skip_special_tokens=True)
        assert results[0].stats.tokens_per_step > 1.2
        for text in [*AWKWARD, "Fill <extra_id_0> in"]:
            assert decoder.tokenize(text, prefix="") == tokenizer(text)["input_ids"]
    size = sum(file.stat().st_size for file in bundle.iterdir() if file.suffix in (".onnx", ".bin"))
    bytes_each = 4 if name == "google/flan-t5-small" else 2  # the others were trained in 16 bits
    assert size <= 1.05 * bytes_each * sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", ["google/flan-t5-small", "facebook/bart-base"])
def test_a_pretrained_model_passes_the_int8_parity_check_and_drafts_change_nothing(tmp_path, name):
    with runtime.Decoder(export(name, tmp_path / "int8", precision="int8"), "cpu") as decoder:
        plain = [decoder.generate(text, draft_length=0, **OPTIONS).token_ids for text in TEXTS]
        for length in ("auto", 16):
            assert [r.token_ids for r in decoder.generate_batch(TEXTS, draft_length=length, **OPTIONS)] == plain
