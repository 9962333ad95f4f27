"""Send a mixed load to `specdec serve`, compare each answer with the serial one, and measure the memory. Linux only.

The load has every route, long and short texts, samples, beams, bad requests, and clients that hang up. The serial
answers come from the same server, one request at a time, before the load begins.
"""

import argparse
import asyncio
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from clients import server

from specdec.runtime.records.files import read_lines

GOOD: list[dict[str, Any]] = [
    {},
    {"draft_length": 4},
    {"do_sample": True, "seed": 1},
    {"logprobs": True},
    {"num_beams": 2},
    {"stream": True},
]
BAD: list[dict[str, Any]] = [{"beta": 0}, {"no_such": 1}, {"prefix": "too long " * 999}, {"timeout": 1e-6}]
CLIENTS = 24


class Case(NamedTuple):
    route: str
    request: dict[str, Any]  # arguments of httpx's post


def cases_for(texts: list[str], recordings: list[Path]) -> list[Case]:
    def text_case(route: str, **body: Any) -> Case:
        return Case(route, {"json": {"model": "text", **body}})

    short = [" ".join(text.split()[:6]) for text in texts]
    cases = [text_case("/generate", text=text, **GOOD[index % len(GOOD)]) for index, text in enumerate(short)]
    cases += [text_case("/generate", text=text, **BAD[index % len(BAD)]) for index, text in enumerate(short[:40])]
    for text in short[:20]:
        messages = [{"role": "user", "content": f"<b>{{name}}</b>: {text}"}]
        cases.append(text_case("/v1/chat/completions", messages=messages, max_tokens=4096, stream=len(text) % 2 == 0))
        cases.append(text_case("/v1/completions", prompt=[text, "Thank you."], temperature=0))
    cases.append(text_case("/generate", texts=short[:100]))
    cases += [text_case("/generate", text="\n".join(short[:100]), stream=stream) for stream in (False, True)]
    form = {"model": "speech", "temperature": "[0]"}
    return cases + [
        Case("/v1/audio/transcriptions", {"files": {"file": each.read_bytes()}, "data": form}) for each in recordings
    ]


def texts_in(content: Any) -> list[str]:
    """Get an answer's texts, or its error's code, from any route's JSON."""
    if "error" in content:
        return [content["error"]["code"]]
    if parts := content.get("results") or content.get("choices"):
        return [text for part in parts for text in texts_in(part)]
    message = content.get("message") or content.get("delta")
    return [message["content"] if message else content["text"]]


async def ask(http: httpx.AsyncClient, case: Case) -> list[str]:
    response = await http.post(case.route, **case.request)
    if not response.headers["content-type"].startswith("text/event-stream"):
        return texts_in(response.json())
    events = [line.removeprefix("data: ") for line in response.text.split("\n") if line and "[DONE]" not in line]
    return ["".join(text for event in events for text in texts_in(json.loads(event)))]


async def resident_mb(http: httpx.AsyncClient) -> float:
    lines = (await http.get("/metrics")).text.splitlines()
    return next(float(line.split()[1]) / 2**20 for line in lines if line.startswith("process_resident_memory_bytes"))


async def soak(port: int, cases: list[Case], count: int) -> None:
    draw = random.Random(0)
    outcomes: Counter[str] = Counter()

    async def client(requests: int) -> None:
        for index in draw.choices(range(len(cases)), k=requests):
            patience = draw.random() / 5 if draw.random() < 0.2 else None
            try:
                answer = await asyncio.wait_for(ask(http, cases[index]), patience)
            except TimeoutError:
                outcomes["hung up"] += 1
            else:
                outcomes["the same" if answer == serial[index] else f"DIFFERENT: {answer!r:.200}"] += 1

    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as http:
        serial = [await ask(http, case) for case in cases]
        await asyncio.gather(*(client(count // CLIENTS // 4) for _ in range(CLIENTS)))
        warm = await resident_mb(http)
        await asyncio.gather(*(client(count // CLIENTS) for _ in range(CLIENTS)))
        print(f"{dict(outcomes)}: {warm:.0f} MB after warming up, then {await resident_mb(http):.0f} MB")
        print((await http.get("/health")).text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_bundle")
    parser.add_argument("speech_bundle")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--recordings", type=Path, nargs="+", required=True, help="short ones")
    parser.add_argument("--requests", type=int, default=4800, help="after a quarter as many for warming up")
    args = parser.parse_args()
    cases = cases_for([line.text for line in read_lines(args.input, limit=300)], args.recordings)
    with server(f"text={args.text_bundle}", f"speech={args.speech_bundle}") as port:
        asyncio.run(soak(port, cases, args.requests))


if __name__ == "__main__":
    main()
