"""Load `specdec serve` on loopback: throughput and latency by clients, what HTTP adds, floods, and costly requests.

The server, with its log on, and the in-process Decoder that it is compared with take turns. With --triton, so does a
real Triton server; that needs PYTHONPATH=tests.
"""

import argparse
import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

from clients import Answer, clients, exchange, p99, server
from costly import Load, costliest_loads, long_source

from specdec import runtime
from specdec.engines.bundle import Bundle
from specdec.runtime.records.files import read_lines
from specdec.tools.package.write import write_package

QUEUE = 64
SHORT = {"text": "Good morning, how are you today?"}
POOL = 600  # connections

Decode = Callable[[list[str]], list[list[int]]]  # texts to their outputs' ids


def generate(port: int, count: int, texts: list[str], **options: object) -> list[Answer]:
    return asyncio.run(clients(port, "/generate", count, [{"text": text, **options} for text in texts]))


def through_our_server(port: int, texts: list[str]) -> list[list[int]]:
    return [json.loads(answer.body)["token_ids"] for answer in generate(port, 32, texts)]


def through_triton_generate(port: int, texts: list[str]) -> list[list[int]]:
    answers = asyncio.run(clients(port, "/v2/models/m/generate", 32, [{"text_input": text} for text in texts]))
    return [json.loads(answer.body)["token_ids"] for answer in answers]


def through_triton_infer(port: int, texts: list[str]) -> list[list[int]]:
    tensor = {"name": "text_input", "shape": [1], "datatype": "BYTES"}
    bodies = [{"inputs": [tensor | {"data": [text]}]} for text in texts]
    answers = asyncio.run(clients(port, "/v2/models/m_unary/infer", 32, bodies))
    outputs = (output for answer in answers for output in json.loads(answer.body)["outputs"])
    return [output["data"] for output in outputs if output["name"] == "token_ids"]


@contextmanager
def triton_server(bundle: str) -> Iterator[int]:
    from support import triton

    with TemporaryDirectory() as name:
        work = Path(name)
        write_package([("m", Bundle.open(bundle))], work / "package", "cpu")
        with (work / "package/models/m/config.pbtxt").open("a") as config:
            config.write('parameters { key: "threads", value: { string_value: "2" } }\n')
        triton.unpack(work / "triton")
        triton.install(work / "package", work / "python")
        with triton.running(work / "triton", work / "python", work / "package/models", work / "log") as running:
            yield running.http_port


def by_clients(port: int, texts: list[str]) -> None:
    print("| Clients | Texts a second | p50 ms | p99 ms |\n|---|---|---|---|")
    for count, share in ((1, 4), (8, 2), (32, 1)):
        start = perf_counter()
        answers = generate(port, count, texts[: len(texts) // share])
        rate = len(answers) / (perf_counter() - start)
        assert {answer.status for answer in answers} == {200}
        latencies = [answer.seconds for answer in answers]
        print(f"| {count} | {rate:.1f} | {1000 * median(latencies):.0f} | {1000 * p99(latencies):.0f} |", flush=True)


def against_generate_batch(ways: dict[str, Decode], decoder: runtime.Decoder, texts: list[str], rounds: int) -> None:
    """Compare each timing with the mean of the generate_batch timings before and after it."""

    def timed(decode: Decode) -> float:
        start = perf_counter()
        outputs = decode(texts)
        seconds = perf_counter() - start
        assert outputs == expected
        return seconds

    def directly(some: list[str]) -> list[list[int]]:
        return [result.token_ids for result in decoder.generate_batch(some)]

    expected = directly(texts)
    for decode in ways.values():
        timed(decode)
    shares: dict[str, list[float]] = {name: [] for name in ways}
    direct = [timed(directly)]
    for _ in range(rounds):
        for name, decode in ways.items():
            seconds = timed(decode)
            direct.append(timed(directly))
            shares[name].append((direct[-2] + direct[-1]) / 2 / seconds)
    print(f"generate_batch: {len(texts) / median(direct):.0f} texts a second")
    print("| At 32 clients | Of generate_batch's throughput | Range |\n|---|---|---|")
    for name, each in shares.items():
        print(f"| {name} | {median(each):.0%} | {min(each):.0%} to {max(each):.0%} |", flush=True)


def added_latency(port: int, decoder: runtime.Decoder) -> None:
    """Time outputs of two tokens, so that the model's own variation does not hide a millisecond."""
    short = {"max_new_tokens": 2, "draft_length": 0}
    over_http = []
    in_process = []
    for _ in range(30):
        over_http += [answer.seconds for answer in generate(port, 1, ["Hello."] * 10, **short)]
        for _ in range(10):
            start = perf_counter()
            decoder.generate("Hello.", **short)
            in_process.append(perf_counter() - start)
    print(f"At one client the server adds {1000 * (median(over_http) - median(in_process)):.1f} ms")


async def pool_errors(port: int, texts: list[str]) -> int:
    """Count the errors of a real client's connection pool, which rests for about five seconds between bursts."""
    import aiohttp

    async def fails(text: str) -> bool:
        try:
            async with session.post("/generate", json={"text": text, "max_new_tokens": 2}) as response:
                await response.read()
        except aiohttp.ClientConnectionError:
            return True
        return False

    errors = 0
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=POOL)) as session:
        for rest in (0, 4.0, 4.2, 4.4, 4.6, 4.8):
            await asyncio.sleep(rest)
            errors += sum(await asyncio.gather(*map(fails, (texts * POOL)[:POOL])))
    return errors


async def beside(port: int, load: Load, seconds: float) -> tuple[list[float], list[float]]:
    """Time short requests and /health, while the costly clients send their body again and again."""

    async def repeat(route: str, content: bytes, pause: float, latencies: list[float]) -> None:
        connection = await asyncio.open_connection("127.0.0.1", port)
        try:
            while True:
                answer = await exchange(connection, route, content)
                assert answer.status == 200, f"{route} gave {answer.status}"
                latencies.append(answer.seconds)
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
    parser.add_argument("--limit", type=int, default=256, help="texts a round at 32 clients; fewer with fewer clients")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--triton", action="store_true", help="download Triton, and compare it too")
    parser.add_argument("--seconds", type=float, default=20, help="beside each kind of costly request; 0 for none")
    args = parser.parse_args()
    texts = [line.text for line in read_lines(args.input, limit=args.limit)]
    flags = args.bundle, "--max-queue", str(QUEUE)

    with server(*flags) as port, runtime.Decoder(args.bundle, "cpu", 2) as decoder:
        with ExitStack() as stack:
            ways: dict[str, Decode] = {"specdec serve": partial(through_our_server, port)}
            if args.triton:
                triton_port = stack.enter_context(triton_server(args.bundle))
                ways["Triton, generate"] = partial(through_triton_generate, triton_port)
                ways["Triton, infer"] = partial(through_triton_infer, triton_port)
            against_generate_batch(ways, decoder, texts, args.rounds)
        by_clients(port, texts)
        added_latency(port, decoder)
        flood = generate(port, 10 * QUEUE, (texts * QUEUE)[: 10 * QUEUE])
        print(f"{10 * QUEUE} at once, with a queue of {QUEUE}: {dict(Counter(answer.status for answer in flood))}")
        print(f"Connection errors in a pool of {POOL}: {asyncio.run(pool_errors(port, texts))}")
        with server(*flags, "--keep-alive", "5") as impatient:
            print(f"The same with --keep-alive 5: {asyncio.run(pool_errors(impatient, texts))}", flush=True)
        if args.seconds:
            costly_requests(port, decoder, texts, args.seconds)


if __name__ == "__main__":
    main()
