"""Time a bundle's TensorRT engines on real inputs, with trtexec or tensorrt_rtx."""

import logging
import shutil
from argparse import Namespace
from pathlib import Path

from specdec.cli import arguments
from specdec.engines.building.targets import KINDS, describe
from specdec.engines.bundle import Bundle
from specdec.engines.errors import MissingExtraError
from specdec.engines.verifier.replay import example_source
from specdec.runtime.text.sources import TextOrIds
from specdec.tools.tables import FigureTable

log = logging.getLogger("specdec")

EXAMPLE = "specdec profile t5 -i sentences.txt -o t5-profile"

_SLOWEST_LAYERS = 5
_COLUMNS = {
    "draft length": "{draft_length}",
    "verify ms": "{verify_ms:.3f}",
    "draft ms": "{draft_ms:.3f}",
    "tokens per step": "{tokens_per_step:.2f}",
    "predicted speedup": "{speedup:.2f}x ({decode_speedup:.2f}x after the encoder)",
}


def add_arguments(parser: arguments.Parser) -> None:
    arguments.add_bundle(parser)
    add = arguments.add_input(parser, required=False)
    add("--limit N", "use the first N inputs", type=arguments.positive, default=4)
    add = parser.group("profiling")
    add("-o --output DIR", "the folder for the tensors and commands (default: the bundle's name followed by -profile)")
    add("--engines", "the kind to time, if the bundle has both", choices=("auto", *KINDS), default="auto")


def run(args: Namespace) -> int:
    bundle = Bundle.open(args.bundle)
    try:
        from specdec.tools.profile import recording, trtexec
    except ModuleNotFoundError as error:
        raise MissingExtraError("Profiling", "torch") from error

    sources: list[TextOrIds] = [example_source(bundle.manifest, example).inputs for example in bundle.manifest.examples]
    if args.input:
        sources = [line.text for line in arguments.read_input(args, bundle.manifest)]
    else:
        log.info("Using the bundle's stored examples. To measure your own text, pass -i FILE.")
    engines = trtexec.engines_to_time(bundle, args.engines)
    if engines is None:
        log.info("The bundle has no engines, so the commands build some with trtexec.")
    else:
        log.info("The commands time the bundle's own engines: %s", describe(engines))
    program = trtexec.PROGRAMS["tensorrt" if engines is None else engines.kind]
    plan = recording.prepare(bundle, engines, sources, Path(args.output or f"{bundle.path.resolve().name}-profile"))
    print(f"Inputs for {len(plan.cases)} profiles are in {plan.folder}, and the commands in {trtexec.SCRIPT} there.")
    if shutil.which(program) is None:
        log.warning("%s is not on PATH, so nothing was timed. Run the script on a machine that has it.", program)
        return 0

    timings = recording.measure(plan)
    predictions = map(vars, recording.predict(plan, timings))
    print(f"\n{FigureTable.of(predictions, _COLUMNS).as_text()}")
    for case in plan.cases:
        timing = timings[case.name]
        print(f"\n{case.graph}, profile {case.profile}: {timing.milliseconds:.3f} ms. Slowest layers:")
        for name, milliseconds in timing.layers[:_SLOWEST_LAYERS]:
            print(f"{milliseconds:10.3f} ms  {name:.100}")
    return 0
