"""Two models on the same cores: each running whenever it likes, as in `specdec serve`, against taking turns.

Both models get the same work from several clients. The baseline runs one model after the other.
"""

import argparse
import asyncio
from contextlib import ExitStack
from statistics import median
from time import perf_counter

from clients import p99

from specdec import runtime
from specdec.runtime.records.files import read_lines


async def work(decoder: runtime.Decoder, texts: list[str], clients: int) -> list[float]:
    """Return each text's latency in seconds."""
    latencies = []
    pending = iter(texts)

    async def client() -> None:
        for text in pending:
            start = perf_counter()
            await decoder.agenerate(text, truncate=True)
            latencies.append(perf_counter() - start)

    await asyncio.gather(*(client() for _ in range(clients)))
    return latencies


async def compare(ways: dict[str, list[runtime.Decoder]], texts: list[list[str]], clients: int, rounds: int) -> None:
    shares: dict[str, list[float]] = {name: [] for name in ways}
    latencies: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, decoders in ways.items():
            start = perf_counter()
            for decoder, own in zip(decoders, texts, strict=True):
                await work(decoder, own, clients)
            middle = perf_counter()
            first, _ = await asyncio.gather(*map(work, decoders, texts, [clients] * 2))
            shares[name].append((middle - start) / (perf_counter() - middle))
            latencies[name] += first
    for name in ways:
        times = f"{1000 * median(latencies[name]):.0f} | {1000 * p99(latencies[name]):.0f}"
        print(f"| {clients} | {name} | {median(shares[name]):.0%} | {times} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs=2)
    parser.add_argument("-i", "--inputs", nargs=2, required=True)
    parser.add_argument("--limits", type=int, nargs=2, default=(64, 64), help="texts for each model")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    texts = [
        [line.text for line in read_lines(file, limit=limit)]
        for file, limit in zip(args.inputs, args.limits, strict=True)
    ]
    with ExitStack() as stack:
        ways = {
            name: [
                stack.enter_context(runtime.Decoder(bundle, "cpu", 2, backend=args.backend, cores=cores))
                for bundle in args.bundles
            ]
            for name, cores in (("Side by side", None), ("Taking turns", runtime.SharedCores()))
        }
        print("| Clients each | | Throughput, of one after the other | The first model's p50 ms | p99 ms |")
        print("|---|---|---|---|---|")
        for clients in (1, 16):
            asyncio.run(compare(ways, texts, clients, args.rounds))


if __name__ == "__main__":
    main()
