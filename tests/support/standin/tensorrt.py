"""The runtime half of TensorRT and TensorRT-RTX. Each class is named as in the real bindings."""

import weakref
from functools import cached_property
from importlib.machinery import ModuleSpec

import onnx
import tensorrt_rtx as real
from support.standin.driver import require
from support.standin.kernels import axes_of, kernel

from specdec.engines.building.profiles import corner

SCRATCH_FOR_A_ROW = 4096


class TensorRt:
    Logger = real.Logger
    ProfilingVerbosity = real.ProfilingVerbosity
    ExecutionContextAllocationStrategy = real.ExecutionContextAllocationStrategy

    def __init__(self, kind, driver, plans):
        self.is_rtx, self.driver, self.plans = kind == "tensorrt-rtx", driver, plans
        self.__version__ = real.__version__ if self.is_rtx else "11.4.0.106"
        self.__spec__ = ModuleSpec(kind.replace("-", "_"), None)  # torch looks for TensorRT as it trains
        self.alive = weakref.WeakSet()
        self.runs = []  # the graph, the profile and the axes of each enqueue
        self.refusing = None  # the name of a method that is to report failure
        self.kernels_loaded = []
        self.captures = []  # by TensorRT-RTX itself, as the graph and the axes
        self.contexts = 0  # how many have been made
        if self.is_rtx:
            self.DynamicShapesKernelSpecializationStrategy = real.DynamicShapesKernelSpecializationStrategy
            self.CudaGraphStrategy = real.CudaGraphStrategy
            self.EngineInvalidityDiagnostics = real.EngineInvalidityDiagnostics

    def Runtime(self, logger):
        return Runtime(self)


class _Object:
    def __init__(self, trt):
        trt.driver.require_context()
        trt.alive.add(self)
        self._trt = trt

    def _refuses(self, method):
        self._trt.driver.require_context()
        return self._trt.refusing == method


class Runtime(_Object):
    def deserialize_cuda_engine(self, plan):
        return None if self._refuses("deserialize_cuda_engine") else ICudaEngine(self._trt, *self._trt.plans[plan])

    def get_engine_validity(self, plan):
        require(self._trt.is_rtx, "only TensorRT-RTX has get_engine_validity")
        return real.EngineValidity.INVALID, int(real.EngineInvalidityDiagnostics.OLD_CUDA_DRIVER)


class ICudaEngine(_Object):
    def __init__(self, trt, bundle, name, profiles):
        super().__init__(trt)
        self._bundle, self._name, self._profiles, self._graph = bundle, name, profiles, bundle.manifest.graphs[name]

    @cached_property
    def _onnx(self):
        return onnx.load(self._bundle.path / self._graph.file, load_external_data=False).graph

    def get_aliased_input_tensor(self, name):
        """As TensorRT decides it: an output is aliased if a TensorScatter makes it straight from an input."""
        graph = self._onnx
        (maker,) = (node for node in graph.node if name in node.output)
        in_place = maker.op_type == "TensorScatter" and maker.input[0] in {each.name for each in graph.input}
        return maker.input[0] if in_place and not self._refuses("get_aliased_input_tensor") else None

    def create_runtime_config(self):
        return IRuntimeConfig(self._trt)

    def create_execution_context(self, config):
        require(config._strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED, "scratch is not shared")
        return None if self._refuses("create_execution_context") else IExecutionContext(self._trt, self, config)


class IRuntimeConfig(_Object):
    _strategy = None

    def __setattr__(self, name, value):
        require(name.startswith("_") or (self._trt.is_rtx and hasattr(real.IRuntimeConfig, name)), f"no {name} here")
        super().__setattr__(name, value)

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        require(self._trt.is_rtx, "only TensorRT-RTX has runtime caches")
        return IRuntimeCache(self._trt)

    def set_runtime_cache(self, cache):
        return True


class IRuntimeCache(_Object):
    def serialize(self):
        return memoryview(b"compiled kernels")

    def deserialize(self, blob):
        self._trt.kernels_loaded.append(blob)
        return True


class IExecutionContext(_Object):
    nvtx_verbosity = real.ProfilingVerbosity.DETAILED  # as the engine was built

    def __init__(self, trt, engine, config):
        super().__init__(trt)
        trt.contexts += 1
        # TensorRT-RTX captures nothing while it compiles a shape's kernels in the background, which here never ends.
        strategy = vars(config).get("dynamic_shapes_kernel_specialization_strategy")
        is_eager = strategy == real.DynamicShapesKernelSpecializationStrategy.EAGER
        self._captures, self._captured = is_eager and "cuda_graph_strategy" in vars(config), None
        self._engine, self._profile, self._scratch = engine, 0, None
        self._shapes, self._addresses, self._warm = {}, {}, None

    def set_optimization_profile_async(self, index, stream):
        self._profile, self._shapes = index, {}
        refuses = self._refuses("set_optimization_profile_async")
        if refuses and not self._trt.is_rtx:
            raise RuntimeError("Error in set optimization profile async.")
        return not refuses

    def update_device_memory_size_for_shapes(self):
        return SCRATCH_FOR_A_ROW * axes_of(self._engine._graph, self._shapes)["batch"]

    def set_device_memory(self, address, size):
        require(address % 256 == 0, "the scratch memory is misaligned")
        self._trt.driver.check_range(address, size)
        self._scratch = size

    def set_input_shape(self, name, shape):
        spec = next(spec for spec in self._engine._graph.inputs if spec.name == name)
        profile = self._engine._profiles[self._profile]
        least, most = (spec.resolve(corner(profile, which)) for which in ("min", "max"))
        for low, size, high in zip(least, shape, most, strict=True):
            require(low <= size <= high, f"{name} of {shape} is outside the profile")
        self._shapes[name] = tuple(shape)
        return not self._refuses("set_input_shape")

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return not self._refuses("set_tensor_address")

    def _state(self):
        return self._profile, dict(self._shapes), dict(self._addresses)

    def execute_async_v3(self, stream):
        if self._refuses("execute_async_v3"):
            return False
        driver, engine, state = self._trt.driver, self._engine, self._state()
        require((self._scratch or 0) >= self.update_device_memory_size_for_shapes(), "too little scratch memory")
        run = kernel(driver, engine._bundle, engine._name, *state[1:])
        self._trt.runs.append((engine._name, self._profile, axes_of(engine._graph, self._shapes)))
        if not driver.is_capturing(stream):
            if self._captures and self._warm == state != self._captured:  # at a shape's second run, and it keeps one
                self._captured = state
                self._trt.captures.append((engine._name, *sorted(self._trt.runs[-1][2].items())))
            self._warm = state
            driver.enqueue(stream, run)
            return True
        require(self._warm == state, "captured before a first run at these shapes")
        context = weakref.ref(self)

        def replay():
            require(context() is not None, "a graph outlived its context")
            require(context()._state() == state, "a graph was replayed after its context got other shapes or addresses")
            run()

        driver.enqueue(stream, replay)
        return True
