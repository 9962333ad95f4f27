"""The runner of the back ends `torch` and `emulated`: it executes a bundle's portable graphs node by node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.engines.backends.gpu.device import BoundGraph, Enqueue
from specdec.engines.backends.gpu.launches import captured
from specdec.engines.backends.gpu.pytorch.blocks import in_blocks
from specdec.engines.backends.gpu.pytorch.fusion import fuse
from specdec.engines.backends.gpu.pytorch.operators import Node, linear, matmul, read_graph
from specdec.engines.backends.gpu.pytorch.placement import OnGpu, OnHost, Placement
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import GraphSpec
from specdec.engines.cuda import Cuda
from specdec.engines.errors import DeviceError


class _TorchGraph(NamedTuple):
    constants: dict[str, Any]
    steps: list[tuple[Node, list[str]]]  # each node, with the values that no later node reads
    results: list[str]  # the outputs that must be copied to their buffers: all but the caches


class TorchRunner:
    runs_before_replay = 0  # a capture takes about as long as one run without it

    def __init__(
        self,
        bundle: Bundle,
        cuda: Cuda | None,
        *,
        emulating: bool = False,
        threads: int | None = None,
        save_memory: bool = False,
    ) -> None:
        """Load the graphs. If `cuda` is None, every address is in host memory.

        With `emulating`, nothing is fused, so that every value rounds and overflows where the graph says.
        `save_memory` leaves the weights in their file, converts each at each use, and computes large tensors in blocks.
        """
        self.name = "emulated" if emulating else "torch"
        self._cuda = cuda
        self._fuses = not emulating
        self._save_memory = save_memory
        self._graphs: dict[str, _TorchGraph] = {}
        with _as_device_error():
            self._placement: Placement = OnHost(threads) if cuda is None else OnGpu(cuda)
        try:
            self._load(bundle)
        except BaseException:
            self.close()
            raise

    def _load(self, bundle: Bundle) -> None:
        weights = np.memmap(bundle.checked(bundle.manifest.weights), np.uint8, mode="c")
        on_host = {name: self._read(bundle, graph, weights) for name, graph in bundle.manifest.graphs.items()}
        placed: dict[object, Tensor] = {}  # graphs share weights, and a table may be the head too

        def place(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.ndim == 2 and not value.is_contiguous() and value.T.is_contiguous():
                return place(value.T).T
            key = value.data_ptr(), value.dtype, value.shape
            if key not in placed:
                # Even on a CPU it is a copy, since the file may be written over while it is in use.
                placed[key] = value.to(self._placement.device, copy=not self._save_memory)
            return placed[key]

        with self._scope():
            for name, graph in on_host.items():
                constants = {each: place(value) for each, value in graph.constants.items()}
                self._graphs[name] = graph._replace(constants=constants)
        placed.clear()  # `place` refers to itself, and would hold the weights until the next garbage collection

    def _read(self, bundle: Bundle, graph: GraphSpec, weights: np.ndarray) -> _TorchGraph:
        nodes, constants = read_graph(bundle.checked(graph.file), weights)
        if not self._save_memory:
            nodes = _fold_constants(nodes, constants)
        if self._fuses:
            nodes = fuse(nodes, constants)
        if self._save_memory:
            nodes = in_blocks(nodes, constants)
        elif self._placement.device.type == "cpu":
            _widen_matrices(nodes, constants)
        steps, inputs = _needed_steps(nodes, {spec.name for spec in graph.outputs})
        results = [spec.name for spec in graph.outputs if spec.aliases is None]
        return _TorchGraph({name: constants[name] for name in inputs & constants.keys()}, steps, results)

    def reserve(self, largest: Sequence[BoundGraph]) -> None:
        """Do nothing. The memory pool keeps all memory that a run takes."""

    def prepare(self, graph: BoundGraph, replay: bool) -> Enqueue:
        bound = {}
        with _as_device_error():
            for name, (spec, shape, address) in graph.tensors.items():
                data = self._placement.view(address, spec.nbytes(graph.axes))
                bound[name] = data.view(getattr(torch, spec.dtype)).view(shape)

        compute = partial(self._compute, graph.name, bound)
        if replay and self._cuda:
            return captured(self._cuda, compute, self._scope)

        def enqueue() -> None:
            with self._scope():
                compute()

        return enqueue

    def _compute(self, name: str, bound: dict[str, Tensor]) -> None:
        constants, steps, results = self._graphs[name]
        values = constants | bound
        with _as_device_error():
            for node, spent in steps:
                node.compute(values)
                for each in spent:
                    del values[each]
            for each in results:
                bound[each].copy_(values[each])

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """Set PyTorch up for a pass. A step runs on the application's thread, which may have autocast turned on."""
        no_autocast = torch.autocast(self._placement.device.type, enabled=False)
        with _as_device_error(), torch.no_grad(), no_autocast, self._placement.scope():
            yield

    def close(self) -> None:
        self._graphs.clear()
        self._placement.close()


@contextmanager
def _as_device_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DeviceError("PyTorch ran out of GPU memory. Free some, or lower max_batch_size.") from error
    except (RuntimeError, IndexError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise DeviceError(f"PyTorch {torch.__version__} failed: {reason}. Run: specdec doctor") from error


def _fold_constants(nodes: list[Node], constants: dict[str, Any]) -> list[Node]:
    """Compute the nodes that read only constants, such as dequantized weights. Return the other nodes."""
    others = []
    for node in nodes:
        if all(name in constants for name in node.inputs):
            node.compute(constants)
        else:
            others.append(node)
    return others


def _widen_matrices(nodes: list[Node], constants: dict[str, Any]) -> None:
    """Convert the weight matrices to float32 once, since a CPU multiplies in float32."""
    for node in nodes:
        if node.function in (matmul, linear) and (weight := node.inputs[1]) in constants:
            node.inputs[1] = f"{weight} in float32"
            constants[node.inputs[1]] = constants[weight].float()


def _needed_steps(nodes: list[Node], outputs: set[str]) -> tuple[list[tuple[Node, list[str]]], set[str]]:
    """Return the nodes that the outputs need, each with the values that it is the last to read, and all names read."""
    needed = set(outputs)
    steps = []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            steps.append((node, list(set(node.inputs) - needed)))
            needed.update(node.inputs)
    return steps[::-1], needed
