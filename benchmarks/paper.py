"""The paper's comparisons on t5-small, from training the three drafters to the tables and the report.

DATA is a folder with news-train.en, wmt14-dev.en and wmt14-dev.de. Whatever WORK already holds is used again.
"""

import argparse
import sys
from pathlib import Path

import sacrebleu

from specdec.cli.main import main as specdec
from specdec.engines.bundle import Bundle
from specdec.export import export
from specdec.export.training.train import train
from specdec.runtime.records.files import read_with_references
from specdec.tools.bench.peers import Measurement, Setup, System, compare
from specdec.tools.tables import FigureTable

MODEL = "google-t5/t5-small"
PREFIX = "translate English to German: "
DESIGNS = {"heads": "Blockwise heads", "independent": "Independent Spec-Drafter", "attached": "Attached Spec-Drafter"}
RELAXED = {"beta": 3, "tau": 1.0}


def bundle_for(design: str | None, args: argparse.Namespace) -> Path:
    bundle = args.work / (design or "plain")
    drafter = args.work / f"{design}.pt"
    if design and (not drafter.exists() or drafter.with_suffix(".pt.resume").exists()):
        settings = {"design": design, "minutes": args.minutes, "prefix": PREFIX, "data": args.work / "distilled"}
        train(MODEL, args.data / "news-train.en", drafter, device="cpu", **settings)
    if not bundle.exists():
        export(MODEL, bundle, drafter=drafter if design else "none", precision="int8", prefix=PREFIX, engines="none")
    return bundle


def table(rows: list[Measurement], references: list[str]) -> str:
    beams, greedy, peer, plain = rows[:4]

    def cells(row: Measurement) -> list[str]:
        extra = f"{row.peak_mb - plain.peak_mb:+.0f}" if row.steps and row.peak_mb and plain.peak_mb else "-"
        own_greedy = plain if row.steps else greedy
        return [
            row.system,
            *(f"{other.seconds / row.seconds:.2f}x" for other in (beams, peer)),
            f"{row.tokens / row.steps:.2f}" if row.steps else "-",
            *(f"{sacrebleu.corpus_bleu(row.texts, [wanted]).score:.1f}" for wanted in (references, own_greedy.texts)),
            extra,
        ]

    heads = "System", "Against beam 5", "Against CTranslate2", "Tokens per step", "BLEU", "Against greedy", "Extra MB"
    return FigureTable(heads, [cells(row) for row in rows]).as_markdown()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("work", metavar="WORK", type=Path)
    parser.add_argument("--minutes", type=float, default=45, help="for each drafter, the shared distillation included")
    parser.add_argument("--limit", type=int, default=200, help="sentences")
    parser.add_argument("--no-sweeps", action="store_true")
    args = parser.parse_args()

    systems = [
        System("transformers, beam 5", "transformers", {"num_beams": 5}),
        System("transformers, greedy", "transformers", {}),
        System("CTranslate2", "ctranslate2", {}),
        System("Our plain decoding", "specdec", {"draft_length": 0}),
    ]
    for design, name in DESIGNS.items():
        bundle = bundle_for(design, args)
        systems += [
            System(f"{name}, strict", "specdec", {}, bundle),
            System(f"{name}, relaxed", "specdec", RELAXED, bundle),
        ]
    source, target = (str(args.data / f"wmt14-dev.{language}") for language in ("en", "de"))
    lines = read_with_references(source, "text", args.limit, target)
    rows = compare(Bundle.open(bundle_for(None, args)), MODEL, systems, [line.text for line in lines], Setup("cpu", 2))
    print(table(rows, [line.reference or "" for line in lines]), end="\n\n", flush=True)
    if args.no_sweeps:
        return 0
    inputs = ["-i", source, "--references", target, "--limit", str(args.limit), "--device", "cpu", "--threads", "2"]
    return specdec(["bench", str(args.work / "attached"), *inputs, "--report", str(args.work / "report.html")])


if __name__ == "__main__":
    sys.exit(main())
