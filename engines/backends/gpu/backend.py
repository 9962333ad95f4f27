"""The GPU back ends' common part: device buffers, pinned staging, and shapes in buckets.

A run is one upload, one launch, one download and one synchronization. What launches is a `Runner`.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol

import numpy as np

from specdec.engines.backends import buffers
from specdec.engines.backends.buffers import Binding
from specdec.engines.backends.contract import Array, Call
from specdec.engines.building.profiles import FEW_EDITS, step_widths
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import PORTABLE_TARGET, GraphSpec, TensorSpec
from specdec.engines.bundle.signatures import PADDED, cache_kind
from specdec.engines.cuda import Cuda, Gpu
from specdec.engines.errors import DeviceError

_ALIGNMENT = 256  # TensorRT's, for every tensor's address
_KEPT_CALLS = 128  # each may hold a CUDA graph and a context


class Launch(NamedTuple):
    enqueue: Callable[[], None]
    release: Callable[[], None] = lambda: None


class Runner(Protocol):
    name: str

    def prepare(self, graph: str, axes: Mapping[str, int], bound: Mapping[str, Binding], replay: bool) -> Launch:
        """`replay` says that these shapes and addresses will come again, and so are worth a CUDA graph."""

    def close(self) -> None: ...


def _buckets(first: int, factors: Iterable[float], last: int) -> list[int]:
    return sorted({min(int(first * factor), last) for factor in factors} | {last})


def _pack(specs: Iterable[TensorSpec], axes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """Offsets for the tensors that the host handles, side by side so that one copy moves them all; and their end."""
    offsets = {}
    end = 0
    for spec in specs:
        if spec.role == "host":
            offsets[spec.name] = end
            end += _ALIGNMENT * math.ceil(spec.nbytes(axes) / _ALIGNMENT)
    return offsets, end


class GpuBackend:
    layout = PADDED

    def __init__(self, bundle: Bundle, gpu: Gpu, open_runner: Callable[[Bundle, Cuda], Runner], slots: int | None):
        limits = bundle.manifest.limits
        self.device = f"cuda:{gpu.index}"
        self.graphs: Mapping[str, GraphSpec] = bundle.checked_graphs(PORTABLE_TARGET, PADDED)
        self.slots = slots or limits.batch_size
        self._buckets = {
            "batch": _buckets(1, (2**n for n in range(16)), self.slots),
            "width": step_widths(limits),
            "source": _buckets(64, (step * 2**n for n in range(12) for step in (1, 1.5)), limits.source_length),
            "span": _buckets(32, (2**n for n in range(12)), limits.target_length + limits.draft_length + 1),
            "edits": _buckets(FEW_EDITS, (8**n for n in range(5)), limits.edits),
        }
        self._calls: OrderedDict[object, tuple[Call, Launch]] = OrderedDict()
        largest = buffers.largest_axes(limits, self.slots)
        specs = buffers.distinct_buffers(self.graphs.values(), largest)
        self._caches = {name: buffers.slot_bytes(spec) for name, spec in specs.items() if spec.role == "cache"}
        staged = max(_pack(graph.tensors, largest)[1] for graph in self.graphs.values())

        with ExitStack() as undo:
            cuda = self._cuda = Cuda(gpu)
            undo.callback(cuda.close)
            with cuda.current():
                resident = {name: spec for name, spec in specs.items() if spec.role != "host"}
                self._addresses = {name: cuda.allocate(spec.nbytes(largest)) for name, spec in resident.items()}
                self._pinned, self._staging = cuda.allocate_pinned(staged), cuda.allocate(staged)
                self._fetched = cuda.allocate_pinned(specs["logits"].nbytes(largest | {"batch": 1}))
                self._runner = open_runner(bundle, cuda)
            undo.pop_all()
        self.name = self._runner.name
        self._open = True

    def round_up(self, axis: str, size: int) -> int:
        sizes = self._buckets[axis]
        return sizes[bisect_left(sizes, size)]

    def bind(self, graph: str, axes: Mapping[str, int], first_slot: int = 0) -> Call:
        key = graph, first_slot, *axes.items()
        if key not in self._calls:
            with self._cuda.current():
                if len(self._calls) == _KEPT_CALLS:
                    _, (_, oldest) = self._calls.popitem(last=False)
                    oldest.release()
                self._calls[key] = self._bind_anew(graph, axes, first_slot)
        self._calls.move_to_end(key)
        return self._calls[key][0]

    def _bind_anew(self, name: str, axes: Mapping[str, int], first_slot: int) -> tuple[Call, Launch]:
        graph = self.graphs[name]
        cuda = self._cuda
        device, pinned = self._staging, self._pinned.ctypes.data  # the two ends of every transfer
        offsets, end = _pack(graph.tensors, axes)
        _, inputs_end = _pack(graph.inputs, axes)  # the outputs follow
        addresses = self._addresses | {tensor: device + offset for tensor, offset in offsets.items()}
        bound = buffers.bindings(graph, addresses, axes, first_slot)
        # An encoder has no width. It runs once for a request, at a slot and a batch size that seldom recur.
        launch = self._runner.prepare(name, axes, bound, replay="width" in axes)

        def run() -> None:
            with cuda.current():
                cuda.upload(device, pinned, inputs_end)
                try:
                    launch.enqueue()
                    if end > inputs_end:
                        cuda.download(pinned + inputs_end, device + inputs_end, end - inputs_end)
                finally:  # even after a failure, the upload must be over before staging is filled again
                    cuda.synchronize()

        def fetch(output: str, row: int) -> Array:
            spec = bound[output].spec
            one_row = {**axes, "batch": 1}
            size = spec.nbytes(one_row)
            with cuda.current():
                cuda.download(self._fetched.ctypes.data, bound[output].address + row * size, size)
                cuda.synchronize()
            return np.array(buffers.view(self._fetched, spec, one_row)[0])

        host = {
            s.name: buffers.view(self._pinned[offsets[s.name] :], s, axes) for s in graph.tensors if s.name in offsets
        }
        return Call(host, run, fetch), launch

    def copy_slot(self, old: int, new: int, filled: Mapping[str, int]) -> None:
        with self._cuda.current():
            for name, size in self._caches.items():
                if filled.get(cache_kind(name)):
                    self._cuda.copy(self._addresses[name] + new * size, self._addresses[name] + old * size, size)

    def clear_slot(self, slot: int) -> None:
        with self._cuda.current():
            for name, size in self._caches.items():
                self._cuda.zero(self._addresses[name] + slot * size, size)

    def close(self) -> None:
        if not self._open:
            return
        self._open = False
        # After a kernel's fault every call fails again. The caller has had that error, and all that can go must go.
        with suppress(DeviceError), ExitStack() as steps:
            steps.callback(self._cuda.close)
            steps.enter_context(self._cuda.current())
            steps.callback(self._runner.close)
            steps.callback(self._calls.clear)
            for release in [launch.release for _, launch in self._calls.values()]:
                steps.callback(release)
            self._cuda.synchronize()
