"""The path of every decoding request, text or speech: read the body, parse it, decode, record metrics, and respond."""

import asyncio
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from fastapi import Request, Response

from specdec.runtime import Decoder, InputError, Result, SpecDecError, Transcript
from specdec.runtime.options.clients import check_client_beams
from specdec.runtime.serving import transport
from specdec.runtime.serving.models import ServedModel, ServedModels
from specdec.runtime.serving.monitoring import Metrics, RequestRecord, log_request
from specdec.runtime.serving.problems import ErrorBody, describe_error
from specdec.runtime.streams import AsyncStream

# Up to these sizes, working on the event loop is faster than handing the work to a thread.
_MAX_INLINE_BODY_BYTES = 2048
_MAX_INLINE_SENTENCES = 64

T = TypeVar("T")
R = TypeVar("R", Result, Transcript)


@dataclass
class ApiCall(ABC, Generic[R]):
    """A parsed request. Each API has a subclass, which calls the Decoder and formats the response."""

    model: ServedModel
    options: dict[str, Any]
    is_streaming: bool
    stream: AsyncStream[R, Any] = field(init=False)

    @abstractmethod
    def start(self) -> None:
        """Open `stream` if the call needs one. No response has been sent yet, so an error here sets the HTTP status."""

    @abstractmethod
    async def decode(self) -> list[R]:
        """Wait for the results of a call that is not streaming."""

    @abstractmethod
    def response(self, results: list[R]) -> Response: ...

    def first_events(self) -> list[Any]:
        return []

    @abstractmethod
    def piece_event(self, piece: Any) -> Any: ...

    @abstractmethod
    def last_events(self, result: R) -> list[Any]: ...


Parser = Callable[[Any, ServedModel], ApiCall[Any]]  # takes a JSON object or a form


@dataclass
class RequestHandler:
    """Handles the routes that decode. Text and speech differ only in how their bodies are read."""

    models: ServedModels
    metrics: Metrics
    drain: transport.Drain
    max_body_bytes: int
    max_audio_bytes: int

    async def handle_text(self, request: Request, parse: Parser) -> Response:
        record = self._begin_record(request)

        def start(body: bytearray) -> ApiCall[Any]:
            fields = transport.parse_json(body)
            return self._start(fields, fields.get("model"), parse, record)

        with self.metrics.count_failure(record):
            body = await transport.read_body(request, self.max_body_bytes)
            self.models.require_room()
            call = await _run(partial(start, body), in_thread=len(body) > _MAX_INLINE_BODY_BYTES)
        return await self._respond(request, call, record)

    async def handle_speech(self, request: Request, parse: Parser) -> Response:
        record = self._begin_record(request)
        with self.metrics.count_failure(record):
            if not any(model.decoder.manifest.speech for model in self.models):
                raise InputError("No model of this server reads audio. Serve a Whisper model.", "model")
            self.models.require_room()  # before a large upload is read
            async with transport.read_form(request, self.max_audio_bytes) as form:
                call = self._start(form, form.get("model") or None, parse, record)
                await transport.cancel_on_disconnect(request, call.stream.astart())  # reads the uploaded file
        return await self._respond(request, call, record)

    async def handle_call(
        self, route: str, model_name: str | None, options: dict[str, Any], decode: Callable[[Decoder], Awaitable[R]]
    ) -> R:
        """Decode for a caller in Python, with the same limits, metrics and log as for an HTTP request."""
        record = RequestRecord(uuid.uuid4().hex, route=route)
        try:
            with self.metrics.count_failure(record):
                model = self.models.find(model_name)
                record.model = model.name
                check_client_beams(options.get("num_beams"), model.decoder.max_batch_size)
                result = await decode(model.decoder)
            self.metrics.count_results(record, [result])
            return result
        except SpecDecError as error:
            _, record.problem = describe_error(error, route)
            raise
        finally:
            log_request(record)

    def _begin_record(self, request: Request) -> RequestRecord:
        record = transport.record_of(request.scope)
        if self.models.only is not None:
            record.model = self.models.only.name
        with self.metrics.count_failure(record):
            self.drain.require_open()
        return record

    def _start(self, body: Any, model_name: object, parse: Parser, record: RequestRecord) -> ApiCall[Any]:
        model = self.models.find(model_name)
        record.model = model.name
        call = parse(body, model)
        check_client_beams(call.options.get("num_beams"), model.decoder.max_batch_size)
        call.start()
        return call

    async def _respond(self, request: Request, call: ApiCall[Any], record: RequestRecord) -> Response:
        if call.is_streaming:
            return transport.event_stream(self._events(call, record), release=call.stream.aclose)
        with self.metrics.count_failure(record):
            results = await transport.cancel_on_disconnect(request, call.decode())
        self.metrics.count_results(record, results)
        return await _run(lambda: call.response(results), in_thread=_is_slow_to_format(record.results))

    async def _events(self, call: ApiCall[Any], record: RequestRecord) -> AsyncGenerator[Any, None]:
        try:
            with self.metrics.count_failure(record):
                async with call.stream as stream:
                    for event in call.first_events():
                        yield event
                    async for piece in stream:
                        if record.first_piece is None:
                            self.metrics.count_first_piece(record)
                        yield call.piece_event(piece)
                    result = await stream.finish()
        except SpecDecError as error:  # status 200 has already been sent, so the error is the last event
            _, record.problem = describe_error(error, record.route)
            yield ErrorBody(record.problem)
            return
        self.metrics.count_results(record, [result])
        for event in await _run(lambda: call.last_events(result), in_thread=_is_slow_to_format(record.results)):
            yield event


def _is_slow_to_format(results: list[Result]) -> bool:
    """Log-probabilities are slow, because OpenAI's formats need each token's own text."""
    return len(results) > 1 or any(
        result.logprobs is not None or len(result.sentences) > _MAX_INLINE_SENTENCES for result in results
    )


async def _run(work: Callable[[], T], in_thread: bool) -> T:
    return await asyncio.to_thread(work) if in_thread else work()
