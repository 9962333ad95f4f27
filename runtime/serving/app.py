"""The routes, as a FastAPI application over Decoders that are already loaded."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specdec import __version__
from specdec.runtime import Result, SpecDecError
from specdec.runtime.serving import openapi, transport
from specdec.runtime.serving.audio import AudioRequest, TranscribedText, VerboseTranscript, parse_audio
from specdec.runtime.serving.generate import GenerateRequest, Results, parse_generate
from specdec.runtime.serving.handler import Parser, RequestHandler
from specdec.runtime.serving.models import Decoders, ModelDescription, ServedModel, ServedModels
from specdec.runtime.serving.monitoring import Metrics
from specdec.runtime.serving.openai_text import (
    ChatCompletion,
    ChatRequest,
    Completion,
    CompletionRequest,
    parse_chat,
    parse_completion,
)

KEY_VARIABLE = "SPECDEC_API_KEY"
MAX_BODY_BYTES = 1 << 20
MAX_AUDIO_BYTES = 100 << 20

_EXAMPLE = "Good morning."


@dataclass
class ServerInfo:
    version: str
    max_body_bytes: int
    models: list[ModelDescription]
    max_audio_bytes: int


def create_app(
    decoders: Decoders,
    api_key: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    *,
    echo_request_id: bool = True,
    max_audio_bytes: int = MAX_AUDIO_BYTES,
) -> FastAPI:
    """Serve one Decoder, or a mapping of names to Decoders. The caller closes them.

    The key defaults to $SPECDEC_API_KEY. Pass `echo_request_id=False` behind a proxy that adds X-Request-ID itself.
    """
    key = api_key or os.environ.get(KEY_VARIABLE)
    models = ServedModels(decoders)
    app = FastAPIOffline(
        title="specdec",
        version=__version__,
        description=openapi.INTRODUCTION,
        redoc_url=None,
        static_url="/docs-assets",
        swagger_ui_parameters={"validatorUrl": None, "defaultModelsExpandDepth": 0},
    )
    drain = app.state.drain = transport.Drain()
    app.add_middleware(transport.RequestMiddleware, drain=drain, echo_id=echo_request_id)
    for kind in (SpecDecError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, transport.error_response)

    handler = RequestHandler(models, Metrics(models), drain, max_body_bytes, max_audio_bytes)
    app.state.handler = handler
    keyed = APIRouter(dependencies=[Depends(transport.key_check(key))] if key else [], responses=openapi.KEY_RESPONSES)
    _add_decoding_routes(keyed, handler)
    _add_info_routes(keyed, handler)
    app.include_router(keyed)
    _add_probes(app.router, models, drain)
    return app


def _add_decoding_routes(router: APIRouter, handler: RequestHandler) -> None:
    def add(path: str, name: str, handle: Callable[[Request], Awaitable[Response]], **description: Any) -> None:
        @router.post(path, name=name, **description)
        async def route(request: Request) -> Response:
            return await handle(request)

    def add_text(path: str, name: str, parse: Parser, body: Any, response: Any, **example: Any) -> None:
        description = openapi.text_route(body, {"model": next(iter(handler.models)).name, **example})
        add(path, name, partial(handler.handle_text, parse=parse), response_model=response, **description)

    add_text("/generate", "generate", parse_generate, GenerateRequest, Result | Results, text=_EXAMPLE)
    add_text("/v1/completions", "completions", parse_completion, CompletionRequest, Completion, prompt=_EXAMPLE)
    messages = [{"role": "user", "content": _EXAMPLE}]
    add_text("/v1/chat/completions", "chat_completions", parse_chat, ChatRequest, ChatCompletion, messages=messages)
    for name, task in (("transcriptions", "transcribe"), ("translations", "translate")):
        handle = partial(handler.handle_speech, parse=partial(parse_audio, task=task))
        description = openapi.speech_route(AudioRequest)
        add(f"/v1/audio/{name}", name, handle, response_model=TranscribedText | VerboseTranscript, **description)


def _add_info_routes(router: APIRouter, handler: RequestHandler) -> None:
    def in_openai_format(model: ServedModel) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": 0, "owned_by": "specdec"}

    @router.get("/info", response_model=ServerInfo)
    async def info() -> Response:
        """Get each model's limits, precision, back end and defaults."""
        models = [model.describe() for model in handler.models]
        return transport.json_response(ServerInfo(__version__, handler.max_body_bytes, models, handler.max_audio_bytes))

    @router.get("/v1/models")
    async def list_models() -> Response:
        """List the models' names, in OpenAI's format."""
        return transport.json_response({"object": "list", "data": list(map(in_openai_format, handler.models))})

    @router.get("/v1/models/{name:path}", responses=openapi.MODEL_RESPONSES)
    async def retrieve_model(name: str) -> Response:
        """Get one model by name."""
        return transport.json_response(in_openai_format(handler.models.find(name)))

    @router.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        """Get the metrics, in Prometheus format."""
        return Response(generate_latest(handler.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_probes(router: APIRouter, models: ServedModels, drain: transport.Drain) -> None:
    decoders = [model.decoder for model in models]

    @router.get("/health", responses={503: {"description": "A model's back end keeps failing"}})
    async def health() -> Response:
        """The liveness probe. It covers all the models, and needs no API key."""
        statuses = [decoder.status for decoder in decoders]
        content = {
            "active": sum(status.active for status in statuses),
            "queued": sum(status.queued for status in statuses),
            "healthy": models.healthy,
            "device": ", ".join(sorted({decoder.device for decoder in decoders})),
            "backend": ", ".join(sorted({decoder.backend for decoder in decoders})),
        }
        return transport.json_response(content, 200 if content["healthy"] else 503)

    @router.get("/ready", responses={503: {"description": "The server is stopping, or is not healthy"}})
    async def ready() -> Response:
        """The readiness probe. It needs no API key."""
        is_ready = not drain.has_begun and models.healthy
        return transport.json_response({"ready": is_ready, "draining": drain.has_begun}, 200 if is_ready else 503)
