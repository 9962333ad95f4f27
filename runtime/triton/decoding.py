"""The decoupled Triton model. It holds the only Decoder, so all clients' requests share a batch."""

import asyncio
import json
from pathlib import Path
from typing import Any

import msgspec
import triton_python_backend_utils as triton

from specdec.engines.bundle.manifest import Positive
from specdec.runtime import Decoder, InputError, Result
from specdec.runtime.options.parsing import parse_options, parse_server_arguments
from specdec.runtime.options.resolve import check_client_beams
from specdec.runtime.options.schema import Count
from specdec.runtime.triton.base import AsyncModel, Query, piece_response, result_response
from specdec.runtime.triton.unary import ADDRESS_PARAMETER, Relay


class TritonSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The `parameters` of config.pbtxt, besides request options."""

    device: str = "auto"
    backend: str = "auto"
    threads: Positive | None = None
    max_batch_size: Positive | None = None
    max_queue: Count = 256


class DecodingModel(AsyncModel):
    async def load(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        # Names in upper case are Triton's own.
        given = {name: value["string_value"] for name, value in parameters.items() if not name.isupper()}
        settings, defaults = parse_server_arguments(given, TritonSettings)
        bundle = Path(args["model_repository"], args["model_version"], "bundle")
        decoder = Decoder(bundle, **msgspec.structs.asdict(settings), warm_up=True, defaults=defaults)
        self._decoder = decoder
        self._relay = Relay(self._decode_whole)
        await self._relay.open()
        triton.Logger.log_info(f"{args['model_name']} is on {decoder.device} with {decoder.backend}")
        if settings.device == "auto" and decoder.device == "cpu":
            triton.Logger.log_warn(
                f"{args['model_name']} found no GPU that it can use, and runs on the CPU. "
                "To require a device, set device in its config.pbtxt to cuda or cpu."
            )

    async def unload(self) -> None:
        await self._relay.close()
        self._decoder.close()

    async def respond(self, query: Query, sender: Any) -> Any:
        if ADDRESS_PARAMETER in query.parameters:
            return piece_response(self._relay.address)
        if query.parameters.get("stream") is not True:
            result = await self._decode_whole(query)
            return result_response(result, result.text)
        text, options = self._parse(query)
        async with await asyncio.to_thread(self._decoder.astream, text, **options) as pieces:
            async for piece in pieces:
                sender.send(piece_response(piece))
            return result_response(await pieces.finish(), "")

    async def _decode_whole(self, query: Query) -> Result:
        text, options = self._parse(query)
        return await self._decoder.agenerate(text, **options)

    def _parse(self, query: Query) -> tuple[str, dict[str, Any]]:
        try:
            text = query.text.decode()
        except UnicodeError as error:
            raise InputError(f"text_input is not UTF-8 ({error}). Encode it as UTF-8.") from None
        given = dict(query.parameters)
        if not isinstance(given.pop("stream", False), bool):
            raise InputError("Bad parameter stream. Expected true or false, not a string or a number.")
        options = parse_options(given)
        check_client_beams(options.get("num_beams"), self._decoder.max_batch_size)
        return text, options
