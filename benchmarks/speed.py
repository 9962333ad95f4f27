"""Time a workload of docs/benchmarks.md against CTranslate2. Run nothing else meanwhile.

DATA is a folder with the workload's file. Arguments that are not listed here go to `specdec bench`.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from specdec.cli.main import main as specdec
from specdec.export import export


class Workload(NamedTuple):
    model: str
    prefix: str
    file: str
    texts: int


WORKLOADS = {
    "translation": Workload("google-t5/t5-small", "translate English to German: ", "wmt14-dev.en", 100),
    "translation-flan": Workload("google/flan-t5-base", "translate English to German: ", "wmt14-dev.en", 24),
    "summaries": Workload("facebook/bart-large-cnn", "", "cnndm-dev.jsonl", 6),
    "correction": Workload("google/flan-t5-base", "Fix the grammar: ", "jfleg-dev.txt", 40),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--drafter", default="copy")
    parser.add_argument("--engines", default="none")
    parser.add_argument("--keep", type=Path, metavar="BUNDLE", help="export to this folder, or use it if it is there")
    args, rest = parser.parse_known_args()
    work = WORKLOADS[args.workload]
    with tempfile.TemporaryDirectory() as scratch:
        bundle = args.keep or Path(scratch, "bundle")
        if not bundle.exists():
            settings = {"precision": args.precision, "drafter": args.drafter, "engines": args.engines}
            export(work.model, bundle, prefix=work.prefix, **settings)
        inputs = ["-i", str(args.data / work.file), "--limit", str(work.texts), "--truncate"]
        setup = ["--against", work.model, "--peers", "ctranslate2", "--device", "cpu", "--threads", "2"]
        return specdec(["bench", str(bundle), *inputs, *setup, *rest])


if __name__ == "__main__":
    sys.exit(main())
