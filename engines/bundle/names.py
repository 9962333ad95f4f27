"""Read `[NAME=]BUNDLE` arguments, which give a server or a package its models."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from specdec.engines.errors import InputError

NamedBundle = tuple[str | None, str]  # a name and a path

_NAME = re.compile(r"\w[\w.:@+/-]{0,127}")


def named_bundles(arguments: Sequence[str]) -> list[NamedBundle]:
    """Parse the arguments. If there are several, a bundle without a name is named after its folder."""
    bundles = list(map(_split_name, arguments))
    if len(bundles) == 1 and bundles[0][0] is None:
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
    return list(by_name.items())


def _split_name(argument: str) -> NamedBundle:
    name, equals, path = argument.partition("=")
    if not equals or Path(argument).is_dir():  # such as runs/lr=0.1
        return None, argument
    if not path:
        raise InputError(f"{argument} names no bundle. Write NAME=BUNDLE.")
    return name, str(Path(path).expanduser())  # not every shell expands ~ after =


@contextmanager
def naming(name: str | None) -> Iterator[None]:
    """Put a model's name before the message of an InputError that the block raises."""
    try:
        yield
    except InputError as error:
        if name is None:
            raise
        raise error.prefixed(name) from None
