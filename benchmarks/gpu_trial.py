"""Check and time everything on a new GPU, in nine minutes and with no network.

MODEL is a model that translates English to German, such as t5-small, in a folder or already downloaded. DATA is a
folder with news-train.en, wmt14-dev.en and wmt14-dev.de. DIR gets report.json, report.md and trial.log.

Each stage of gpu_stages.py runs in its own process with its own time limit, and the report is saved after each.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import IO, Any

from gpu_report import as_markdown

from specdec import __version__
from specdec.engines.backends.choice import gpu_index
from specdec.engines.cuda import find_gpu
from specdec.engines.errors import InputError, SpecDecError
from specdec.engines.storage import replacing

STAGES_SCRIPT = Path(__file__).with_name("gpu_stages.py")
DATA_FILES = ("news-train.en", "wmt14-dev.en", "wmt14-dev.de")
# Each stage's share of the time. Time that a stage does not use goes to the later stages.
SHARES = {"selftest": 0.13, "accuracy": 0.09, "training": 0.34, "batch_1": 0.18, "batch_32": 0.19, "steps": 0.07}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("data", metavar="DATA", type=Path)
    add("-o", "--output", metavar="DIR", type=Path, required=True)
    add("--device", default="cuda", help="cuda (default), cuda:N, or cpu to rehearse on the torch back end")
    add("--minutes", type=float, default=9, help="for all stages together (default: 9)")
    add("--small", action="store_true", help="do only a little of each stage, to see that it works")
    args = parser.parse_args()
    if not 0 < args.minutes < 24 * 60:
        parser.error("--minutes must be above 0, and less than a day")
    if missing := [name for name in DATA_FILES if not (args.data / name).is_file()]:
        parser.error(f"{args.data} lacks {', '.join(missing)}. Give a folder that has {', '.join(DATA_FILES)}")
    return args


def describe_device(device: str) -> tuple[str, str]:
    """Return the device's name for a Decoder, and a description for the report."""
    if device == "auto":
        raise InputError("A trial is of one device. Name cuda, cuda:N or cpu.")
    if device == "cpu":
        return "cpu", "the CPU"
    gpu = find_gpu(gpu_index(device))
    details = f"compute capability {gpu.capability}, {gpu.memory / 2**30:.0f} GiB, driver for CUDA {gpu.cuda_version}"
    return f"cuda:{gpu.index}", f"{gpu.name} ({details})"


def run_stage(name: str, settings: dict[str, Any], seconds: float, log: IO[bytes]) -> dict[str, Any]:
    """Run a stage in its own process. Return its status, and the results that it had saved."""
    saved = Path(settings["work"], f"{name}.json")
    command = [sys.executable, STAGES_SCRIPT, name, json.dumps(settings | {"seconds": seconds, "saved": str(saved)})]
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": settings["work"],
    }
    start = monotonic()
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
    )
    try:
        code = process.wait(seconds)
        status, error = ("failed", f"It ended with status {code}. See trial.log.") if code else ("passed", None)
    except subprocess.TimeoutExpired:
        status, error = "timed out", f"It was stopped after {seconds:.0f} s. For more, pass --minutes."
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the systems that it was timing, which may be suspended
        process.wait()
    results = json.loads(saved.read_bytes()) if saved.exists() else {}
    return {"status": status, "seconds": round(monotonic() - start, 1), "error": error} | results


def save_report(report: dict[str, Any], folder: Path) -> None:
    for name, text in (("report.json", json.dumps(report, indent=1)), ("report.md", as_markdown(report))):
        with replacing(folder / name) as file:
            file.write(f"{text}\n".encode())


def main() -> int:
    args = parse_arguments()
    deadline = monotonic() + 60 * args.minutes
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage is stopped too
    try:
        device, hardware = describe_device(args.device)
        args.output.mkdir(parents=True, exist_ok=True)
    except (SpecDecError, OSError) as error:
        sys.exit(str(error))

    stages: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in SHARES}
    report = {"version": __version__, "model": args.model, "device": device, "hardware": hardware}
    report |= {"small": args.small, "stages": stages}
    save_report(report, args.output)
    with tempfile.TemporaryDirectory() as work, (args.output / "trial.log").open("wb", buffering=0) as log:
        settings = {"model": args.model, "data": str(args.data), "device": device, "small": args.small, "work": work}
        shares_left = 1.0
        for name, share in SHARES.items():
            seconds = max(deadline - monotonic(), 0) * share / shares_left
            shares_left -= share
            log.write(f"\n== {name}, for at most {seconds:.0f} s\n".encode())
            stage = stages[name] = run_stage(name, settings, seconds, log)
            save_report(report, args.output)
            print(f"{name}: {stage['status']} in {stage['seconds']:.0f} s. {stage['error'] or ''}", file=sys.stderr)
    print(as_markdown(report))
    return 0 if all(stage["status"] == "passed" for stage in stages.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
