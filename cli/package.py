"""Write a Triton model repository, a Dockerfile and a Kubernetes manifest."""

from argparse import Namespace
from pathlib import Path

from specdec.cli.arguments import Parser, add_bundle
from specdec.engines.bundle import Bundle
from specdec.tools.package.write import write_package

EXAMPLE = "specdec package t5 -o deploy --device cpu"


def add_arguments(parser: Parser) -> None:
    add_bundle(parser)
    add = parser.group("the package")
    add("-o --output DIR", "a new or empty folder", required=True)
    about = "where it will run; auto means cuda if the bundle is fp16 or bf16, or has engines that you asked for"
    add("--device", about, choices=("auto", "cpu", "cuda"), default="auto")
    add("--name NAME", "the Triton model's name; the image is specdec-NAME (default: the bundle's name)")


def run(args: Namespace) -> int:
    write_package(Bundle.open(args.bundle), Path(args.output), args.device, args.name)
    print(args.output)
    return 0
