"""Each request's id, and its line in the log. Nothing that a client wrote is logged, except the id that it chose."""

import logging
import re
import uuid
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.runtime import Result

log = logging.getLogger("specdec.requests")

ID_HEADER = "X-Request-ID"
CLIENT_LEFT = 499  # nginx's status for it

_USABLE_ID = re.compile(r"[ -~]{1,200}")
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}


@dataclass
class Exchange:
    """One request and its answer. The routes fill in what they learn."""

    id: str
    arrived: float = field(default_factory=perf_counter)
    status: int = 500  # until an answer begins
    model: str | None = None
    results: list[Result] | None = None
    failure: str | None = None  # why there are no results, as `requests_total` counts it
    first_piece: float | None = None  # when a stream had its first


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope["specdec.exchange"]
    return exchange


def output_tokens(result: Result) -> int:
    return len(result.token_ids) + sum(len(each.token_ids) for each in result.alternatives)


class RequestLog:
    """ASGI middleware. Without `echo_id` the answer's header is left to a proxy in front."""

    def __init__(self, app: ASGIApp, echo_id: bool) -> None:
        self._app = app
        self._echo_id = echo_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get(ID_HEADER, "")
        exchange = scope["specdec.exchange"] = Exchange(given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                if self._echo_id:
                    MutableHeaders(scope=message).append(ID_HEADER, exchange.id)
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if log.isEnabledFor(logging.INFO):
                _log(scope, exchange)


def _log(scope: Scope, exchange: Exchange) -> None:
    """An error's message, an unknown path and an unknown model's name are left out, since each may quote the client."""
    fields: dict[str, Any] = {
        "id": exchange.id,
        "method": scope["method"] if scope["method"] in _METHODS else None,
        "route": getattr(scope.get("route"), "path", None),
        "status": exchange.status,
        "model": exchange.model,
        "finish_reason": exchange.failure,
    }
    if exchange.results:
        fields |= _of_results(exchange.results)
    if exchange.first_piece is not None:
        fields["first_piece_ms"] = _milliseconds(exchange.first_piece - exchange.arrived)
    fields["total_ms"] = _milliseconds(perf_counter() - exchange.arrived)
    known = {name: value for name, value in fields.items() if value is not None}
    log.info("request", extra={"fields": known})


def _of_results(results: list[Result]) -> dict[str, Any]:
    stats = [result.stats for result in results]
    return {
        "finish_reason": ",".join(sorted({result.finish_reason for result in results})),
        "texts": len(results),
        "truncated": sum(result.truncated for result in results),
        "source_tokens": sum(each.source_tokens for each in stats),
        "unknown_tokens": sum(result.unknown_tokens for result in results),
        "output_tokens": sum(map(output_tokens, results)),
        "queue_ms": _milliseconds(min(each.queue_seconds for each in stats)),
    }


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 1)
