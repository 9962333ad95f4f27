"""Time `draft_length="auto"` against every fixed draft length, at several batch sizes."""

import argparse

from specdec import runtime
from specdec.runtime.records.files import read_lines
from specdec.tools.bench.timing import time_in_turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--batches", nargs="+", default=["1:60", "4:128", "32:384"], help="batch size:texts")
    parser.add_argument("--lengths", nargs="+", type=int, default=[0, 1, 2, 3, 4, 5, 6, 8])
    args = parser.parse_args()
    for batch, count in (map(int, each.split(":")) for each in args.batches):
        ways = [{"draft_length": length, "truncate": True} for length in (*args.lengths, "auto")]
        with runtime.Decoder(args.bundle, "cpu", 2, max_batch_size=batch) as decoder:
            *fixed, auto = time_in_turns(decoder, read_lines(args.input, limit=count), ways, lambda _: None)
        times = ", ".join(f"{n}: {1000 * run.seconds / count:.1f}" for n, run in zip(args.lengths, fixed, strict=True))
        ratio = auto.seconds / min(run.seconds for run in fixed)
        print(
            f"batch {batch}, ms per text at {times}, auto: {1000 * auto.seconds / count:.1f}, {ratio:.2f}x the best",
            flush=True,
        )


if __name__ == "__main__":
    main()
