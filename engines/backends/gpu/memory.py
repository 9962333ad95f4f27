"""The GPU back end's buffers, and how much GPU memory a bundle takes.

All sizes follow from the manifest alone, so the total is known before anything is allocated.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from specdec.engines.backends.buffers import Binding, distinct_buffers
from specdec.engines.backends.contract import Array
from specdec.engines.backends.gpu.caches import PositionMajor, cache_blocks
from specdec.engines.backends.gpu.device import ALIGNMENT, BoundGraph, Device
from specdec.engines.backends.gpu.shapes import Buckets
from specdec.engines.building.profiles import tightest
from specdec.engines.bundle.manifest import ITEM_BYTES, EngineSet, GraphSpec, Limits, Manifest, TensorSpec
from specdec.engines.errors import DeviceError

# The memory pools of ONNX Runtime and PyTorch hold about three times a graph's largest float32 tensor.
_LIVE_TENSORS = 3


class Staging(NamedTuple):
    """A graph's host tensors, side by side and inputs first, so that one upload and one download move them all."""

    pinned: Array
    device: int


def staged_offsets(specs: Iterable[TensorSpec], axes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """Return the offset of each host tensor in a staging buffer, and where the last one ends."""
    offsets = {}
    end = 0
    for spec in specs:
        if spec.role == "host":
            offsets[spec.name] = end
            end += ALIGNMENT * math.ceil(spec.nbytes(axes) / ALIGNMENT)
    return offsets, end


class DeviceBuffers:
    """Sizes every buffer when it is made, and allocates nothing until `allocate` is called."""

    def __init__(self, graphs: Mapping[str, GraphSpec], limits: Limits, buckets: Buckets) -> None:
        self._graphs = graphs
        largest = buckets.largest
        self.caches = cache_blocks(graphs.values(), limits, buckets.sizes["batch"])
        self._cache_of = {name: block for block in self.caches for name in block.names}
        specs = distinct_buffers(graphs.values(), largest)
        self._resident_bytes = {name: spec.nbytes(largest) for name, spec in specs.items() if spec.role == "device"}
        self._staged_bytes = {name: staged_offsets(graph.tensors, largest)[1] for name, graph in graphs.items()}
        # The transit buffer holds an encoder's outputs, or at least one cache tensor while the caches are rearranged.
        self._transit_bytes = max(
            *(self._encoded_offsets(name, axes)[1] for name, axes in buckets.largest_shapes()),
            *(block.tensor_bytes for block in self.caches if isinstance(block, PositionMajor)),
        )

    @property
    def nbytes(self) -> int:
        others = sum(self._resident_bytes.values()) + sum(self._staged_bytes.values()) + self._transit_bytes
        return sum(block.nbytes for block in self.caches) + others

    def allocate(self, device: Device) -> None:
        self._transit = device.allocate(self._transit_bytes)
        for block in self.caches:
            block.allocate(device, self._transit, self._transit_bytes)
        self._resident = {name: device.allocate(nbytes) for name, nbytes in self._resident_bytes.items()}
        self.staging = {
            name: Staging(device.allocate_pinned(nbytes), device.allocate(nbytes))
            for name, nbytes in self._staged_bytes.items()
        }

    def bind(self, name: str, axes: Mapping[str, int], first_slot: int) -> BoundGraph:
        graph = self._graphs[name]
        staged, _ = staged_offsets(graph.tensors, axes)
        encoded, _ = self._encoded_offsets(name, axes)
        tensors = {}
        for spec in graph.tensors:
            match spec.role:
                case "host":
                    address = self.staging[name].device + staged[spec.name]
                case "encoded":
                    address = self._transit + encoded[spec.name]
                case "cache":
                    address = self._cache_of[spec.buffer].address(spec.buffer, axes["batch"], first_slot)
                case _:
                    address = self._resident[spec.name]
            tensors[spec.name] = Binding(spec, spec.resolve(axes), address)
        return BoundGraph(name, axes, tensors)

    def cross_caches(self, specs: Iterable[TensorSpec]) -> list[PositionMajor]:
        """List the blocks of cross-attention caches that any of these tensors belong to."""
        blocks = dict.fromkeys(self._cache_of.get(spec.name) for spec in specs)
        return [block for block in blocks if isinstance(block, PositionMajor)]

    def _encoded_offsets(self, name: str, axes: Mapping[str, int]) -> tuple[dict[str, int], int]:
        offsets = {}
        end = 0
        for block in self.cross_caches(self._graphs[name].outputs):
            for tensor in block.names:
                offsets[tensor] = end
                end += block.encoded_bytes(axes)
        return offsets, end


class DeviceMemory(NamedTuple):
    """A bundle's GPU memory in bytes, not counting the CUDA context and the libraries' kernels."""

    weights: int
    buffers: int  # mostly KV caches
    scratch: int

    @property
    def total(self) -> int:
        return self.weights + self.buffers + self.scratch


def device_memory(manifest: Manifest, engines: EngineSet | None, slots: int) -> DeviceMemory:
    """Estimate the GPU memory with these engines, or on ONNX Runtime or PyTorch if `engines` is None."""
    buckets = Buckets(manifest.graphs, manifest.limits, slots)
    buffers = DeviceBuffers(manifest.graphs, manifest.limits, buckets).nbytes
    if engines is None:
        weights = sum(graph.weight_bytes or 0 for graph in manifest.graphs.values())
        return DeviceMemory(weights, buffers, _pool_bytes(manifest, buckets))
    weights = sum(manifest.files[engine.file].size for engine in engines.engines.values())
    scratch = 0
    for name, axes in buckets.largest_shapes():
        engine = engines.engines[name]
        if engine.scratch_bytes:  # at the profile's largest batch
            index = tightest(engine.profiles, axes)
            needed = engine.scratch_bytes[index]
            if engines.kind == "tensorrt-rtx" or engines.scratch_follows_shape:  # assume it grows with the batch
                needed = needed * axes["batch"] // engine.profiles[index]["batch"].max
            scratch = max(scratch, needed)
    scratch = scratch or _pool_bytes(manifest, buckets)  # an estimate, if the builder reported none
    return DeviceMemory(weights, buffers, scratch)


def largest_batch(manifest: Manifest, engines: EngineSet | None, slots: int, free: int) -> int:
    """Return the largest batch size up to `slots` that fits in `free` bytes, or 0 if none fits."""
    return bisect_right(range(1, slots + 1), free, key=lambda batch: device_memory(manifest, engines, batch).total)


def require_memory(manifest: Manifest, engines: EngineSet | None, slots: int, free: int) -> None:
    """Raise unless the bundle fits in `free` bytes, and say which batch size would."""

    def total(batch: int) -> int:
        return device_memory(manifest, engines, batch).total

    if (needed := total(slots)) <= free:
        return
    if fitting := largest_batch(manifest, engines, slots, free):
        fix = f"Free some, or pass max_batch_size={fitting} (--batch-size {fitting})."
    else:
        narrower = ", or export with --precision fp16" if manifest.precision == "fp32" else ""
        fix = f"Even one text at a time needs {gigabytes(total(1))}. Free some, use a larger GPU{narrower}."
    raise DeviceError(
        f"At a batch of {slots} the bundle needs {gigabytes(needed)} of GPU memory, and {gigabytes(free)} is free. "
        + fix
    )


def gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB"


def _pool_bytes(manifest: Manifest, buckets: Buckets) -> int:
    largest = dict.fromkeys(manifest.graphs, 0)
    for name, axes in buckets.largest_shapes():
        largest[name] = max(largest[name], _largest_tensor(manifest.graphs[name], axes))
    return _LIVE_TENSORS * ITEM_BYTES["float32"] * sum(largest.values())


def _largest_tensor(graph: GraphSpec, axes: dict[str, int]) -> int:
    """Count the values in a graph's largest tensor: the logits, or the cross-attention scores."""
    queries = axes["width"] if "width" in graph.axes else axes["source"]
    sizes = [0]
    for spec in graph.tensors:
        if spec.name == "logits":
            sizes.append(spec.nbytes(axes) // ITEM_BYTES[spec.dtype])
        elif spec.role in ("cache", "encoded"):
            _, heads, *_ = spec.resolve(axes | {"batch": 1})
            sizes.append(axes["batch"] * heads * queries * axes["source"])
    return max(sizes)
