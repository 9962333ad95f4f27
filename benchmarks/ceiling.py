"""Measure how close each native pass comes to the machine's limit. This needs x86 Linux and a compiler.

A pass cannot be quicker than its multiply-adds at the machine's peak rate, nor than one read of its weights and its
sources' caches. Its share is the larger of those two times divided by its own. Attention to the output is ignored.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from backends import milliseconds, passes

from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import ITEM_BYTES
from specdec.engines.verifier import open_verifier
from specdec.tools.tables import FigureTable

ROUNDS = 5


class Work(NamedTuple):
    products: float  # multiply-adds for each token, in the bundle's own precision
    weight_bytes: int
    cache_bytes: int  # for each row


def work_of(program: Path, source_length: int, is_int8: bool) -> Work:
    widths: dict[str, int] = {}
    products = weight_bytes = cache_bytes = 0
    for each in json.loads(program.read_text())["instructions"]:
        heads_width = each.get("heads", 0) * each.get("head_size", 0)
        widths[each.get("output")] = each.get("width") or heads_width or widths.get(each.get("input"), 0)
        if each["op"] == "linear":
            products += widths[each["input"]] * each["width"]
            weight_bytes += widths[each["input"]] * each["width"] * ITEM_BYTES[each.get("type", "int8")]
        if each["op"] == "screened_head":  # its int8 products are at least twice as fast
            products += widths[each["input"]] * each["width"] / 2
            weight_bytes += widths[each["input"]] * each["width"]
        if each["op"] == "coded_head":  # its scan takes about a quarter of a product's instructions
            products += widths[each["input"]] * each["width"] / 4
            weight_bytes += widths[each["input"]] * each["width"] // 8
        if each["op"] in ("attend_all", "attend_source") and not is_int8:
            products += 2 * source_length * heads_width
        if each["op"] == "attend_source":
            cache_bytes += 2 * source_length * heads_width * (2 if is_int8 else 4)
    return Work(products, weight_bytes, cache_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--source-length", type=int, default=48)
    args = parser.parse_args()
    bundle = Bundle.open(args.bundle)
    backend = NativeBackend(bundle, args.threads)
    is_int8 = bundle.manifest.precision == "int8"
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        probe = Path(scratch, "ceiling")
        subprocess.run(["c++", "-O2", "-pthread", Path(__file__).with_suffix(".cpp"), "-o", probe], check=True)
        for each in passes(open_verifier(backend, bundle.manifest.limits), args.source_length):
            work = work_of(bundle.path / backend.graphs[each.graph].file, args.source_length, is_int8)
            read = work.weight_bytes + each.rows * work.cache_bytes
            command = [probe, str(args.threads), backend.kernels, "int8" if is_int8 else "float", str(read)]
            rounds = []
            for _ in range(ROUNDS):
                products_rate, read_rate = map(float, subprocess.check_output(command).split())
                limits = 1000 * each.rows * each.width * work.products / products_rate, 1000 * read / read_rate
                spent = milliseconds(each.run)
                rounds.append((spent, *limits, 100 * max(limits) / spent, products_rate / 1e9, read_rate / 1e9))
            rows.append([each.label, *(f"{median(column):.3g}" for column in zip(*rounds, strict=True))])
    heads = backend.kernels, "ms", "products alone", "reads alone", "share, %", "G products a second", "GB a second"
    print(FigureTable(heads, rows).as_text())


if __name__ == "__main__":
    main()
