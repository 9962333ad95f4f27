"""The bodies of POST /generate, and what every route's parsed request looks like."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from specdec.runtime import InputError, Result
from specdec.runtime.options.schema import Count
from specdec.runtime.serving.models import ServedModel
from specdec.runtime.text.sources import TextOrIds

MOST_OUTPUTS = 256  # of one request

Fields = TypeVar("Fields", bound=msgspec.Struct)
ModelName = Annotated[str | None, Meta(description="one of those that /info lists; a server with one needs none")]
Streaming = Annotated[bool | None, Meta(description="answer with server-sent events, as the text is verified")]


@dataclass
class ApiCall:
    """A parsed request, which knows how to word its answer."""

    model: ServedModel
    sources: list[TextOrIds]
    options: dict[str, Any]
    streams: bool = False

    def whole(self, results: list[Result]) -> Any:
        return results[0]

    def opening(self) -> list[Any]:
        """The first events of a stream."""
        return []

    def piece(self, text: str) -> Any:
        return {"text": text}

    def ending(self, result: Result) -> list[Any]:
        """The last events of a stream."""
        return [{"text": "", "result": result}]


def convert_fields(given: dict[str, Any], fields: type[Fields]) -> Fields:
    try:
        return msgspec.convert(given, fields)
    except msgspec.ValidationError as error:
        raise InputError(f"Bad request: {str(error).replace('`', '')}. See /docs.") from None


def split_body(body: dict[str, Any], route_fields: type[Fields]) -> tuple[Fields, dict[str, Any]]:
    """A route's own fields, and the rest, which the Decoder checks as options."""
    fields = convert_fields(body, route_fields)
    options = {name: value for name, value in body.items() if name not in route_fields.__struct_fields__}
    if reserved := options.keys() & {"self", "source", "sources", "return_exceptions"}:  # the methods' own arguments
        raise InputError(f"Unknown option {min(reserved)}. See /docs.")
    return fields, options


class GenerateRequest(msgspec.Struct):
    """Decode one source, or a batch. A stream's events each hold a piece of `text`, and the last the whole `result`."""

    text: Annotated[str | list[Count] | None, Meta(description="the source: a text, or token ids")] = None
    texts: Annotated[
        Annotated[list[str | list[Count]], Meta(max_length=MOST_OUTPUTS)] | None,
        Meta(description=f"up to {MOST_OUTPUTS} sources, in place of text; the answer is a list, under results"),
    ] = None
    model: ModelName = None
    stream: Streaming = None


@dataclass
class Results:
    """One for each of `texts`, in their order."""

    results: list[Result]


class _BatchCall(ApiCall):
    def whole(self, results: list[Result]) -> Results:
        return Results(results)


def parse_generate(body: dict[str, Any], model: ServedModel) -> ApiCall:
    if isinstance(texts := body.get("text"), list) and texts and isinstance(texts[0], str | list):
        raise InputError('"text" is one source. Send a list of them as "texts".')
    fields, options = split_body(body, GenerateRequest)
    if fields.texts is None:
        if fields.text is None:
            raise InputError(
                'Bad request: missing required field text. Send one source as "text", or a list as "texts".'
            )
        return ApiCall(model, [fields.text], options, bool(fields.stream))
    if fields.text is not None:
        raise InputError('Send "text" or "texts", not both.')
    if fields.stream:
        raise InputError('A stream takes one source. Send it as "text", or leave "stream" out.')
    check_output_count(
        len(fields.texts), options.get("num_return_sequences", model.decoder.defaults.get("num_return_sequences"))
    )
    return _BatchCall(model, list(fields.texts), options)


def check_output_count(sources: int, each: object) -> None:
    """`each` is as the request gave it. If it is no number, the Decoder says so."""
    count = sources * (each if isinstance(each, int) else 1)
    if count > MOST_OUTPUTS:
        raise InputError(f"A request may ask for up to {MOST_OUTPUTS} outputs in all. Send its sources apart.")
