"""What both Triton models share: the life cycle, cancellation, and the conversion of requests and responses."""

import asyncio
import json
import logging
import threading
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import triton_python_backend_utils as triton

from specdec.runtime import InputError, OverloadedError, RequestTimeoutError, SpecDecError

log = logging.getLogger("specdec")

_POLL_SECONDS = 0.25  # Triton reports a cancellation only when it is asked, and asking takes a round trip

Inputs = dict[str, bytes]  # by tensor name: a string tensor's one string, or another tensor's memory
Outputs = dict[str, list[Any]]  # by tensor name: its elements


class Query(NamedTuple):
    """A request's content, copied out of Triton's shared memory."""

    inputs: Inputs
    parameters: dict[str, Any]


class Failure(NamedTuple):
    message: str
    code: str  # the name of a TritonError code

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), "INVALID_ARG")
        if isinstance(error, OverloadedError | RequestTimeoutError):  # the code of Triton's own timeouts
            return cls(str(error), "UNAVAILABLE")
        if isinstance(error, SpecDecError):
            return cls(str(error), "INTERNAL")
        log.error("A request failed.", exc_info=error)
        return cls("The request failed. Triton's log says why.", "INTERNAL")

    def response(self) -> Any:
        error = triton.TritonError(self.message, getattr(triton.TritonError, self.code))
        return triton.InferenceResponse([], error=error)


class AsyncModel(ABC):
    """Takes each request at once, and responds from an event loop. Triton calls `initialize`, `execute`, `finalize`."""

    def initialize(self, args: dict[str, str]) -> None:
        _check_numpy()
        self.config = json.loads(args["model_config"])
        self._output_types = {
            output["name"]: triton.triton_string_to_numpy(output["data_type"]) for output in self.config["output"]
        }
        self._loop = asyncio.new_event_loop()
        self._senders: dict[asyncio.Task[Any], Any] = {}  # for each request in progress
        self._loop.call_soon(self._poll_cancellations)
        self._thread = threading.Thread(target=self._loop.run_forever, name="specdec-triton", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self.load(args), self._loop).result()

    @abstractmethod
    async def load(self, args: dict[str, str]) -> None: ...

    async def unload(self) -> None:  # noqa: B027
        """Free what `load` made, if anything."""

    @abstractmethod
    async def respond(self, query: Query, sender: Any) -> Any:
        """Return the last response. Send any earlier ones through `sender`."""

    def response(self, outputs: Outputs) -> Any:
        """Make a response with those of the outputs that config.pbtxt declares."""
        types = self._output_types
        return triton.InferenceResponse(
            [triton.Tensor(name, np.array(values, types[name])) for name, values in outputs.items() if name in types]
        )

    def execute(self, requests: list[Any]) -> None:
        """Start the requests without waiting, since Triton sends no more until this returns."""
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._loop.call_soon_threadsafe(self._start, _read_query(request), sender)
            except SpecDecError as error:
                _send_last(sender, Failure.of(error).response())

    def finalize(self) -> None:
        async def finish() -> None:
            await asyncio.gather(*self._senders, return_exceptions=True)
            await self.unload()

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _start(self, query: Query, sender: Any) -> None:
        task = self._loop.create_task(self.respond(query, sender))
        self._senders[task] = sender
        task.add_done_callback(self._finish)

    def _poll_cancellations(self) -> None:
        self._loop.call_later(_POLL_SECONDS, self._poll_cancellations)
        for task, sender in self._senders.items():
            if not task.cancelling() and sender.is_cancelled():
                task.cancel()

    def _finish(self, task: asyncio.Task[Any]) -> None:
        """Send the last response whatever happened, or Triton would never release the request."""
        try:
            response = task.result()
        except asyncio.CancelledError:
            response = Failure("The request was cancelled.", "CANCELLED").response()
        except Exception as error:
            response = Failure.of(error).response()
        _send_last(self._senders.pop(task), response)


def _send_last(sender: Any, response: Any) -> None:
    sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _read_query(request: Any) -> Query:
    try:
        parameters = msgspec.json.decode(request.parameters() or "{}")
    except (UnicodeError, msgspec.DecodeError) as error:
        raise InputError(f"The parameters cannot be read ({error}). Send texts in UTF-8, and finite numbers.") from None
    if request.timeout():  # Triton's clients reserve this name for their own field, which is in microseconds
        parameters["timeout"] = request.timeout() / 1e6
    arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    inputs = {name: array.item() if array.dtype == object else array.tobytes() for name, array in arrays.items()}
    return Query(inputs, parameters)


def _check_numpy() -> None:
    """A back end that was built for NumPy 1 misreads arrays under NumPy 2, and aborts at its first request."""
    ours = triton.Tensor("check", np.array([1, 2], np.int32))
    if triton.Tensor.from_dlpack("check", ours.to_dlpack()).as_numpy().tolist() != [1, 2]:  # made by the back end
        raise SpecDecError(
            f"This Triton's Python back end does not work with NumPy {np.__version__}. "
            "In the package's folder, with the Python that Triton uses, run: pip install -r requirements-triton.txt"
        )
