"""The end of a drafter's native program, as outputs.py is of its graph."""

from specdec.export.drafters.head import LARGEST_LINK_SCORE, DraftHead
from specdec.export.graphs.native.ops import NativeOps, Operand


def emit_best_tokens(ops: NativeOps, logits: Operand) -> None:
    """For a drafter that scores the whole vocabulary: one candidate at each position."""
    _declare_outputs(ops, 1)
    ops.emit("candidates", input=logits, count=1)


def emit_head(ops: NativeOps, head: DraftHead, states: Operand) -> None:
    count = head.candidate_count
    _declare_outputs(ops, count)
    logits = ops.compute(
        "score_extras",
        len(head.shortlist) + head.extras,
        input=ops.linear(head.common, states),
        states=states,
        extra_rows=ops.lookup(head.vocabulary, ops.tensor("extra_ids", head.extras)),
        extras=head.extras,
        bias=head.extra_bias.item(),
    )
    ops.emit("candidates", input=logits, count=count, shortlist=ops.exact(head.shortlist.int()), extras=head.extras)
    if head.link is not None:
        previous, following = head.link.tables(head.vocabulary.weight)
        candidates = ops.tensor("candidates", count)
        ops.emit(
            "link",
            input=ops.linear(head.link.context, states),
            last=ops.lookup(previous, ops.tensor("last_ids")),
            previous=ops.lookup(previous, candidates),
            following=ops.lookup(following, candidates),
            count=count,
            largest_score=LARGEST_LINK_SCORE,
        )


def _declare_outputs(ops: NativeOps, count: int) -> None:
    for name in ("candidates", "follow", "chances"):
        ops.tensor(name, count)
