"""Time int8 models of OPUS-MT's and NLLB-600M's shapes per token, with random weights, against CTranslate2.

A random model with tied embeddings is sure of its next token, as a trained model mostly is. So the screen scores about
as few tokens as it can, and a trained model would take slightly longer.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from specdec.engines.bundle import Bundle
from specdec.export import export, exporter, write
from specdec.tools.bench.peers import Setup, System, compare

TOKENS = 32  # in each source and each output
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
SHAPES = {  # layers, width, feed-forward width and vocabulary
    "opus-mt": (6, 512, 2048, 58101),
    "nllb-600m": (12, 1024, 4096, 256206),
}


def save_model(layers: int, width: int, hidden: int, vocabulary: int, folder: Path) -> None:
    """Save a BART of this shape. The real models differ from it only in their positions and norms."""
    sizes = {"layers": layers, "ffn_dim": hidden, "attention_heads": width // 64}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(
        d_model=width, vocab_size=vocabulary, scale_embedding=True, activation_function="relu", init_std=0.01, **stacks
    )
    config.normalize_before = False  # which CTranslate2's converter reads
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.forced_eos_token_id = model.config.forced_eos_token_id = None
    model.save_pretrained(folder)
    words = [*SPECIAL.values(), *(f"w{number}" for number in range(len(SPECIAL), vocabulary))]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--texts", type=int, default=12)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    texts = [" ".join(f"w{100 * text + word + 9}" for word in range(TOKENS)) for text in range(args.texts)]
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "draft_length": 0}
    with tempfile.TemporaryDirectory() as scratch:
        model, screened, whole = (Path(scratch, name) for name in ("model", "screened", "whole"))
        save_model(*SHAPES[args.shape], model)
        # The check against torch would take minutes, and says nothing about speed.
        with mock.patch.object(exporter, "check_parity", lambda checkpoint, drafter, bundle, *_: bundle.manifest):
            export(model, screened, precision="int8", engines="none")
            with mock.patch.object(write, "make_screen", return_value=None):
                export(model, whole, precision="int8", engines="none")
        if "coded_head" not in (screened / "verifier.native.json").read_text():
            raise SystemExit("Export did not screen this model's head.")
        systems = [
            System("CTranslate2", "ctranslate2", options),
            System("ours, whole head", "specdec", options, bundle=whole),
            System("ours", "specdec", options),
        ]
        rows = compare(Bundle.open(screened), str(model), systems, texts, Setup("cpu", args.threads))
    for row in rows:
        milliseconds = 1000 * row.seconds / (TOKENS * args.texts)
        speed = rows[0].seconds / row.seconds
        print(f"{row.system}: {milliseconds:.2f} ms per token with the encoder, {speed:.2f}x, {row.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
