"""ONNX Runtime sessions over a bundle's graphs, bound to raw addresses."""

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specdec.engines.backends.buffers import Binding
from specdec.engines.bundle.manifest import GraphSpec
from specdec.engines.errors import DeviceError

# Official builds report usage to Microsoft unless this is set before they load. An application's own value is kept.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class _OnnxRuntime:
    """Imports onnxruntime at its first use, so that native-cpu pays neither its start-up time nor its memory."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("onnxruntime"), name)


ort: Any = _OnnxRuntime()  # other modules take it from here, so that the setting above comes first

MIN_VERSION = "1.32"  # as in pyproject.toml

_ONNX_TYPES = {"float32": 1, "int8": 3, "int32": 6, "int64": 7, "float16": 10, "bfloat16": 16}


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures reach the caller as exceptions
    # Each session has its own thread pool. A pool that keeps spinning after its run starves the next graph's pool,
    # and one that sleeps at once must be woken for every step. This spin just covers the Python between two steps.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "120")
    return options


def limit_folding(options: Any, nbytes: int) -> None:
    """Limit the size of a constant that ONNX Runtime computes once at load, and not in every run. 0 sets no limit."""
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(nbytes))


def open_session(graph: Path, weights: Path, options: Any, providers: Sequence[Any], copies: bool = False) -> Any:
    """With `copies`, the session has its own copy of the weights even on a CPU.

    Otherwise ONNX Runtime's CPU provider maps their file, and computes with whatever is later written over it.
    """
    model: Path | bytes = graph
    # It copies weights that are handed over as memory. It would refuse a link that leads out of the graph's folder.
    if copies or weights.is_symlink() or graph.is_symlink():
        mapped = np.memmap(weights, np.uint8, mode="r")
        options.add_external_initializers_from_files_in_memory([weights.name], [mapped], [mapped.size])
        model = graph.read_bytes()
    try:
        return ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
    except Exception as error:  # its exception types share no base
        raise DeviceError(
            f"ONNX Runtime {ort.__version__} cannot load the bundle: {error}. Check that it is {MIN_VERSION} or "
            "later, and that there is memory for the model."
        ) from error


def bind_session(session: Any, graph: GraphSpec, bound: Mapping[str, Binding], device: str, index: int = 0) -> Any:
    """Make an IO binding. It keeps no reference to the memory, which the caller must keep alive."""
    io = session.io_binding()
    for specs, attach in ((graph.inputs, io.bind_input), (graph.outputs, io.bind_output)):
        for spec in specs:
            tensor = bound[spec.name]
            attach(spec.name, device, index, _ONNX_TYPES[spec.dtype], list(tensor.shape), tensor.address)
    return io


def run_session(session: Any, io: Any, run_options: Any = None) -> None:
    try:
        session.run_with_iobinding(io, run_options)
    except Exception as error:
        raise DeviceError(f"ONNX Runtime failed: {error}") from error
