"""The model for `infer`, which gives one response. It passes each request to the decoupled model, inside Triton."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as triton

from specdec.runtime import InputError
from specdec.runtime.triton import messages
from specdec.runtime.triton.messages import CANCEL, FORWARDED, TICKET, Query
from specdec.runtime.triton.responder import Responder

_MOST_THREADS = 4096  # one waits for each request in flight; the Decoder's queue keeps their number far lower


class UnaryModel(Responder):
    def load(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._target = config["parameters"]["model"]["string_value"]
        self._outputs = [output["name"] for output in config["output"]]
        self._threads = ThreadPoolExecutor(_MOST_THREADS)

    async def answer(self, query: Query, sender: Any) -> Any:
        if query.parameters.get("stream") is True:
            raise InputError(f"This model gives one response. To stream, send the request to {self._target}.")
        ticket = uuid.uuid4().hex
        try:
            return await self._ask(query.text, {TICKET: ticket, FORWARDED: json.dumps(query.parameters)})
        except asyncio.CancelledError:  # Triton does not pass a cancellation on to another model
            await self._ask(b"", {CANCEL: ticket})
            raise

    async def _ask(self, text: bytes, parameters: dict[str, str]) -> Any:
        return await asyncio.wrap_future(self._threads.submit(self._wait_for_response, text, parameters))

    def _wait_for_response(self, text: bytes, parameters: dict[str, str]) -> Any:
        request = triton.InferenceRequest(
            model_name=self._target,
            inputs=[messages.text_tensor("text_input", text)],
            requested_output_names=self._outputs,
            parameters=parameters,
        )
        response, *_ = request.exec(decoupled=True)
        if response.has_error():
            return messages.forwarded_failure(response.error().message())
        return triton.InferenceResponse(response.output_tensors())
