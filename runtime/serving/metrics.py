"""Prometheus metrics for one Decoder. docs/serving.md lists them."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from specdec.runtime import Decoder, InputError, OverloadedError, RequestTimeoutError, Result

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_FAILURES = {InputError: "invalid", OverloadedError: "overloaded", RequestTimeoutError: "timeout"}


class Metrics:
    def __init__(self, decoder: Decoder) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"specdec_{name}", text, buckets=buckets, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"specdec_{name}", text, labels, registry=registry)

        self._latency = histogram("request_seconds", "From a request's arrival to its whole result", _SECONDS)
        self._queue = histogram("queue_seconds", "Waiting for a slot", _SECONDS)
        self._tokens_per_step = histogram(
            "tokens_per_step", "Of each request", (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
        )
        self._tokens = counter("output_tokens", "Tokens in results")
        self._drafted = counter("drafted_tokens", "Tokens that were drafted and verified")
        self._accepted = counter("accepted_tokens", "Drafted tokens that were kept")
        self._requests = counter("requests", "Requests by how they ended", "finish_reason")
        for reason in ("eos", "length", "stop", "cancelled", "error", *_FAILURES.values()):
            self._requests.labels(reason)
        decoder.watch_steps(histogram("batch_size", "Slots in each step", (1, 2, 4, 8, 16, 32, 64, 128)).observe)
        Gauge("specdec_active", "Slots in use", registry=registry).set_function(lambda: decoder.status.active)
        Gauge("specdec_queued", "Requests waiting", registry=registry).set_function(lambda: decoder.status.queued)

    @contextmanager
    def counting_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = next((reason for kind, reason in _FAILURES.items() if isinstance(error, kind)), "error")
            self._requests.labels(reason).inc()
            raise
        except BaseException:
            self._requests.labels("cancelled").inc()
            raise

    def count(self, result: Result, arrived: float) -> None:
        self._requests.labels(result.finish_reason).inc()
        self._latency.observe(perf_counter() - arrived)
        self._queue.observe(result.stats.queue_seconds)
        self._tokens_per_step.observe(result.stats.tokens_per_step)
        self._tokens.inc(len(result.token_ids))
        self._drafted.inc(result.stats.drafted)
        self._accepted.inc(result.stats.accepted)

    def render(self) -> bytes:
        return generate_latest(self._registry)
