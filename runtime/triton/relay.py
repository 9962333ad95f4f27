"""How the unary model reaches the Decoder, which lives in the other model's process: a socket in a private folder.

A connection carries one request, and closing it cancels that. Triton's own calls between models would not do: in 2.51
they cannot be cancelled, lose an error's code, and stall once 32 are waiting.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from specdec.runtime import Result
from specdec.runtime.triton.messages import Failure, Query, failure_of

_LENGTH_BYTES = 8
_BACKLOG = 4096


class _Outcome(msgspec.Struct):
    result: Result | None = None
    failure: Failure | None = None


class Relay:
    """The end that has the Decoder."""

    def __init__(self, decode: Callable[[Query], Coroutine[Any, Any, Result]]) -> None:
        self._decode = decode
        self._folder = TemporaryDirectory(prefix="specdec-")
        self._connections: set[asyncio.Task[None]] = set()
        self.address = str(Path(self._folder.name, "socket"))

    async def open(self) -> None:
        self._server = await asyncio.start_unix_server(self._accept, self.address, backlog=_BACKLOG)

    async def close(self) -> None:
        """Finish the requests that have come."""
        self._server.close()
        self._folder.cleanup()
        await asyncio.gather(*self._connections)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._answer(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.remove)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):  # the other end has cancelled
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            query = msgspec.msgpack.decode(await reader.readexactly(length), type=Query)
            work = asyncio.create_task(self._outcome(query))
            closed = asyncio.create_task(reader.read())
            await asyncio.wait([work, closed], return_when=asyncio.FIRST_COMPLETED)
            closed.cancel()
            if work.done():
                writer.write(msgspec.msgpack.encode(work.result()))
                await writer.drain()
            else:
                work.cancel()

    async def _outcome(self, query: Query) -> _Outcome:
        try:
            return _Outcome(result=await self._decode(query))
        except Exception as error:
            return _Outcome(failure=failure_of(error))


async def ask_relay(address: str, query: Query) -> Result | Failure:
    """Raises ConnectionError or FileNotFoundError if no model is there any more."""
    reader, writer = await asyncio.open_unix_connection(address)
    with closing(writer):
        message = msgspec.msgpack.encode(query)
        writer.write(len(message).to_bytes(_LENGTH_BYTES) + message)
        reply = await reader.read()
    outcome = msgspec.msgpack.decode(reply, type=_Outcome) if reply else _Outcome()
    return (
        outcome.result or outcome.failure or Failure("The model stopped in mid-request. Send it again.", "UNAVAILABLE")
    )
