"""Fine-tune t5-small as a user might, to see how soon its drafter recovers with `specdec train --from`.

The targets are flan-t5-base's translations of the last lines of the input, which a drafter's training reaches last.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from specdec import runtime
from specdec.export import export

MODEL = "google-t5/t5-small"
TEACHER = "google/flan-t5-base"
PREFIX = "translate English to German: "
BATCH = 8


def translations(texts: list[str], bundle: Path | None) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = bundle or export(TEACHER, Path(scratch, "teacher"), precision="int8", engines="none")
        with runtime.Decoder(bundle, "cpu") as decoder:
            return [result.text for result in decoder.generate_batch(texts, prefix=PREFIX, draft_length=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-i", "--input", type=Path, required=True)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rate", type=float, default=3e-4, help="AdamW's first, which falls to 0")
    parser.add_argument("--teacher", type=Path, metavar="BUNDLE", help="of flan-t5-base, if there is one already")
    args = parser.parse_args()

    sources = args.input.read_text(encoding="utf-8").splitlines()[-BATCH * args.steps :]
    targets = translations(sources, args.teacher)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
    by_length = sorted(zip(sources, targets, strict=True), key=lambda pair: len(pair[0]))
    for number in torch.randperm(args.steps).tolist():
        texts, wanted = zip(*by_length[number * BATCH : (number + 1) * BATCH], strict=True)
        batch = tokenizer([PREFIX + text for text in texts], text_target=wanted, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        model(**batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
