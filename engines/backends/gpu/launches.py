"""How each shape of each graph is launched, and when it gets a CUDA graph of its own."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from specdec.engines.backends.gpu.device import BoundGraph, Device, Enqueue, Runner
from specdec.engines.cuda import Cuda
from specdec.engines.errors import DeviceError

log = logging.getLogger("specdec")

# A shape's CUDA graph and context take GPU memory that no library reports.
# Past either of these limits, new shapes run without a CUDA graph.
MEMORY_TO_SPARE = 256 << 20
_MAX_CUDA_GRAPHS = 2048

_MAX_CAPTURE_ATTEMPTS = 3


@dataclass(slots=True)
class Launch:
    """One graph at one shape."""

    graph: BoundGraph
    wants_capture: bool = True  # False once it has its CUDA graph, or is never to have one
    enqueue: Enqueue | None = None  # made at its first run


class Launcher:
    """Gives a shape its CUDA graph once it has run as often as the runner asks. The device must be current."""

    def __init__(self, device: Device, runner: Runner) -> None:
        self.runs_before_replay = runner.runs_before_replay
        self._device = device
        self._runner = runner
        self._runs: Counter[object] = Counter()
        self._replayed = 0
        self._has_warned = False

    def enqueue(self, launch: Launch) -> None:
        if launch.wants_capture and self._count_run(launch.graph) > self.runs_before_replay:
            if self._has_room():
                launch.enqueue = self._runner.prepare(launch.graph, replay=True)
                self._replayed += 1
            launch.wants_capture = False
        if launch.enqueue is None:
            launch.enqueue = self._runner.prepare(launch.graph, replay=False)
        launch.enqueue()

    def _count_run(self, graph: BoundGraph) -> int:
        """Count all widths of a shape together. The planner would otherwise compare captured and uncaptured widths."""
        key = graph.name, *sorted((axis, size) for axis, size in graph.axes.items() if axis != "width")
        self._runs[key] += 1
        return self._runs[key]

    def _has_room(self) -> bool:
        if self._replayed >= _MAX_CUDA_GRAPHS:
            reason = f"{_MAX_CUDA_GRAPHS} shapes have one already. Export with fewer --draft-lengths."
        elif self._device.free_memory() <= MEMORY_TO_SPARE:
            reason = f"under {MEMORY_TO_SPARE >> 20} MiB of GPU memory is free. Free some, or lower max_batch_size."
        else:
            return True
        if not self._has_warned:
            self._has_warned = True
            log.warning("New shapes run without a CUDA graph, and so more slowly, because %s", reason)
        return False


def captured(cuda: Cuda, enqueue: Enqueue, scope: Callable[[], AbstractContextManager[None]] = nullcontext) -> Enqueue:
    """Wrap `enqueue`, so that its first call captures a CUDA graph and later calls replay that graph.

    The first call runs `enqueue` once before capturing, since libraries set themselves up at a new shape. Both happen
    inside `scope()`, which a replay does not enter. A capture fails if another thread synchronizes the whole GPU. The
    pass has already been computed by then, so its result is valid, and the next call tries to capture again.
    """
    graph = None
    attempts = 0

    def record() -> None:
        nonlocal graph, attempts
        attempts += 1
        try:
            graph = cuda.capture(enqueue)
        except DeviceError as error:
            cuda.failed_captures += 1
            if cuda.failed_captures == 1:
                log.warning("A shape could not be captured as a CUDA graph, and is slower until it is. %s", error)

    def replay() -> None:
        if graph is not None:
            cuda.launch(graph)
            return
        with scope():
            enqueue()
            if attempts < _MAX_CAPTURE_ATTEMPTS:
                record()

    return replay
