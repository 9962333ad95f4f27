"""Read a portable ONNX graph as a list of PyTorch calls, with a function for each operator that export writes.

A function takes a node's inputs in order and its attributes by name. None of them reads a value back from the device
or makes a tensor from host data, since a CUDA graph could not replay that.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional

from specdec.engines.backends.contract import Array
from specdec.engines.errors import DeviceError

_signature = cache(inspect.signature)

TORCH_TYPES: dict[int, torch.dtype] = {
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.BOOL: torch.bool,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.INT8: torch.int8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


def for_product(x: Tensor) -> Tensor:
    """On a CPU, convert a factor to float32, since few CPUs multiply 16-bit matrices fast. The product is rounded."""
    return x.float() if x.is_cpu else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x @ weight + bias. Unless x is flattened, PyTorch may reread the [in, out] weight for each row."""
    rows = for_product(x.flatten(0, -2))
    y = rows @ for_product(weight) if bias is None else torch.addmm(for_product(bias), rows, for_product(weight))
    return y.to(x.dtype).view(*x.shape[:-1], -1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b) if b.ndim == 2 else (for_product(a) @ for_product(b)).to(a.dtype)


def _dequantize(x: Tensor, scales: Tensor, axis: int) -> Tensor:
    widened = x.float() if x.is_cpu else x  # a CPU converts int8 to float16 faster through float32
    return widened.to(scales.dtype).mul_(scales.unsqueeze(1 - axis))


def _gather(table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return table.index_select(axis, indices.flatten()).view(
        *table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]
    )


def _reshape(x: Tensor, shape: list[int]) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])  # a 0 keeps the axis's size


def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(axes):
        x = x.unsqueeze(axis)
    return x


def _slice(x: Tensor, starts: list[int], ends: list[int], axes: list[int], steps: list[int] | None = None) -> Tensor:
    ranges = [slice(None)] * x.ndim
    for index, axis in enumerate(axes):
        ranges[axis] = slice(starts[index], ends[index], steps[index] if steps else 1)
    return x[tuple(ranges)]


def _pad(x: Tensor, pads: list[int]) -> Tensor:
    """ONNX lists every axis's start and then every end. PyTorch takes pairs, from the last axis to the first."""
    pairs = zip(pads[: x.ndim], pads[x.ndim :], strict=True)
    return functional.pad(x, [size for pair in reversed(list(pairs)) for size in pair])


def cache_places(new: Tensor, starts: Tensor) -> Tensor:
    """Return the cache position of each of the `new` keys or values, as [batch, 1, width, 1]."""
    return starts.view(-1, 1, 1, 1) + torch.arange(new.shape[2], device=new.device).view(-1, 1)


def write_cache(cache: Tensor, new: Tensor, places: Tensor) -> Tensor:
    """Write into the cache in place, since a graph's output for a cache is always bound to the cache's own memory."""
    bits = torch.int16 if cache.itemsize == 2 else torch.int32  # as floats, a CPU would convert the whole cache
    cache.view(bits).scatter_(2, places.expand_as(new), new.view(bits))
    return cache


def _cumulative_sum(x: Tensor, axis: int, exclusive: int = 0) -> Tensor:
    sums = x.cumsum(axis, dtype=x.dtype)
    return sums - x if exclusive else sums


# For these operators, the inputs after the first are sizes and axes, and are passed as Python numbers.
WITH_SIZES: dict[str, Callable[..., Any]] = {
    "CumSum": _cumulative_sum,
    "Pad": _pad,
    "ReduceMax": lambda x, axes, keepdims=1: x.amax(axes, bool(keepdims)),
    "ReduceMin": lambda x, axes, keepdims=1: x.amin(axes, bool(keepdims)),
    "ReduceSum": lambda x, axes, keepdims=1: x.sum(axes, bool(keepdims), dtype=x.dtype),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "TopK": lambda x, count, axis=-1: x.topk(count[0], axis),
    "Unsqueeze": _unsqueeze,
}

