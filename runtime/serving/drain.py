"""Draining: the time between the signal to stop and the exit, in which a server finishes what it has begun."""

from time import monotonic

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.runtime import OverloadedError

GRACE_SECONDS = 120  # for requests to finish; a client that never ends its body must not keep the process for ever


class Drain:
    def __init__(self) -> None:
        self.closes_at: float | None = None  # on the monotonic clock

    @property
    def has_begun(self) -> bool:
        return self.closes_at is not None

    @property
    def is_closed(self) -> bool:
        return self.closes_at is not None and monotonic() >= self.closes_at

    def begin(self, delay: float) -> None:
        """New requests are still taken for `delay` seconds, since a load balancer needs time to notice."""
        if not self.has_begun:
            self.closes_at = monotonic() + delay

    def require_open(self) -> None:
        if self.is_closed:
            raise OverloadedError("This server is stopping. Send the request again, for another to take it.")


class CloseWhileDraining:
    """ASGI middleware. Each answer ends its connection, so that the client's next request goes to another server."""

    def __init__(self, app: ASGIApp, drain: Drain) -> None:
        self._app = app
        self._drain = drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_closing(message: Message) -> None:
            if message["type"] == "http.response.start" and self._drain.has_begun:
                MutableHeaders(scope=message)["Connection"] = "close"
            await send(message)

        await self._app(scope, receive, send_closing)
