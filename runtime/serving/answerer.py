"""What the routes that decode have in common: read the body, find the model, decode, count, and answer."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from fastapi import Request, Response

from specdec.runtime import Result, SpecDecError
from specdec.runtime.calls import AsyncStream
from specdec.runtime.options.resolve import check_client_beams
from specdec.runtime.serving import transport
from specdec.runtime.serving.drain import Drain
from specdec.runtime.serving.exchange import Exchange, exchange_of
from specdec.runtime.serving.generate import ApiCall
from specdec.runtime.serving.metrics import Metrics
from specdec.runtime.serving.models import ServedModel, ServedModels

_LIGHT_BYTES = 2048  # of a body; up to here, working on the event loop is quicker than handing over to a thread
_LIGHT_SENTENCES = 64  # likewise, of a result

T = TypeVar("T")
Parse = Callable[[dict[str, Any], ServedModel], ApiCall]


class Answerer:
    def __init__(self, models: ServedModels, metrics: Metrics, drain: Drain, max_body_bytes: int) -> None:
        self._models = models
        self._metrics = metrics
        self._drain = drain
        self._max_body_bytes = max_body_bytes

    async def answer(self, request: Request, parse: Parse) -> Response:
        exchange = exchange_of(request.scope)
        if self._models.sole is not None:
            exchange.model = self._models.sole.name
        with self._metrics.counting_failures(exchange):
            self._drain.require_open()
        body = await transport.read_body(request, self._max_body_bytes)
        with self._metrics.counting_failures(exchange):
            self._models.require_room()
            call, pieces = await _run(partial(self._start, body, parse, exchange), heavy=len(body) > _LIGHT_BYTES)
        if pieces is not None:
            return transport.event_stream(self._events(call, pieces, exchange), release=pieces.aclose)
        results = await transport.while_connected(request.receive, self._decode(call, exchange))
        self._metrics.count(exchange, results)
        return await _run(lambda: transport.json_response(call.whole(results)), heavy=_is_heavy(results))

    def _start(
        self, body: bytearray, parse: Parse, exchange: Exchange
    ) -> tuple[ApiCall, AsyncStream[Result, str] | None]:
        """The parsed call, and if it streams, its stream."""
        fields = transport.parse_json(body)
        model = self._models.find(fields.get("model"))
        exchange.model = model.name
        call = parse(fields, model)
        check_client_beams(call.options.get("num_beams"), model.decoder.max_batch_size)
        return call, model.decoder.astream(call.sources[0], **call.options) if call.streams else None

    async def _decode(self, call: ApiCall, exchange: Exchange) -> list[Result]:
        decoder = call.model.decoder
        with self._metrics.counting_failures(exchange):
            if len(call.sources) == 1:
                return [await decoder.agenerate(call.sources[0], **call.options)]
            results: list[Result] = await decoder.agenerate_batch(call.sources, **call.options)
            return results

    async def _events(
        self, call: ApiCall, pieces: AsyncStream[Result, str], exchange: Exchange
    ) -> AsyncGenerator[Any, None]:
        try:
            with self._metrics.counting_failures(exchange):
                async with pieces:
                    for event in call.opening():
                        yield event
                    async for piece in pieces:
                        exchange.first_piece = exchange.first_piece or perf_counter()
                        yield call.piece(piece)
        except SpecDecError as error:  # the status has been sent
            yield transport.error_body(error)
            return
        assert pieces.result is not None
        self._metrics.count(exchange, [pieces.result])
        for event in await _run(partial(call.ending, pieces.result), heavy=_is_heavy([pieces.result])):
            yield event


def _is_heavy(results: list[Result]) -> bool:
    """Whether wording them takes a while. With log-probabilities, each token's own text may be worked out."""
    return len(results) > 1 or any(
        result.logprobs is not None or len(result.sentences) > _LIGHT_SENTENCES for result in results
    )


async def _run(work: Callable[[], T], heavy: bool) -> T:
    return await asyncio.to_thread(work) if heavy else work()
