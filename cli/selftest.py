"""Test and time this machine's back ends with random models."""

from argparse import Namespace
from collections import Counter
from pathlib import Path

from specdec.cli.arguments import Parser, UsageError, positive, usage_errors
from specdec.engines.backends.choice import BACKENDS
from specdec.tools.selftest.report import Check, StepTime
from specdec.tools.selftest.run import selftest
from specdec.tools.tables import FigureTable

EXAMPLE = "specdec selftest --device cuda -o selftest.json"


def add_arguments(parser: Parser) -> None:
    add = parser.group("the test")
    add("--device DEVICE", "auto, cpu, cuda or cuda:N", default="auto")
    add("-o --output FILE", "the report to write", type=Path, default="selftest.json")
    add("--minutes N", "the time limit; checks that do not fit are skipped", type=positive, default=10)
    add("--small", "skip the full-sized models, and so the timings", action="store_true")


def run(args: Namespace) -> int:
    def show(check: Check) -> None:
        if check.status != "passed" or not args.quiet:
            detail = f". {check.detail}" if check.detail else ""
            print(f"{check.status:<9}{check.subject:<18}{check.name}{detail}", flush=True)

    if args.output.is_dir() or not args.output.parent.is_dir():
        raise UsageError(f"-o {args.output} is not a file in a folder that exists")
    with usage_errors():
        evidence = selftest(args.device, args.output, args.minutes, not args.small, show)
    if evidence.steps:
        print(f"\nMilliseconds per verifier pass:\n{_timings(evidence.steps).as_text()}")
    counts = Counter(check.status for check in evidence.checks)
    summary = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "not run"))
    print(f"\nOn {evidence.device}: {summary}. The report is in {args.output}.")
    if not any(check.status == "passed" and check.subject in BACKENDS for check in evidence.checks):
        print("No back end has decoded a model.")
    return 1 if counts["failed"] else 0


def _timings(steps: list[StepTime]) -> FigureTable:
    rows: dict[tuple[str, str, int], list[str]] = {}
    for step in steps:
        rows.setdefault((step.model, step.backend, step.batch), []).append(f"{step.milliseconds:.2f}")
    widths = dict.fromkeys(f"width {step.width}" for step in steps)
    return FigureTable(["model", "back end", "batch", *widths], [[*key, *times] for key, times in rows.items()])
