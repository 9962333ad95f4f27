"""What FastAPI is told of the routes that decode, for /docs.

Those routes read their own bodies, to bound their size and to take JSON under any content type. So FastAPI is given
each body's schema, made from the very types that check it.
"""

from typing import Any

import msgspec

from specdec.runtime.options import OPTION_TYPES
from specdec.runtime.serving.transport import ErrorBody

Responses = dict[int | str, dict[str, Any]]

KEY_RESPONSES: Responses = {401: {"model": ErrorBody, "description": "The API key is missing or wrong"}}

DECODING_RESPONSES: Responses = {
    200: {"content": {"text/event-stream": {}}},
    400: {"model": ErrorBody, "description": "The source or an option is unusable"},
    408: {"model": ErrorBody, "description": "The request's timeout passed"},
    413: {"model": ErrorBody, "description": "The body is too large"},
    500: {"model": ErrorBody, "description": "The back end failed"},
    503: {"model": ErrorBody, "description": "The queue is full; see Retry-After"},
}


def request_body(route_fields: type[msgspec.Struct], example: dict[str, Any]) -> dict[str, Any]:
    """A route's own fields, and every request option."""
    options = [
        (name, kind | None, msgspec.UNSET)
        for name, kind in OPTION_TYPES.items()
        if name not in route_fields.__struct_fields__
    ]
    body = msgspec.defstruct(route_fields.__name__, options, bases=(route_fields,), forbid_unknown_fields=True)
    _, schemas = msgspec.json.schema_components([body])
    content = {"application/json": {"schema": schemas[route_fields.__name__], "example": example}}
    return {"requestBody": {"required": True, "content": content}}
