"""A recording's way through the server, as answerer.py has a text's."""

from collections.abc import AsyncGenerator
from time import perf_counter
from typing import Any

from fastapi import Request, Response

from specdec.runtime import InputError, SpecDecError, Transcript
from specdec.runtime.calls import AsyncSegmentStream
from specdec.runtime.options.resolve import check_client_beams
from specdec.runtime.options.schema import SpeechTask
from specdec.runtime.serving import transport
from specdec.runtime.serving.audio import delta_event, done_event, parse_audio
from specdec.runtime.serving.drain import Drain
from specdec.runtime.serving.exchange import Exchange, exchange_of
from specdec.runtime.serving.metrics import Metrics
from specdec.runtime.serving.models import ServedModels


class AudioAnswerer:
    def __init__(self, models: ServedModels, metrics: Metrics, drain: Drain, max_bytes: int) -> None:
        self._models = models
        self._metrics = metrics
        self._drain = drain
        self._max_bytes = max_bytes
        self._has_speech = any(model.decoder.manifest.speech for model in models)

    async def answer(self, request: Request, task: SpeechTask) -> Response:
        exchange = exchange_of(request.scope)
        if self._models.sole is not None:
            exchange.model = self._models.sole.name
        with self._metrics.counting_failures(exchange):
            self._drain.require_open()
            if not self._has_speech:  # before a large body is read
                raise InputError("No model of this server reads audio. Serve a Whisper model.")
            self._models.require_room()
        async with transport.read_form(request, self._max_bytes) as form:
            with self._metrics.counting_failures(exchange):
                model = self._models.find(form.get("model") or None)
                exchange.model = model.name
                call = parse_audio(form, model, task)
                check_client_beams(call.options.get("num_beams"), model.decoder.max_batch_size)
                segments = model.decoder.atranscribe_iter(call.file, **call.options)
            await transport.while_connected(request.receive, self._read(segments, exchange))
        if call.fields.stream:
            return transport.event_stream(self._events(segments, exchange), release=segments.aclose)
        return call.whole(await transport.while_connected(request.receive, self._finish(segments, exchange)))

    async def _read(self, segments: AsyncSegmentStream, exchange: Exchange) -> None:
        with self._metrics.counting_failures(exchange):
            await segments.astart()

    async def _finish(self, segments: AsyncSegmentStream, exchange: Exchange) -> Transcript:
        with self._metrics.counting_failures(exchange):
            transcript = await segments.finish()
        self._metrics.count(exchange, [transcript.as_result()])
        return transcript

    async def _events(self, segments: AsyncSegmentStream, exchange: Exchange) -> AsyncGenerator[Any, None]:
        try:
            with self._metrics.counting_failures(exchange):
                async with segments:
                    async for segment in segments:
                        exchange.first_piece = exchange.first_piece or perf_counter()
                        yield delta_event(segment.text)
        except SpecDecError as error:  # the status has been sent
            yield transport.error_body(error)
            return
        yield done_event(await self._finish(segments, exchange))
