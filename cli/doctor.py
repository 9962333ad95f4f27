"""Check the driver, GPUs and libraries, and say what to fix."""

from argparse import Namespace

from specdec.cli.arguments import Parser
from specdec.tools.doctor import examine

EXAMPLE = "specdec doctor t5"


def add_arguments(parser: Parser) -> None:
    parser.add_argument("bundle", nargs="?", metavar="BUNDLE", help="also load this bundle on every back end")


def run(args: Namespace) -> int:
    problems = 0
    for finding in examine(args.bundle):
        print(f"{finding.level:<8}{finding.subject:<18}{finding.text}", flush=True)
        problems += finding.level == "problem"
    return 1 if problems else 0
