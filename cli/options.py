"""The request options as flags. Each flag's form follows from the option's type, and its help from its description."""

import json
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import inspect

from specdec.cli.arguments import UsageError, numbers
from specdec.engines.bundle import Bundle
from specdec.engines.errors import InputError
from specdec.runtime.manifest_checks import checked_defaults
from specdec.runtime.options import OPTION_TYPES
from specdec.runtime.resolve import resolve_options


def add_request_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("request options (default: the bundle's; none switches off its number or ids)")
    for name, annotation in OPTION_TYPES.items():
        described = inspect.type_info(annotation)
        assert isinstance(described, inspect.Metadata) and described.extra_json_schema
        flag = f"--{name.replace('_', '-')}"
        text = described.extra_json_schema["description"]
        if isinstance(described.type, inspect.BoolType):
            group.add_argument(flag, action=BooleanOptionalAction, default=SUPPRESS, help=text)
        else:
            metavar, convert = _form(described.type)
            group.add_argument(flag, type=convert, metavar=metavar, default=SUPPRESS, help=text)


def request_options(args: Namespace) -> dict[str, Any]:
    """The options that were given, checked against the bundle before it is loaded."""
    options = {name: value for name, value in vars(args).items() if name in OPTION_TYPES}
    bundle = Bundle.open(args.bundle)
    checked_defaults(bundle)
    try:
        resolve_options(bundle.manifest, options)
    except InputError as error:
        raise UsageError(error) from None
    return options


def _form(kind: inspect.Type) -> tuple[str, Callable[[str], Any]]:
    """How a value of this type is shown in the help, and read from its text."""
    members = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    by_class = {type(member): member for member in members}
    if inspect.StrType in by_class:
        return "TEXT", str
    if isinstance(sequence := by_class.get(inspect.VarTupleType), inspect.VarTupleType):
        is_nested = isinstance(sequence.item_type, inspect.VarTupleType)
        return ("JSON", _json) if is_nested else ("IDS", _or_none(numbers))
    if inspect.LiteralType in by_class:  # it has words of its own, beside which "none" would mislead
        return "VALUE", _scalar
    return "N" if inspect.IntType in by_class else "X", _or_none(_scalar)


def _or_none(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text == "none" else convert(text)


def _scalar(text: str) -> int | float | bool | str:
    """A number or a truth value if it reads as one. Whether the option takes it is checked with the rest."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ArgumentTypeError(f"expected JSON such as [[5, 6], [7]], not {text!r}") from None
