"""Triton's requests and responses, to and from ours."""

import json
from typing import Any, NamedTuple

import msgspec
import numpy as np
import triton_python_backend_utils as triton

from specdec.runtime import InputError, OverloadedError, RequestTimeoutError, Result, SpecDecError

# Parameters that pass between the two models.
FORWARDED = "_forwarded"  # a client's parameters, as JSON
TICKET = "_ticket"  # a random name for the request
CANCEL = "_cancel"  # the ticket of a request whose client has left

_AFTER_CODE = "\t"


class Query(NamedTuple):
    """What a request holds, copied out of Triton's shared memory."""

    text: bytes
    parameters: dict[str, Any]


def read_query(request: Any) -> Query:
    parameters = json.loads(request.parameters() or "{}")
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


def error_code(error: SpecDecError) -> str:
    """The name of Triton's code for it."""
    if isinstance(error, InputError):
        return "INVALID_ARG"
    if isinstance(error, OverloadedError | RequestTimeoutError):  # as for Triton's own timeouts
        return "UNAVAILABLE"
    return "INTERNAL"


def failure(message: str, code: str) -> Any:
    return triton.InferenceResponse([], error=triton.TritonError(message, getattr(triton.TritonError, code)))


def failure_to_forward(error: SpecDecError) -> Any:
    """Between two models Triton keeps an error's message, and not its code."""
    return failure(f"{error_code(error)}{_AFTER_CODE}{error}", "INTERNAL")


def forwarded_failure(message: str) -> Any:
    """One without a code is Triton's own."""
    code, has_code, rest = message.partition(_AFTER_CODE)
    return failure(rest, code) if has_code else failure(message, "INTERNAL")


def check_numpy() -> None:
    """A back end that was built for NumPy 1 misreads arrays under NumPy 2, and aborts at its first request."""
    ours = triton.Tensor("check", np.array([1, 2], np.int32))
    if triton.Tensor.from_dlpack("check", ours.to_dlpack()).as_numpy().tolist() != [1, 2]:  # an array that it made
        raise SpecDecError(
            f"This Triton's Python back end does not work with NumPy {np.__version__}. "
            "In the Python that it runs, and in the package's folder, run: pip install -r requirements-triton.txt"
        )
