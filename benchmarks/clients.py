"""Run `specdec serve` in its own process, with clients on bare sockets, which use little CPU time."""

import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Any, NamedTuple

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Answer(NamedTuple):
    status: int
    seconds: float
    body: bytes


@contextmanager
def server(*arguments: str) -> Iterator[int]:
    """Start the server, and yield its port. Its log goes to a file."""
    flags = "--port", "0", "--device", "cpu", "--threads", "2", "--log-format", "json"
    command = sys.executable, "-P", "-m", "specdec", "serve", *arguments, *flags
    with TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("wb") as file, subprocess.Popen(command, stderr=file) as process:
            try:
                while not (found := re.search(r"127.0.0.1:(\d+)", log.read_text())):
                    if process.poll() is not None:
                        sys.exit(log.read_text())
                    sleep(0.1)
                yield int(found[1])
            finally:
                process.terminate()


async def exchange(connection: Connection, route: str, content: bytes = b"") -> Answer:
    reader, writer = connection
    start = perf_counter()
    request = f"{'POST' if content else 'GET'} {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    writer.write(request.encode() + content)
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", head.lower())
    body = await (reader.readexactly(int(length[1])) if length else read_chunks(reader))
    return Answer(int(head.split()[1]), perf_counter() - start, body)


async def read_chunks(reader: asyncio.StreamReader) -> bytes:
    body = b""
    while size := int(await reader.readline(), 16):
        body += (await reader.readexactly(size + 2))[:size]
    await reader.readline()
    return body


async def clients(port: int, route: str, count: int, bodies: list[dict[str, Any]]) -> list[Answer]:
    """Each client sends the next body as soon as it has an answer. The answers are in the bodies' order."""
    answers = {}
    pending = enumerate(bodies)

    async def client(connection: Connection) -> None:
        for index, body in pending:
            answers[index] = await exchange(connection, route, json.dumps(body).encode())
        connection[1].close()

    connections = await asyncio.gather(*(asyncio.open_connection("127.0.0.1", port) for _ in range(count)))
    await asyncio.gather(*map(client, connections))
    return [answers[index] for index in range(len(bodies))]


def p99(latencies: list[float]) -> float:
    return quantiles(latencies, n=100, method="inclusive")[98]
