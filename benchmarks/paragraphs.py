"""Measure BLEU and speed for paragraphs that are split into sentences, against the same lines given one by one."""

import argparse
import logging
from collections.abc import Callable
from statistics import median
from time import perf_counter

import sacrebleu

from specdec import runtime
from specdec.runtime.records.files import read_with_references
from specdec.tools.bench.timing import rotated
from specdec.tools.tables import FigureTable

LINES_IN_A_PARAGRAPH = 8


def as_paragraphs(lines: list[str]) -> list[str]:
    starts = range(0, len(lines), LINES_IN_A_PARAGRAPH)
    return [" ".join(lines[start : start + LINES_IN_A_PARAGRAPH]) for start in starts]


def texts(results: list[runtime.Result]) -> list[str]:
    return [result.text for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--references", required=True)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    logging.getLogger("specdec").setLevel(logging.ERROR)
    records = read_with_references(args.input, "text", args.limit, args.references)
    lines = [record.text for record in records]
    paragraphs = as_paragraphs(lines)
    references = as_paragraphs([record.reference or "" for record in records])

    with runtime.Decoder(args.bundle, "cpu", 2) as decoder:
        ways: dict[str, Callable[[], list[str]]] = {
            "The lines": lambda: as_paragraphs(texts(decoder.generate_batch(lines))),
            "Paragraphs, split": lambda: texts(decoder.generate_batch(paragraphs)),
            "One document, split": lambda: decoder.generate("\n".join(paragraphs)).text.split("\n"),
            "A call for each paragraph": lambda: [decoder.generate(p).text for p in paragraphs],
        }
        outputs = {name: way() for name, way in ways.items()}  # which also warms up
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for turn in range(args.rounds):
            for name in rotated(list(ways), turn):
                start = perf_counter()
                ways[name]()
                seconds[name].append(perf_counter() - start)
        outputs["Paragraphs, not split"] = texts(decoder.generate_batch(paragraphs, split="none", truncate=True))

    rows = []
    for name, output in outputs.items():
        speeds = [base / own for base, own in zip(seconds["The lines"], seconds.get(name, []), strict=False)]
        speed = f"{median(speeds):.0%} ({min(speeds):.0%} to {max(speeds):.0%})" if speeds else ""
        rows.append([name, f"{sacrebleu.corpus_bleu(output, [references]).score:.2f}", speed])
    print(FigureTable(["Given as", "BLEU", "Speed"], rows).as_markdown())
    print(
        f"The lines took {median(seconds['The lines']):.2f} s. The first paragraph: {outputs['Paragraphs, split'][0]}"
    )


if __name__ == "__main__":
    main()
