"""POST /generate, and the parsing that OpenAI's text routes share with it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta
from starlette.responses import Response

from specdec.engines.errors import InputCode
from specdec.runtime import InputError, Result
from specdec.runtime.options.clients import from_client
from specdec.runtime.options.schema import Count
from specdec.runtime.serving.handler import ApiCall
from specdec.runtime.serving.models import ServedModel
from specdec.runtime.serving.transport import json_response
from specdec.runtime.text.sources import TextOrIds

MAX_OUTPUTS = 256  # per request

Fields = TypeVar("Fields", bound=msgspec.Struct)
ModelName = Annotated[str | None, Meta(description="a name that /info lists; optional if the server has one model")]
Streaming = Annotated[bool | None, Meta(description="send the text as server-sent events, as soon as it is verified")]


class GenerateRequest(msgspec.Struct):
    """Decode one source or a batch. In a stream, each event has a piece of `text`, and the last has the `result`."""

    text: Annotated[str | list[Count] | None, Meta(description="the source: a text, or token ids")] = None
    texts: Annotated[
        Annotated[list[str | list[Count]], Meta(max_length=MAX_OUTPUTS)] | None,
        Meta(description=f"up to {MAX_OUTPUTS} sources, in place of text; the response then has a list, results"),
    ] = None
    model: ModelName = None
    stream: Streaming = None


@dataclass
class Results:
    """One result for each of `texts`, in the same order."""

    results: list[Result]


@dataclass
class TextCall(ApiCall[Result]):
    """A call to a text model. It responds in the format of /generate, and subclasses have other formats."""

    sources: list[TextOrIds]

    def start(self) -> None:
        if self.is_streaming:
            self.stream = self.model.decoder.astream(self.sources[0], **self.options)

    async def decode(self) -> list[Result]:
        if len(self.sources) == 1:
            return [await self.model.decoder.agenerate(self.sources[0], **self.options)]
        results: list[Result] = await self.model.decoder.agenerate_batch(self.sources, **self.options)
        return results

    def response(self, results: list[Result]) -> Response:
        return json_response(results[0])

    def piece_event(self, piece: str) -> Any:
        return {"text": piece}

    def last_events(self, result: Result) -> list[Any]:
        return [{"text": "", "result": result}]


class _BatchCall(TextCall):
    async def decode(self) -> list[Result]:
        try:
            return await super().decode()
        except InputError as error:
            error.param = error.param or "texts"
            raise

    def response(self, results: list[Result]) -> Response:
        return json_response(Results(results))


def parse_generate(body: dict[str, Any], model: ServedModel) -> TextCall:
    if isinstance(texts := body.get("text"), list) and texts and isinstance(texts[0], str | list):
        raise InputError('"text" is one source. Send a list of them as "texts".', "text")
    fields, others = split_body(body, GenerateRequest)
    options = from_client(others, model.decoder.manifest)
    if fields.text is not None:
        if fields.texts is not None:
            raise InputError('Send "text" or "texts", not both.', "texts")
        return TextCall(model, options, bool(fields.stream), [fields.text])
    if fields.texts is None:
        raise InputError(
            'Bad request: missing required field text. Send one source as "text", or a list as "texts".',
            "text",
            "missing_required_parameter",
        )
    if fields.stream:
        raise InputError('A stream takes one source. Send it as "text", or leave "stream" out.', "stream")
    per_source = options.get("num_return_sequences", model.decoder.defaults.get("num_return_sequences"))
    check_output_count(len(fields.texts), per_source if isinstance(per_source, int) else 1)  # not validated yet
    return _BatchCall(model, options, False, list(fields.texts))


def split_body(body: dict[str, Any], route_fields: type[Fields]) -> tuple[Fields, dict[str, Any]]:
    """Split a body into the route's own fields and the rest. The Decoder checks the rest as request options."""
    fields = convert_fields(body, route_fields)
    options = {name: value for name, value in body.items() if name not in route_fields.__struct_fields__}
    if reserved := options.keys() & {"self", "source", "sources", "return_exceptions"}:  # the Decoder's own arguments
        raise InputError(f"Unknown option {min(reserved)}. See /docs.", min(reserved), "unknown_parameter")
    return fields, options


def convert_fields(given: dict[str, Any], fields: type[Fields]) -> Fields:
    try:
        return msgspec.convert(given, fields)
    except msgspec.ValidationError as error:
        message = str(error)  # it ends with the field's name, or with a path such as `$.messages[0].role`
        is_missing = "`$." not in message
        named = re.search(r"`(\w+)`$" if is_missing else r"`\$\.(\w+)[^`]*`$", message)
        code: InputCode = "missing_required_parameter" if is_missing else "invalid_value"
        raise InputError(f"Bad request: {message.replace('`', '')}. See /docs.", named and named[1], code) from None


def check_output_count(sources: int, per_source: int) -> None:
    if sources * per_source > MAX_OUTPUTS:
        message = f"A request may ask for up to {MAX_OUTPUTS} outputs in all. Split it into several requests."
        raise InputError(message, "num_return_sequences" if per_source > 1 else None)
