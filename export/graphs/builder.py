"""Build an ONNX graph node by node, and save it."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from specdec.engines.bundle.manifest import ITEM_BYTES, DataType, GraphSpec, TensorSpec
from specdec.engines.bundle.signatures import Signature
from specdec.export.graphs.weights import WEIGHTS, Stored

OPSET = 24  # the first with TensorScatter, and one that both ONNX Runtime and TensorRT take
ORT = "com.microsoft"

ONNX_TYPES = {
    "bfloat16": TensorProto.BFLOAT16,
    "bool": TensorProto.BOOL,
    "float16": TensorProto.FLOAT16,
    "float32": TensorProto.FLOAT,
    "int8": TensorProto.INT8,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "uint8": TensorProto.UINT8,
}


class Value(NamedTuple):
    name: str
    dtype: str


class Graph:
    """An ONNX graph with the inputs and outputs of a signature. `sizes` fill in the signature's FIXED axes."""

    def __init__(self, signature: Signature) -> None:
        self.block = "inputs"  # the start of the names of the next nodes
        self.results: dict[str, Value] = {}  # by the output's name. Setting an output again replaces it
        self._declared_inputs = {tensor.name: tensor for tensor in signature.inputs}
        self._declared_outputs = {tensor.name: tensor for tensor in signature.outputs}
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._constants: dict[Any, Value] = {}
        self._weights: dict[Stored, Value] = {}
        self._inputs: dict[str, TensorSpec] = {}
        self._outputs: dict[str, TensorSpec] = {}
        self._uses: Counter[str] = Counter()

    def input(self, name: str, *sizes: int) -> Value:
        return self._add_input(self._declared_inputs[name].sized(*sizes))

    def declares(self, name: str) -> bool:
        return name in self._declared_inputs

    def cache(self, name: str, dtype: str, shape: Sequence[int | str]) -> Value:
        return self._add_input(TensorSpec(name, cast(DataType, dtype), tuple(shape), "cache"))

    def _add_input(self, spec: TensorSpec) -> Value:
        self._inputs[spec.name] = spec
        return Value(spec.name, spec.dtype)

    def output(self, name: str, value: Value, *sizes: int) -> None:
        self._add_output(self._declared_outputs[name].sized(*sizes), value)

    def encoded(self, name: str, value: Value, shape: Sequence[int | str]) -> None:
        """Declare `value` an output that the back end copies into the cache `name`."""
        self._add_output(TensorSpec(name, cast(DataType, value.dtype), tuple(shape), "encoded"), value)

    def update(self, cache: Value, value: Value) -> None:
        """Declare `value` an output that is bound to the memory of the input `cache`."""
        spec = self._inputs[cache.name]
        self._add_output(TensorSpec(f"{spec.name}.out", spec.dtype, spec.shape, spec.role, aliases=spec.name), value)

    def _add_output(self, spec: TensorSpec, value: Value) -> None:
        self._outputs[spec.name] = spec
        self.results[spec.name] = value

    def constant(self, value: Any, dtype: str = "int64") -> Value:
        array = np.asarray(value, helper.tensor_dtype_to_np_dtype(ONNX_TYPES[dtype]))
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"c{len(self._constants)}"
            self._initializers[name] = numpy_helper.from_array(array, name)
            self._constants[key] = Value(name, dtype)
        return self._constants[key]

    def weight(self, name: str, stored: Stored) -> Value:
        """Add a stored tensor. A tensor that is added twice, as tied embeddings are, keeps its first name."""
        if stored in self._weights:
            return self._weights[stored]
        self._weights[stored] = Value(name, stored.dtype)
        tensor = TensorProto(name=name, data_type=ONNX_TYPES[stored.dtype], dims=stored.shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", WEIGHTS), ("offset", stored.offset), ("length", stored.length)):
            tensor.external_data.add(key=key, value=str(value))
        self._initializers[name] = tensor
        return self._weights[stored]

    def rows(self, stored: Stored, ids: Value) -> Value | None:
        """Add an input that the back end fills with a table's rows for `ids`. Return None unless `ids` is an input."""
        if ids.name not in self._inputs:
            return None
        shape = (*self._inputs[ids.name].shape, stored.shape[1])
        dtype = cast(DataType, stored.dtype)
        return self._add_input(TensorSpec(f"{ids.name}.rows", dtype, shape, "rows", table=(ids.name, stored.offset)))

    def multi(
        self, kind: str, inputs: Sequence[Value | None], count: int, dtype: str | None = None, **attributes: Any
    ) -> list[Value]:
        """Add a node with `count` outputs. They have the first input's type, unless `dtype` is given."""
        stem = f"{self.block}/{kind}"
        name = f"{stem}.{self._uses[stem]}" if self._uses[stem] else stem
        self._uses[stem] += 1
        dtype = dtype or next(value.dtype for value in inputs if value)
        outputs = [Value(f"t{len(self._nodes)}.{index}", dtype) for index in range(count)]
        names = [value.name if value else "" for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [value.name for value in outputs], name, **attributes))
        return outputs

    def op(self, kind: str, *inputs: Value | None, dtype: str | None = None, **attributes: Any) -> Value:
        return self.multi(kind, inputs, 1, dtype, **attributes)[0]

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.op("Cast", x, dtype=dtype, to=ONNX_TYPES[dtype])

    def reshape(self, x: Value, *shape: int) -> Value:
        """Reshape `x`. A 0 keeps the size of that axis."""
        return self.op("Reshape", x, self.constant(shape))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.op("Unsqueeze", x, self.constant(axes))

    def swap_axes(self, x: Value) -> Value:
        """Exchange the first two of three axes, as between [batch, length, width] and [length, batch, width]."""
        return self.op("Transpose", x, perm=[1, 0, 2])

    def zeros_like(self, x: Value) -> Value:
        """Make integer zeros. Like `repeat`, this reads no shape, so a CUDA graph can capture it."""
        return self.op("Sub", x, x)

    def repeat(self, x: Value, count: int) -> Value:
        """int32 [batch, length] -> [batch, length, count]"""
        return self.op("Add", self.unsqueeze(x, 2), self.constant([0] * count, "int32"))

    def clamp(self, x: Value, highest: int) -> Value:
        """Limit int32 values to the range from 0 to `highest`."""
        return self.op("Min", self.op("Max", x, self.constant(0, "int32")), self.constant(highest, "int32"))

    def sizes(self, x: Value, start: int, end: int) -> Value:
        return self.op("Shape", x, dtype="int64", start=start, end=end)

    def count_to(self, size: Value) -> Value:
        """Make the int32 vector 0, 1, ..., size - 1. `size` has one element."""
        numbers = self.op("Range", self.constant(0), self.cast(self.op("Squeeze", size), "int64"), self.constant(1))
        return self.cast(numbers, "int32")

    def save(self, folder: Path, name: str, product_type: str) -> GraphSpec:
        """Write the graph, without the nodes, inputs and weights that no output depends on."""
        outputs = tuple(self._outputs.values())
        output_names = {value.name: output for output, value in self.results.items()}
        needed = set(self._outputs)
        nodes = []
        for node in reversed(self._nodes):
            for names in (node.input, node.output):
                names[:] = [output_names.get(each, each) for each in names]
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        needed.update(spec.table[0] for spec in self._inputs.values() if spec.table)
        inputs = tuple(spec for spec in self._inputs.values() if spec.name in needed)

        def declared(specs: Sequence[TensorSpec]) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(spec.name, ONNX_TYPES[spec.dtype], spec.shape) for spec in specs]

        initializers = [tensor for key, tensor in self._initializers.items() if key in needed]
        graph = helper.make_graph(nodes[::-1], name, declared(inputs), declared(outputs), initializers)
        opsets = [helper.make_opsetid("", OPSET)]
        if any(node.domain == ORT for node in nodes):
            opsets.append(helper.make_opsetid(ORT, 1))
        model = helper.make_model(graph, opset_imports=opsets, ir_version=11, producer_name="specdec-export")
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
        weight_bytes = sum(_gpu_bytes(tensor, product_type) for tensor in initializers)
        return GraphSpec(f"{name}.onnx", inputs, outputs, weight_bytes)


def _gpu_bytes(tensor: TensorProto, product_type: str) -> int:
    """Count a weight's bytes in GPU memory, where ONNX Runtime widens it to the products' type as it loads."""
    stored_bytes = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return math.prod(tensor.dims) * max(stored_bytes, ITEM_BYTES[product_type])
