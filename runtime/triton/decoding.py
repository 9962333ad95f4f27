"""The decoupled model. It holds the one Decoder, in which every client's requests share a batch."""

import asyncio
import json
from pathlib import Path
from typing import Any

import msgspec
import triton_python_backend_utils as triton

from specdec.engines.bundle.manifest import Positive
from specdec.runtime import Decoder, InputError, SpecDecError
from specdec.runtime.option_limits import check_a_clients_beams
from specdec.runtime.option_text import settings_and_options, typed_options
from specdec.runtime.options import Count
from specdec.runtime.triton import messages
from specdec.runtime.triton.messages import CANCEL, FORWARDED, TICKET, Query
from specdec.runtime.triton.responder import Responder


class TritonSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The `parameters` of config.pbtxt, besides request options."""

    device: str = "auto"
    backend: str = "auto"
    threads: Positive | None = None
    max_batch_size: Positive | None = None
    max_queue: Count = 256


class DecodingModel(Responder):
    def load(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        given = {name: value["string_value"] for name, value in parameters.items() if not name.isupper()}  # or Triton's
        settings, defaults = settings_and_options(given, TritonSettings)
        bundle = Path(args["model_repository"], args["model_version"], "bundle")
        decoder = Decoder(bundle, **msgspec.structs.asdict(settings), warm_up=True, defaults=defaults)
        self._decoder = decoder
        self._by_ticket: dict[str, asyncio.Task[Any] | None] = {}
        triton.Logger.log_info(f"{args['model_name']} is on {decoder.device} with {decoder.backend}")
        if settings.device == "auto" and decoder.device == "cpu":
            triton.Logger.log_warn(
                f"{args['model_name']} found no GPU that it can use, and runs on the CPU. "
                "To require one or the other, set device in its config.pbtxt to cuda or cpu."
            )

    def finalize(self) -> None:
        super().finalize()
        self._decoder.close()

    async def answer(self, query: Query, sender: Any) -> Any:
        parameters = query.parameters
        if CANCEL in parameters:
            if task := self._by_ticket.get(parameters[CANCEL]):
                task.cancel()
            return messages.piece_response("")
        if TICKET not in parameters:
            return await self._decode(query, sender)
        self._by_ticket[parameters[TICKET]] = asyncio.current_task()
        try:
            return await self._decode(Query(query.text, json.loads(parameters[FORWARDED])), sender)
        except SpecDecError as error:
            return messages.failure_to_forward(error)
        finally:
            del self._by_ticket[parameters[TICKET]]

    async def _decode(self, query: Query, sender: Any) -> Any:
        try:
            text = query.text.decode()
        except UnicodeError as error:
            raise InputError(f"text_input is not UTF-8 ({error}). Encode it as that.") from None
        given = dict(query.parameters)
        streams = given.pop("stream", False)
        if not isinstance(streams, bool):
            raise InputError("Bad parameter stream. Expected true or false, and not a text or a number.")
        options = typed_options(given)
        check_a_clients_beams(options.get("num_beams"), self._decoder.max_batch_size)
        if not streams:
            result = await self._decoder.agenerate(text, **options)
            return messages.result_response(result, result.text)
        async with await asyncio.to_thread(self._decoder.astream, text, **options) as pieces:
            async for piece in pieces:
                sender.send(messages.piece_response(piece))
        assert pieces.result is not None
        return messages.result_response(pieces.result, "")
