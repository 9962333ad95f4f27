"""The OpenAPI descriptions of the decoding routes, for /docs.

These routes read their own bodies, to limit the size and to accept JSON under any content type. FastAPI therefore
cannot infer a body's schema, so it is built here from the types that validate the body.
"""

import html
import inspect
from typing import Annotated, Any

import msgspec

from specdec.runtime.options import SPEECH_OPTIONS, TEXT_OPTIONS
from specdec.runtime.options.schema import Option
from specdec.runtime.serving.problems import ErrorBody

Responses = dict[int | str, dict[str, Any]]

INTRODUCTION = (
    "Speculative decoding for sequence-to-sequence models. Open a route to see all its fields. An option "
    "that you leave out has the model's default, which `/info` shows. Send `null` to switch a default off. "
    "Every response has an `X-Request-ID` header: the request's own id, or a new one."
)

KEY_RESPONSES: Responses = {401: {"model": ErrorBody, "description": "The API key is missing or wrong"}}
MODEL_RESPONSES: Responses = {
    404: {"model": ErrorBody, "description": "Unknown model; the error lists the valid names"}
}

_DECODING_RESPONSES: Responses = {
    200: {"content": {"text/event-stream": {}}},
    400: {"model": ErrorBody, "description": "The body, the source or an option is invalid"},
    **MODEL_RESPONSES,
    408: {"model": ErrorBody, "description": "The request's timeout expired"},
    413: {"model": ErrorBody, "description": "The body is too large"},
    500: {"model": ErrorBody, "description": "The back end failed"},
    503: {"model": ErrorBody, "description": "The queue is full, or the server is stopping; see Retry-After"},
}


def text_route(route_fields: type[msgspec.Struct], example: dict[str, Any]) -> dict[str, Any]:
    """Make the FastAPI arguments that describe a JSON route: its fields, the request options and its responses."""
    schema = _body_schema(route_fields, TEXT_OPTIONS)
    return _route_arguments(route_fields, schema, {"application/json": {"schema": schema, "example": example}})


def speech_route(route_fields: type[msgspec.Struct]) -> dict[str, Any]:
    """Make the FastAPI arguments that describe a route that takes a recording."""
    schema = _body_schema(route_fields, SPEECH_OPTIONS)
    file = {"type": "string", "format": "binary", "description": "the recording: audio or video in any common format"}
    schema |= {"properties": {"file": file} | schema["properties"], "required": ["file"]}
    # The form on /docs would send a made-up value for each option, so it shows only the route's own fields.
    own = {name: each for name, each in schema["properties"].items() if name not in SPEECH_OPTIONS}
    form = {"type": "object", "properties": own | {"model": {"type": "string", "example": ""}}, "required": ["file"]}
    return _route_arguments(route_fields, schema, {"multipart/form-data": {"schema": form}})


def _route_arguments(
    route_fields: type[msgspec.Struct], schema: dict[str, Any], content: dict[str, Any]
) -> dict[str, Any]:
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
            # Repeat the description outside the union, because /docs shows it only there.
            about = msgspec.Meta(description=option.description)
            options.append((name, Annotated[option.type | None, about], msgspec.UNSET))
    body = msgspec.defstruct("Body", options, bases=(route_fields,), forbid_unknown_fields=True, kw_only=True)
    _, schemas = msgspec.json.schema_components([body], ref_template="{name}")
    schema: dict[str, Any] = _inline_references(schemas["Body"], schemas)
    return schema | {"title": route_fields.__name__}


def _inline_references(part: Any, schemas: dict[str, Any]) -> Any:
    """Replace each $ref with its schema, since FastAPI's components hold only the types that FastAPI has seen."""
    if isinstance(part, list):
        return [_inline_references(each, schemas) for each in part]
    if not isinstance(part, dict):
        return part
    resolved = schemas.get(part.get("$ref", ""), part)
    return {key: _inline_references(value, schemas) for key, value in resolved.items()}


def _type_name(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_type_name(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return " or ".join(f'"{each}"' for each in schema["enum"])
    return str(schema["type"])
