"""Split a native-cpu request's time into its programs and the Python between them. Then time two processes at once."""

import argparse
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import mean, median
from time import perf_counter
from typing import Any

from specdec import runtime
from specdec.engines.backends.native import backend
from specdec.runtime.records.files import read_lines
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.scheduling.batcher import Batcher

ROUNDS = 5
times: dict[str, list[float]] = defaultdict(list)  # of each call


def timing(name: str, function: Callable[..., None]) -> Callable[..., None]:
    record = times[name].append

    def timed_function(*arguments: Any) -> None:
        start = perf_counter()
        function(*arguments)
        record(perf_counter() - start)

    return timed_function


def add_timers() -> None:
    """Time every native pass, every step including the scheduler's part, and the joins within steps."""
    run_pass = backend._run_pass

    def timed_pass(name: str, run: Callable[..., float | None], *arguments: object) -> float | None:
        start = perf_counter()
        drafting = run_pass(name, run, *arguments)  # only a verifier's call that also drafts returns its seconds
        times[name].append(perf_counter() - start - (drafting or 0))
        times["drafter"] += [drafting] if drafting else []
        return drafting

    backend._run_pass = timed_pass
    Batcher.step = timing("step", Batcher.step)
    Batch.join = timing("join", Batch.join)
    Batch.join_fast_lane = timing("join", Batch.join_fast_lane)


def timed(decoder: runtime.Decoder, texts: list[str]) -> float:
    start = perf_counter()
    decoder.generate_batch(texts, truncate=True)
    return perf_counter() - start


def break_down(decoder: runtime.Decoder, texts: list[str]) -> None:
    timed(decoder, texts)
    for _ in range(ROUNDS):
        for each in times.values():
            each.clear()
        total = timed(decoder, texts)
        steps = len(times["step"])
        passes = {name: times[name] for name in ("encoder", "verifier", "drafter") if times[name]}
        parts = [f"{name} {1000 * mean(each):.2f} ms ({sum(each) / total:.0%})" for name, each in passes.items()]
        in_steps = sum(times["step"]) - sum(times["join"]) - sum(times["verifier"]) - sum(times["drafter"])
        outside = total - in_steps - sum(map(sum, passes.values()))
        parts.append(f"Python {1000 * in_steps / steps:.3f} ms per step ({in_steps / total:.0%})")
        parts.append(f"tokenizer and set-up {1000 * outside / len(texts):.2f} ms per text ({outside / total:.0%})")
        print(f"{1000 * total / len(texts):.1f} ms per text:", ", ".join(parts), flush=True)


def contend() -> None:
    """Compare one process running alone with two running together."""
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
    add_timers()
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
