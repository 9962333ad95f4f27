"""How much GPU memory a bundle takes, worked out from its manifest alone."""

from bisect import bisect_right
from typing import NamedTuple

from specdec.engines.backends.gpu.allocation import DeviceBuffers
from specdec.engines.backends.gpu.shapes import Buckets
from specdec.engines.building.profiles import tightest
from specdec.engines.bundle.manifest import ITEM_BYTES, EngineSet, GraphSpec, Manifest
from specdec.engines.errors import DeviceError

# The pools of ONNX Runtime and PyTorch hold about three of a graph's largest float32 tensor.
_LIVE_TENSORS = 3


class DeviceMemory(NamedTuple):
    """In bytes. CUDA's own context and the libraries' kernels come on top."""

    weights: int
    buffers: int  # caches, for the most part
    scratch: int

    @property
    def total(self) -> int:
        return self.weights + self.buffers + self.scratch


def device_memory(manifest: Manifest, engines: EngineSet | None, slots: int) -> DeviceMemory:
    """With these engines, or without any on ONNX Runtime or PyTorch."""
    buckets = Buckets(manifest.graphs, manifest.limits, slots)
    buffers = DeviceBuffers(manifest.graphs, manifest.limits, buckets).nbytes
    if engines is None:
        weights = sum(graph.weight_bytes or 0 for graph in manifest.graphs.values())
        return DeviceMemory(weights, buffers, _pools(manifest, buckets))
    weights = sum(manifest.files[engine.file].size for engine in engines.engines.values())
    scratch = 0
    for name, axes in buckets.hungriest():
        engine = engines.engines[name]
        if engine.scratch_bytes:  # at the profile's largest batch
            index = tightest(engine.profiles, axes)
            needed = engine.scratch_bytes[index]
            if engines.kind == "tensorrt-rtx" or engines.scratch_follows_shape:  # it is taken to be in proportion
                needed = needed * axes["batch"] // engine.profiles[index]["batch"].max
            scratch = max(scratch, needed)
    return DeviceMemory(
        weights, buffers, scratch or _pools(manifest, buckets)
    )  # an estimate, if the builder reported none


def largest_batch(manifest: Manifest, engines: EngineSet | None, slots: int, free: int) -> int:
    """Up to `slots`, or 0 if not even one fits in `free` bytes."""
    return bisect_right(range(1, slots + 1), free, key=lambda batch: device_memory(manifest, engines, batch).total)


def require_memory(manifest: Manifest, engines: EngineSet | None, slots: int, free: int) -> None:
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


def _pools(manifest: Manifest, buckets: Buckets) -> int:
    largest = dict.fromkeys(manifest.graphs, 0)
    for name, axes in buckets.hungriest():
        largest[name] = max(largest[name], _largest_tensor(manifest.graphs[name], axes))
    return _LIVE_TENSORS * ITEM_BYTES["float32"] * sum(largest.values())


def _largest_tensor(graph: GraphSpec, axes: dict[str, int]) -> int:
    """Its values: the logits, or the scores of attention to the source."""
    queries = axes["width"] if "width" in graph.axes else axes["source"]
    sizes = [0]
    for spec in graph.tensors:
        if spec.name == "logits":
            sizes.append(spec.nbytes(axes) // ITEM_BYTES[spec.dtype])
        elif spec.role in ("cache", "encoded"):
            _, heads, *_ = spec.resolve(axes | {"batch": 1})
            sizes.append(axes["batch"] * heads * queries * axes["source"])
    return max(sizes)
