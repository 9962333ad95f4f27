"""Measure whether a file decodes faster with each window of it sorted by length."""

import argparse
from statistics import median
from time import perf_counter

from specdec import runtime
from specdec.runtime.records.files import read_lines
from specdec.tools.bench.timing import rotated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--limit", type=int, default=512)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()
    texts = [line.text for line in read_lines(args.input, limit=args.limit)]
    windows = [texts[start : start + args.window] for start in range(0, len(texts), args.window)]
    orders = {
        "As in the file": texts,
        "Shortest first": [text for window in windows for text in sorted(window, key=len)],
        "Longest first": [text for window in windows for text in sorted(window, key=len, reverse=True)],
    }
    seconds: dict[str, list[float]] = {name: [] for name in orders}
    with runtime.Decoder(args.bundle, args.device, 2, backend=args.backend) as decoder:
        decoder.generate_batch(texts[:64])
        for turn in range(args.rounds):
            for name in rotated(list(orders), turn):
                start = perf_counter()
                list(decoder.generate_iter(orders[name]))
                seconds[name].append(perf_counter() - start)
    for name, own in seconds.items():
        speeds = [base / each for base, each in zip(seconds["As in the file"], own, strict=True)]
        print(f"{name}: {median(speeds):.2f}x ({min(speeds):.2f}x to {max(speeds):.2f}x), {median(own):.1f} s")


if __name__ == "__main__":
    main()
