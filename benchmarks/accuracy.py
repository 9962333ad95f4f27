"""Check on real text that bundles give the output that they should.

For each bundle: the same ids at every draft length, alone and batched, and its BLEU or ROUGE-L. With --against, also
that the first bundle's ids equal transformers' `generate`. Exits 1 if any ids differ.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from specdec import runtime
from specdec.runtime.options.schema import AS_IN_TRANSFORMERS
from specdec.runtime.records.files import read_lines


def quality(outputs: list[str], references: list[str], metric: str) -> float:
    if metric == "BLEU":
        import sacrebleu

        return float(sacrebleu.corpus_bleu(outputs, [references]).score)
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    scores = [scorer.score(wanted, found)["rougeL"].fmeasure for wanted, found in zip(references, outputs, strict=True)]
    return float(100 * sum(scores) / len(scores))


def transformers_ids(model: str, decoder: runtime.Decoder, texts: list[str], beams: int) -> list[list[int]]:
    from specdec.tools.verify.reference import Reference

    reference = Reference(model)
    limits = decoder.manifest.limits
    defaults = decoder.manifest.generation
    settings: dict[str, Any] = {} if "max_length" in defaults else {"max_new_tokens": limits.target_length}
    sources = [reference.encode(defaults.get("prefix", "") + text, limits.source_length) for text in texts]
    return [reference.generate(source, settings | {"num_beams": beams})[0] for source in sources]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+")
    parser.add_argument("-i", "--input", required=True, help='JSON Lines with a "reference" are scored by ROUGE-L')
    parser.add_argument("--references", type=Path, help="translations, a line each, to score by BLEU")
    parser.add_argument("--against", metavar="MODEL")
    parser.add_argument("--limit", type=int, help="texts to score")
    parser.add_argument("--compare", type=int, default=200, help="texts on which ids are compared")
    parser.add_argument("--alone", default="0,auto,3,16", help="draft lengths to compare at batch 1")
    parser.add_argument("--batched", default="0,5", help="draft lengths to compare batched, besides auto")
    parser.add_argument("--beams", type=int, default=1, help="above 1, only transformers is compared")
    args = parser.parse_args()

    lines = read_lines(args.input, limit=args.limit)
    texts = [line.text for line in lines]
    differing = 0
    if args.references:
        references = [line.text for line in read_lines(str(args.references), limit=args.limit)]
        metric = "BLEU"
    else:
        references = [line.reference or "" for line in lines]
        metric = "ROUGE-L"
    some = texts[: args.compare]
    first: list[runtime.Result] = []
    common = {"truncate": True, "num_beams": args.beams, **AS_IN_TRANSFORMERS}
    for bundle in args.bundles:
        with runtime.Decoder(bundle) as decoder:
            results = decoder.generate_batch(texts, **common)
            first = first or results
            same = sum(a.token_ids == b.token_ids for a, b in zip(first, results, strict=True))
            score = quality([result.text for result in results], references, metric)
            print(f"{bundle}: {metric} {score:.2f} on {len(texts)} texts, {same} the same as {args.bundles[0]}")

            others = {}
            for way, lengths in (("alone", args.alone), ("batched", args.batched)):
                groups = [[text] for text in some] if way == "alone" else [some[::-1]]
                for length in filter(None, lengths.split(",") if args.beams == 1 else ()):
                    options = common | {"draft_length": length if length == "auto" else int(length)}
                    found = [
                        result.token_ids for group in groups for result in decoder.generate_batch(group, **options)
                    ]
                    others[f"draft_length={length}, {way}"] = found if way == "alone" else found[::-1]
            if args.against and results is first:
                others["transformers"] = transformers_ids(args.against, decoder, some, args.beams)
            for label, ids in others.items():
                same = sum(result.token_ids == other for result, other in zip(results, ids, strict=False))
                differing += len(some) - same
                print(f"  {label}: the same ids on {same} of {len(some)}", flush=True)
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
