"""The HTTP layer: request ids, graceful shutdown, errors, the API key, body limits, disconnects and event streams."""

import asyncio
import math
import re
import secrets
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask
from starlette.datastructures import FormData, Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.engines.errors import temporary_folder_error
from specdec.runtime import InputError, SpecDecError
from specdec.runtime.serving.monitoring import RequestRecord, log_request
from specdec.runtime.serving.problems import ErrorBody, StoppingError, describe_error

T = TypeVar("T")

GRACE_SECONDS = 120  # for requests to finish at shutdown; a client that never ends its body must not block the exit

_RECORD_KEY = "specdec.record"  # where the ASGI scope holds the request's RequestRecord
_ID_HEADER = "X-Request-ID"
_VALID_ID = re.compile(r"[ -~]{1,200}")
_CLIENT_CLOSED_REQUEST = 499  # nginx's status
_POLLED_ROUTES = ("/health", "/ready", "/metrics")  # these are logged only when they fail


class Drain:
    """The state of a graceful shutdown, between the signal to stop and the exit."""

    def __init__(self) -> None:
        self.closes_at: float | None = None  # when new requests start to be refused, by `time.monotonic`

    @property
    def has_begun(self) -> bool:
        return self.closes_at is not None

    @property
    def is_closed(self) -> bool:
        return self.closes_at is not None and monotonic() >= self.closes_at

    def begin(self, delay: float) -> None:
        """Start the shutdown. Accept requests for `delay` more seconds, so that a load balancer has time to notice."""
        if not self.has_begun:
            self.closes_at = monotonic() + delay

    def require_open(self) -> None:
        if self.is_closed:
            raise StoppingError("This server is stopping. Send the request again, so that another server gets it.")


@dataclass
class RequestMiddleware:
    """Gives each request an id, and logs it. During a shutdown it closes each connection, so that clients move on."""

    app: ASGIApp
    drain: Drain
    echo_id: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        given = Headers(scope=scope).get(_ID_HEADER, "")
        request_id = given if _VALID_ID.fullmatch(given) else uuid.uuid4().hex
        record = scope[_RECORD_KEY] = RequestRecord(request_id, scope["method"], status=500)  # until a response starts

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                if self.drain.has_begun:
                    MutableHeaders(scope=message)["Connection"] = "close"
                if self.echo_id:
                    MutableHeaders(scope=message).append(_ID_HEADER, record.id)
            await send(message)

        try:
            await self.app(scope, receive, send_with_headers)
        finally:
            record_of(scope)
            if record.route not in _POLLED_ROUTES or record.status != 200:
                log_request(record)


def record_of(scope: Scope) -> RequestRecord:
    """Get a request's record, with its route if that has been found."""
    record: RequestRecord = scope[_RECORD_KEY]
    record.route = getattr(scope.get("route"), "path", None)
    return record


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, SpecDecError | HTTPException):
        return Response(status_code=_CLIENT_CLOSED_REQUEST)  # only the log sees it
    record = record_of(request.scope)
    status, record.problem = describe_error(error, record.route)
    headers = {"Retry-After": "1"} if status == 503 else getattr(error, "headers", None)
    return json_response(ErrorBody(record.problem), status, headers)


def key_check(key: str) -> Callable[..., Awaitable[None]]:
    """Make the FastAPI dependency for the routes that need the API key."""
    bearer = HTTPBearer(scheme_name="key", auto_error=False)

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]) -> None:
        # Starlette decodes headers as Latin-1, so encoding them as Latin-1 restores the client's bytes.
        if given is None or not secrets.compare_digest(given.credentials.encode("latin-1"), key.encode()):
            raise HTTPException(401, "Send the API key as: Authorization: Bearer KEY", {"WWW-Authenticate": "Bearer"})

    return check


async def read_body(request: Request, max_bytes: int) -> bytearray:
    body = bytearray()
    async for chunk in _chunks(request, max_bytes):
        body += chunk
    return body


@asynccontextmanager
async def read_form(request: Request, max_bytes: int) -> AsyncIterator[FormData]:
    """Read a multipart form with one file. A large file is kept on disk until the block ends."""
    expected = 'The body must be multipart/form-data, with one "file"'
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InputError(f"{expected}. With curl: -F file=@talk.mp3", code="invalid_body")
    try:
        form = await MultiPartParser(request.headers, _chunks(request, max_bytes), max_files=1, max_fields=64).parse()
    except (MultiPartException, ValueError) as error:
        raise InputError(f"{expected} ({error!s:.100}).", code="invalid_body") from None
    except OSError as error:
        raise temporary_folder_error(error) from error
    try:
        yield form
    finally:
        with suppress(OSError):  # closing writes what is left in the buffer, to a disk that may be full
            await form.close()


async def _chunks(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    too_large = HTTPException(413, f"The body is over this server's limit of {max_bytes:,} bytes. Send a smaller one.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:30]) > max_bytes:
        raise too_large
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        if received > max_bytes:
            raise too_large
        yield chunk


def parse_json(body: bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"The body must be a JSON object in UTF-8 ({error!s:.100}).", code="invalid_body") from None


async def cancel_on_disconnect(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, or cancel it and raise ClientDisconnect if the client disconnects. Read the body first."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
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
    """Send each event as JSON. `release` is called even if the client disconnects before the first event."""

    async def as_json() -> AsyncGenerator[str, None]:
        async with aclosing(events):
            async for event in events:
                yield msgspec.json.encode(event).decode()

    return EventSourceResponse(
        as_json(),
        headers={"Cache-Control": "no-cache"},
        background=BackgroundTask(release),
        sep="\n",
        ping=0,  # no keep-alive comments, so every line that is not empty is an event
        shutdown_grace_period=math.inf,  # a stream continues after SIGTERM, until GRACE_SECONDS have passed
    )
