"""The examples in the README and the docs."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    place: str
    language: str
    code: str


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def first_table(page):
    """Return the cells of each row, the header included."""
    header, _, *rows = re.search(r"(?:^\|.*\n)+", read(page), re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (header, *rows)]


def blocks():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for found in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, found.start()) + 1
            yield Block(f"{page.name}:{line}", found[1], found[2])


def python_examples():
    return [block for block in blocks() if block.language == "python"]


def command_lines():
    """Return each line of the code blocks that name no language, with its place."""
    shell = (block for block in blocks() if not block.language)
    return [(block.place, line) for block in shell for line in block.code.replace("\\\n", " ").splitlines()]


def benchmark_commands():
    """Return the commands that the benchmarks page writes inline, such as `step.py t5 -i FILE`, with their place."""
    inline = re.findall(r"`(\w+\.py [^`]*)`", read("docs/benchmarks.md"))
    return [("benchmarks.md", f"python benchmarks/{command}") for command in inline]


def curl_requests(route_start):
    """Return the route and the body of each curl command whose route begins with `route_start`."""
    commands = [shlex.split(line) for _, line in command_lines() if line.startswith("curl")]
    requests = [(words[1].removeprefix("localhost:8000"), words[words.index("-d") + 1]) for words in commands]
    found = [(route, body) for route, body in requests if route.startswith(route_start)]
    assert found
    return found
