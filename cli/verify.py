"""Compare a bundle's output with that of transformers, on your own inputs."""

import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

from specdec.cli import arguments
from specdec.engines.backends.gpu.opening import EMULATED
from specdec.engines.bundle import Bundle
from specdec.engines.cuda import find_gpu
from specdec.engines.errors import DeviceError, InputError
from specdec.runtime.options.schema import ALL_OPTIONS
from specdec.runtime.records.files import open_lines
from specdec.runtime.records.record import Record

log = logging.getLogger("specdec")

EXAMPLE = "specdec verify t5 --against google-t5/t5-small -i sentences.txt --limit 20"


def add_arguments(parser: arguments.Parser) -> None:
    arguments.add_bundle(parser)
    add = parser.group("comparison")
    add("--against MODEL", "the checkpoint that the bundle was exported from", required=True)
    add("--max-margin X", "the largest gap in logits that counts as rounding (default: set by precision)", type=float)
    add = arguments.add_input(parser, required=True)
    add("--limit N", "compare only the first N inputs", type=arguments.positive)
    arguments.add_model_files(parser)
    arguments.add_device(parser)
    arguments.add_request_options(parser, ALL_OPTIONS)


def run(args: Namespace) -> int:
    manifest = Bundle.open(args.bundle).manifest
    options, _ = arguments.request_options(args, manifest)
    arguments.refuse_splitting(options, "transformers")
    from specdec.tools.verify.compare import NEAR_TIE, compare
    from specdec.tools.verify.reference import Reference

    if args.backend == "auto" and manifest.is_for_gpus and _runs_on_cpu(args.device):
        args.backend = EMULATED
    if args.backend == EMULATED:
        advice = " To check what a CPU computes, pass --backend native-cpu or onnxruntime-cpu."
        log.warning(
            "No GPU is in use: the GPU's graphs are emulated on the CPU, with their rounding and overflow. "
            "That is slow, and checks the bundle but not a GPU's kernels.%s",
            advice if manifest.cpu_graphs else "",
        )
    max_margin = NEAR_TIE[manifest.precision] if args.max_margin is None else args.max_margin
    files = {name: getattr(args, name) for name in ("tokenizer", "config", "base", "revision", "subfolder")}
    if manifest.speech is None:
        inputs: AbstractContextManager[Iterable[Record]] = open_lines(
            args.input, args.format, args.field, args.encoding
        )
    else:
        inputs = nullcontext(arguments.read_input(args, manifest))
    verdicts: Counter[str] = Counter()
    with inputs as lines, arguments.open_decoder(args) as decoder:
        reference = Reference(args.against, manifest.model.vocab_size, **files)
        with arguments.progress(args, "inputs", args.limit) as bar:
            for each in compare(decoder, reference, islice(lines, args.limit), **options):
                verdict = "identical"
                if each.difference is not None:
                    verdict = "near tie" if each.margin <= max_margin else "FAIL"
                    bar.write(f"{each.place}: {each.difference}; margin {each.margin:.4g} ({verdict})")
                verdicts[verdict] += 1
                bar.update()
    if not verdicts:
        raise InputError(f"{args.input} holds no text, so nothing was compared. Put one text on each line.")
    print(
        f"{verdicts['identical']} of {verdicts.total()} identical, "
        f"{verdicts['near tie']} differ at a near tie (margin up to {max_margin:g}), {verdicts['FAIL']} wrong"
        + (" (by emulation, not on a GPU)" if args.backend == EMULATED else "")
    )
    return 1 if verdicts["FAIL"] else 0


def _runs_on_cpu(device: str) -> bool:
    if device != "auto":
        return device == "cpu"
    try:
        find_gpu()
    except DeviceError:
        return True
    return False
