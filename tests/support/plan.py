"""Read the kernels that TensorRT-RTX has planned from its builder's log, and count the bytes that they move."""

import io
import math
import re
import warnings
from contextlib import redirect_stdout
from typing import NamedTuple
from unittest import mock

from msgspec.structs import replace

from specdec.engines.building import build, worker
from specdec.engines.building.targets import choose_target, import_tensorrt
from specdec.engines.bundle import Bundle

_KERNEL = re.compile(
    r"Name: (.*)_myl(\d+)_\d+, LayerType: (\w+), Inputs: (.*), Constants: (.*), Outputs: (.*), TacticName"
)
_TENSOR = re.compile(r"Name: (.*?)(?: \[profile \d+\])?, Dimensions: \[(.*?)\].*?Datatype: (\w+)")
_ON_THE_HOST = ("shape_call", "reshape", "cast", "signal", "wait")
_ITEM_BYTES = {"Float": 4, "Int32": 4, "Int64": 8, "Half": 2, "BFloat16": 2, "Int8": 1, "Bool": 1, "UInt8": 1}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # -1 where it is dynamic
    dtype: str

    @property
    def cache(self):
        """The kind of KV cache that this tensor is, or None."""
        found = re.match(r"(\w*(?:self|cross))\.(?:key|value)\.\d+", self.name)
        return found and found[1]


class Kernel(NamedTuple):
    name: str
    kind: str
    inputs: list[Tensor]
    constants: list[Tensor]
    outputs: list[Tensor]

    @property
    def is_attention(self):
        return "_mha_" in self.name

    @property
    def is_product(self):
        return self.kind in ("gemm", "runtime_fusion")

    @property
    def dequantizes_a_matrix(self):
        """Whether it writes a whole int8 matrix out in a wider type."""
        return not self.inputs and any(tensor.dtype == "Int8" for tensor in self.constants)

    @property
    def copied_caches(self):
        """The KV caches that it reads, although it neither attends to them nor updates them."""
        if self.is_attention or self.is_product:
            return []
        written = {tensor.name for tensor in self.outputs}
        return [tensor for tensor in self.inputs if tensor.cache and tensor.name not in written]


def build_plans(path, capability="8.9", graphs=None):
    """Add real engines to a bundle, for all its graphs or those named. Return them, and their kernels by profile."""
    bundle = Bundle.open(path)
    chosen = {name: bundle.manifest.graphs[name] for name in graphs or bundle.manifest.graphs}
    target = choose_target("tensorrt-rtx", bundle.manifest.precision, [capability])
    logs = {}
    with mock.patch.object(build, "_run_worker", run_worker_here):
        (engines,) = build.build_engines(Bundle(bundle.path, replace(bundle.manifest, graphs=chosen)), target, logs)
    for engine in engines.engines.values():
        assert is_well_formed(bundle.path / engine.file)
    return engines, {name: _kernels(log, len(engines.engines[name].profiles)) for name, log in logs.items()}


def run_worker_here(job, environment):
    """Build an engine in this process. For a tiny graph, starting a worker process takes as long as the build."""
    with redirect_stdout(io.StringIO()) as log, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        worker.build(job)
    return 0, log.getvalue()


def is_well_formed(engine_file):
    trt = import_tensorrt("tensorrt-rtx")
    _, faults = trt.Runtime(trt.Logger()).get_engine_validity(engine_file.read_bytes())
    return not faults & int(trt.EngineInvalidityDiagnostics.MALFORMED_ENGINE)


def _kernels(log, profiles):
    by_profile = [{} for _ in range(profiles)]
    for found in _KERNEL.finditer(log):
        name, profile, kind, *tensors = found.groups()
        if kind not in _ON_THE_HOST:  # the log lists some kernels twice
            by_profile[int(profile)][found[0]] = Kernel(name, kind, *map(_tensors, tensors))
    assert all(by_profile), "the builder's log has changed its form"
    return [list(kernels.values()) for kernels in by_profile]


def _tensors(text):
    return [
        Tensor(name, tuple(int(size) for size in shape.split(",") if size), dtype)
        for name, shape, dtype in _TENSOR.findall(text)
    ]


def bytes_moved(kernels, graph, axes):
    """Count the bytes that a verifier's kernels read and write, as if the GPU had no hardware cache.

    The log gives no dynamic size, so each is inferred: from the graph's signature, or from what the tensor holds.
    """
    _, heads, capacity, head_size = graph.tensor("self.key.0").shape
    vocabulary = graph.tensor("logits").shape[-1]
    tokens = axes["batch"] * axes["width"]
    positions = {"self": axes["filled"] if "filled" in graph.axes else capacity, "cross": axes["source"]}
    declared = {spec.name: math.prod(spec.resolve(axes)) for spec in graph.tensors if spec.role != "cache"}
    copies = {}

    def window(cache):
        return axes["batch"] * heads * positions[cache.cache] * head_size

    def values(tensor, kernel):
        if tensor in kernel.inputs and tensor in kernel.outputs:  # a scatter in place touches only what it is given
            return tokens * (heads * head_size if tensor.cache else axes["edits"])
        if tensor.cache:
            return window(tensor)
        if known := declared.get(tensor.name) or copies.get(tensor.name):
            return known
        fixed = math.prod(size for size in tensor.shape if size != -1)
        if -1 not in tensor.shape:
            is_looked_up = "Gath" in kernel.name and tensor.shape[:1] == (vocabulary,)
            return fixed // vocabulary * tokens if is_looked_up else fixed
        if tensor.shape[-1] == -1 and len(tensor.shape) > 2:  # a mask or a bias, over no more keys than this
            return tokens * fixed * max(positions.values())
        return tokens * (heads * head_size if tensor.shape[-1] == head_size else fixed)

    total = 0
    for kernel in kernels:
        for cache in kernel.copied_caches:
            copies |= {output.name: window(cache) for output in kernel.outputs}
        for tensor in {*kernel.inputs, *kernel.constants, *kernel.outputs}:
            total += values(tensor, kernel) * _ITEM_BYTES[tensor.dtype]
    return total
