"""What both models do: take a request at once, and answer it later from an event loop, unless it is cancelled."""

import asyncio
import threading
from abc import ABC, abstractmethod
from typing import Any

import triton_python_backend_utils as triton

from specdec.runtime import SpecDecError
from specdec.runtime.triton import messages
from specdec.runtime.triton.messages import Failure, Query

_POLL_SECONDS = 0.25  # Triton says that a request was cancelled only when it is asked, which takes a round trip


class Responder(ABC):
    """Triton calls `initialize`, `execute` and `finalize`."""

    def initialize(self, args: dict[str, str]) -> None:
        messages.check_numpy()
        self._loop = asyncio.new_event_loop()
        self._senders: dict[asyncio.Task[Any], Any] = {}  # of the requests that are unanswered
        self._loop.call_soon(self._poll)
        self._thread = threading.Thread(target=self._loop.run_forever, name="specdec-triton", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self.load(args), self._loop).result()

    @abstractmethod
    async def load(self, args: dict[str, str]) -> None: ...

    @abstractmethod
    async def unload(self) -> None: ...

    @abstractmethod
    async def answer(self, query: Query, sender: Any) -> Any:
        """The last response. Any before it go to `sender`."""

    def execute(self, requests: list[Any]) -> None:
        """It must not wait, since Triton gives it no more requests until it returns."""
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._loop.call_soon_threadsafe(self._start, messages.read_query(request), sender)
            except SpecDecError as error:
                _send_last(sender, messages.failure_response(messages.failure_of(error)))

    def finalize(self) -> None:
        async def finish() -> None:
            await asyncio.gather(*self._senders, return_exceptions=True)
            await self.unload()

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _start(self, query: Query, sender: Any) -> None:
        task = self._loop.create_task(self.answer(query, sender))
        self._senders[task] = sender
        task.add_done_callback(self._finish)

    def _poll(self) -> None:
        self._loop.call_later(_POLL_SECONDS, self._poll)
        for task, sender in self._senders.items():
            if not task.cancelling() and sender.is_cancelled():
                task.cancel()

    def _finish(self, task: asyncio.Task[Any]) -> None:
        """Every request must get a last response, whatever happened, or Triton keeps it for ever."""
        try:
            response = task.result()
        except asyncio.CancelledError:
            response = messages.failure_response(Failure("The request was cancelled.", "CANCELLED"))
        except Exception as error:
            response = messages.failure_response(messages.failure_of(error))
        _send_last(self._senders.pop(task), response)


def _send_last(sender: Any, response: Any) -> None:
    sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
