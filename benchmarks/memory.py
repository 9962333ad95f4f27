"""Measure the memory that a long text and a table with large cells add. Linux only.

Each case runs in a process of its own. A text is compared with the peak of a full batch of its own first sentences, so
that the KV cache does not count. A table is compared with one small row, so there it does.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas
from records import FORMATS, RUN

from specdec.runtime.records.files import read_lines

TEXT = """
import re, sys, specdec
from pathlib import Path
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
text = Path(sys.argv[2]).read_text()
with specdec.Decoder(sys.argv[1], "cpu") as decoder:
    decoder.generate(text[: len(text) // 25])
    before = peak()
    result = decoder.generate(text)
    assert result.text and result.sentences[-1].source in text[-1000:]
print(len(result.sentences), peak() - before)
"""
MEGABYTE = 1_000_000
ROWS = 150


def output_of(code: str, *arguments: object) -> list[int]:
    return list(map(int, subprocess.check_output([sys.executable, "-P", "-c", code, *map(str, arguments)]).split()))


def long_texts(bundle: str, lines: list[str], folder: Path) -> None:
    prose = " ".join(lines)
    texts = {
        "prose": (prose * (MEGABYTE // len(prose) + 1))[:MEGABYTE],
        "the most sentences allowed": "".join(f"It is number {number:05}.\n" for number in range(50_000)),
    }
    for name, text in texts.items():
        (folder / "text").write_text(text)
        sentences, kilobytes = output_of(TEXT, bundle, folder / "text")
        print(f"1 MB of text, {name} ({sentences:,}): {kilobytes / 1024:.0f} MB more", flush=True)


def wide_tables(bundle: str, folder: Path, column: str) -> None:
    """`column` has the large cells. If they are the text, their rows are over the limit, and are skipped."""
    for suffix, (write, read) in FORMATS.items():
        source, output = folder / f"in.{suffix}", folder / f"out.{suffix}"
        peaks = []
        for rows in (1, ROWS):
            table = pandas.DataFrame({"text": "Hello.", "other": ["none"] * rows})
            table.loc[1:, column] = [f"{row:A>{2 * MEGABYTE}}" for row in range(1, rows)]
            write(table, source)
            flags = "--output-field", "out", "--on-error", "skip", "--quiet"
            peaks += output_of(RUN, "run", bundle, "-i", source, "-o", output, *flags)
            assert read(output)[table.columns].equals(table)
        print(f"{suffix} with 2 MB cells in {column!r}: {(peaks[1] - peaks[0]) / 1024:.0f} MB more", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", help="a model that translates")
    parser.add_argument("-i", "--input", required=True)
    args = parser.parse_args()
    lines = [line.text for line in read_lines(args.input)]
    with tempfile.TemporaryDirectory() as folder:
        for column in ("other", "text"):
            wide_tables(args.bundle, Path(folder), column)
        long_texts(args.bundle, lines, Path(folder))


if __name__ == "__main__":
    main()
