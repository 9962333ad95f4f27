"""Measure how often int8 gives exactly the output of fp32. With --against, measure CTranslate2 too.

"Next token" is the share of positions at which a system, given fp32's output so far, picks fp32's next token.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from specdec import runtime
from specdec.engines.bundle import Bundle
from specdec.engines.threads import default_threads
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.checkpoints.locate import locate
from specdec.runtime.options.schema import AS_IN_TRANSFORMERS
from specdec.runtime.records.files import read_lines
from specdec.tools.bench import peer_worker, peers

OPTIONS = {"truncate": True, "num_beams": 1, **AS_IN_TRANSFORMERS}

Complete = Callable[[str, list[int]], list[int]]  # a text and the start of its output -> the whole output


def ours(decoder: runtime.Decoder) -> Complete:
    opening = 0 if decoder.manifest.generation.get("forced_bos_token_id") is None else 1

    def complete(text: str, start: list[int]) -> list[int]:
        given = {"target_prefix": start[opening:]} if start[opening:] else {}
        return decoder.generate(text, **OPTIONS, **given).token_ids[:-1]

    return complete


def ctranslate2(bundle: Bundle, model: str, scratch: Path) -> Complete:
    job = peers.worker_job(
        bundle, peers.System("", "ctranslate2", {"num_beams": 1}), peers.Setup("cpu", default_threads())
    )
    folder = locate(model, LoadOptions()).folder
    job |= {"model": str(peers.convert(folder, job["type"], scratch / "model")), "original": str(folder)}
    decode = peer_worker.ctranslate2(job)
    return lambda text, start: decode([text], start)[0]["ids"]


def misses(complete: Complete, text: str, wanted: list[int]) -> int:
    """Count wrong tokens. After each, the system continues from fp32's token. Outputs have no end token."""
    count = given = 0
    while given <= len(wanted) and (found := complete(text, wanted[:given])) != wanted:
        count += 1
        given = 1 + next(at for at in range(given, len(wanted) + 1) if found[at : at + 1] != wanted[at : at + 1])
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fp32", metavar="FP32_BUNDLE")
    parser.add_argument("int8", metavar="INT8_BUNDLE")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--against", metavar="MODEL")
    parser.add_argument("--peer-limit", type=int, help="fewer texts for CTranslate2, which is slow")
    args = parser.parse_args()
    texts = [line.text for line in read_lines(args.input, limit=args.limit)]
    with runtime.Decoder(args.fp32, "cpu") as decoder:
        wanted = [result.token_ids[:-1] for result in decoder.generate_batch(texts, **OPTIONS)]

    def report(name: str, complete: Complete, count: int | None = None) -> None:
        counts = [misses(complete, *each) for each in zip(texts[:count], wanted[:count], strict=True)]
        tokens = sum(len(ids) + 1 for ids in wanted[:count])
        print(
            f"{name}: {counts.count(0) / len(counts):.1%} of {len(counts)} outputs, "
            f"and the next token {1 - sum(counts) / tokens:.1%} of {tokens} times",
            flush=True,
        )

    with runtime.Decoder(args.int8, "cpu", max_batch_size=1) as decoder:
        report(decoder.backend, ours(decoder))
    if args.against:
        with tempfile.TemporaryDirectory() as scratch:
            report("CTranslate2", ctranslate2(Bundle.open(args.int8), args.against, Path(scratch)), args.peer_limit)


if __name__ == "__main__":
    main()
