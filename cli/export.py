"""Turn a sequence-to-sequence checkpoint into a bundle for speculative decoding."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import get_args

from specdec.cli.arguments import UsageError, add_model, add_target, numbers, positive
from specdec.cli.options import option_and_value
from specdec.engines.building.targets import KINDS
from specdec.engines.bundle.manifest import Precision
from specdec.engines.bundle.staging import check_destination
from specdec.engines.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("-o", "--output", metavar="BUNDLE", help="the folder to write (default: the model's name, then -bundle)")
    add("--drafter", help="copy (default), none, a file from specdec train, or a smaller model with the same tokens")
    add("--precision", choices=get_args(Precision), default="fp32", help="default: fp32")
    add("--engines", choices=("auto", "none", *KINDS), default="auto", help="auto builds if a TensorRT is installed")
    add_target(parser)
    add("--draft-lengths", type=numbers, default=[4, 8, 16], metavar="N,N", help="default: 4,8,16")
    add("--max-source-length", type=positive, metavar="N", help="in tokens (default: the model's own)")
    add("--max-target-length", type=positive, metavar="N", help="default: 256, or the checkpoint's max_length if more")
    add("--max-batch-size", type=positive, default=32, metavar="N", help="default: 32")
    add("--prefix", metavar="TEXT", help='the default task prefix, such as "summarize: "')
    text = "a request option that holds unless a request gives it, such as num_beams=4 or truncate=true"
    add(
        "--default",
        dest="defaults",
        type=option_and_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help=text,
    )
    add("--force", action="store_true", help="replace an existing bundle")


def run(args: Namespace) -> int:
    model = Path(args.model).resolve()
    output = Path(args.output or f"{model.stem if model.is_file() else model.name}-bundle")
    check_destination(output, args.force)  # before torch takes seconds to load
    from specdec.export import export

    settings = {name: value for name, value in vars(args).items() if name not in ("model", "output", "quiet")}
    settings["defaults"] = dict(args.defaults)
    try:
        print(export(args.model, output, **settings))
    except InputError as error:
        raise UsageError(error) from None
    return 0