OPERATORS: dict[str, Callable[..., Any]] = WITH_SIZES | {
    "Add": lambda a, b: a + b,
    "ArgMax": lambda x, axis=0, keepdims=1: x.argmax(axis, bool(keepdims)),
    "Cast": lambda x, to: x.to(TORCH_TYPES[to]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "DequantizeLinear": _dequantize,
    "Div": lambda a, b: a / b,
    "Equal": lambda a, b: a == b,
    "Exp": lambda x: x.exp(),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long()),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Greater": lambda a, b: a > b,
    "Identity": lambda x: x,
    "LayerNormalization": lambda x, weight, bias, epsilon: functional.layer_norm(
        x, weight.shape, weight, bias, epsilon
    ),
    "Less": lambda a, b: a < b,
    "Log": lambda x: x.log(),
    "MatMul": matmul,
    "Max": lambda a, b: torch.maximum(a, b),
    "Min": lambda a, b: torch.minimum(a, b),
    "Mul": lambda a, b: a * b,
    "RMSNormalization": lambda x, weight, epsilon: functional.rms_norm(x, weight.shape, weight, epsilon),
    "Relu": lambda x: x.relu(),
    "ScatterElements": lambda x, indices, new, axis=0: x.scatter(axis, indices.long(), new),
    "Shape": lambda x, start=0, end=None: list(x.shape[start:end]),
    "Sigmoid": lambda x: x.sigmoid(),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": lambda x, num_outputs, axis=0: x.chunk(num_outputs, axis),
    "Sub": lambda a, b: a - b,
    "TensorScatter": lambda cache, new, starts: write_cache(cache, new, cache_places(new, starts)),
    "Transpose": lambda x, perm: x.permute(perm),
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}


@dataclass
class Node:
    """One PyTorch call, with the names of the values that it reads and writes."""

    kind: str  # its ONNX operator; empty for a node that was fused from several
    function: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)

    def compute(self, values: dict[str, Any]) -> None:
        """Read the node's inputs from `values`, and add its outputs to them."""
        result = self.function(*[values[name] for name in self.inputs], **self.attributes)
        if len(self.outputs) == 1:
            values[self.outputs[0]] = result
        else:
            values.update(zip(self.outputs, result, strict=True))


def read_graph(path: Path, weights: Array) -> tuple[list[Node], dict[str, Any]]:
    """Return the nodes in order, and the constants by name. A weight is a view of `weights`, the mapped file."""
    graph = onnx.load(path, load_external_data=False).graph
    if lacking := sorted(set(filter(None, map(_unsupported, graph.node)))):
        raise DeviceError(
            f"The torch back end cannot run {path}, since it lacks {'; '.join(lacking)}. If a later release wrote the "
            "bundle, upgrade specdec-export; otherwise export it again."
        )
    constants: dict[str, Any] = {tensor.name: _tensor(tensor, weights) for tensor in graph.initializer}
    nodes = []
    for given in graph.node:
        node = Node(given.op_type, OPERATORS[given.op_type], list(given.input), list(given.output), _attributes(given))
        if node.kind in WITH_SIZES:
            for index, name in enumerate(node.inputs):
                if index > 0 and name in constants:
                    node.inputs[index] = f"{name} as numbers"
                    constants[node.inputs[index]] = constants[name].tolist()
        nodes.append(node)
    return nodes, constants


def _unsupported(node: onnx.NodeProto) -> str | None:
    """Name the operator, or the form of it, if no function here can compute this node."""
    if node.domain or node.op_type not in OPERATORS:
        return f"the operator {node.domain}{'.' if node.domain else ''}{node.op_type}"
    try:
        _signature(OPERATORS[node.op_type]).bind(*node.input, **_attributes(node))
    except TypeError as error:
        return f"a form of {node.op_type} ({error})"
    return None


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def _tensor(tensor: onnx.TensorProto, weights: Array) -> Tensor:
    if tensor.external_data:
        place = {entry.key: entry.value for entry in tensor.external_data}
        start = int(place["offset"])
        data = torch.from_numpy(weights[start : start + int(place["length"])])
    else:
        data = torch.frombuffer(bytearray(tensor.raw_data), dtype=torch.uint8)
    return data.view(TORCH_TYPES[tensor.data_type]).view(tuple(tensor.dims))
