"""The routes, as a FastAPI application over a Decoder that is already warm."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specdec import __version__
from specdec.runtime import Decoder, InputError, Result, SpecDecError
from specdec.runtime.serving import transport
from specdec.runtime.serving.completions import Completion, CompletionRequest, parse_completion
from specdec.runtime.serving.generate import ApiCall, GenerateRequest, parse_generate
from specdec.runtime.serving.metrics import Metrics
from specdec.runtime.serving.openapi import DECODING_RESPONSES, KEY_RESPONSES, request_body
from specdec.runtime.streams import AsyncStream

KEY_VARIABLE = "SPECDEC_API_KEY"
MAX_BODY_BYTES = 1 << 20

_LIGHT_BYTES = 2048  # of a body; up to here, working on the event loop is quicker than handing over to a thread
_LIGHT_SENTENCES = 64  # likewise, of a result
_USUAL_BEAMS = 16  # which one request may have even if they take every slot

T = TypeVar("T")


def create_app(decoder: Decoder, api_key: str | None = None, max_body_bytes: int = MAX_BODY_BYTES) -> FastAPI:
    """The key defaults to $SPECDEC_API_KEY. The caller closes the Decoder."""
    key = api_key or os.environ.get(KEY_VARIABLE)
    metrics = Metrics(decoder)
    answerer = _Answerer(decoder, metrics, max_body_bytes)
    app = FastAPI(title="specdec", version=__version__, redoc_url=None)
    for kind in (SpecDecError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, transport.error_response)
    keyed = APIRouter(dependencies=[Depends(transport.key_check(key))] if key else [], responses=KEY_RESPONSES)

    @keyed.post(
        "/generate",
        response_model=Result,
        responses=DECODING_RESPONSES,
        openapi_extra=request_body(GenerateRequest, {"text": "Good morning."}),
    )
    async def generate(request: Request) -> Response:
        """Decode one source. A stream's events each hold a piece of `text`, and the last the whole `result`."""
        return await answerer.answer(request, parse_generate)

    @keyed.post(
        "/v1/completions",
        response_model=Completion,
        responses=DECODING_RESPONSES,
        openapi_extra=request_body(CompletionRequest, {"prompt": "Good morning."}),
    )
    async def completions(request: Request) -> Response:
        """OpenAI's completions, with the prompt as the source."""
        return await answerer.answer(request, lambda body: parse_completion(body, decoder))

    @keyed.get("/v1/models")
    async def models() -> Response:
        model = {"id": decoder.manifest.model.name, "object": "model", "created": 0, "owned_by": "specdec"}
        return transport.json_response({"object": "list", "data": [model]})

    @keyed.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        """For Prometheus."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health", responses={503: {"description": "The back end keeps failing"}})
    async def health() -> Response:
        """Needs no key."""
        status = decoder.status
        content = {**status._asdict(), "device": decoder.device, "backend": decoder.backend}
        return transport.json_response(content, 200 if status.healthy else 503)

    app.include_router(keyed)
    return app


class _Answerer:
    """What the routes that decode have in common: read the body, decode, count, and answer whole or in events."""

    def __init__(self, decoder: Decoder, metrics: Metrics, max_body_bytes: int) -> None:
        self._decoder = decoder
        self._metrics = metrics
        self._max_body_bytes = max_body_bytes

    async def answer(self, request: Request, parse: Callable[[dict[str, Any]], ApiCall]) -> Response:
        arrived = perf_counter()
        body = await transport.read_body(request, self._max_body_bytes)
        with self._metrics.counting_failures():
            self._decoder.require_room()
            call, pieces = await _run(partial(self._start, body, parse), heavy=len(body) > _LIGHT_BYTES)
        if pieces is not None:
            return transport.event_stream(self._events(call, pieces, arrived), release=pieces.aclose)
        results = await transport.while_connected(request.receive, self._decode(call))
        for result in results:
            self._metrics.count(result, arrived)
        return await _run(lambda: transport.json_response(call.whole(results)), heavy=_is_heavy(results))

    def _start(self, body: bytearray, parse: Callable[[dict[str, Any]], ApiCall]) -> tuple[ApiCall, AsyncStream | None]:
        """The parsed call, and if it streams, its stream."""
        call = parse(transport.parse_json(body))
        slots = self._decoder.max_batch_size
        beams = call.options.get("num_beams")
        if slots > _USUAL_BEAMS and isinstance(beams, int) and beams >= slots:
            raise InputError(f"num_beams={beams} would leave no slot for other clients. The limit is {slots - 1}.")
        return call, self._decoder.astream(call.sources[0], **call.options) if call.streams else None

    async def _decode(self, call: ApiCall) -> list[Result]:
        with self._metrics.counting_failures():
            if len(call.sources) == 1:
                return [await self._decoder.agenerate(call.sources[0], **call.options)]
            results: list[Result] = await self._decoder.agenerate_batch(call.sources, **call.options)
            return results

    async def _events(self, call: ApiCall, pieces: AsyncStream, arrived: float) -> AsyncGenerator[Any, None]:
        try:
            with self._metrics.counting_failures():
                async with pieces:
                    async for piece in pieces:
                        yield call.piece(piece)
        except SpecDecError as error:  # the status has been sent
            yield transport.error_body(error)
            return
        assert pieces.result is not None
        self._metrics.count(pieces.result, arrived)
        for event in await _run(partial(call.ending, pieces.result), heavy=_is_heavy([pieces.result])):
            yield event


def _is_heavy(results: list[Result]) -> bool:
    """Whether wording them takes a while. With log-probabilities, each token's own text may be worked out."""
    return len(results) > 1 or results[0].logprobs is not None or len(results[0].sentences) > _LIGHT_SENTENCES


async def _run(work: Callable[[], T], heavy: bool) -> T:
    return await asyncio.to_thread(work) if heavy else work()
