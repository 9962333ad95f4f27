"""Measure the peak memory of `specdec run --output-field` on a file, and on one with ten times the rows. Linux only.

The model is tiny and random, so that its own memory hides nothing.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import pandas
import transformers

from specdec.export import export
from specdec.tools.tables import FigureTable

# getrusage would count this process's memory at the fork.
RUN = """
import re, sys
from specdec.cli.main import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
FORMATS: dict[str, tuple[Callable[[pandas.DataFrame, Path], object], Callable[[Path], pandas.DataFrame]]] = {
    "csv": (lambda table, path: table.to_csv(path, index=False), pandas.read_csv),
    "parquet": (lambda table, path: table.to_parquet(path), pandas.read_parquet),  # in one row group
    "json.gz": (lambda table, path: table.to_json(path, orient="records"), pandas.read_json),  # on one line
}


def tiny_bundle(folder: Path) -> Path:
    sizes = {"vocab_size": 384, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_heads": 2, "num_layers": 1}
    transformers.set_seed(0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    model.save_pretrained(folder / "model")
    transformers.ByT5Tokenizer().save_pretrained(folder / "model")
    return export(folder / "model", folder / "bundle", precision="int8", engines="none", max_target_length=8)


def products(count: int) -> pandas.DataFrame:
    draw = random.Random(0)
    words = ["warm", "winter", "coat", "blue,", "wool", "hat", '"new"', "scarf", "for", "children"]
    texts = [f"{' '.join(draw.choices(words, k=6))} {number}" for number in range(count)]
    notes = [draw.randbytes(50).hex() for _ in range(count)]
    return pandas.DataFrame({"id": range(count), "text": texts, "note": notes})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help="of the smaller file")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bundle = tiny_bundle(folder)
        for suffix in args.formats:
            write, read = FORMATS[suffix]
            source, output = folder / f"in.{suffix}", folder / f"out.{suffix}"
            peaks = []
            for count in (args.rows, 10 * args.rows):
                table = products(count)
                write(table, source)
                flags = "-i", source, "-o", output, "--output-field", "out", "--max-new-tokens", "2", "--quiet"
                start = perf_counter()
                peaks.append(int(subprocess.check_output([sys.executable, "-P", "-c", RUN, "run", bundle, *flags])))
                speed = count / (perf_counter() - start)
                assert read(output).drop(columns="out").equals(table)
            rows.append(
                [suffix, *(f"{peak / 1024:.0f}" for peak in peaks), f"{peaks[1] / peaks[0]:.2f}x", f"{speed:,.0f}"]
            )
    header = ["Format", f"MB for {args.rows:,} rows", f"For {10 * args.rows:,}", "Ratio", "Rows a second"]
    print(FigureTable(header, rows).as_markdown())


if __name__ == "__main__":
    main()
