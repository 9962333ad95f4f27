"""Where a native-cpu request's time goes: in each program, and in Python between them. Then two processes at once."""

import argparse
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from statistics import median
from time import perf_counter
from typing import Any

from specdec import runtime
from specdec.engines.backends.native import _native
from specdec.runtime.text.files import read_lines

ROUNDS = 5
seconds: Counter[str] = Counter()
calls: Counter[str] = Counter()


class TimedProgram(_native.BoundProgram):
    def __init__(self, model: Any, name: str, *arguments: Any) -> None:
        super().__init__(model, name, *arguments)
        self.name = name

    def run(self) -> None:
        start = perf_counter()
        super().run()
        seconds[self.name] += perf_counter() - start
        calls[self.name] += 1


def timed(decoder: runtime.Decoder, texts: list[str]) -> float:
    start = perf_counter()
    decoder.generate_batch(texts, truncate=True)
    return perf_counter() - start


def break_down(decoder: runtime.Decoder, texts: list[str]) -> None:
    for _ in range(ROUNDS):
        seconds.clear()
        calls.clear()
        total = timed(decoder, texts)
        seconds["Python and the tokenizer"] = total - seconds.total()
        parts = (
            f"{name} {1000 * spent / (calls[name] or calls['verifier']):.3f} ms ({spent / total:.0%})"
            for name, spent in seconds.items()
        )
        print(f"{1000 * total / len(texts):.1f} ms a text; each step or pass:", ", ".join(parts), flush=True)


def contend() -> None:
    """One process alone and two together take turns."""
    command = [sys.executable, *sys.argv, "--worker"]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = [stack.enter_context(subprocess.Popen(command, text=True, **pipes)) for _ in range(2)]

        def slowest(running: list[Any]) -> float:
            for worker in running:
                print(file=worker.stdin, flush=True)
            return max(float(worker.stdout.readline()) for worker in running)

        slowest(workers)
        ratios = [slowest(workers) / slowest(workers[:1]) for _ in range(ROUNDS)]
    print(f"Two processes take {median(ratios):.2f}x the time of one alone ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    texts = [line.text for line in read_lines(args.input, limit=args.limit)]
    _native.BoundProgram = TimedProgram
    with runtime.Decoder(
        args.bundle, "cpu", args.threads, backend="native-cpu", max_batch_size=args.batch_size
    ) as decoder:
        if args.worker:
            for _ in sys.stdin:
                print(timed(decoder, texts), flush=True)
        else:
            break_down(decoder, texts)
            contend()


if __name__ == "__main__":
    main()
