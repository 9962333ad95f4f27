"""The drafters' graphs, for either target.

in   ids [batch, width], positions, source_lengths [batch] and caches, as for the verifier
     offsets [batch, width]: which mask a position holds
     state_rows [batch, 1]: the row of the verifier's `states.*` that produced each request's last token
     extra_ids [batch, extras]: the tokens of its source that it may draft besides the shortlist
out  candidates [batch, width, n]: each position's likeliest tokens
     follow, chances [batch, width, n]: after the previous position's candidate j, which of this one's to draft, and
     the chance that it is right. Before position 0 stands the last token, for every j.
"""

from specdec.engines.bundle.manifest import Limits
from specdec.export.drafters.designs import Attached, Drafter, Heads, Independent
from specdec.export.drafters.head import CANDIDATES, DraftHead, Link
from specdec.export.graphs import caches
from specdec.export.graphs.builder import Graph, Value
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets.contract import Target
from specdec.export.model.transformer import Transformer


def drafter_graph(target: Target, ops: OnnxOps, drafter: Drafter | Transformer, limits: Limits) -> Graph:
    g = ops.graph
    ids = g.input("ids", "int32", ["batch", "width"])
    if isinstance(drafter, Transformer):
        step = target.step(ops, limits, ids, "drafter_")
        states = drafter.decoder.forward(ops, caches.embed(ops, drafter.decoder, ids, step.positions), *step.attends)
        best_tokens(g, ops.linear(drafter.head, states))
        return g

    offsets = g.input("offsets", "int32", ["batch", "width"])
    last = g.input("last_ids", "int32", ["batch", 1])
    width = drafter.head.vocabulary.weight.shape[1]
    if isinstance(drafter, Independent):
        step, decoder = target.step(ops, limits, ids, "drafter_"), drafter.model.decoder
        x = drafter.embed(ops, ids, offsets, caches.clamped(ops, decoder, step.positions))
        states = decoder.forward(ops, x, *step.attends)
    else:
        rows = g.input("state_rows", "int32", ["batch", 1])
        final, middle = (
            g.op("Gather", g.input(f"states.{name}", "float32", [limits.state_rows, width], "device"), rows)
            for name in ("final", "middle")
        )
        if isinstance(drafter, Attached):
            start = drafter.begin(ops, final, middle, last)
            ops.new_rows()
            step = target.step(ops, limits, offsets, "", drafter.first_layer)
            states = drafter.decoder.forward(ops, ops.add(start, ops.lookup(drafter.masks, offsets)), *step.attends)
        else:
            assert isinstance(drafter, Heads)
            changes = g.reshape(drafter.changes(ops, final), 0, drafter.config.block, width)
            ops.new_rows()
            places = g.op("Add", g.unsqueeze(offsets, 2), g.constant([0] * width, "int32"))
            states = ops.add(final, g.op("GatherElements", changes, places, axis=1))
    _head(ops, drafter.head, states, last, offsets)
    return g


def best_tokens(g: Graph, logits: Value) -> None:
    """The outputs of a drafter that scores the whole vocabulary."""
    top, columns = _top(g, g.op("Softmax", g.cast(logits, "float32"), axis=-1), 1)
    _outputs(g, columns, g.op("Sub", columns, columns), top, 1)


def _top(g: Graph, chances: Value, count: int) -> tuple[Value, Value]:
    top, columns = g.multi("TopK", [chances, g.constant([count])], 2, axis=-1)
    return top, g.cast(Value(columns.name, "int64"), "int32")


def _outputs(g: Graph, candidates: Value, follow: Value, chances: Value, count: int) -> None:
    for name, value in (("candidates", candidates), ("follow", follow), ("chances", chances)):
        g.output(name, value, ["batch", "width", count])


def _head(ops: OnnxOps, head: DraftHead, states: Value, last: Value, offsets: Value) -> None:
    g = ops.graph
    common = g.cast(ops.linear(head.common, states), "float32")
    extra_ids = g.input("extra_ids", "int32", ["batch", head.extras])
    rows = g.op("Transpose", ops.lookup(head.vocabulary, extra_ids), perm=[0, 2, 1])
    ops.enter(head)
    extra = g.op("Add", g.op("MatMul", states, rows), ops.exact("extra_bias", head.extra_bias))
    listed = len(head.shortlist)
    count = min(CANDIDATES, listed + head.extras) if head.link else 1
    top, columns = _top(g, g.op("Softmax", g.op("Concat", common, extra, axis=2), axis=-1), count)

    boundary, zero = g.constant(listed, "int32"), g.constant(0, "int32")
    shortlist = g.constant([*head.shortlist.tolist(), *[0] * head.extras], "int32")
    beyond = g.op("Max", g.op("Sub", columns, boundary), zero)
    from_source = g.reshape(g.op("GatherElements", extra_ids, g.reshape(beyond, 0, -1), axis=1), 0, -1, count)
    is_listed = g.op("Less", columns, boundary, dtype="bool")
    candidates = g.op("Where", is_listed, g.op("Gather", shortlist, columns), from_source, dtype="int32")
    if head.link is None:
        _outputs(g, candidates, g.op("Sub", columns, columns), top, 1)
        return

    # Position i follows the candidates of position i - 1, and position 0 the last token.
    first = g.op("Add", g.unsqueeze(last, 2), g.constant([0] * count, "int32"))
    earlier = g.op("Add", g.unsqueeze(offsets, 2), g.constant([0] * count, "int32"))
    previous = g.op("GatherElements", g.op("Concat", first, candidates, axis=1), earlier, axis=1)
    factors = g.op(
        "Exp", g.op("Min", _link_scores(ops, head, head.link, states, previous, candidates), g.constant(30, "float32"))
    )
    weights = g.op("Mul", factors, g.unsqueeze(top, 2))  # [batch, width, previous, next]
    axis = g.constant([-1])
    rest = g.op("Max", g.op("Sub", g.constant(1, "float32"), g.op("ReduceSum", top, axis)), g.constant(1e-6, "float32"))
    total = g.op("Add", g.op("ReduceSum", weights, axis, keepdims=0), rest)
    follow = g.cast(g.op("ArgMax", weights, dtype="int64", axis=3, keepdims=0), "int32")
    _outputs(g, candidates, follow, g.op("Div", g.op("ReduceMax", weights, axis, keepdims=0), total), count)


def _link_scores(ops: OnnxOps, head: DraftHead, link: Link, states: Value, previous: Value, candidates: Value) -> Value:
    g, tables = ops.graph, link.tables(head.vocabulary.weight)
    context = g.unsqueeze(ops.linear(link.context, states), 2)
    before, after = (
        ops.lookup(ops.adopt(link, name, table), ids)
        for (name, table), ids in zip(tables.items(), (previous, candidates), strict=True)
    )
    ops.enter(link)
    return g.op("MatMul", g.op("Relu", ops.add(context, before)), g.op("Transpose", after, perm=[0, 1, 3, 2]))
