"""Write format_1.tar.xz and format_1.json: what users of release d3edbca have stored, and the ids that it gave.

This records how the two files were made, in the commit that added them. Run with later code, it would pin that code.

    PYTHONPATH=tests python -P tests/release/make_format_1.py
"""

import json
import random
import tarfile
import tempfile
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import fairseq_files, tiny
from support.standin import Machine

from specdec import runtime
from specdec.export import export
from specdec.export.training import learner as learning
from specdec.export.training.train import train

HERE = Path(__file__).resolve().parent
LIMITS = {"max_source_length": 32, "max_target_length": 24, "max_batch_size": 3, "draft_lengths": [4]}
SIZES = {
    "t5": {"d_model": 24, "d_kv": 8, "num_heads": 2, "d_ff": 32, "num_layers": 2, "dropout_rate": 0.0},
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
}
SIZES["bart"]["decoder_attention_heads"] = 2
DRAW = random.Random(0)
TEXTS = [" ".join(DRAW.choices("abcdef", k=DRAW.randint(3, 6))) + DRAW.choice("?!") for _ in range(240)]
SOURCES = [next(text for text in TEXTS if text[0] == letter) for letter in "abcd"]

# Rounding differs between CPUs, so int8 and fp16 are pinned only where the model is sure: in greedy decoding.
GREEDY = [{"draft_length": 0}, {"draft_length": 4}, {}]
ANY = [
    *GREEDY,
    {"draft_length": 4, "beta": 30, "tau": 9.0},
    {"num_beams": 3},
    {"do_sample": True, "temperature": 3.0, "seed": 1},
    {"no_repeat_ngram_size": 1, "repetition_penalty": 1.3, "min_new_tokens": 16, "target_prefix": [9, 8]},
]


def toy_model(folder, seed, steps, **sizes):
    """A T5 that counts on from a number that the source's first letter decides, and then ends."""
    model, tokenizer = tiny.make_model("t5", seed, **SIZES["t5"] | sizes), tiny.make_tokenizer("t5")
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(steps):
        texts = TEXTS[step % 15 :: 15]
        labels = torch.tensor([150 + 7 * "abcdef".index(text[0]) for text in texts])[:, None] + torch.arange(14)
        labels[:, -1] = tokenizer.eos_token_id
        optimizer.zero_grad()
        model(
            **tokenizer([f"go: {text}" for text in texts], padding=True, return_tensors="pt"), labels=labels
        ).loss.backward()
        optimizer.step()
    model.generation_config.update(max_new_tokens=20)
    return tiny.save(model, "t5", folder)


def fairseq_pair(folder):
    sizes = {f"{side}_{name}": 16 for side in ("encoder", "decoder") for name in ("embed_dim", "ffn_embed_dim")}
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 40, "max_target_positions": 40}
    sizes |= {"decoder_attention_heads": 2}
    verifier, drafter = (
        fairseq_files.tensors_of(fairseq_files.make_model("bart", seed, max_position_embeddings=40, **SIZES["bart"]))
        for seed in (0, 1)
    )
    drafter |= {"decoder.copy_attn.weight": torch.randn(16, 16) / 4, "decoder.version": torch.ones(1)}
    block = {"arch": "block", "block_size": 4, "src_embedding_copy": True}
    return (
        fairseq_files.write(folder / "verifier.pt", verifier, fairseq_files.options_of("bart", **sizes)),
        fairseq_files.write(folder / "drafter.pt", drafter, fairseq_files.options_of("bart", **sizes | block)),
    )


def write_drafters():
    """One of each design, the data that they share, and a run that was stopped at its sixth step."""
    Path("texts").write_text("\n".join(TEXTS))
    learning.DrafterConfig = partial(learning.DrafterConfig, hidden=32, link_rank=8)  # to keep the files small
    settings = {"prefix": "go: ", "data": "distilled", "device": "cpu"}
    for design in ("attached", "independent", "heads"):
        train("model", "texts", f"{design}.pt", design=design, max_steps=400, **settings)
    step = learning.Learner.step

    def stopping(learner, *arguments):
        if learner.steps == 5:
            raise KeyboardInterrupt
        step(learner, *arguments)

    with mock.patch.object(learning.Learner, "step", stopping), suppress(KeyboardInterrupt):
        train("model", "texts", "stopped.pt", max_steps=10, **settings)


def write_bundles(scratch):
    smaller = toy_model(scratch / "smaller", seed=1, steps=150, d_model=16, num_decoder_layers=1)
    nllb = tiny.save(tiny.make_model("nllb", max_position_embeddings=40, **SIZES["bart"]), "nllb", scratch / "nllb")
    verifier, block = fairseq_pair(scratch / "fairseq")
    for name, model, settings in (
        ("fp32", "model", {}),
        ("int8", "model", {"precision": "int8"}),
        ("fp16", "attached.pt", {"precision": "fp16"}),
        ("attached", "attached.pt", {}),
        ("attached-int8", "attached.pt", {"precision": "int8"}),
        ("independent", "independent.pt", {}),
        ("heads", "heads.pt", {}),
        ("autoregressive", "model", {"drafter": smaller}),
        ("multilingual", nllb, {"source_lang": "eng_Latn", "target_lang": "fra_Latn", "prefix": ""}),
        ("fairseq-block", verifier, {"drafter": block, "prefix": ""}),
    ):
        yield export(model, Path("bundles", name), engines="none", **LIMITS | {"prefix": "go: "} | settings)


def record(bundle):
    with runtime.Decoder(bundle, backend="tensorrt" if bundle.name == "fp16" else "onnxruntime-cpu") as decoder:
        for options in ANY if decoder.manifest.precision == "fp32" else GREEDY:
            results = decoder.generate_batch(SOURCES, **options)
            yield {"options": options, "ids": [r.token_ids for r in results], "texts": [r.text for r in results]}


def main():
    with tempfile.TemporaryDirectory() as stored, tempfile.TemporaryDirectory() as scratch, chdir(stored):
        toy_model(Path("model"), seed=0, steps=500)
        write_drafters()
        bundles = list(write_bundles(Path(scratch)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SPECDEC_CACHE", scratch)
            Machine(patch).add_engines(Path("bundles/fp16"), "tensorrt")
            cases = [{"bundle": bundle.name, **case} for bundle in bundles for case in record(bundle)]
        lines = ",\n".join(json.dumps(case) for case in cases)
        (HERE / "format_1.json").write_text(f'{{"sources": {json.dumps(SOURCES)}, "cases": [\n{lines}\n]}}\n')
        with tarfile.open(HERE / "format_1.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)


if __name__ == "__main__":
    main()
