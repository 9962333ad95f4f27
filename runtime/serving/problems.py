"""How a request's error is reported: its HTTP status, and a body in OpenAI's format, which every route uses."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException

from specdec.runtime import InputError, OverloadedError, RequestTimeoutError, SpecDecError

_HTTP_CODES = {401: "invalid_api_key", 404: "unknown_url", 405: "method_not_allowed", 413: "request_too_large"}

# For each route: an InputError's `param` -> the route's own name for it. A `param` of None means the input.
_OPENAI_NAMES = {"stop_before": "stop", "num_return_sequences": "n"}
_FIELD_NAMES: dict[str | None, dict[str | None, str]] = {
    "/generate": {None: "text"},
    "/v1/completions": {None: "prompt"} | _OPENAI_NAMES,
    "/v1/chat/completions": {None: "messages"} | _OPENAI_NAMES,
    "/v1/audio/transcriptions": {None: "file"},
    "/v1/audio/translations": {None: "file"},
}


class StoppingError(OverloadedError):
    """The server is shutting down."""


@dataclass
class Problem:
    message: str
    type: str
    code: str
    param: str | None = None  # the field that is at fault


@dataclass
class ErrorBody:
    error: Problem


def describe_error(error: SpecDecError | HTTPException, route: str | None) -> tuple[int, Problem]:
    """Get an error's HTTP status and its description."""
    if isinstance(error, HTTPException):
        return error.status_code, Problem(error.detail, "HTTPError", _HTTP_CODES.get(error.status_code, "http_error"))
    message = str(error)
    if isinstance(error, InputError):
        param = error.param
        if error.code in ("invalid_value", "context_length_exceeded"):
            param = _FIELD_NAMES.get(route, {}).get(param, param)
        if error.code == "model_not_found":
            return 404, Problem(message, "UnknownModelError", error.code, param)
        return 400, Problem(message, "InputError", error.code, param)
    if isinstance(error, RequestTimeoutError):
        return 408, Problem(message, "RequestTimeoutError", "timeout", "timeout")
    if isinstance(error, OverloadedError):
        code = "server_stopping" if isinstance(error, StoppingError) else "queue_full"
        return 503, Problem(message, "OverloadedError", code)
    return 500, Problem(message, type(error).__name__, "server_error")
