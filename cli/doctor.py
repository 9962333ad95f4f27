"""Report the driver, GPUs and libraries, what a bundle will run on, and what to fix."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", metavar="BUNDLE", help="also load this on every back end")


def run(args: Namespace) -> int:
    from specdec.tools.doctor import examine

    problems = 0
    for finding in examine(args.bundle):
        print(f"{finding.level:<8}{finding.subject:<18}{finding.text}", flush=True)
        problems += finding.level == "problem"
    return 1 if problems else 0
