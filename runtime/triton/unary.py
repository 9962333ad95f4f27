"""The model for `infer`, which gives one response. It passes each request on to the model that has the Decoder."""

import asyncio
import json
from contextlib import suppress
from typing import Any

import triton_python_backend_utils as triton

from specdec.runtime import InputError, Result, SpecDecError
from specdec.runtime.triton import messages
from specdec.runtime.triton.messages import Failure, Query
from specdec.runtime.triton.relay import ask_relay
from specdec.runtime.triton.responder import Responder


class UnaryModel(Responder):
    async def load(self, args: dict[str, str]) -> None:
        self._target = json.loads(args["model_config"])["parameters"]["model"]["string_value"]
        self._address: str | None = None  # the target may load later than this model, and may be loaded again

    async def unload(self) -> None:
        """It holds nothing."""

    async def answer(self, query: Query, sender: Any) -> Any:
        if query.parameters.get("stream") is True:
            raise InputError(f"This model gives one response. To stream, send the request to {self._target}.")
        outcome = await self._ask(query)
        if isinstance(outcome, Failure):
            return messages.failure_response(outcome)
        return messages.result_response(outcome, outcome.text)

    async def _ask(self, query: Query) -> Result | Failure:
        if self._address is not None:
            with suppress(ConnectionError, FileNotFoundError):
                return await ask_relay(self._address, query)
        self._address = await asyncio.to_thread(self._find_address)
        return await ask_relay(self._address, query)

    def _find_address(self) -> str:
        request = triton.InferenceRequest(
            model_name=self._target,
            inputs=[messages.text_tensor("text_input", b"")],
            requested_output_names=["text_output"],
            parameters={messages.WANTS_ADDRESS: True},
        )
        response, *_ = request.exec(decoupled=True)
        if response.has_error():
            raise SpecDecError(f"Load the model {self._target} too. {response.error().message()}")
        address: bytes = triton.get_output_tensor_by_name(response, "text_output").as_numpy().item()
        return address.decode()
