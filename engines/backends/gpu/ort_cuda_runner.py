"""Run a bundle's graphs with ONNX Runtime's CUDA provider, which needs no engines."""

import itertools
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from typing import Any

from specdec.engines.backends.buffers import Binding
from specdec.engines.backends.gpu.backend import Launch
from specdec.engines.backends.ort_session import bind_session, open_session, ort, run_session, session_options
from specdec.engines.bundle import Bundle
from specdec.engines.cuda import Cuda
from specdec.engines.errors import DeviceError

PROVIDER = "CUDAExecutionProvider"
REINSTALL = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "specdec-export[cuda]"'


class OrtCudaRunner:
    name = "onnxruntime-cuda"

    def __init__(self, bundle: Bundle, cuda: Cuda) -> None:
        if PROVIDER not in ort.get_available_providers():
            raise DeviceError(f"This ONNX Runtime has no CUDA provider. Replace it: {REINSTALL}")
        with redirect_stdout(sys.stderr):  # it prints what it cannot find, and stdout is for results
            ort.preload_dlls()
        self._cuda = cuda
        self._graphs = bundle.manifest.graphs
        self._graph_ids = itertools.count(1)
        # The provider's CUDA graphs belong to the thread that captured them, and any thread may run a step.
        self._thread = ThreadPoolExecutor(1, "specdec-cuda")
        self._sessions: dict[str, Any] = {}
        try:
            weights = bundle.checked(bundle.manifest.weights)
            for name in self._graphs:
                self._sessions[name] = self._thread.submit(self._open, bundle, weights, name).result()
        except BaseException:
            self.close()
            raise

    def _open(self, bundle: Bundle, weights: Any, name: str) -> Any:
        options = session_options(1)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # dequantize weights once, at load
        settings = {
            "device_id": str(self._cuda.gpu.index),
            "user_compute_stream": str(self._cuda.stream),
            "enable_cuda_graph": "0" if name.endswith("encoder") else "1",
            "use_tf32": "0",
        }
        session = open_session(bundle.checked(self._graphs[name].file), weights, options, [(PROVIDER, settings)])
        if PROVIDER not in session.get_providers():  # it only warns
            raise DeviceError(
                'ONNX Runtime could not start its CUDA provider. It needs: pip install "specdec-export[cuda]"'
            )
        elsewhere = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER]
        if on_cpu := {node.op_type for part in elsewhere for node in part.get_nodes()} - {"Shape"}:
            raise DeviceError(
                f"ONNX Runtime would run the {name}'s {', '.join(sorted(on_cpu))} on the CPU. Upgrade onnxruntime-gpu, "
                "or build TensorRT engines with: specdec build"
            )
        return session

    def prepare(self, graph: str, axes: Mapping[str, int], bound: Mapping[str, Binding], replay: bool) -> Launch:
        io = [bind_session(self._sessions[graph], self._graphs[graph], bound, "cuda", self._cuda.gpu.index)]
        graph_id = next(self._graph_ids) if replay else -1
        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def enqueue() -> None:
            self._thread.submit(run_session, self._sessions[graph], io[0], options).result()

        def release() -> None:
            io.clear()  # a binding keeps its session alive
            if replay:
                self._thread.submit(self._sessions[graph].release_captured_graph, graph_id).result()

        return Launch(enqueue, release)

    def close(self) -> None:
        self._sessions.clear()
        self._thread.shutdown()
