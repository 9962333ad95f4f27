"""Reach a row's verdict from logits that are in host memory."""

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.verifier.bounds import BoundedEdits, log_sum_exp
from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.edits import apply_edits
from specdec.engines.verifier.logprobs import top_tokens


def judge(logits: Array, row: Row, state_row: int) -> Verdict:
    """This edits the logits in place. NumPy's vectorized argmax beats ONNX Runtime's."""
    unedited = logits.copy() if row.wants_logits else None
    bounded = bool(row.edits) and isinstance(row.edits[0], BoundedEdits)
    for index, edits in enumerate(row.edits):
        if edits or bounded:
            apply_edits(logits[index], edits)
    best = logits.argmax(axis=1).tolist()  # a NaN wins, and so shows in the scores
    scores = [logits.item(index, token) for index, token in enumerate(best)]
    verdict = Verdict(best, scores, state_row=state_row, logits=unedited)
    if bounded:
        verdict.best_logprobs = [score - log_sum_exp(each) for score, each in zip(scores, logits, strict=True)]
    if row.wants_ranks:
        drafted = [logits.item(index, token) for index, token in enumerate(row.tokens[1:])]
        verdict.ranks = [int(np.count_nonzero(logits[index] > score)) for index, score in enumerate(drafted)]
        verdict.gaps = [top - score for top, score in zip(scores, drafted, strict=False)]
    if row.top is not None:
        verdict.top = top_tokens(logits[0], row.top)
    return verdict
