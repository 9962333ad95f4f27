"""Write real inputs and trtexec command lines for every engine and profile, and run them if trtexec is on PATH."""

import logging
import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

from specdec.cli import arguments
from specdec.engines.bundle.files import Bundle
from specdec.engines.errors import MissingExtraError
from specdec.runtime.text.files import read_lines
from specdec.runtime.text.sources import Source

log = logging.getLogger("specdec")

_SLOWEST = 5


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("-o", "--output", metavar="DIR", help="default: the bundle's name, then -profile")
    arguments.add_input(parser, required=False)
    parser.add_argument("--limit", type=arguments.positive, default=4, metavar="N", help="texts of -i (default: 4)")


def run(args: Namespace) -> int:
    bundle = Bundle.open(args.bundle)
    try:
        from specdec.tools.profile import recording as profiling
    except ModuleNotFoundError as error:
        raise MissingExtraError("Profiling", "tensorrt") from error

    sources: list[Source] = [example.source for example in bundle.manifest.examples]
    if args.input:
        sources = [line.text for line in read_lines(args.input, args.format, args.limit)]
    else:
        log.info("Using the bundle's stored examples. For figures that hold on your text, pass -i FILE.")
    plan = profiling.prepare(bundle, sources, Path(args.output or f"{bundle.path.resolve().name}-profile"))
    print(f"Inputs for {len(plan.cases)} profiles are in {plan.folder}, and the commands in {profiling.SCRIPT} there.")
    if shutil.which("trtexec") is None:
        log.warning("trtexec is not on PATH, so nothing was timed. Run the script on a machine that has it.")
        return 0

    timings = profiling.measure(plan)
    print(f"\n{'draft length':>12}{'verify ms':>11}{'draft ms':>10}{'tokens a step':>15}  predicted speed-up")
    for row in profiling.predict(plan, timings):
        costs = f"{row.draft_length:12}{row.verify_ms:11.3f}{row.draft_ms:10.3f}{row.tokens_per_step:15.2f}"
        print(f"{costs}  {row.speedup:.2f}x ({row.decode_speedup:.2f}x after the encoder)")
    for case in plan.cases:
        timing = timings[case.name]
        print(f"\n{case.graph}, profile {case.profile}: {timing.milliseconds:.3f} ms. Slowest layers:")
        for name, milliseconds in timing.layers[:_SLOWEST]:
            print(f"{milliseconds:10.3f} ms  {name:.100}")
    return 0
