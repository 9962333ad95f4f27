"""Train a drafter for a model, from source text or audio alone."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from specdec.cli import arguments


def _minutes(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) == 0:
        raise ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_model(parser)
    arguments.add_input(parser, required=True)
    add("-o", "--output", metavar="FILE", required=True, help="the drafter to write, such as model.pt")
    add("--design", default="attached", metavar="NAME", help="default: attached; a wrong name lists the others")
    text = "in all, distillation included (default: 30); more than a finished drafter has had continues it"
    add("--minutes", type=_minutes, default=30.0, metavar="N", help=text)
    add("--from", dest="start_from", metavar="FILE", help="start from a related model's drafter, as after a fine-tune")
    add("--max-steps", type=arguments.positive, metavar="N", help="fit the schedule to N updates, and stop there")
    add("--prefix", default="", metavar="TEXT", help="the task prefix; it becomes the bundle's default")
    add("--data", metavar="DIR", help="where distilled data is kept and found again (default: FILE.data)")
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    add("--threads", type=arguments.positive, metavar="N", help="default: the cores this process may use")
    add("--force", action="store_true", help="start again, replacing a finished or unfinished drafter")


def run(args: Namespace) -> int:
    # torch reads this once, as it loads. With huge pages for its large tensors, an update is a sixth quicker.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from specdec.export.drafters.designs import TRAINED
    from specdec.export.training.train import train

    if args.design not in TRAINED:
        raise arguments.UsageError(f"there is no design {args.design!r}; choose from {', '.join(TRAINED)}")
    settings = {
        name: value for name, value in vars(args).items() if name not in ("model", "input", "output", "format", "quiet")
    }
    train(args.model, args.input, args.output, text_format=args.format, **settings)
    print(args.output)
    return 0
