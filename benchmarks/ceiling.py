"""Measure how close each native pass comes to the machine's limit. This needs x86 Linux and a compiler.

A pass cannot be quicker than its int8 products at the machine's peak rate, nor than one read of its weights and its
sources' caches. Its share is the larger of those two times divided by its own. The rest of attention is ignored.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from backends import milliseconds, passes

from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.bundle import Bundle
from specdec.engines.verifier import open_verifier
from specdec.tools.tables import FigureTable

ROUNDS = 5


def sizes(program: Path) -> tuple[int, int]:
    """Count a program's weights, and the bytes of cache that it reads for each position of a source."""
    widths: dict[str, int] = {}
    weights = cache = 0
    for each in json.loads(program.read_text())["instructions"]:
        heads_width = each.get("heads", 0) * each.get("head_size", 0)
        widths[each.get("output")] = each.get("width") or heads_width or widths.get(each.get("input"), 0)
        if each["op"] == "linear":
            weights += widths[each["input"]] * each["width"]
        if each["op"] == "attend_source":
            cache += 4 * heads_width  # a key and a value, in float16
    return weights, cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--source-length", type=int, default=48)
    args = parser.parse_args()
    bundle = Bundle.open(args.bundle)
    backend = NativeBackend(bundle, args.threads)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        probe = Path(scratch, "ceiling")
        subprocess.run(["c++", "-O2", "-pthread", Path(__file__).with_suffix(".cpp"), "-o", probe], check=True)
        for each in passes(open_verifier(backend, bundle.manifest.limits), args.source_length):
            weights, cache = sizes(bundle.path / backend.graphs[each.graph].file)
            read = weights + each.rows * args.source_length * cache
            command = [probe, str(args.threads), backend.kernels.rpartition("-")[2], str(read)]
            rounds = []
            for _ in range(ROUNDS):
                products_rate, read_rate = map(float, subprocess.check_output(command).split())
                limits = 1000 * each.rows * each.width * weights / products_rate, 1000 * read / read_rate
                spent = milliseconds(each.run)
                rounds.append((spent, *limits, 100 * max(limits) / spent, products_rate / 1e9, read_rate / 1e9))
            rows.append([each.label, *(f"{median(column):.3g}" for column in zip(*rounds, strict=True))])
    heads = backend.kernels, "ms", "products alone", "reads alone", "share, %", "G products a second", "GB a second"
    print(FigureTable(heads, rows).as_text())


if __name__ == "__main__":
    main()
