"""The server's routes on Ray Serve, with a replica for each GPU or share of the CPUs."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI

from specdec.engines.bundle.manifest import Positive
from specdec.engines.bundle.names import NamedBundle, named_bundles
from specdec.engines.errors import MissingExtraError
from specdec.runtime import Decoder, DeviceError, InputError, Result, Transcript
from specdec.runtime.options import check_options
from specdec.runtime.options.parsing import parse_options, parse_server_arguments
from specdec.runtime.options.schema import SPEECH_ONLY, Count
from specdec.runtime.serving.app import MAX_AUDIO_BYTES, MAX_BODY_BYTES, create_app
from specdec.runtime.serving.handler import RequestHandler
from specdec.runtime.serving.logs import LogFormat, logging_to_stderr
from specdec.runtime.serving.models import open_bundles
from specdec.runtime.serving.transport import GRACE_SECONDS
from specdec.runtime.speech.audio import Audio
from specdec.runtime.text.sources import TextOrIds

try:
    from ray import serve
except ModuleNotFoundError as error:
    raise MissingExtraError("Serving on Ray", "ray") from error


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    bundle: str | None = None  # [NAME=]BUNDLE, at this path on every node
    bundles: str | list[str] | None = None  # several, as a list or separated by commas
    num_cpus: Annotated[float, msgspec.Meta(gt=0)] = 1  # for each replica
    num_gpus: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0
    min_replicas: Count = 1
    max_replicas: Positive = 8
    target_requests: Positive = 16  # per replica; above this, Ray adds a replica
    backend: str = "auto"
    max_batch_size: Positive | None = None
    max_queue: Count = 256
    max_body_bytes: Positive = MAX_BODY_BYTES
    max_audio_bytes: Positive = MAX_AUDIO_BYTES
    log_format: LogFormat = "text"


class Replica:
    """Serves the routes. Python code can also call `generate` and `transcribe` through a deployment handle."""

    def __init__(self, settings: Settings, bundles: list[NamedBundle], defaults: dict[str, Any]) -> None:
        def open_one(bundle: str, own_defaults: dict[str, Any]) -> Decoder:
            return Decoder(
                bundle,
                "cuda" if settings.num_gpus else "cpu",
                max(int(settings.num_cpus), 1),
                backend=settings.backend,
                max_batch_size=settings.max_batch_size,
                max_queue=settings.max_queue,
                warm_up=True,
                defaults=own_defaults,
            )

        self._opened = ExitStack()
        logging.getLogger("specdec").setLevel(logging.INFO)
        logging.getLogger("ray.serve").addFilter(_is_free_of_user_text)
        self._opened.enter_context(logging_to_stderr(settings.log_format))
        self._app = create_app(
            open_bundles(bundles, defaults, open_one, self._opened),
            max_body_bytes=settings.max_body_bytes,
            max_audio_bytes=settings.max_audio_bytes,
            echo_request_id=False,  # Ray's proxy creates X-Request-ID if needed, and adds it to the response
        )
        self._handler: RequestHandler = self._app.state.handler

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def generate(self, source: TextOrIds, model: str | None = None, **options: Any) -> Result:
        """Decode one source, as `Decoder.generate` does. `model` is optional if there is only one."""
        return await self._handler.handle_call(
            "generate", model, options, lambda decoder: decoder.agenerate(source, **options)
        )

    async def transcribe(self, audio: Audio, model: str | None = None, **options: Any) -> Transcript:
        """Transcribe a file's bytes, or float samples at 16 kHz. `model` is optional if there is only one."""

        async def decode(decoder: Decoder) -> Transcript:
            if isinstance(audio, str | os.PathLike):  # a caller may be passing on what its own client sent
                raise InputError("A replica opens no paths. Pass the file's bytes, or float samples at 16 kHz.")
            return await decoder.atranscribe(audio, **options)

        return await self._handler.handle_call("transcribe", model, options, decode)

    def check_health(self) -> None:
        if not self._handler.models.healthy:
            raise DeviceError("The back end keeps failing, so Ray should replace this replica.")

    def __del__(self) -> None:
        """Ray calls this once the replica has drained."""
        self._opened.close()


def _is_free_of_user_text(record: logging.LogRecord) -> bool:
    """Ray logs the error of a call through a handle, and an InputError may quote the caller's text."""
    return not (record.exc_info and isinstance(record.exc_info[1], InputError))


def _bundles(settings: Settings) -> list[NamedBundle]:
    several = settings.bundles.split(",") if isinstance(settings.bundles, str) else settings.bundles or []
    given = several if settings.bundle is None else [settings.bundle, *several]
    if not given:
        raise InputError("There is no bundle to serve. Pass bundle=PATH, or bundles=NAME=PATH,NAME=PATH.")
    return [(name, str(Path(path).expanduser().absolute())) for name, path in named_bundles(given)]


def app(arguments: Mapping[str, Any]) -> Any:
    """Build the Ray Serve application from `name=value` arguments.

        serve run specdec.runtime.serving.ray_serve:app bundle=/models/t5 num_cpus=4 max_replicas=8

    Args:
        arguments: `bundle` is one [NAME=]BUNDLE, and `bundles` is several. `num_cpus` and `num_gpus` are each
            replica's resources. `min_replicas`, `max_replicas` and `target_requests` control autoscaling. `backend`,
            `max_batch_size`, `max_queue`, `max_body_bytes`, `max_audio_bytes` and `log_format` are as for
            `specdec serve`. Any option for text or speech sets a default for every request.
    """
    settings, defaults = parse_server_arguments(arguments, Settings)
    # Fail before any replica starts. Only a replica can check the options of speech, since that needs the bundle.
    for_text = {name: value for name, value in defaults.items() if name not in SPEECH_ONLY and name != "temperature"}
    check_options(parse_options(for_text))
    bundles = _bundles(settings)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="specdec",
        ray_actor_options={"num_cpus": settings.num_cpus, "num_gpus": settings.num_gpus},
        autoscaling_config={
            "min_replicas": settings.min_replicas,
            "max_replicas": max(settings.max_replicas, settings.min_replicas),
            "target_ongoing_requests": settings.target_requests,
        },
        # Ray's default of 5 would starve the batch. This is above the Decoders' own limit, so clients get our 503.
        max_ongoing_requests=len(bundles) * (settings.max_queue + (settings.max_batch_size or 64)) + 64,
        max_queued_requests=max(settings.max_queue, 1),
        graceful_shutdown_timeout_s=GRACE_SECONDS,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(settings, bundles, defaults)
