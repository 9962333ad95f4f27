"""Build TensorRT engines, and add them to a bundle."""

from argparse import Namespace

from specdec.cli.arguments import Parser, add_bundle, add_compute_capability, usage_errors
from specdec.engines.backends.choice import gpu_index
from specdec.engines.building.targets import KINDS, choose_target, describe
from specdec.engines.bundle import Bundle

EXAMPLE = "specdec build t5 --engines tensorrt-rtx --compute-capability L4"


def add_arguments(parser: Parser) -> None:
    add_bundle(parser)
    add = parser.group("TensorRT engines")
    add("--engines", "auto takes a TensorRT that can build on this machine", choices=("auto", *KINDS), default="auto")
    add("--device DEVICE", "the GPU to build for, as cuda:N (default: the first)", default="cuda")
    add_compute_capability(add)


def run(args: Namespace) -> int:
    from specdec.engines.building.build import build_engines  # its imports would slow --help

    bundle = Bundle.open(args.bundle, with_engines=False)
    precision = bundle.manifest.precision
    with usage_errors():
        target = choose_target(args.engines, precision, args.compute_capabilities, gpu_index(args.device))
    for built in build_engines(bundle, target):
        print(describe(built))
    return 0
