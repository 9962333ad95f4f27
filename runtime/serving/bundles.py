"""From `[NAME=]BUNDLE` arguments to open Decoders."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from specdec.runtime import Decoder, InputError, SharedCores
from specdec.runtime.serving.models import Decoders

_NAME = re.compile(r"\w[\w.:@+/-]{0,127}")


class NamedBundle(NamedTuple):
    name: str | None
    path: str


def named_bundles(arguments: Sequence[str]) -> list[NamedBundle]:
    """Among several, a bundle that is given no name takes its folder's."""
    bundles = list(map(_split, arguments))
    if len(bundles) == 1 and bundles[0].name is None:
        return bundles
    by_name: dict[str, str] = {}
    for given, path in bundles:
        name = Path(path).absolute().name if given is None else given
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a model. Write NAME=BUNDLE, with up to 128 letters, digits and ._:@+/- in NAME."
            )
        if name in by_name:
            raise InputError(f"Two bundles are named {name}. Give each a name of its own, as NAME=BUNDLE.")
        by_name[name] = path
    return [NamedBundle(*each) for each in by_name.items()]


def _split(argument: str) -> NamedBundle:
    name, equals, path = argument.partition("=")
    if not equals or Path(argument).is_dir():  # such as runs/lr=0.1
        return NamedBundle(None, argument)
    if not path:
        raise InputError(f"{argument} names no bundle. Write NAME=BUNDLE.")
    return NamedBundle(name, str(Path(path).expanduser()))  # not every shell expands ~ after the sign


def open_bundles(
    bundles: Sequence[NamedBundle], open_one: Callable[[str, SharedCores | None], Decoder], stack: ExitStack
) -> Decoders:
    """`stack` closes them. Several take turns on the CPU, and an option that one of them refuses says which."""
    cores = SharedCores() if len(bundles) > 1 else None
    decoders = {}
    for name, path in bundles:
        if name is None:
            return stack.enter_context(open_one(path, cores))
        try:
            decoders[name] = stack.enter_context(open_one(path, cores))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return decoders
