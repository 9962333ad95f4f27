"""Triton's requests and responses, to and from ours."""

import logging
from typing import Any, NamedTuple

import msgspec
import numpy as np
import triton_python_backend_utils as triton

from specdec.runtime import InputError, OverloadedError, RequestTimeoutError, Result, SpecDecError

log = logging.getLogger("specdec")

WANTS_ADDRESS = "_relay"  # the parameter with which the unary model asks where the other's relay listens


class Query(NamedTuple):
    """What a request holds, copied out of Triton's shared memory."""

    text: bytes
    parameters: dict[str, Any]


class Failure(NamedTuple):
    message: str
    code: str  # the name of Triton's


def read_query(request: Any) -> Query:
    try:
        parameters = msgspec.json.decode(request.parameters() or "{}")
    except (UnicodeError, msgspec.DecodeError) as error:
        raise InputError(f"The parameters cannot be read ({error}). Send texts in UTF-8, and finite numbers.") from None
    if request.timeout():  # Triton's clients keep that name for themselves, and count in microseconds
        parameters["timeout"] = request.timeout() / 1e6
    return Query(triton.get_input_tensor_by_name(request, "text_input").as_numpy().item(), parameters)


def text_tensor(name: str, text: bytes) -> Any:
    return triton.Tensor(name, np.array([text], dtype=object))


def piece_response(text: str) -> Any:
    return triton.InferenceResponse([text_tensor("text_output", text.encode())])


def result_response(result: Result, unsent: str) -> Any:
    return triton.InferenceResponse(
        [
            text_tensor("text_output", unsent.encode()),
            triton.Tensor("token_ids", np.array(result.token_ids, np.int32)),
            text_tensor("finish_reason", result.finish_reason.encode()),
            text_tensor("result", msgspec.json.encode(result)),
        ]
    )


def failure_of(error: Exception) -> Failure:
    if isinstance(error, InputError):
        return Failure(str(error), "INVALID_ARG")
    if isinstance(error, OverloadedError | RequestTimeoutError):  # as for Triton's own timeouts
        return Failure(str(error), "UNAVAILABLE")
    if isinstance(error, SpecDecError):
        return Failure(str(error), "INTERNAL")
    log.error("A request failed.", exc_info=error)
    return Failure("The request failed. Triton's log says why.", "INTERNAL")


def failure_response(failure: Failure) -> Any:
    error = triton.TritonError(failure.message, getattr(triton.TritonError, failure.code))
    return triton.InferenceResponse([], error=error)


def check_numpy() -> None:
    """A back end that was built for NumPy 1 misreads arrays under NumPy 2, and aborts at its first request."""
    ours = triton.Tensor("check", np.array([1, 2], np.int32))
    if triton.Tensor.from_dlpack("check", ours.to_dlpack()).as_numpy().tolist() != [1, 2]:  # an array that it made
        raise SpecDecError(
            f"This Triton's Python back end does not work with NumPy {np.__version__}. "
            "In the Python that it runs, and in the package's folder, run: pip install -r requirements-triton.txt"
        )
