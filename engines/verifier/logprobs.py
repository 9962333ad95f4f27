"""These names live in verifier.logits."""

from specdec.engines.verifier.logits import (
    Ranking,
    TopToken,
    TopWanted,
    likeliest_tokens,
    log_softmax,
    logprobs_of,
    top_tokens,
)

__all__ = ["Ranking", "TopToken", "TopWanted", "likeliest_tokens", "log_softmax", "logprobs_of", "top_tokens"]
