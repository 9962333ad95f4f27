"""What FastAPI is told of the routes that decode, for /docs.

Those routes read their own bodies, to bound their size and to take JSON under any content type. So FastAPI is given
each body's schema, made from the very types that check it.
"""

import html
import inspect
from typing import Annotated, Any

import msgspec

from specdec.runtime.options import SPEECH_OPTIONS, TEXT_OPTIONS
from specdec.runtime.options.schema import Option
from specdec.runtime.serving.transport import ErrorBody

Responses = dict[int | str, dict[str, Any]]

INTRODUCTION = (
    "Speculative decoding for sequence-to-sequence models. Open a route to see all its fields. One that is left out "
    "has the model's default, which `/info` gives, and `null` switches an option's default off. "
    "Every answer has an `X-Request-ID`: the request's own, or a new one."
)

KEY_RESPONSES: Responses = {401: {"model": ErrorBody, "description": "The API key is missing or wrong"}}
MODEL_RESPONSES: Responses = {404: {"model": ErrorBody, "description": "There is no such model; the error lists them"}}

_DECODING_RESPONSES: Responses = {
    200: {"content": {"text/event-stream": {}}},
    400: {"model": ErrorBody, "description": "The source or an option is unusable"},
    **MODEL_RESPONSES,
    408: {"model": ErrorBody, "description": "The request's timeout passed"},
    413: {"model": ErrorBody, "description": "The body is too large"},
    500: {"model": ErrorBody, "description": "The back end failed"},
    503: {"model": ErrorBody, "description": "The queue is full, or the server is stopping; see Retry-After"},
}


def decoding(route_fields: type[msgspec.Struct], example: dict[str, Any]) -> dict[str, Any]:
    """The arguments that describe a route: its own fields, every request option, and its answers."""
    schema = _body_schema(route_fields, TEXT_OPTIONS)
    return _described(route_fields, schema, {"application/json": {"schema": schema, "example": example}})


def transcribing(route_fields: type[msgspec.Struct]) -> dict[str, Any]:
    """The same for a route that takes a recording."""
    schema = _body_schema(route_fields, SPEECH_OPTIONS)
    file = {"type": "string", "format": "binary", "description": "the recording: audio or video in any common format"}
    schema |= {"properties": {"file": file} | schema["properties"], "required": ["file"]}
    # The page's form would fill every option with a made-up value, so it gets only the route's own fields.
    own = {name: each for name, each in schema["properties"].items() if name not in SPEECH_OPTIONS}
    form = {"type": "object", "properties": own | {"model": {"type": "string", "example": ""}}, "required": ["file"]}
    return _described(route_fields, schema, {"multipart/form-data": {"schema": form}})


def _described(route_fields: type[msgspec.Struct], schema: dict[str, Any], content: dict[str, Any]) -> dict[str, Any]:
    rows = [
        f"| `{name}` | {_type_name(each)} | {html.escape(each['description'], quote=False)} |"
        for name, each in schema["properties"].items()
    ]
    table = "\n".join(["| Field | Type | Meaning |", "|---|---|---|", *rows])
    return {
        "description": f"{inspect.getdoc(route_fields)}\n\n{table}",
        "responses": _DECODING_RESPONSES,
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


def _body_schema(route_fields: type[msgspec.Struct], declared: dict[str, Option]) -> dict[str, Any]:
    options = []
    for name, option in declared.items():
        if name not in route_fields.__struct_fields__:
            # The description again, outside the union, where a reader finds it.
            about = msgspec.Meta(description=option.description)
            options.append((name, Annotated[option.type | None, about], msgspec.UNSET))
    body = msgspec.defstruct("Body", options, bases=(route_fields,), forbid_unknown_fields=True, kw_only=True)
    _, schemas = msgspec.json.schema_components([body], ref_template="{name}")
    schema: dict[str, Any] = _with_references_filled(schemas["Body"], schemas)
    return schema | {"title": route_fields.__name__}


def _with_references_filled(part: Any, schemas: dict[str, Any]) -> Any:
    """FastAPI's list of components holds only the types that it has seen itself."""
    if isinstance(part, list):
        return [_with_references_filled(each, schemas) for each in part]
    if not isinstance(part, dict):
        return part
    return {
        key: _with_references_filled(value, schemas) for key, value in schemas.get(part.get("$ref", ""), part).items()
    }


def _type_name(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_type_name(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return " or ".join(f'"{each}"' for each in schema["enum"])
    return str(schema["type"])
