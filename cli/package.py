"""Write all that deploying a bundle needs: a Triton model repository, a Dockerfile and a Kubernetes manifest."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from specdec.engines.bundle import Bundle


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", help="the folder that specdec-export wrote")
    add("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    text = "what it will run on (default: a GPU if the bundle has engines or needs one, and otherwise a CPU)"
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help=text)
    add("--name", help="of the Triton model, and after specdec- of the image (default: the bundle's folder's)")


def run(args: Namespace) -> int:
    from specdec.tools.package.write import write_package

    write_package(Bundle.open(args.bundle), Path(args.output), args.device, args.name)
    print(args.output)
    return 0
