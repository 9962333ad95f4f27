"""Load `specdec serve` on loopback: throughput and latency by clients, what HTTP adds, a flood, and costly requests.

The server and the in-process Decoder that it is compared with take turns.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median, quantiles
from time import perf_counter, sleep
from typing import Any

from costly import Load, costliest_loads, long_source

from specdec import runtime
from specdec.runtime.records.files import read_lines

QUEUE = 64
ROUNDS = 3
SHORT = {"text": "Good morning, how are you today?"}

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@contextmanager
def server(bundle: str) -> Iterator[int]:
    code = "import sys; from specdec.cli.main import main; sys.exit(main())"
    flags = ["--port", "0", "--device", "cpu", "--threads", "2", "--max-queue", str(QUEUE)]
    with subprocess.Popen(
        [sys.executable, "-P", "-c", code, "serve", bundle, *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield int(next(found[1] for line in process.stderr or () if (found := re.search(r"127.0.0.1:(\d+)", line))))
        finally:
            process.terminate()


async def exchange(connection: Connection, route: str, content: bytes = b"") -> tuple[int, float]:
    """The status and the seconds. Bare sockets, since a client library would take a share of the cores."""
    reader, writer = connection
    start = perf_counter()
    request = f"{'POST' if content else 'GET'} {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    writer.write(request.encode() + content)
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
    return int(head.split()[1]), perf_counter() - start


async def clients(port: int, count: int, bodies: list[dict[str, Any]]) -> list[tuple[int, float]]:
    outcomes = []
    pending = iter(bodies)

    async def client(connection: Connection) -> None:
        for body in pending:
            outcomes.append(await exchange(connection, "/generate", json.dumps(body).encode()))
        connection[1].close()

    connections = await asyncio.gather(*(asyncio.open_connection("127.0.0.1", port) for _ in range(count)))
    await asyncio.gather(*map(client, connections))
    return outcomes


async def beside(port: int, load: Load, seconds: float) -> tuple[list[float], list[float]]:
    """The seconds of short requests and of /health, while the costly clients send their body again and again."""

    async def repeat(route: str, content: bytes, pause: float, latencies: list[float]) -> None:
        connection = await asyncio.open_connection("127.0.0.1", port)
        try:
            while True:
                status, latency = await exchange(connection, route, content)
                assert status == 200, f"{route} gave {status}"
                latencies.append(latency)
                if pause and perf_counter() > end:
                    return
                await asyncio.sleep(pause)
        finally:
            connection[1].close()

    content = json.dumps(load.body, separators=(",", ":")).encode()
    end = perf_counter() + seconds
    short: list[float] = []
    health: list[float] = []
    async with asyncio.TaskGroup() as tasks:
        costly = [tasks.create_task(repeat(load.route, content, 0, [])) for _ in range(load.clients)]
        await asyncio.gather(
            repeat("/generate", json.dumps(SHORT).encode(), 0.1, short), repeat("/health", b"", 0.1, health)
        )
        for task in costly:
            task.cancel()
    return short, health


def p99(latencies: list[float]) -> float:
    return quantiles(latencies, n=100, method="inclusive")[98]


def costly_requests(port: int, decoder: runtime.Decoder, texts: list[str], seconds: float) -> None:
    long = long_source(decoder, texts)
    print("| Beside | Short requests | p50 ms | p99 ms | p99 in long encodes | Slowest /health, ms |")
    print("|---|---|---|---|---|---|")
    for load in costliest_loads(decoder, texts):
        sleep(1)  # the server drops what the last clients left
        encode = median(decoder.generate(long, max_new_tokens=1).stats.encode_seconds for _ in range(9))
        short, health = asyncio.run(beside(port, load, seconds))
        print(
            f"| {load.name} | {len(short)} | {1000 * median(short):.0f} | {1000 * p99(short):.0f} "
            f"| {p99(short) / encode:.1f} | {1000 * max(health):.0f} |",
            flush=True,
        )
    print(f"A long encode, of {len(long)} tokens, takes {1000 * encode:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--limit", type=int, default=128, help="texts a round at 32 clients; fewer with fewer clients")
    parser.add_argument("--seconds", type=float, default=20, help="beside each kind of costly request")
    args = parser.parse_args()
    texts = [line.text for line in read_lines(args.input, limit=args.limit)]

    with server(args.bundle) as port, runtime.Decoder(args.bundle, "cpu", 2) as decoder:

        def load(count: int, some: list[str], **options: Any) -> list[tuple[int, float]]:
            return asyncio.run(clients(port, count, [{"text": text, **options} for text in some]))

        load(32, texts[:32])
        decoder.generate_batch(texts[:32])
        print("| Clients | Texts a second | p50 ms | p99 ms |\n|---|---|---|---|")
        for count, share in ((1, 8), (8, 4), (32, 1)):
            some = texts[: len(texts) // share]
            latencies = []
            served = 0.0
            direct = 0.0
            for _ in range(ROUNDS):
                start = perf_counter()
                outcomes = load(count, some)
                served += perf_counter() - start
                latencies += [seconds for _, seconds in outcomes]
                assert {status for status, _ in outcomes} == {200}
                if count == 32:
                    start = perf_counter()
                    decoder.generate_batch(some)
                    direct += perf_counter() - start
            rate = len(latencies) / served
            print(
                f"| {count} | {rate:.1f} | {1000 * median(latencies):.0f} | {1000 * p99(latencies):.0f} |", flush=True
            )
        print(f"At 32 clients: {direct / served:.0%} of generate_batch's throughput")

        # Two tokens, so that the model's own variation does not hide a millisecond.
        short = {"max_new_tokens": 2, "draft_length": 0}
        over_http = []
        in_process = []
        for _ in range(15):
            over_http += [seconds for _, seconds in load(1, ["Hello."] * 10, **short)]
            for _ in range(10):
                start = perf_counter()
                decoder.generate("Hello.", **short)
                in_process.append(perf_counter() - start)
        print(f"At one client the server adds {1000 * (median(over_http) - median(in_process)):.1f} ms")
        flood = load(10 * QUEUE, (texts * QUEUE)[: 10 * QUEUE])
        print(f"{10 * QUEUE} at once, with a queue of {QUEUE}: {dict(Counter(status for status, _ in flood))}")
        costly_requests(port, decoder, texts, args.seconds)


if __name__ == "__main__":
    main()
