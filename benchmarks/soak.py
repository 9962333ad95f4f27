"""Measure memory after warm-up, and after 10,000 more mixed, bad and cancelled requests. Linux only."""

import argparse
import asyncio
import logging
import random
from collections import Counter
from pathlib import Path
from typing import Any

from specdec import runtime
from specdec.runtime.records.files import read_lines

GOOD: list[dict[str, Any]] = [
    {},
    {"draft_length": 4},
    {"beta": 3},
    {"do_sample": True},
    {"logprobs": True},
    {"num_beams": 2},
]
BAD: list[dict[str, Any]] = [{"beta": 0}, {"no_such": 1}, {"prefix": "too long " * 999}, {"timeout": 1e-6}]


def resident_mb() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmRSS"))


async def one(decoder: runtime.Decoder, text: str, draw: random.Random) -> str:
    kind = draw.choice(["answered", "streamed", "bad", "cancelled"])
    options = draw.choice(BAD if kind == "bad" else GOOD) | {"max_new_tokens": draw.randint(1, 4)}
    try:
        if kind == "streamed":
            async for _ in decoder.astream(text, **options):
                if draw.random() < 0.3:
                    return "cancelled"
        else:
            await asyncio.wait_for(
                decoder.agenerate(text, **options), draw.random() / 10 if kind == "cancelled" else None
            )
    except runtime.SpecDecError as error:
        return type(error).__name__
    except TimeoutError:
        return "cancelled"
    return "answered"


async def many(decoder: runtime.Decoder, texts: list[str], count: int, draw: random.Random) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    for _ in range(count // 25):
        outcomes.update(await asyncio.gather(*(one(decoder, draw.choice(texts), draw) for _ in range(25))))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("-i", "--input", required=True)
    args = parser.parse_args()
    logging.getLogger("specdec").setLevel(logging.ERROR)
    draw = random.Random(0)
    texts = [" ".join(line.text.split()[:3]) for line in read_lines(args.input, limit=500)]
    with runtime.Decoder(args.bundle, "cpu", 2, max_batch_size=8, max_queue=10) as decoder:
        asyncio.run(many(decoder, texts, 1000, draw))
        warm = resident_mb()
        outcomes = asyncio.run(many(decoder, texts, 10_000, draw))
        print(f"{dict(outcomes)}: {warm:.0f} MB, then {resident_mb():.0f} MB ({resident_mb() / warm - 1:+.1%})")


if __name__ == "__main__":
    main()
