"""Write a Triton model repository, a Dockerfile and a Kubernetes manifest."""

from argparse import Namespace
from pathlib import Path

from specdec.cli.arguments import Parser, usage_errors
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.names import named_bundles
from specdec.tools.package.write import write_package

EXAMPLE = """\
specdec package t5 -o deploy --device cpu
  specdec package de=t5 speech=whisper -o deploy"""


def add_arguments(parser: Parser) -> None:
    about = "folders that `specdec export` wrote; a request chooses one by its name, as with `specdec serve`"
    parser.add_argument("bundles", nargs="+", metavar="[NAME=]BUNDLE", help=about)
    add = parser.group("the package")
    add("-o --output DIR", "a new or empty folder", required=True)
    about = "where it will run; auto means cuda if a bundle is fp16 or bf16, or has engines that you asked for"
    add("--device", about, choices=("auto", "cpu", "cuda"), default="auto")
    add("--name NAME", "the image is specdec-NAME; it also names a lone BUNDLE (default: the first model's name)")


def run(args: Namespace) -> int:
    with usage_errors():
        named = named_bundles(args.bundles)
    write_package([(name, Bundle.open(path)) for name, path in named], Path(args.output), args.device, args.name)
    print(args.output)
    return 0
