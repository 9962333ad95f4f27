"""The tensors of a text model and of a speech model, and the Decoder's calls between inputs and outputs.

The templates in tools/package/ declare the same tensors to Triton.
"""

import asyncio
import base64
import binascii
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from specdec.runtime import Decoder, InputError, Result, Segment, Transcript
from specdec.runtime.streams import AsyncStream
from specdec.runtime.triton.base import Inputs, Outputs

R = TypeVar("R", Result, Transcript)


@dataclass
class Tensors(ABC, Generic[R]):
    """What differs between text and speech. Everything else about a request is the same for both."""

    decoder: Decoder

    @abstractmethod
    def stream(self, inputs: Inputs, options: dict[str, Any]) -> AsyncStream[R, Any]:
        """Check the inputs, and open a stream. This can be slow, so call it in a thread."""

    @abstractmethod
    async def decode(self, inputs: Inputs, options: dict[str, Any]) -> R: ...

    @abstractmethod
    def piece_outputs(self, piece: Any) -> Outputs: ...

    def result_outputs(self, result: R, was_streamed: bool) -> Outputs:
        """Get the last response's outputs. They do not repeat what a stream has sent, except in `result`."""
        return {
            "text_output": [b"" if was_streamed else result.text.encode()],
            "token_ids": result.token_ids,
            "finish_reason": [result.finish_reason.encode()],
            "result": [msgspec.json.encode(result)],
        }


class TextTensors(Tensors[Result]):
    def stream(self, inputs: Inputs, options: dict[str, Any]) -> AsyncStream[Result, str]:
        return self.decoder.astream(_text(inputs), **options)

    async def decode(self, inputs: Inputs, options: dict[str, Any]) -> Result:
        return await self.decoder.agenerate(_text(inputs), **options)

    def piece_outputs(self, piece: str) -> Outputs:
        return {"text_output": [piece.encode()]}

    def result_outputs(self, result: Result, was_streamed: bool) -> Outputs:
        return super().result_outputs(result, was_streamed) | {
            "truncated": [result.truncated],
            "unknown_tokens": [result.unknown_tokens],
            "unknown_output_tokens": [result.unknown_output_tokens],
        }


class SpeechTensors(Tensors[Transcript]):
    def stream(self, inputs: Inputs, options: dict[str, Any]) -> AsyncStream[Transcript, Segment]:
        return self.decoder.atranscribe_iter(_recording(inputs), **options)

    async def decode(self, inputs: Inputs, options: dict[str, Any]) -> Transcript:
        return await self.decoder.atranscribe(await asyncio.to_thread(_recording, inputs), **options)

    def piece_outputs(self, piece: Segment) -> Outputs:
        return {"text_output": [piece.text.encode()], "segments": [msgspec.json.encode([piece])]}

    def result_outputs(self, result: Transcript, was_streamed: bool) -> Outputs:
        return super().result_outputs(result, was_streamed) | {
            "language": [result.language.encode()],
            "duration": [result.duration],
            "segments": [msgspec.json.encode([] if was_streamed else result.segments)],
            "skipped": [msgspec.json.encode(result.skipped)],
        }


def _text(inputs: Inputs) -> str:
    try:
        return inputs["text_input"].decode()
    except UnicodeError as error:
        raise InputError(f"text_input is not UTF-8 ({error}). Encode it as UTF-8.") from None


def _recording(inputs: Inputs) -> bytes | np.ndarray[Any, Any]:
    """Get a file's bytes or samples. Never return a str, because the Decoder would open it as a path."""
    if len(inputs) != 1:
        raise InputError("Send the recording in exactly one of audio_input, audio_base64 and audio_samples.")
    ((name, content),) = inputs.items()
    if name == "audio_samples":
        return np.frombuffer(content, np.float32)
    if name == "audio_input":
        return content
    try:
        return base64.b64decode(content.translate(None, b"\r\n"), validate=True)
    except binascii.Error as error:
        raise InputError(f"audio_base64 is not Base64 ({error}). Encode the whole file, with no prefix.") from None
