"""Fuse runs of ONNX nodes into single PyTorch calls. With few rows, a step's time depends on its number of kernels.

A fused node takes the place of the last node of its run. The others stay, and are dropped once nothing reads them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from specdec.engines.backends.gpu.pytorch.operators import (
    TORCH_TYPES,
    Node,
    cache_places,
    for_product,
    linear,
    write_cache,
)

_MASK_ALIGNMENT = 16  # values in a row of a mask. PyTorch would pad any other length again in every layer


def fuse(nodes: list[Node], constants: Mapping[str, Any]) -> list[Node]:
    fuser = _Fuser(nodes, constants)
    rules: dict[str, Callable[[Node], Node | None]] = {
        "Add": lambda node: fuser.product_with_bias(node) or fuser.residual(node),
        "Cast": fuser.narrow_scaling,
        "MatMul": fuser.attention,
        "TensorScatter": fuser.cache_write,
        "Transpose": fuser.transposed_states,
    }
    for node in nodes:
        fused = rules[node.kind](node) if node.kind in rules else None
        fuser.fused.append(fused or node)
    return fuser.fused


class _Fuser:
    """Each public method is given the last node of a possible run, and returns the fused node or None."""

    def __init__(self, nodes: list[Node], constants: Mapping[str, Any]) -> None:
        self.fused: list[Node] = []
        self._constants = constants
        self._producers = {name: node for node in nodes for name in node.outputs}
        self._normalized = {node.inputs[0] for node in nodes if node.kind.endswith("Normalization")}
        self._shared: set[str] = set()

    def attention(self, node: Node) -> Node | None:
        """softmax(q @ k + biases) @ v"""
        softmax = self._producer(self._before_cast(node.inputs[0]), "Softmax")
        if softmax is None or softmax.attributes.get("axis", -1) != -1:
            return None
        scores = softmax.inputs[0]
        biases = []
        while add := self._producer(scores, "Add"):
            scores, bias = add.inputs
            biases.append(bias)
        product = self._producer(self._before_cast(scores), "MatMul")
        if product is None or not biases:
            return None
        q, transposed_k = product.inputs
        cast = self._producer(node.inputs[0], "Cast")
        dtype = TORCH_TYPES[cast.attributes["to"]] if cast else torch.float32
        mask = self._once(("mask", str(dtype), *biases), _attention_mask, biases, dtype=dtype)
        return Node("", _attention, [q, transposed_k, node.inputs[1], mask], node.outputs)

    def product_with_bias(self, node: Node) -> Node | None:
        """x @ weight + bias"""
        product = self._producer(node.inputs[0], "MatMul")
        if product is None or (self._rank(product.inputs[1]), self._rank(node.inputs[1])) != (2, 1):
            return None
        return Node("", linear, [*product.inputs, node.inputs[1]], node.outputs)

    def residual(self, node: Node) -> Node | None:
        """x + factor * float32(y). PyTorch widens y as it adds, unless x is a scalar."""
        x, branch = node.inputs
        scaled, factor = self._scaling(branch)
        y = self._before_cast(scaled, to=TensorProto.FLOAT)
        if y == scaled or self._rank(x) == 0:
            return None
        return Node("", torch.add, [x, y], node.outputs, {"alpha": factor})

    def narrow_scaling(self, node: Node) -> Node | None:
        """float16(factor * float32(x)), which keeps the input of a large product in range."""
        scaled, factor = self._scaling(node.inputs[0])
        if factor == 1 or node.attributes["to"] != TensorProto.FLOAT16:
            return None
        return Node("", _scale_to_half, [self._before_cast(scaled, TensorProto.FLOAT)], node.outputs, {"by": factor})

    def cache_write(self, node: Node) -> Node:
        """Every layer writes its keys and values at the same places."""
        cache, new, starts = node.inputs
        places = self._once(("places", starts), cache_places, [new, starts])
        return Node("", write_cache, [cache, new, places], node.outputs)

    def transposed_states(self, node: Node) -> Node | None:
        """Make transposed states contiguous once. A sum keeps its first term's strides, so every norm would copy."""
        if node.outputs[0] not in self._normalized:
            return None
        return Node("", lambda x, perm: x.permute(perm).contiguous(), node.inputs, node.outputs, node.attributes)

    def _producer(self, name: str, kind: str) -> Node | None:
        node = self._producers.get(name)
        return node if node is not None and node.kind == kind else None

    def _rank(self, name: str) -> int | None:
        """Return a constant's number of axes, or None if the value is not a constant."""
        return self._constants[name].ndim if name in self._constants else None

    def _before_cast(self, name: str, to: int | None = None) -> str:
        cast = self._producer(name, "Cast")
        return cast.inputs[0] if cast and to in (None, cast.attributes["to"]) else name

    def _scaling(self, name: str) -> tuple[str, float]:
        """Split `name` into a value and a constant factor. The factor is 1 if `name` is not such a product."""
        product = self._producer(name, "Mul")
        if product is None or self._rank(product.inputs[1]) != 0:
            return name, 1
        return product.inputs[0], self._constants[product.inputs[1]].item()

    def _once(self, key: tuple[str, ...], function: Callable[..., Any], inputs: list[str], **attributes: Any) -> str:
        """Return the name of a value that all layers share. The first call adds the node that computes it."""
        name = " ".join(key)
        if name not in self._shared:
            self._shared.add(name)
            self.fused.append(Node("", function, inputs, [name], attributes))
        return name


def _scale_to_half(x: Tensor, by: float) -> Tensor:
    return (x * by).half()


def _attention_mask(*biases: Tensor, dtype: torch.dtype) -> Tensor:
    """Add the biases up into one finite mask in the queries' type, as a GPU's fused attention requires."""
    total = sum(biases[1:], biases[0]).clamp(min=torch.finfo(dtype).min / 2)
    *rows, keys = total.shape
    aligned = total.new_empty((*rows, _MASK_ALIGNMENT * math.ceil(keys / _MASK_ALIGNMENT)), dtype=dtype)
    return aligned[..., :keys].copy_(total)


def _attention(q: Tensor, transposed_k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """The fused kernels need four axes. Cross-attention has three, with the batch and the heads as one."""
    queries, keys, values, bias = (for_product(x if q.ndim == 4 else x[None]) for x in (q, transposed_k.mT, v, mask))
    context = functional.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0).to(q.dtype)
    return context if q.ndim == 4 else context[0]
