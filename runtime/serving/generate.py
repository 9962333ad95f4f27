"""The bodies of POST /generate, and what the routes have in common."""

from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec

from specdec.runtime import InputError, Result
from specdec.runtime.options import Count
from specdec.runtime.text.sources import TextOrIds

Fields = TypeVar("Fields", bound=msgspec.Struct)
Text = Annotated[str | list[Count], msgspec.Meta(description="A text, or token ids", examples=["Good morning."])]


@dataclass
class ApiCall:
    """A parsed request, which knows how to word its answer."""

    sources: list[TextOrIds]
    options: dict[str, Any] = field(default_factory=dict)
    streams: bool = False

    def whole(self, results: list[Result]) -> Any:
        return results[0]

    def piece(self, text: str) -> Any:
        return {"text": text}

    def ending(self, result: Result) -> list[Any]:
        """The last events of a stream."""
        return [{"text": "", "result": result}]


def convert_fields(given: dict[str, Any], fields: type[Fields]) -> Fields:
    try:
        return msgspec.convert(given, fields)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad request: {str(error).replace('`', '')}. See /docs.") from None


def split_body(body: dict[str, Any], route_fields: type[Fields]) -> tuple[Fields, dict[str, Any]]:
    """A route's own fields, and the rest, which the Decoder checks as options."""
    fields = convert_fields(body, route_fields)
    options = {name: value for name, value in body.items() if name not in route_fields.__struct_fields__}
    if reserved := options.keys() & {"self", "source", "sources", "return_exceptions"}:  # the methods' own arguments
        raise InputError(f"Unknown option {min(reserved)}. See /docs.")
    return fields, options


class GenerateRequest(msgspec.Struct):
    text: Text
    stream: bool = False


def parse_generate(body: dict[str, Any]) -> ApiCall:
    if isinstance(texts := body.get("text"), list) and texts and isinstance(texts[0], str | list):
        raise InputError('"text" is one source. Send a request for each, or the list as "prompt" to /v1/completions.')
    fields, options = split_body(body, GenerateRequest)
    return ApiCall([fields.text], options, fields.stream)
