"""An option's value as it is typed: after a flag, in --default NAME=VALUE, or in a table's cell."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from specdec.engines.errors import InputError
from specdec.runtime.options import OPTION_TYPES, plain_options, unknown_option

Fixed = TypeVar("Fixed", bound=msgspec.Struct)


class TextForm(NamedTuple):
    description: str
    placeholder: str | None  # for the value, in a command's help; None for an option that is only on or off
    read: Callable[[str], Any]  # whether the option takes that value is checked with the rest


@cache
def text_form(name: str) -> TextForm:
    """It follows from the option's type."""
    if name not in OPTION_TYPES:
        raise unknown_option(name)
    return form_of_type(OPTION_TYPES[name])


def form_of_type(annotated: Any) -> TextForm:
    described = inspect.type_info(annotated)
    assert isinstance(described, inspect.Metadata) and described.extra_json_schema
    return TextForm(described.extra_json_schema["description"], *_placeholder_and_reader(described.type))


def typed_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """For options that may come as texts, where a list or None cannot be sent. Any other value stays as it is."""
    options = {}
    for name, value in given.items():
        read = text_form(name).read
        try:
            options[name] = read(value) if isinstance(value, str) else value
        except InputError as error:
            raise InputError(f"Bad option {name}: {error}.") from None
    return options


def settings_and_options(given: Mapping[str, Any], kind: type[Fixed]) -> tuple[Fixed, dict[str, Any]]:
    """A server's arguments, any of which may be a text: those that `kind` has, and the request options, checked."""
    options = {name: value for name, value in given.items() if name in OPTION_TYPES}
    others = {name: value for name, value in given.items() if name not in OPTION_TYPES}
    try:
        settings = msgspec.convert(others, kind, strict=False)
    except msgspec.ValidationError as error:
        names = ", ".join(kind.__struct_fields__)
        raise InputError(f"{error}. The arguments are: {names}, and any request option.") from None
    return settings, plain_options(typed_options(options))


def _placeholder_and_reader(kind: inspect.Type) -> tuple[str | None, Callable[[str], Any]]:
    if isinstance(kind, inspect.BoolType):
        return None, _scalar
    members = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    by_class = {type(member): member for member in members}
    sequence = by_class.get(inspect.VarTupleType)
    item = sequence.item_type if isinstance(sequence, inspect.VarTupleType) else None
    if inspect.StrType in by_class:
        return "TEXT", _text_or_list if isinstance(item, inspect.StrType) else str
    if isinstance(item, inspect.IntType):
        return "IDS", _or_none(whole_numbers)
    if isinstance(item, inspect.FloatType):
        return "X,X", _numbers
    if item is not None:
        return "JSON", _json
    if inspect.LiteralType in by_class:  # it has words of its own, beside which "none" would mislead
        return "VALUE", _scalar
    return "N" if inspect.IntType in by_class else "X", _or_none(_scalar)


def whole_numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise InputError(f"expected whole numbers separated by commas, not {text!r:.80}") from None


def _numbers(text: str) -> list[Any]:
    return [_scalar(part) for part in text.strip("[] ").split(",")]


def _or_none(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text == "none" else read(text)


def _scalar(text: str) -> int | float | bool | str:
    """A number or a truth value if it reads as one."""
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return whole_if_exact(float(text))
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def whole_if_exact(number: float) -> int | float:
    """pandas writes 12 as 12.0 in a column that has empty cells."""
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _text_or_list(text: str) -> Any:
    return _json(text) if text.startswith('["') or text == "[]" else text


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"expected a list in JSON, not {text!r:.80}") from None
