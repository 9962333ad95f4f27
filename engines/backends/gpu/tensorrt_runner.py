"""Run a bundle's engines with TensorRT or TensorRT-RTX, driven directly."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from specdec.engines.backends.buffers import Binding
from specdec.engines.backends.gpu.backend import Launch
from specdec.engines.building.profiles import tightest
from specdec.engines.building.targets import engines_for, import_tensorrt, rebuild_command
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import EngineKind
from specdec.engines.cuda import Cuda
from specdec.engines.errors import DeviceError
from specdec.engines.user_cache import read_cache, write_cache


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger for the life of the process."""
    return trt.Logger(trt.Logger.WARNING)


@dataclass
class _Context:
    handle: Any
    bound: Mapping[str, Binding] | None = None


class TensorRtRunner:
    """Contexts are shared by profile, because switching profile is slow. All use one block of scratch memory.

    TensorRT-RTX captures CUDA graphs itself, since only it knows when a shape's kernels have been compiled. For
    TensorRT we capture, and each graph has a context of its own: changing a context would corrupt its graph.
    """

    def __init__(self, kind: EngineKind, bundle: Bundle, cuda: Cuda) -> None:
        self.name: str = kind
        self._cuda = cuda
        self._graphs = bundle.manifest.graphs
        self._is_rtx = kind == "tensorrt-rtx"
        self._built = engines_for(bundle, kind, cuda.gpu)
        self._fix = f"Build the engines again with: {rebuild_command(bundle, kind, cuda.gpu)}"
        self._trt = import_tensorrt(kind)
        self._runtime = self._trt.Runtime(_logger(self._trt))
        self._engines: dict[str, Any] = {}
        self._configs: dict[str, Any] = {}
        self._kernel_caches: dict[str, Any] = {}
        self._shared: dict[tuple[str, int], _Context] = {}
        try:
            for name in self._graphs:
                self._load(bundle, name)
            self._scratch_bytes = max(engine.device_memory_size_v2 for engine in self._engines.values())
            self._scratch = cuda.allocate(self._scratch_bytes)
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

        config = self._configs[name] = self._require(self._engines[name].create_runtime_config(), "make a config")
        config.set_execution_context_allocation_strategy(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._is_rtx:
            if not name.endswith("encoder"):
                config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            key = f"{bundle.manifest.files[file].xxh3}-sm{self._cuda.gpu.capability}.kernels"
            kernels = self._kernel_caches[key] = self._require(config.create_runtime_cache(), "make a kernel cache")
            if saved := read_cache(key):
                kernels.deserialize(saved)  # one that no longer matches is rejected, and then compiled afresh
            self._require(config.set_runtime_cache(kernels), "use the kernel cache")

    def _diagnosis(self, plan: bytes) -> str:
        if not self._is_rtx:
            return ""
        _, flags = self._runtime.get_engine_validity(plan)
        reasons = self._trt.EngineInvalidityDiagnostics.__members__
        found = [name.lower().replace("_", " ") for name, flag in reasons.items() if int(flag) & int(flags)]
        return f" ({', '.join(found)})" if found else ""

    def prepare(self, graph: str, axes: Mapping[str, int], bound: Mapping[str, Binding], replay: bool) -> Launch:
        profile = tightest(self._built.engines[graph].profiles, axes)
        if replay and not self._is_rtx:
            return self._captured(graph, self._new_context(graph, profile), bound)
        if (graph, profile) not in self._shared:
            self._shared[graph, profile] = self._new_context(graph, profile)
        return Launch(lambda: self._enqueue(graph, self._shared[graph, profile], bound))

    def _captured(self, graph: str, context: _Context, bound: Mapping[str, Binding]) -> Launch:
        captured = None

        def enqueue() -> None:
            nonlocal captured
            if captured is not None:
                self._cuda.launch(captured)
                return
            self._enqueue(graph, context, bound)  # TensorRT must run once at a shape before it can be captured
            captured = self._cuda.capture(lambda: self._enqueue(graph, context, bound))

        def release() -> None:
            try:
                if captured is not None:
                    self._cuda.discard(captured)
            finally:
                context.handle = None

        return Launch(enqueue, release)

    def _new_context(self, graph: str, profile: int) -> _Context:
        context = self._require(self._engines[graph].create_execution_context(self._configs[graph]), "make a context")
        self._require(context.set_optimization_profile_async(profile, self._cuda.stream), f"select profile {profile}")
        context.set_device_memory(self._scratch, self._scratch_bytes)
        return _Context(context)

    def _enqueue(self, graph: str, context: _Context, bound: Mapping[str, Binding]) -> None:
        if context.bound is not bound:
            context.bound = None
            for spec in self._graphs[graph].inputs:
                shape = bound[spec.name].shape
                self._require(context.handle.set_input_shape(spec.name, shape), f"give {spec.name} the shape {shape}")
            for name, tensor in bound.items():
                self._require(context.handle.set_tensor_address(name, tensor.address), f"bind {name}")
            context.bound = bound
        self._require(context.handle.execute_async_v3(self._cuda.stream), f"run the {graph}")

    def _require(self, result: Any, action: str) -> Any:
        """TensorRT reports failure by returning False or None."""
        if result is None or result is False:
            raise DeviceError(f"{self.name} could not {action}; its log on stderr says why. Check free GPU memory.")
        return result

    def close(self) -> None:
        """TensorRT's objects free themselves, and each must go before the one that made it."""
        self._shared.clear()
        for key in list(self._kernel_caches):
            if (compiled := self._kernel_caches[key].serialize()) is not None:
                write_cache(key, bytes(compiled))
        self._configs.clear()
        self._kernel_caches.clear()
        self._engines.clear()
        self._runtime = None
