"""The interfaces of a device and of a runner, and a device in host memory, on which the back end runs with no GPU."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from specdec.engines.backends.buffers import Binding, host_zeros
from specdec.engines.backends.contract import Array
from specdec.engines.cuda import Grid

ALIGNMENT = 256  # bytes; TensorRT requires this of every tensor's address

Enqueue = Callable[[], None]


class Device(Protocol):
    """Memory and a stream. `Cuda` is the real device, and documents the methods."""

    name: str  # such as cuda:0
    failed_captures: int

    def current(self) -> AbstractContextManager[None]: ...
    def free_memory(self) -> int: ...
    def allocate(self, nbytes: int) -> int: ...
    def allocate_pinned(self, nbytes: int) -> Array: ...
    def upload(self, device: int, host: int, nbytes: int) -> None: ...
    def download(self, host: int, device: int, nbytes: int) -> None: ...
    def copy(self, target: int, source: int, nbytes: int) -> None: ...
    def copy_grid(self, target: Grid, source: Grid, nbytes: int, rows: int, planes: int) -> None: ...
    def zero(self, device: int, nbytes: int) -> None: ...
    def zero_rows(self, device: int, pitch: int, nbytes: int, rows: int) -> None: ...
    def new_event(self) -> Any: ...
    def record(self, event: Any) -> None: ...
    def seconds_between(self, first: Any, second: Any) -> float: ...
    def synchronize(self) -> None: ...
    def discard_graphs(self) -> None: ...
    def close(self) -> None: ...


class BoundGraph(NamedTuple):
    """A graph with a fixed shape and address for each tensor."""

    name: str
    axes: Mapping[str, int]
    tensors: Mapping[str, Binding]


class Runner(Protocol):
    """Launches graphs with one library: TensorRT, ONNX Runtime or PyTorch."""

    name: str
    runs_before_replay: int  # how many times a shape runs in requests before it gets a CUDA graph

    def reserve(self, largest: Sequence[BoundGraph]) -> None:
        """Allocate the scratch memory that these shapes need, unless running them allocates it anyway."""

    def prepare(self, graph: BoundGraph, replay: bool) -> Enqueue:
        """Return a function that enqueues the graph. With `replay`, it captures a CUDA graph and then launches that."""

    def close(self) -> None: ...


def host_bytes(address: int, nbytes: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


def _cells(grid: Grid, nbytes: int, rows: int, planes: int) -> Array:
    plane = grid.height * grid.pitch
    extent = (planes - 1) * plane + (rows - 1) * grid.pitch + nbytes
    return np.ndarray((planes, rows, nbytes), np.uint8, host_bytes(grid.address, extent), 0, (plane, grid.pitch, 1))


class HostDevice:
    """A device in host memory. Every operation is synchronous, so there is nothing to wait for."""

    name = "cpu"
    failed_captures = 0

    def __init__(self) -> None:
        self._blocks: list[Array] = []

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def free_memory(self) -> int:
        return sys.maxsize

    def allocate(self, nbytes: int) -> int:
        return int(self.allocate_pinned(nbytes).ctypes.data)

    def allocate_pinned(self, nbytes: int) -> Array:
        self._blocks.append(host_zeros(max(nbytes, 1)))
        return self._blocks[-1]

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def upload(self, device: int, host: int, nbytes: int) -> None:
        self.copy(device, host, nbytes)

    def download(self, host: int, device: int, nbytes: int) -> None:
        self.copy(host, device, nbytes)

    def copy_grid(self, target: Grid, source: Grid, nbytes: int, rows: int, planes: int) -> None:
        _cells(target, nbytes, rows, planes)[:] = _cells(source, nbytes, rows, planes)

    def zero(self, device: int, nbytes: int) -> None:
        ctypes.memset(device, 0, nbytes)

    def zero_rows(self, device: int, pitch: int, nbytes: int, rows: int) -> None:
        _cells(Grid(device, pitch, rows), nbytes, rows, 1).fill(0)

    def new_event(self) -> list[float]:
        return [0.0]

    def record(self, event: list[float]) -> None:
        event[0] = perf_counter()

    def seconds_between(self, first: list[float], second: list[float]) -> float:
        return second[0] - first[0]

    def synchronize(self) -> None:
        pass

    def discard_graphs(self) -> None:
        pass

    def close(self) -> None:
        self._blocks.clear()
