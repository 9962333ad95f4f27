"""Load `specdec serve` on loopback: throughput and latency by clients, what HTTP adds, and a flood.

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
from time import perf_counter
from typing import Any

from specdec import runtime
from specdec.runtime.text.files import read_lines

QUEUE = 64
ROUNDS = 3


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


async def clients(port: int, count: int, bodies: list[dict[str, Any]]) -> list[tuple[int, float]]:
    """Each request's status and seconds. Bare sockets, since a client library would take a share of the cores."""
    outcomes = []
    pending = iter(bodies)

    async def client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for body in pending:
            start = perf_counter()
            content = json.dumps(body).encode()
            writer.write(
                b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            outcomes.append((int(head.split()[1]), perf_counter() - start))
        writer.close()

    connections = await asyncio.gather(*(asyncio.open_connection("127.0.0.1", port) for _ in range(count)))
    await asyncio.gather(*(client(*each) for each in connections))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--limit", type=int, default=128, help="texts a round at 32 clients; fewer with fewer clients")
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
            p99 = quantiles(latencies, n=100, method="inclusive")[98]
            print(
                f"| {count} | {len(latencies) / served:.1f} | {1000 * median(latencies):.0f} | {1000 * p99:.0f} |",
                flush=True,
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


if __name__ == "__main__":
    main()
