"""The bodies of POST /generate, and what the routes have in common."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from specdec.runtime import InputError, Result
from specdec.runtime.options import OPTION_TYPES, Count
from specdec.runtime.text.sources import Source

Text = Annotated[str | list[Count], msgspec.Meta(description="A text, or token ids", examples=["Good morning."])]


@dataclass
class Job:
    """A parsed request, which knows how to word its answer."""

    sources: list[Source]
    options: dict[str, Any] = field(default_factory=dict)
    streams: bool = False

    def whole(self, results: list[Result]) -> Any:
        return results[0]

    def piece(self, text: str) -> Any:
        return {"text": text}

    def ending(self, result: Result) -> list[Any]:
        """The last events of a stream."""
        return [{"text": "", "result": result}]


def with_options(name: str, own: type[msgspec.Struct]) -> type[msgspec.Struct]:
    """A schema for the docs: a route's own fields, and every request option."""
    others = [
        (each, kind | None, msgspec.UNSET) for each, kind in OPTION_TYPES.items() if each not in own.__struct_fields__
    ]
    return msgspec.defstruct(name, others, bases=(own,), forbid_unknown_fields=True)


def split_body(body: dict[str, Any], own: type[msgspec.Struct]) -> tuple[Any, dict[str, Any]]:
    """A route's own fields, and the rest, which the Decoder checks as options."""
    try:
        fields = msgspec.convert(body, own)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad request: {str(error).replace('`', '')}. See /docs.") from None
    options = {name: value for name, value in body.items() if name not in own.__struct_fields__}
    if reserved := options.keys() & {"self", "source", "sources"}:  # they would collide with the methods' arguments
        raise InputError(f"Unknown option {min(reserved)}. See /docs.")
    return fields, options


class _Fields(msgspec.Struct):
    text: Text
    stream: bool = False


GenerateRequest = with_options("GenerateRequest", _Fields)


def parse_generate(body: dict[str, Any]) -> Job:
    fields, options = split_body(body, _Fields)
    return Job([fields.text], options, fields.stream)
