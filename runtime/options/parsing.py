"""Read an option's value from text: a flag, --default NAME=VALUE, a form's field or a table's cell."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from specdec.engines.errors import InputError
from specdec.runtime.options.schema import ALL_OPTIONS, Option, find_option

Settings = TypeVar("Settings", bound=msgspec.Struct)


class Syntax(NamedTuple):
    """How an option's value is written."""

    placeholder: str | None  # for a command's help; None for an option that is only on or off
    parse: Callable[[str], Any]  # it does not check that the option allows the value


def parse_options(given: Mapping[str, Any], for_speech: bool = False) -> dict[str, Any]:
    """Parse the values that are text. Other values stay as they are, except that 12.0 becomes 12."""
    options = {}
    for name, value in given.items():
        parse = syntax_of(find_option(name, for_speech)).parse
        if isinstance(value, str):
            try:
                value = parse(value)
            except InputError as error:
                raise InputError(f"Bad option {name}: {error}.", name) from None
        options[name] = _whole_if_exact(value) if isinstance(value, float) else value
    return options


def parse_server_arguments(given: Mapping[str, Any], kind: type[Settings]) -> tuple[Settings, dict[str, Any]]:
    """Split a server's arguments into its own settings and the default options, which may still be text."""
    options = {name: value for name, value in given.items() if name in ALL_OPTIONS}
    others = {name: value for name, value in given.items() if name not in ALL_OPTIONS}
    try:
        settings = msgspec.convert(others, kind, strict=False)
    except msgspec.ValidationError as error:
        names = ", ".join(kind.__struct_fields__)
        raise InputError(f"{error}. The arguments are: {names}, and any request option.") from None
    return settings, options


@cache
def syntax_of(option: Option) -> Syntax:
    """Work out an option's syntax from its type."""
    described = inspect.type_info(option.type)
    assert isinstance(described, inspect.Metadata)
    kind = described.type
    members = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    by_class = {type(member): member for member in members}
    if isinstance(kind, inspect.BoolType) or (inspect.BoolType in by_class and option.default == "auto"):
        return Syntax(None, _scalar)
    sequence = by_class.get(inspect.VarTupleType)
    item = sequence.item_type if isinstance(sequence, inspect.VarTupleType) else None
    if inspect.StrType in by_class:
        return Syntax("TEXT", _text_or_list if isinstance(item, inspect.StrType) else str)
    if isinstance(item, inspect.IntType):
        return Syntax("IDS", _or_none(whole_numbers))
    if isinstance(item, inspect.FloatType):
        return Syntax("X,X", _numbers)
    if item is not None:
        return Syntax("JSON", _json)
    if inspect.LiteralType in by_class:  # "none" may be one of its own words, so it does not stand for None
        return Syntax("VALUE", _scalar)
    return Syntax("N" if inspect.IntType in by_class else "X", _or_none(_scalar))


def whole_numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise InputError(f"expected whole numbers separated by commas, not {text!r:.80}") from None


def _numbers(text: str) -> list[Any]:
    return [_scalar(part) for part in text.strip("[] ").split(",")]


def _or_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text == "none" else parse(text)


def _scalar(text: str) -> int | float | bool | str:
    """Read a number, true or false. Any other text stays as it is."""
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return _whole_if_exact(float(text))
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def _whole_if_exact(number: float) -> int | float:
    """Turn 12.0 into 12, since pandas writes it so in a column that has empty cells."""
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _text_or_list(text: str) -> Any:
    return _json(text) if text.startswith('["') or text == "[]" else text


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"expected a list in JSON, not {text!r:.80}") from None
