"""Real checkpoints from Hugging Face. benchmarks/accuracy.py does the same on more text."""

import json
from pathlib import Path

import pytest
import transformers
from support import tiny
from support.tiny import AWKWARD

from specdec import runtime
from specdec.export import export

pytestmark = pytest.mark.hub

LINES = (Path(__file__).parents[2] / "examples/articles.jsonl").read_text().splitlines()
ARTICLES = [json.loads(line)["text"] for line in LINES]
TEXTS = [f"summarize: {ARTICLES[0]}", *(f"translate English to German: {a.split('. ')[0]}." for a in ARTICLES)]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base"])
def test_a_pretrained_model_gives_transformers_output(tmp_path, name):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = [tiny.greedy(model, tokenizer(text)["input_ids"], max_new_tokens=50) for text in TEXTS]
    with runtime.Decoder(export(name, tmp_path / "fp32"), "cpu") as decoder:
        results = decoder.generate_batch(TEXTS, max_new_tokens=50, draft_length=8)
        assert [result.token_ids for result in results] == expected
        assert [result.text for result in results] == tokenizer.batch_decode(expected, skip_special_tokens=True)
        assert results[0].stats.tokens_per_step > 1.2
        for text in [*AWKWARD, "Fill <extra_id_0> in"]:
            assert decoder.tokenize(text) == tokenizer(text)["input_ids"]
    size = sum(file.stat().st_size for file in (tmp_path / "fp32").iterdir() if file.suffix in (".onnx", ".bin"))
    assert size <= 1.15 * 4 * sum(parameter.numel() for parameter in model.parameters())

    with runtime.Decoder(export(name, tmp_path / "int8", precision="int8"), "cpu") as decoder:
        plain = [decoder.generate(text, max_new_tokens=50, draft_length=0).token_ids for text in TEXTS]
        for length in ("auto", 16):
            assert [r.token_ids for r in decoder.generate_batch(TEXTS, max_new_tokens=50, draft_length=length)] == plain
