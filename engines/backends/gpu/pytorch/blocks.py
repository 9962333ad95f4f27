"""Compute the runs of nodes that make large temporary tensors one block at a time, so that they fit a CPU's cache.

Unlike fusion, this runs the graph's own nodes, so every value still rounds and overflows where the graph says. As in
fusion, the new node takes the place of the last node of its run, and the others are dropped once nothing reads them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from specdec.engines.backends.gpu.pytorch.operators import Node

_BLOCK_VALUES = 1 << 20
_MANY_ROWS = 256  # with this many, a product takes far longer than converting its weight


def in_blocks(nodes: list[Node], constants: Mapping[str, Any]) -> list[Node]:
    producers = {name: node for node in nodes for name in node.outputs}

    def leading_to(name: str, *kinds: str) -> list[Node]:
        """List the nodes of these kinds that lead to a value, each through its first input."""
        node = producers.get(name)
        return [*leading_to(node.inputs[0], *kinds), node] if node is not None and node.kind in kinds else []

    def replacement(node: Node) -> Node:
        if node.kind == "Gather" and (run := leading_to(node.inputs[0], "DequantizeLinear")):
            return _lookup(run[0], node) if run[0].attributes["axis"] == 0 else node
        if node.kind != "MatMul":
            return node
        run = [*leading_to(node.inputs[1], "Cast", "DequantizeLinear", "Transpose"), node]
        weight = run[0].inputs[0] if len(run) > 1 else node.inputs[1]
        if weight in constants and constants[weight].ndim == 2:
            return _weight_product(run, weight)
        run = leading_to(node.inputs[0], "Add", "Cast", "Softmax")
        softmax_axes = [each.attributes.get("axis", -1) for each in run if each.kind == "Softmax"]
        if softmax_axes == [-1] and (scores := leading_to(run[0].inputs[0], "MatMul")):
            return _attention([scores[-1], *run, node])
        return node

    return [replacement(node) for node in nodes]


def _lookup(dequantize: Node, gather: Node) -> Node:
    """Dequantize only the rows of a table that are read."""

    def compute(table: Tensor, scales: Tensor, indices: Tensor) -> Any:
        rows = (gather.function(each, indices.flatten()) for each in (table, scales))
        return dequantize.function(*rows, axis=0).view(*indices.shape, -1)

    return Node("", compute, [*dequantize.inputs, gather.inputs[1]], gather.outputs)


def _weight_product(run: list[Node], weight: str) -> Node:
    """Convert a weight and multiply by it, a few of its outputs at a time."""
    x = run[-1].inputs[0]
    axes = {node.inputs[1]: 0 for node in run if node.kind == "DequantizeLinear"}  # a scale for each output
    axes[weight] = 0 if any(node.kind == "Transpose" for node in run) else 1
    names = _inputs_of(run)

    def compute(*inputs: Tensor) -> Tensor:
        values = dict(zip(names, inputs, strict=True))
        width = values[x].shape[-1]
        outputs = values[weight].shape[axes[weight]]
        step = outputs if values[x].numel() >= _MANY_ROWS * width else _BLOCK_VALUES // width
        return _compute_blocks(run, values, axes, outputs, step, result_axis=-1)

    return Node("", compute, names, run[-1].outputs)


def _attention(run: list[Node]) -> Node:
    """Compute softmax(q @ k + biases) @ v, a few heads at a time. The heads are the third axis from the end."""
    names = _inputs_of(run)

    def compute(*inputs: Tensor) -> Tensor:
        values = dict(zip(names, inputs, strict=True))
        q, transposed_k = (values[name] for name in run[0].inputs)
        heads = q.shape[-3]
        scores_per_head = q[..., 0, :, 0].numel() * transposed_k.shape[-1]
        axes = {name: -3 for name, value in values.items() if value.shape[-3:-2] == (heads,)}  # the others broadcast
        return _compute_blocks(run, values, axes, heads, _BLOCK_VALUES // scores_per_head, result_axis=-3)

    return Node("", compute, names, run[-1].outputs)


def _inputs_of(run: list[Node]) -> list[str]:
    computed = {name for node in run for name in node.outputs}
    return list(dict.fromkeys(name for node in run for name in node.inputs if name not in computed))


def _compute_blocks(
    run: list[Node], inputs: Mapping[str, Tensor], axes: Mapping[str, int], size: int, step: int, result_axis: int
) -> Tensor:
    """Split the inputs that `axes` names into blocks of `step`, compute `run` on each, and join the results."""
    step = max(step, 1)
    results = []
    for start in range(0, size, step):
        blocks = {name: inputs[name].narrow(axis, start, min(step, size - start)) for name, axis in axes.items()}
        values = {**inputs, **blocks}
        for node in run:
            node.compute(values)
        results.append(values[run[-1].outputs[0]])
    return results[0] if len(results) == 1 else torch.cat(results, result_axis)
