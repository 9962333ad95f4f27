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
from specdec.runtime.triton.counters import Counters

log = logging.getLogger("specdec")

_POLL_SECONDS = 0.25  # Triton reports a cancellation only when it is asked, and asking takes a round trip
# Why a request failed, as `specdec serve` counts it, and the name of its TritonError code.
_CODES = {
    "invalid": "INVALID_ARG",
    "overloaded": "UNAVAILABLE",
    "timeout": "UNAVAILABLE",  # as for Triton's own timeouts
    "cancelled": "CANCELLED",
    "error": "INTERNAL",
}

Inputs = dict[str, bytes]  # by tensor name: a string tensor's one string, or another tensor's memory
Outputs = dict[str, list[Any]]  # by tensor name: its elements


class Query(NamedTuple):
    """A request's content, copied out of Triton's shared memory."""

    inputs: Inputs
    parameters: dict[str, Any]


class Failure(NamedTuple):
    message: str
    reason: str  # a key of _CODES

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, InputError):
            return cls(str(error), "invalid")
        if isinstance(error, OverloadedError):
            return cls(str(error), "overloaded")
        if isinstance(error, RequestTimeoutError):
            return cls(str(error), "timeout")
        if isinstance(error, SpecDecError):
            return cls(str(error), "error")
        log.error("A request failed.", exc_info=error)
        return cls("The request failed. Triton's log says why.", "error")

    def response(self) -> Any:
        error = triton.TritonError(self.message, getattr(triton.TritonError, _CODES[self.reason]))
        return triton.InferenceResponse([], error=error)


class AsyncModel(ABC):
    """Takes each request at once, and responds from an event loop. Triton calls `initialize`, `execute`, `finalize`."""

    def initialize(self, args: dict[str, str]) -> None:
        _check_numpy()
        self.config = json.loads(args["model_config"])
        self._output_types = {
            output["name"]: triton.triton_string_to_numpy(output["data_type"]) for output in self.config["output"]
        }
        # Triton's own statistics count a request as a success once `execute` returns, whatever its response. Only an
        # exception in `execute` counts as a failure, and that would turn every error's code into INTERNAL.
        self._requests = Counters("specdec_requests_total", "Requests by how they ended", args)
        self._loop = asyncio.new_event_loop()
        self._senders: dict[asyncio.Task[Any], Any] = {}  # for each request in progress
        self._loop.call_soon(self._poll_cancellations)
        self._thread = threading.Thread(target=self._loop.run_forever, name="specdec-triton", daemon=True)
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self.load(args), self._loop).result()
        except BaseException:
            self._requests.close()
            raise
        for reason in ("eos", "length", "stop", *_CODES):  # Prometheus's rate() would otherwise miss the first event
            self._requests.add(0, finish_reason=reason)

    @abstractmethod
    async def load(self, args: dict[str, str]) -> None: ...

    async def unload(self) -> None:  # noqa: B027
        """Free what `load` made, if anything."""

    @abstractmethod
    async def respond(self, query: Query, sender: Any) -> Outputs | Failure:
        """Return what the last response holds. Send any earlier responses through `sender`."""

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
                self._loop.call_soon_threadsafe(self._send_last, sender, Failure.of(error))

    def finalize(self) -> None:
        async def finish() -> None:
            await asyncio.gather(*self._senders, return_exceptions=True)
            await self.unload()

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._requests.close()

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
            outcome = task.result()
        except asyncio.CancelledError:
            outcome = Failure("The request was cancelled.", "cancelled")
        except Exception as error:
            outcome = Failure.of(error)
        self._send_last(self._senders.pop(task), outcome)

    def _send_last(self, sender: Any, outcome: Outputs | Failure) -> None:
        response = outcome.response() if isinstance(outcome, Failure) else self.response(outcome)
        sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if isinstance(outcome, Failure):
            self._requests.add(1, finish_reason=outcome.reason)
        elif "finish_reason" in outcome:  # and not the answer to the unary model's question for the relay's address
            self._requests.add(1, finish_reason=outcome["finish_reason"][0].decode())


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
