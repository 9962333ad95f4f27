"""What differs between the CPU graphs and the portable ones, and the verifier that is built from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from specdec.engines.bundle.manifest import Limits
from specdec.export.graphs import caches
from specdec.export.graphs.builder import Graph, Value
from specdec.export.graphs.ops import OnnxOps
from specdec.export.model.transformer import Attend, Transformer


class Step(NamedTuple):
    """Attention for a few new tokens in each row, over caches."""

    positions: Value  # [batch, width]
    attends: tuple[Attend[Value], Attend[Value]]  # to the output so far, and to the source


class Target(NamedTuple):
    suffix: str  # of its files' names
    encoder: Callable[[Any, Transformer, Limits, str], Graph]  # the last argument prefixes the caches' names
    step: Callable[..., Step]  # (ops, limits, anything [batch, width], the caches' prefix, the first cache's layer)
    verifier_axes: tuple[int | str, str]  # of its ids
    verifier_step: Callable[[Any, Limits, Value], Step]
    conclude: Callable[[Graph, Value, int], None]  # from the logits to the verifier's outputs


def verifier_graph(target: Target, ops: OnnxOps, model: Transformer, limits: Limits, states_at: int | None) -> Graph:
    """With `states_at`, it also leaves its final states and those entering that layer on the device, for a drafter."""
    g = ops.graph
    ids = g.input("ids", "int32", target.verifier_axes)
    step, entering = target.verifier_step(ops, limits, ids), list[Value]()
    final = model.decoder.forward(ops, caches.embed(ops, model.decoder, ids, step.positions), *step.attends, entering)
    target.conclude(g, g.cast(ops.linear(model.head, final), "float32"), model.vocab_size)
    if states_at is not None:
        for name, states in (("final", final), ("middle", entering[states_at])):
            copy = g.op("Identity", states)
            g.output(f"states.{name}", copy, [*target.verifier_axes, model.head.weight.shape[1]], "device")
    return g
