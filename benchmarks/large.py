"""Measure the peak memory of exporting and running a model of over 2 GB, with random weights. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MAKE = """
import sys, transformers
sizes = dict(encoder_layers=6, decoder_layers=6, d_model=1536, encoder_ffn_dim=8192, decoder_ffn_dim=8192)
sizes["vocab_size"] = 72000
transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)).save_pretrained(sys.argv[1])
"""
EXPORT = "import sys; from specdec.export import export; export(*sys.argv[1:3], precision=sys.argv[3], engines='none')"
RUN = """
import sys; from specdec import runtime
result = runtime.Decoder(sys.argv[1], "cpu").generate([0, 9, 8, 2], min_new_tokens=8, max_new_tokens=8)
assert len(result.token_ids) == 8
"""


def peak_bytes(code: str, *arguments: object) -> int:
    process = subprocess.Popen([sys.executable, "-P", "-c", code, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(1)
    return 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["int8", "fp32"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        peak_bytes(MAKE, model)
        size = sum(file.stat().st_size for file in model.iterdir())
        for precision in args.precisions:
            bundle = Path(scratch, precision)
            export = peak_bytes(EXPORT, model, bundle, precision)
            run = peak_bytes(RUN, bundle)
            print(
                f"{size / 1e9:.2f} GB, {precision}: export {export / size:.2f}x that, run {run / size:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
