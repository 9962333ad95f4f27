"""What the server reports about its requests: a log line for each, and Prometheus metrics. See docs/serving.md."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specdec.runtime import InputError, OverloadedError, RequestTimeoutError, Result, Transcript
from specdec.runtime.serving.models import ServedModel, ServedModels
from specdec.runtime.serving.problems import Problem

log = logging.getLogger("specdec.requests")

_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKENS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
# An error's `finish_reason`. The first class that matches counts.
_FAILURES: dict[type[BaseException], str] = {
    InputError: "invalid",
    HTTPException: "invalid",  # the body is too large
    OverloadedError: "overloaded",
    RequestTimeoutError: "timeout",
    ClientDisconnect: "cancelled",
    Exception: "error",
    BaseException: "cancelled",
}


@dataclass
class RequestRecord:
    """What is known about one request. It is filled in as the request is handled."""

    id: str
    method: str | None = None
    route: str | None = None
    arrived: float = field(default_factory=perf_counter)
    status: int | None = None  # the HTTP status
    model: str | None = None
    results: list[Result] = field(default_factory=list)
    audio_seconds: float | None = None  # the length of a recording that was transcribed
    failure: str | None = None  # the `finish_reason` of a request that has no results
    problem: Problem | None = None  # why it was refused, or failed
    first_piece: float | None = None  # when a stream sent its first text


def log_request(record: RequestRecord) -> None:
    """Log nothing that could quote the client, except the id: no error message, and no unknown name or path."""
    if not log.isEnabledFor(logging.INFO):
        return
    fields: dict[str, Any] = {
        "id": record.id,
        "method": record.method if record.method in _METHODS else None,
        "route": record.route,
        "status": record.status,
        "model": record.model,
        "finish_reason": record.failure,
    }
    if problem := record.problem:
        fields |= {"error": problem.code, "param": None if problem.code == "unknown_parameter" else problem.param}
    if results := record.results:
        fields |= {
            "finish_reason": ",".join(sorted({result.finish_reason for result in results})),
            "texts": len(results),
            "truncated": sum(result.truncated for result in results),
            "source_tokens": sum(result.stats.source_tokens for result in results),
            "unknown_tokens": sum(result.unknown_tokens for result in results),
            "unknown_output_tokens": sum(map(_unknown_output_tokens, results)),
            "output_tokens": sum(map(_output_tokens, results)),
            "queue_ms": _milliseconds(min(result.stats.queue_seconds for result in results)),
        }
    if record.audio_seconds is not None:
        fields["audio_seconds"] = round(record.audio_seconds, 3)
    if record.first_piece is not None:
        fields["first_piece_ms"] = _milliseconds(record.first_piece - record.arrived)
    fields["total_ms"] = _milliseconds(perf_counter() - record.arrived)
    log.info("request", extra={"fields": {name: value for name, value in fields.items() if value is not None}})


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 1)


def _output_tokens(result: Result) -> int:
    return len(result.token_ids) + sum(len(each.token_ids) for each in result.alternatives)


def _unknown_output_tokens(result: Result) -> int:
    return result.unknown_output_tokens + sum(each.unknown_output_tokens for each in result.alternatives)


class Metrics:
    """The Prometheus metrics. Each has the label `model`."""

    def __init__(self, models: ServedModels) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def add(kind: Any, name: str, text: str, *labels: str, **settings: Any) -> Any:
            return kind(f"specdec_{name}", text, ["model", *labels], registry=self.registry, **settings)

        self._latency = add(Histogram, "request_seconds", "Latency from arrival to the whole result", buckets=_SECONDS)
        self._queue = add(Histogram, "queue_seconds", "Time spent waiting for a slot in the batch", buckets=_SECONDS)
        self._first_piece = add(Histogram, "first_piece_seconds", "A stream's time to its first text", buckets=_SECONDS)
        self._tokens_per_step = add(Histogram, "tokens_per_step", "A request's mean tokens per step", buckets=_TOKENS)
        self._batch_size = add(Histogram, "batch_size", "Slots in each step", buckets=(1, 2, 4, 8, 16, 32, 64, 128))
        self._source_tokens = add(Counter, "source_tokens", "Positions that the encoder read for results")
        self._tokens = add(Counter, "output_tokens", "Tokens in results")
        self._drafted = add(Counter, "drafted_tokens", "Tokens that were drafted and verified")
        self._accepted = add(Counter, "accepted_tokens", "Drafted tokens that were accepted")
        self._truncated = add(Counter, "truncated", "Sources that were cut to the length limit")
        self._unknown = add(Counter, "unknown_tokens", "Parts of sources that the model could not read")
        self._unknown_output = add(Counter, "unknown_output_tokens", "Unknown tokens that the model wrote")
        self._audio = add(Counter, "audio_seconds", "Seconds of audio that were transcribed")
        self._requests = add(Counter, "requests", "Requests by how they ended", "finish_reason")
        self._active = add(Gauge, "active", "Slots in use")
        self._queued = add(Gauge, "queued", "Requests in the queue")
        for model in models:
            self._add_model(model)

    def _add_model(self, model: ServedModel) -> None:
        """Start every series at 0, because Prometheus's rate() would otherwise miss the first event."""
        for metric in (self._latency, self._queue, self._tokens_per_step, self._tokens, self._drafted, self._accepted):
            metric.labels(model.name)
        for metric in (self._first_piece, self._source_tokens, self._truncated, self._unknown, self._unknown_output):
            metric.labels(model.name)
        if model.decoder.manifest.speech is not None:
            self._audio.labels(model.name)
        for reason in ("eos", "length", "stop", *_FAILURES.values()):
            self._requests.labels(model.name, reason)
        model.decoder.watch_steps(self._batch_size.labels(model.name).observe)
        self._active.labels(model.name).set_function(lambda: model.decoder.status.active)
        self._queued.labels(model.name).set_function(lambda: model.decoder.status.queued)

    @contextmanager
    def count_failure(self, record: RequestRecord) -> Iterator[None]:
        """Count an error that the block raises. The `model` label is empty if the model is not known yet."""
        try:
            yield
        except BaseException as error:
            record.failure = next(reason for kind, reason in _FAILURES.items() if isinstance(error, kind))
            self._requests.labels(record.model or "", record.failure).inc()
            raise

    def count_first_piece(self, record: RequestRecord) -> None:
        record.first_piece = perf_counter()
        self._first_piece.labels(record.model).observe(record.first_piece - record.arrived)

    def count_results(self, record: RequestRecord, results: Sequence[Result | Transcript]) -> None:
        """Count the results, and keep them in the record for the log."""
        record.results = [each.as_result() if isinstance(each, Transcript) else each for each in results]
        model = record.model
        if durations := [each.duration for each in results if isinstance(each, Transcript)]:
            record.audio_seconds = sum(durations)
            self._audio.labels(model).inc(record.audio_seconds)
        for result in record.results:
            self._requests.labels(model, result.finish_reason).inc()
            self._latency.labels(model).observe(perf_counter() - record.arrived)
            self._queue.labels(model).observe(result.stats.queue_seconds)
            self._tokens_per_step.labels(model).observe(result.stats.tokens_per_step)
            self._source_tokens.labels(model).inc(result.stats.source_tokens)
            self._tokens.labels(model).inc(_output_tokens(result))
            self._drafted.labels(model).inc(result.stats.drafted)
            self._accepted.labels(model).inc(result.stats.accepted)
            self._truncated.labels(model).inc(result.truncated)
            self._unknown.labels(model).inc(result.unknown_tokens)
            self._unknown_output.labels(model).inc(_unknown_output_tokens(result))
