"""HTTP's own concerns: the key, the body's size, clients that leave, and errors as JSON."""

import asyncio
import math
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from specdec.runtime import InputError, OverloadedError, RequestTimeoutError, SpecDecError
from specdec.runtime.serving.exchange import CLIENT_LEFT
from specdec.runtime.serving.models import UnknownModelError

T = TypeVar("T")

_STATUSES = {UnknownModelError: 404, InputError: 400, RequestTimeoutError: 408, OverloadedError: 503}


@dataclass
class Problem:
    message: str
    type: str


@dataclass
class ErrorBody:
    """In OpenAI's shape, on every route."""

    error: Problem


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_body(error: SpecDecError) -> ErrorBody:
    return ErrorBody(Problem(str(error), type(error).__name__))


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response(ErrorBody(Problem(error.detail, "HTTPError")), error.status_code, error.headers)
    if not isinstance(error, SpecDecError):
        return Response(status_code=CLIENT_LEFT)  # it reads nothing
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    return json_response(error_body(error), status, {"Retry-After": "1"} if status == 503 else None)


def key_check(key: str) -> Callable[..., Awaitable[None]]:
    """A dependency for the routes that need the key."""
    bearer = HTTPBearer(scheme_name="key", auto_error=False)

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]) -> None:
        # Headers are decoded as Latin-1, so that gives back the client's bytes.
        if given is None or not secrets.compare_digest(given.credentials.encode("latin-1"), key.encode()):
            raise HTTPException(401, "Send the API key as: Authorization: Bearer KEY", {"WWW-Authenticate": "Bearer"})

    return check


async def read_body(request: Request, most_bytes: int) -> bytearray:
    body = bytearray()
    async for chunk in _chunks(request, most_bytes):
        body += chunk
    return body


@asynccontextmanager
async def read_form(request: Request, most_bytes: int) -> AsyncIterator[FormData]:
    """A multipart form with one file, which waits on the disk if it is large."""
    expected = 'The body must be multipart/form-data, with one "file"'
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InputError(f"{expected}. With curl: -F file=@talk.mp3")
    try:
        form = await MultiPartParser(request.headers, _chunks(request, most_bytes), max_files=1, max_fields=64).parse()
    except (MultiPartException, ValueError) as error:
        raise InputError(f"{expected} ({error!s:.100}).") from None
    try:
        yield form
    finally:
        await form.close()


async def _chunks(request: Request, most_bytes: int) -> AsyncGenerator[bytes, None]:
    too_large = HTTPException(413, f"The body is over this server's limit of {most_bytes:,} bytes. Send less.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:30]) > most_bytes:
        raise too_large
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > most_bytes:
            raise too_large
        yield chunk


def parse_json(body: bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"The body must be a JSON object in UTF-8 ({error!s:.100}).") from None


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """The result of `work`, which is cancelled if the client leaves first. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task = asyncio.ensure_future(work)
    watcher = asyncio.ensure_future(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()


def event_stream(events: AsyncGenerator[Any, None], release: Callable[[], Awaitable[None]]) -> Response:
    """Server-sent events, each a JSON value. `release` is called even if the client leaves before the first."""

    async def as_json() -> AsyncGenerator[str, None]:
        async with aclosing(events):
            async for event in events:
                yield msgspec.json.encode(event).decode()

    return EventSourceResponse(
        as_json(),
        headers={"Cache-Control": "no-cache"},
        background=BackgroundTask(release),
        sep="\n",
        ping=0,  # every line that is not empty is an event's data
        shutdown_grace_period=math.inf,  # on SIGTERM a stream runs on; the server's own limit ends it
    )
