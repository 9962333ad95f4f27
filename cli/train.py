"""Train a drafter for a model. It needs only source text, or audio."""

import os
from argparse import ArgumentTypeError, Namespace

from specdec.cli.arguments import Parser, UsageError, add_input, add_model, positive

EXAMPLE = 'specdec train google-t5/t5-small -i news.en -o model.pt --prefix "translate English to German: "'


def add_arguments(parser: Parser) -> None:
    add = add_input(parser, required=True)
    add("--prefix TEXT", "the task prefix, which the bundle will also use", default="")
    add = parser.group("output")
    add("-o --output FILE", "the drafter's file, such as model.pt", required=True)
    add("--data DIR", "the folder that keeps the distilled data for reuse (default: FILE.data)")
    add("--force", "start again, and replace a finished or unfinished drafter", action="store_true")
    add = parser.group("training")
    add("--design NAME", "the drafter's design; a wrong name lists the designs", default="attached")
    add("--minutes N", "the total time, with distillation; raise it to train further", type=_minutes, default=30.0)
    add("--max-steps N", "fit the learning rate schedule to N updates, and stop there", type=positive)
    add("--from FILE", "start from a related model's drafter, for example after fine-tuning", dest="start_from")
    add("--device DEVICE", "auto, cpu, cuda or cuda:N", default="auto")
    add("--threads N", "the number of CPU threads (default: the cores that this process may use)", type=positive)
    add_model(parser)


def _minutes(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) == 0:
        raise ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def run(args: Namespace) -> int:
    # torch reads this once, as it loads. Huge pages for its large tensors make an update a sixth faster.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from specdec.export.drafters.designs import TRAINED
    from specdec.export.training.train import train

    if args.design not in TRAINED:
        raise UsageError(f"there is no design {args.design!r}; choose from {', '.join(TRAINED)}")
    not_keywords = "model", "input", "output", "format", "quiet"
    settings = {name: value for name, value in vars(args).items() if name not in not_keywords}
    train(args.model, args.input, args.output, text_format=args.format, **settings)
    print(args.output)
    return 0
