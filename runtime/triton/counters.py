"""Our own counters in Triton's /metrics."""

import os
from contextlib import suppress
from typing import Any

import triton_python_backend_utils as triton


class Counters:
    """A model's counters of one name. They do nothing if Triton's metrics are switched off.

    During a reload the old and the new model both exist. If their counters had the same labels, the old model would
    delete the new one's, and the next request would crash the server. So the process is a label too.
    """

    def __init__(self, name: str, description: str, args: dict[str, str]) -> None:
        self._labels = {"model": args["model_name"], "version": args["model_version"], "process": str(os.getpid())}
        self._counters: dict[tuple[str, ...], Any] = {}
        self._family = None
        with suppress(triton.TritonModelException):
            self._family = triton.MetricFamily(name=name, description=description, kind=triton.MetricFamily.COUNTER)

    def add(self, amount: float, **labels: str) -> None:
        if self._family is None:
            return
        key = tuple(labels.values())
        if key not in self._counters:
            self._counters[key] = self._family.Metric(labels=self._labels | labels)
        self._counters[key].increment(amount)

    def close(self) -> None:
        """Triton's process for the model crashes if a counter is left until it exits."""
        self._counters.clear()
        self._family = None
