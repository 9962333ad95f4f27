"""The decoupled Triton model. It holds the only Decoder, so all clients' requests share a batch."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec
import triton_python_backend_utils as triton

from specdec.engines.bundle.files import read_manifest
from specdec.engines.bundle.manifest import Positive
from specdec.runtime import Decoder, InputError, Result, Transcript
from specdec.runtime.options.clients import check_client_beams, from_client
from specdec.runtime.options.parsing import parse_options, parse_server_arguments
from specdec.runtime.options.schema import Count
from specdec.runtime.triton.base import AsyncModel, Outputs, Query
from specdec.runtime.triton.counters import Counters
from specdec.runtime.triton.tensors import SpeechTensors, Tensors, TextTensors
from specdec.runtime.triton.unary import ADDRESS_PARAMETER, Relay

# The example requests of Triton and of its other back ends have these, and no output depends on them.
_IGNORED = ("id", "exclude_input_in_output")
_IGNORED_IF_EMPTY = ("bad_words", "stop_words")


class TritonSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The `parameters` of config.pbtxt, besides request options."""

    device: str = "auto"
    backend: str = "auto"
    threads: Positive | None = None
    max_batch_size: Positive | None = None
    max_queue: Count = 256


class DecodingModel(AsyncModel):
    async def load(self, args: dict[str, str]) -> None:
        # Names in upper case are Triton's own.
        given = {name: value["string_value"] for name, value in self.config["parameters"].items() if not name.isupper()}
        settings, options = parse_server_arguments(given, TritonSettings)
        bundle = Path(args["model_repository"], args["model_version"], "bundle")
        self._is_speech = read_manifest(bundle).speech is not None
        defaults = parse_options(options, self._is_speech)
        decoder = Decoder(bundle, **msgspec.structs.asdict(settings), warm_up=True, defaults=defaults)
        self._decoder = decoder
        self._tensors: Tensors[Any] = SpeechTensors(decoder) if self._is_speech else TextTensors(decoder)
        self._audio_seconds = Counters("specdec_audio_seconds_total", "Seconds of audio that were transcribed", args)
        if self._is_speech:
            self._audio_seconds.add(0)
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
        self._audio_seconds.close()

    async def respond(self, query: Query, sender: Any) -> Outputs:
        if ADDRESS_PARAMETER in query.parameters:
            return {"text_output": [self._relay.address.encode()]}
        if query.parameters.get("stream") is not True:
            return await self._decode_whole(query)
        async with await asyncio.to_thread(self._tensors.stream, query.inputs, self._options(query)) as pieces:
            async for piece in pieces:
                sender.send(self.response(self._tensors.piece_outputs(piece)))
            return self._last_outputs(await pieces.finish(), was_streamed=True)

    async def _decode_whole(self, query: Query) -> Outputs:
        return self._last_outputs(await self._tensors.decode(query.inputs, self._options(query)), was_streamed=False)

    def _last_outputs(self, result: Result | Transcript, was_streamed: bool) -> Outputs:
        if isinstance(result, Transcript):
            self._audio_seconds.add(result.duration)
        return self._tensors.result_outputs(result, was_streamed)

    def _options(self, query: Query) -> dict[str, Any]:
        given = {
            name: value
            for name, value in query.parameters.items()
            if name not in _IGNORED and not (name in _IGNORED_IF_EMPTY and value == "")
        }
        if not isinstance(given.pop("stream", False), bool):
            raise InputError("Bad parameter stream. Expected true or false, not a string or a number.")
        # A number may arrive as text. max_tokens is not one of our options, so parse it as one of the same type.
        ceiling = parse_options({"max_new_tokens": given.pop("max_tokens", None)})["max_new_tokens"]
        options = from_client(parse_options(given, self._is_speech) | {"max_tokens": ceiling}, self._decoder.manifest)
        check_client_beams(options.get("num_beams"), self._decoder.max_batch_size)
        return options
