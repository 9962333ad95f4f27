"""The end of the portable verifier. It reduces the logits on the GPU, so that only a few numbers reach the host.

write_verdict     logits, edits, next_ids -> best, scores, ranks, gaps; for speech also bounds -> best_logprobs
write_acceptance  best, next_ids, forced_ids, draft_lengths -> next.positions, next.last_ids, next.state_rows
write_ranking     logits, edits -> top_ids, top_scores, top_logprobs, normalizers, named_logprobs
"""

import math

from specdec.engines.bundle.signatures import NOT_FORCED
from specdec.engines.verifier.logits import BANNED, NO_BOUNDS
from specdec.export.graphs.builder import Graph, Value


def write_verdict(g: Graph, logits: Value, vocab_size: int) -> Value:
    """Apply the rules, and find the best tokens, which are also returned."""
    g.output("logits", logits, vocab_size)
    edited = _apply_edits(g, logits, vocab_size)
    g.block = "verdict"
    last_axis = g.constant([2])
    best = g.cast(g.op("ArgMax", edited, dtype="int64", axis=2, keepdims=0), "int32")
    best = g.clamp(best, vocab_size - 1)  # ArgMax over NaNs can give any index, and other graphs look it up
    top = g.op("Squeeze", g.op("GatherElements", edited, g.unsqueeze(best, 2), axis=2), last_axis)
    # A maximum may skip a NaN, but a sum never does. So total - total is 0 for a healthy row, and NaN otherwise.
    total = g.op("ReduceSum", logits, last_axis, keepdims=0)
    g.output("best", best)
    g.output("scores", g.op("Add", top, g.op("Sub", total, total)))

    if g.declares("bounds"):
        highest = g.unsqueeze(top, 2)
        g.output("best_logprobs", g.op("Squeeze", g.op("Sub", highest, _log_sum_exp(g, edited, highest)), last_axis))

    drafted = g.op("GatherElements", edited, g.unsqueeze(g.input("next_ids"), 2), axis=2)
    better = g.cast(g.op("Greater", edited, drafted, dtype="bool"), "float32")
    g.output("ranks", g.cast(g.op("ReduceSum", better, last_axis, keepdims=0), "int32"))
    g.output("gaps", g.op("Sub", top, g.op("Squeeze", drafted, last_axis)))
    return best


def write_acceptance(g: Graph, best: Value) -> None:
    """Accept drafted tokens up to the first that the verifier would not choose, as the host does in greedy search."""
    g.block = "acceptance"
    forced = g.input("forced_ids")
    is_free = g.op("Equal", forced, g.constant(NOT_FORCED, "int32"), dtype="bool")
    chosen = g.op("Where", is_free, best, forced, dtype="int32")
    agrees = g.op("Equal", chosen, g.input("next_ids"), dtype="bool")
    draft_lengths = g.unsqueeze(g.input("draft_lengths"), 1)
    stops = g.op("Where", agrees, draft_lengths, g.input("width_range"), dtype="int32")
    accepted = g.op("Min", g.op("ReduceMin", stops, g.constant([1])), draft_lengths)  # [batch, 1]
    new_tokens = g.op("Add", g.op("Squeeze", accepted, g.constant([1])), g.constant(1, "int32"))
    g.output("next.positions", g.op("Add", g.input("positions"), new_tokens))
    g.output("next.last_ids", g.op("GatherElements", chosen, accepted, axis=1))
    g.output("next.state_rows", g.op("Add", g.unsqueeze(g.input("first_state_rows"), 1), accepted))


def write_ranking(g: Graph, vocab_size: int) -> None:
    logits = g.input("logits", vocab_size)
    g.block = "logprobs"
    last_axis = g.constant([2])
    normalizer = _log_sum_exp(g, logits, g.op("ReduceMax", logits, last_axis))
    is_beam = g.cast(g.unsqueeze(g.input("is_beam"), 1, 2), "float32")
    scores = _apply_edits(g, g.op("Sub", logits, g.op("Mul", normalizer, is_beam)), vocab_size)

    def logprobs(ids: Value) -> Value:
        return g.op("Sub", g.op("GatherElements", logits, ids, axis=2), normalizer)

    g.block = "ranking"
    top_scores, top_ids = g.multi("TopK", [scores, g.sizes(g.input("top_range"), 0, 1)], 2, axis=-1)
    top_ids = g.clamp(g.cast(Value(top_ids.name, "int64"), "int32"), vocab_size - 1)
    g.output("top_ids", top_ids)
    g.output("top_scores", top_scores)
    g.output("top_logprobs", logprobs(top_ids))
    g.output(
        "normalizers", g.op("Squeeze", _log_sum_exp(g, scores, g.op("ReduceMax", top_scores, last_axis)), last_axis)
    )
    named = [g.unsqueeze(g.input(name), 2) for name in ("best", "next_ids", "forced_ids")]
    g.output("named_logprobs", logprobs(g.clamp(g.op("Concat", *named, axis=2), vocab_size - 1)))


def _log_sum_exp(g: Graph, values: Value, highest: Value) -> Value:
    """[batch, width, n] -> [batch, width, 1]"""
    total = g.op("ReduceSum", g.op("Exp", g.op("Sub", values, highest)), g.constant([2]))
    return g.op("Add", g.op("Log", total), highest)


def _apply_edits(g: Graph, logits: Value, vocab_size: int) -> Value:
    g.block = "rules"
    tokens = g.input("edit_ids")
    factors = g.input("edit_factors")
    old = g.op("GatherElements", logits, tokens, axis=2)
    negative = g.op("Less", old, g.constant(0, "float32"), dtype="bool")
    penalized = g.op("Where", negative, g.op("Mul", old, factors), g.op("Div", old, factors), dtype="float32")
    banned = g.op("Equal", factors, g.constant(BANNED, "float32"), dtype="bool")
    new = g.op("Where", banned, g.constant(-math.inf, "float32"), penalized, dtype="float32")
    edited = g.op("ScatterElements", logits, tokens, new, axis=2)
    return _apply_bounds(g, edited, vocab_size) if g.declares("bounds") else edited


def _apply_bounds(g: Graph, logits: Value, vocab_size: int) -> Value:
    """Apply a speech model's timestamp rules, as engines/verifier/logits.py does."""
    count = len(NO_BOUNDS)
    bounds = g.multi("Split", [g.input("bounds", count)], count, axis=2, num_outputs=count)
    tokens = g.constant(range(vocab_size), "int32")
    banned = g.constant(-math.inf, "float32")
    last_axis = g.constant([2])

    def only(first: Value, end: Value) -> Value:
        below_end = g.op("Where", g.op("Less", tokens, end, dtype="bool"), logits, banned, dtype="float32")
        return g.op("Where", g.op("Less", tokens, first, dtype="bool"), banned, below_end, dtype="float32")

    text = only(*bounds[:2])
    timestamps = only(*bounds[2:])
    allowed = g.op("Max", text, timestamps)
    highest = g.op("ReduceMax", allowed, last_axis)
    together = _log_sum_exp(g, timestamps, highest)
    are_likelier = g.op("Greater", together, g.op("ReduceMax", text, last_axis), dtype="bool")
    return g.op("Where", are_likelier, timestamps, allowed, dtype="float32")
