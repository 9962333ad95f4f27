"""What the stand-in's engines and sessions compute with: the bundle's graph, on ONNX Runtime's CPU provider.

ONNX Runtime is independent of our own implementation of ONNX on PyTorch, so the two check each other.
"""

import onnx
import onnxruntime
from onnx import TensorProto, helper
from support.standin.driver import require

from specdec.engines.backends.buffers import Binding
from specdec.engines.backends.ort_session import bind_session, session_options

_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_ARITHMETIC = ("MatMul", "Add", "Mul", "Relu", "DequantizeLinear")
_MAX_SESSIONS = 64
_sessions = {}


def _session(bundle, graph):
    """Most tests use a copy of a shared bundle, so sessions are kept by their files' checksums, not their paths."""
    files, weights = bundle.manifest.files, bundle.manifest.weights
    key = files[graph.file], files[weights]
    if key not in _sessions:
        if len(_sessions) == _MAX_SESSIONS:
            del _sessions[next(iter(_sessions))]
        _sessions[key] = _open_session(bundle.path / graph.file, bundle.path / weights)
    return _sessions[key]


def _open_session(graph, weights):
    """Each 16-bit operation is done in float32 and rounded back, as the CPU provider has no kernels for it."""
    model = onnx.load(graph, load_external_data=False)
    nodes = _widened_nodes(model)
    widened = helper.make_graph(nodes, "widened", model.graph.input, model.graph.output, model.graph.initializer)
    model.graph.CopyFrom(widened)
    options = session_options(1)
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights.parent))
    options.enable_mem_pattern = False  # it keeps a plan for every shape that it meets
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _widened_nodes(model):
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in (*inferred.value_info, *inferred.input, *inferred.output)
    }
    types |= {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        result = node.output[0]
        if node.op_type not in _ARITHMETIC or types.get(result) not in _NARROW:
            nodes.append(node)
            continue
        for index, name in enumerate(node.input):
            if types[name] in _NARROW:
                node.input[index] = f"{result}.in{index}"
                nodes.append(helper.make_node("Cast", [name], [node.input[index]], to=TensorProto.FLOAT))
        node.output[0] = f"{result}.wide"
        nodes += [node, helper.make_node("Cast", [node.output[0]], [result], to=types[result])]
    return nodes


def axes_of(graph, shapes):
    axes = {}
    for spec in graph.inputs:
        require(spec.name in shapes, f"the shape of {spec.name} is not set")
        for axis, size in zip(spec.shape, shapes[spec.name], strict=True):
            expected = axis
            if isinstance(axis, str):
                name, _, factor = axis.partition("*")
                expected = axes.setdefault(name, size // int(factor or 1)) * int(factor or 1)
            require(size == expected, f"{spec.name} has {size} where {expected} is needed")
    return axes


def kernel(driver, bundle, name, shapes, addresses):
    """Return a function that runs a graph on exactly these shapes and addresses."""
    graph = bundle.manifest.graphs[name]
    axes, spans = axes_of(graph, shapes), {}
    for spec in graph.tensors:
        require(addresses.get(spec.name), f"the address of {spec.name} is not set")
        require(addresses[spec.name] % 256 == 0, f"the address of {spec.name} is misaligned")
        require(addresses[spec.name] == addresses[spec.buffer], f"{spec.name} is not aliased to {spec.buffer}")
        spans[spec.buffer] = addresses[spec.name], spec.nbytes(axes)
    ordered = sorted(spans.values())
    for (start, size), (following, _) in zip(ordered, ordered[1:], strict=False):  # noqa: RUF007
        require(start + size <= following, "two tensors overlap")
    bound = {spec.name: Binding(spec, spec.resolve(axes), addresses[spec.name]) for spec in graph.tensors}
    session = _session(bundle, graph)

    def run():
        for span in ordered:
            driver.check_range(*span)
        session.run_with_iobinding(bind_session(session, graph, bound, "cpu"))

    return run
