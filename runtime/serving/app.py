"""The routes, as a FastAPI application over Decoders that are already warm."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specdec import __version__
from specdec.runtime import Result, SpecDecError
from specdec.runtime.serving import openapi, transport
from specdec.runtime.serving.answerer import Answerer
from specdec.runtime.serving.audio import AudioRequest, TranscribedText
from specdec.runtime.serving.audio_answerer import AudioAnswerer
from specdec.runtime.serving.chat import ChatCompletion, ChatRequest, parse_chat
from specdec.runtime.serving.completions import Completion, CompletionRequest, parse_completion
from specdec.runtime.serving.drain import CloseWhileDraining, Drain
from specdec.runtime.serving.exchange import RequestLog
from specdec.runtime.serving.generate import GenerateRequest, Results, parse_generate
from specdec.runtime.serving.metrics import Metrics
from specdec.runtime.serving.models import Decoders, ModelDescription, ServedModel, ServedModels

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
    decoder: Decoders,
    api_key: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    *,
    echo_request_id: bool = True,
    max_audio_bytes: int = MAX_AUDIO_BYTES,
) -> FastAPI:
    """Serve one Decoder, or a mapping of names to Decoders. The caller closes them.

    The key defaults to $SPECDEC_API_KEY. `echo_request_id=False` leaves that header to a proxy which adds its own.
    """
    key = api_key or os.environ.get(KEY_VARIABLE)
    models = ServedModels(decoder)
    metrics = Metrics(models)
    drain = Drain()
    app = FastAPIOffline(
        title="specdec",
        version=__version__,
        description=openapi.INTRODUCTION,
        redoc_url=None,
        static_url="/docs-assets",
        swagger_ui_parameters={"validatorUrl": None, "defaultModelsExpandDepth": 0},
    )
    app.state.drain = drain
    app.add_middleware(CloseWhileDraining, drain=drain)
    app.add_middleware(RequestLog, echo_id=echo_request_id)
    for kind in (SpecDecError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, transport.error_response)

    keyed = APIRouter(dependencies=[Depends(transport.key_check(key))] if key else [], responses=openapi.KEY_RESPONSES)
    _add_decoding(keyed, Answerer(models, metrics, drain, max_body_bytes), models)
    _add_speech(keyed, AudioAnswerer(models, metrics, drain, max_audio_bytes))
    described = partial(ServerInfo, __version__, max_body_bytes, max_audio_bytes=max_audio_bytes)
    _add_descriptions(keyed, models, metrics, described)
    app.include_router(keyed)
    _add_probes(app.router, models, drain)
    return app


def _add_decoding(router: APIRouter, answerer: Answerer, models: ServedModels) -> None:
    def example(**fields: Any) -> dict[str, Any]:
        return {"model": next(iter(models)).name, **fields}

    @router.post(
        "/generate", response_model=Result | Results, **openapi.decoding(GenerateRequest, example(text=_EXAMPLE))
    )
    async def generate(request: Request) -> Response:
        return await answerer.answer(request, parse_generate)

    @router.post(
        "/v1/completions", response_model=Completion, **openapi.decoding(CompletionRequest, example(prompt=_EXAMPLE))
    )
    async def completions(request: Request) -> Response:
        return await answerer.answer(request, parse_completion)

    messages = [{"role": "user", "content": _EXAMPLE}]

    @router.post(
        "/v1/chat/completions",
        response_model=ChatCompletion,
        **openapi.decoding(ChatRequest, example(messages=messages)),
    )
    async def chat_completions(request: Request) -> Response:
        return await answerer.answer(request, parse_chat)


def _add_speech(router: APIRouter, answerer: AudioAnswerer) -> None:
    @router.post("/v1/audio/transcriptions", response_model=TranscribedText, **openapi.transcribing(AudioRequest))
    async def transcriptions(request: Request) -> Response:
        return await answerer.answer(request, "transcribe")

    @router.post("/v1/audio/translations", response_model=TranscribedText, **openapi.transcribing(AudioRequest))
    async def translations(request: Request) -> Response:
        return await answerer.answer(request, "translate")


def _add_descriptions(
    router: APIRouter, models: ServedModels, metrics: Metrics, described: Callable[[list[ModelDescription]], ServerInfo]
) -> None:
    def listed(model: ServedModel) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": 0, "owned_by": "specdec"}

    @router.get("/info", response_model=ServerInfo)
    async def info() -> Response:
        """Each model's limits, precision, back end and defaults."""
        return transport.json_response(described([each.describe() for each in models]))

    @router.get("/v1/models")
    async def list_models() -> Response:
        """Their names, in OpenAI's shape."""
        return transport.json_response({"object": "list", "data": list(map(listed, models))})

    @router.get("/v1/models/{name:path}", responses=openapi.MODEL_RESPONSES)
    async def retrieve_model(name: str) -> Response:
        """One of them."""
        return transport.json_response(listed(models.find(name)))

    @router.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        """For Prometheus."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _add_probes(router: APIRouter, models: ServedModels, drain: Drain) -> None:
    decoders = [model.decoder for model in models]

    @router.get("/health", responses={503: {"description": "A model's back end keeps failing"}})
    async def health() -> Response:
        """The liveness probe, over all the models. It needs no key."""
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
        """The readiness probe. It needs no key."""
        is_ready = not drain.has_begun and models.healthy
        return transport.json_response({"ready": is_ready, "draining": drain.has_begun}, 200 if is_ready else 503)
