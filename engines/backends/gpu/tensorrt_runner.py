"""Run a bundle's engines through the Python API of TensorRT or TensorRT-RTX."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from specdec.engines.backends.gpu.device import BoundGraph, Enqueue
from specdec.engines.backends.gpu.launches import captured
from specdec.engines.building.profiles import tightest
from specdec.engines.building.targets import import_tensorrt, rebuild_command
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import EngineSet
from specdec.engines.cuda import Cuda
from specdec.engines.errors import DeviceError
from specdec.engines.storage import read_cache, write_cache


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger for the life of the process."""
    return trt.Logger(trt.Logger.WARNING)


@dataclass
class _Context:
    handle: Any
    bound: BoundGraph | None = None


class TensorRtRunner:
    """Gives each shape that has a CUDA graph its own execution context, since another shape would invalidate the graph.

    TensorRT-RTX captures the graph itself, and for TensorRT we capture it. All other shapes share one context for each
    profile. All contexts share one block of scratch memory.
    """

    # A context may take 90 ms to make. Its CUDA graph saves under a millisecond a run, so it pays off only later.
    runs_before_replay = 128

    def __init__(self, bundle: Bundle, built: EngineSet, cuda: Cuda) -> None:
        kind = built.kind
        self.name: str = kind
        self._cuda = cuda
        self._graphs = bundle.manifest.graphs
        self._is_rtx = kind == "tensorrt-rtx"
        self._built = built
        self._fix = f"Build the engines again with: {rebuild_command(bundle, kind, cuda.gpu)}"
        self._trt = import_tensorrt(kind)
        self._runtime = self._trt.Runtime(_logger(self._trt))
        self._engines: dict[str, Any] = {}
        self._configs: dict[tuple[str, bool], Any] = {}  # by graph, and by whether its contexts keep one shape
        self._kernel_caches: dict[str, Any] = {}
        self._contexts: list[_Context] = []
        self._shared: dict[tuple[str, int], _Context] = {}  # by graph and profile
        self._scratch = 0
        self._scratch_bytes = 0
        try:
            for name in self._graphs:
                self._load(bundle, name)
        except BaseException:
            self.close()
            raise

    def _load(self, bundle: Bundle, name: str) -> None:
        file = self._built.engines[name].file
        plan = bundle.checked(file).read_bytes()
        self._engines[name] = self._runtime.deserialize_cuda_engine(plan)
        if self._engines[name] is None:
            raise DeviceError(f"{self.name} cannot load {bundle.path / file}{self._diagnosis(plan)}. {self._fix}")
        for spec in self._graphs[name].outputs:
            if spec.aliases and self._engines[name].get_aliased_input_tensor(spec.name) != spec.aliases:
                raise DeviceError(f"{bundle.path / file} does not update {spec.aliases} in place. {self._fix}")

        for replay in (False, True):
            config = self._require(self._engines[name].create_runtime_config(), "make a config")
            config.set_execution_context_allocation_strategy(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            self._configs[name, replay] = config
        if self._is_rtx:
            self._configs[name, True].cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            # By default it compiles a shape's kernels in the background, and captures nothing until they are ready.
            eager = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._configs[name, True].dynamic_shapes_kernel_specialization_strategy = eager
            key = f"{bundle.manifest.files[file].xxh3}-sm{self._cuda.gpu.capability}.kernels"
            kernels = self._kernel_caches[key] = self._require(config.create_runtime_cache(), "make a kernel cache")
            if saved := read_cache(key):
                kernels.deserialize(saved)  # one that no longer matches is rejected, and then compiled afresh
            for replay in (False, True):
                self._require(self._configs[name, replay].set_runtime_cache(kernels), "use the kernel cache")

    def _diagnosis(self, plan: bytes) -> str:
        if not self._is_rtx:
            return ""
        _, flags = self._runtime.get_engine_validity(plan)
        reasons = self._trt.EngineInvalidityDiagnostics.__members__
        found = [name.lower().replace("_", " ") for name, flag in reasons.items() if int(flag) & int(flags)]
        return f" ({', '.join(found)})" if found else ""

    def reserve(self, largest: Sequence[BoundGraph]) -> None:
        """Allocate scratch memory for these shapes. At a small batch, that is less than the profiles' maximum."""
        self._grow_scratch(max(self._set_shapes(self._shared_context(graph), graph) for graph in largest))

    def prepare(self, graph: BoundGraph, replay: bool) -> Enqueue:
        context = self._new_context(graph, replay) if replay else self._shared_context(graph)

        def enqueue() -> None:
            if context.bound is not graph:
                self._bind(context, graph)
            self._require(context.handle.execute_async_v3(self._cuda.stream), f"run the {graph.name}")

        def enqueue_on_rtx() -> None:
            """Run a new shape twice, since TensorRT-RTX captures at the second run. Both write the same values."""
            if context.bound is None:
                enqueue()
            enqueue()

        if not replay:
            return enqueue
        return enqueue_on_rtx if self._is_rtx else captured(self._cuda, enqueue)

    def _profile(self, graph: BoundGraph) -> int:
        return tightest(self._built.engines[graph.name].profiles, graph.axes)

    def _shared_context(self, graph: BoundGraph) -> _Context:
        key = graph.name, self._profile(graph)
        if key not in self._shared:
            self._shared[key] = self._new_context(graph, replay=False)
        return self._shared[key]

    def _new_context(self, graph: BoundGraph, replay: bool) -> _Context:
        context = _Context(self._engines[graph.name].create_execution_context(self._configs[graph.name, replay]))
        self._contexts.append(context)
        self._require(context.handle, "make a context")
        # Engines are built with every layer's details, for profiling. Reporting those would slow each enqueue.
        context.handle.nvtx_verbosity = self._trt.ProfilingVerbosity.NONE
        profile = self._profile(graph)
        try:
            selected = context.handle.set_optimization_profile_async(profile, self._cuda.stream)
        except RuntimeError:  # how TensorRT's bindings report this one failure
            selected = False
        self._require(selected, f"select profile {profile}")
        return context

    def _set_shapes(self, context: _Context, graph: BoundGraph) -> int:
        """Set the inputs' shapes, and return the bytes of scratch memory that they need."""
        context.bound = None
        for spec in self._graphs[graph.name].inputs:
            shape = graph.tensors[spec.name].shape
            self._require(context.handle.set_input_shape(spec.name, shape), f"give {spec.name} the shape {shape}")
        return int(context.handle.update_device_memory_size_for_shapes())

    def _bind(self, context: _Context, graph: BoundGraph) -> None:
        self._grow_scratch(self._set_shapes(context, graph))
        context.handle.set_device_memory(self._scratch, self._scratch_bytes)
        for name, tensor in graph.tensors.items():
            self._require(context.handle.set_tensor_address(name, tensor.address), f"bind {name}")
        context.bound = graph

    def _grow_scratch(self, nbytes: int) -> None:
        """Allocate a larger block if needed, as even a smaller shape may. Other contexts keep using the old block."""
        if nbytes > self._scratch_bytes or not self._scratch:
            self._scratch = self._cuda.allocate(nbytes)
            self._scratch_bytes = nbytes

    def _require(self, result: Any, action: str) -> Any:
        """Raise if `result` is False or None, which is how TensorRT reports failure."""
        if result is None or result is False:
            raise DeviceError(f"{self.name} could not {action}; its log on stderr says why. Check free GPU memory.")
        return result

    def close(self) -> None:
        """Drop TensorRT's objects, which frees them. Each must be freed before the object that made it."""
        for context in self._contexts:
            context.handle = None
        for key in list(self._kernel_caches):
            if (compiled := self._kernel_caches[key].serialize()) is not None:
                write_cache(key, bytes(compiled))
        self._configs.clear()
        self._kernel_caches.clear()
        self._engines.clear()
        self._runtime = None
