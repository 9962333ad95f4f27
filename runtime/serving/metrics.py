"""Prometheus metrics, each labelled with its model. docs/serving.md lists them."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from specdec.runtime import InputError, OverloadedError, RequestTimeoutError, Result
from specdec.runtime.serving.exchange import Exchange, output_tokens
from specdec.runtime.serving.models import ServedModel, ServedModels

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_FAILURES = {InputError: "invalid", OverloadedError: "overloaded", RequestTimeoutError: "timeout"}


class Metrics:
    def __init__(self, models: ServedModels) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"specdec_{name}", text, ["model"], buckets=buckets, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"specdec_{name}", text, ["model", *labels], registry=registry)

        self._latency = histogram("request_seconds", "From a request's arrival to its whole result", _SECONDS)
        self._queue = histogram("queue_seconds", "Waiting for a slot", _SECONDS)
        self._tokens_per_step = histogram(
            "tokens_per_step", "Of each request", (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
        )
        self._batch_size = histogram("batch_size", "Slots in each step", (1, 2, 4, 8, 16, 32, 64, 128))
        self._tokens = counter("output_tokens", "Tokens in results")
        self._drafted = counter("drafted_tokens", "Tokens that were drafted and verified")
        self._accepted = counter("accepted_tokens", "Drafted tokens that were kept")
        self._requests = counter("requests", "Requests by how they ended", "finish_reason")
        self._active = Gauge("specdec_active", "Slots in use", ["model"], registry=registry)
        self._queued = Gauge("specdec_queued", "Requests waiting", ["model"], registry=registry)
        for model in models:
            self._add(model)

    def _add(self, model: ServedModel) -> None:
        """Every series starts at 0, or a rate would miss its first event."""
        for metric in (self._latency, self._queue, self._tokens_per_step, self._tokens, self._drafted, self._accepted):
            metric.labels(model.name)
        for reason in ("eos", "length", "stop", "cancelled", "error", *_FAILURES.values()):
            self._requests.labels(model.name, reason)
        model.decoder.watch_steps(self._batch_size.labels(model.name).observe)
        self._active.labels(model.name).set_function(lambda: model.decoder.status.active)
        self._queued.labels(model.name).set_function(lambda: model.decoder.status.queued)

    @contextmanager
    def counting_failures(self, exchange: Exchange) -> Iterator[None]:
        """One that fails before its model is known is counted under none."""
        try:
            yield
        except BaseException as error:
            otherwise = "error" if isinstance(error, Exception) else "cancelled"
            exchange.failure = next((why for kind, why in _FAILURES.items() if isinstance(error, kind)), otherwise)
            self._requests.labels(exchange.model or "", exchange.failure).inc()
            raise

    def count(self, exchange: Exchange, results: list[Result]) -> None:
        exchange.results = results
        model = exchange.model
        for result in results:
            self._requests.labels(model, result.finish_reason).inc()
            self._latency.labels(model).observe(perf_counter() - exchange.arrived)
            self._queue.labels(model).observe(result.stats.queue_seconds)
            self._tokens_per_step.labels(model).observe(result.stats.tokens_per_step)
            self._tokens.labels(model).inc(output_tokens(result))
            self._drafted.labels(model).inc(result.stats.drafted)
            self._accepted.labels(model).inc(result.stats.accepted)

    def render(self) -> bytes:
        return generate_latest(self._registry)
