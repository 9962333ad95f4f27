"""The routes, as a FastAPI application over a Decoder that is already warm."""

import os
from collections.abc import AsyncGenerator, Callable
from time import perf_counter
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specdec import __version__
from specdec.runtime import Decoder, Result, SpecDecError
from specdec.runtime.serving import transport
from specdec.runtime.serving.completions import Completion, CompletionRequest, parse_completion
from specdec.runtime.serving.generate import GenerateRequest, Job, parse_generate
from specdec.runtime.serving.metrics import Metrics
from specdec.runtime.serving.openapi import add_schemas, described
from specdec.runtime.streams import AsyncStream

KEY_VARIABLE = "SPECDEC_API_KEY"
MAX_BODY_BYTES = 1 << 20


def create_app(decoder: Decoder, api_key: str | None = None, max_body_bytes: int = MAX_BODY_BYTES) -> FastAPI:
    """The key defaults to $SPECDEC_API_KEY. The caller closes the Decoder."""
    key, metrics = api_key or os.environ.get(KEY_VARIABLE), Metrics(decoder)
    app = FastAPI(title="specdec", version=__version__, redoc_url=None)
    for kind in (SpecDecError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, transport.error_response)

    async def answer(request: Request, parse: Callable[[dict[str, Any]], Job]) -> Response:
        arrived = perf_counter()
        transport.check_key(request, key)
        body = await transport.read_json(request, max_body_bytes)
        with metrics.counting_failures():
            job = parse(body)
            if job.streams:
                pieces = decoder.astream(job.sources[0], **job.options)
                return transport.EventStream(events(job, pieces, arrived), pieces.close)
        results = await transport.while_connected(request.receive, decode(job))
        for result in results:
            metrics.count(result, arrived)
        return transport.json_response(job.whole(results))

    async def decode(job: Job) -> list[Result]:
        with metrics.counting_failures():
            if len(job.sources) == 1:
                return [await decoder.agenerate(job.sources[0], **job.options)]
            return await decoder.agenerate_batch(job.sources, **job.options)

    async def events(job: Job, pieces: AsyncStream, arrived: float) -> AsyncGenerator[Any, None]:
        try:
            with metrics.counting_failures():
                async for piece in pieces:
                    yield job.piece(piece)
        except SpecDecError as error:  # the status has been sent
            yield transport.error_body(error)
            return
        assert pieces.result is not None
        metrics.count(pieces.result, arrived)
        for event in job.ending(pieces.result):
            yield event

    @app.post("/generate", openapi_extra=described(GenerateRequest, Result))
    async def generate(request: Request) -> Response:
        """Decode one source. A stream's events each hold a piece of `text`, and the last the whole `result`."""
        return await answer(request, parse_generate)

    @app.post("/v1/completions", openapi_extra=described(CompletionRequest, Completion))
    async def completions(request: Request) -> Response:
        """OpenAI's completions, with the prompt as the source."""
        return await answer(request, lambda body: parse_completion(body, decoder))

    @app.get("/v1/models", openapi_extra=described())
    async def models(request: Request) -> Response:
        transport.check_key(request, key)
        model = {"id": decoder.manifest.model.name, "object": "model", "created": 0, "owned_by": "specdec"}
        return transport.json_response({"object": "list", "data": [model]})

    @app.get("/health", responses={503: {"description": "The back end keeps failing"}})
    async def health() -> Response:
        """Needs no key."""
        status = decoder.status
        content = {**status._asdict(), "device": decoder.device, "backend": decoder.backend}
        return transport.json_response(content, 200 if status.healthy else 503)

    @app.get("/metrics", response_class=Response, openapi_extra=described())
    async def scrape(request: Request) -> Response:
        """For Prometheus."""
        transport.check_key(request, key)
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    add_schemas(app, [GenerateRequest, CompletionRequest, Result, Completion, transport.ErrorBody], bool(key))
    return app
