"""These names live in verifier.logits."""

from specdec.engines.verifier.logits import NO_BOUNDS, PAST_THE_END, BoundedEdits, Bounds, bounds_of, log_sum_exp

__all__ = ["NO_BOUNDS", "PAST_THE_END", "BoundedEdits", "Bounds", "bounds_of", "log_sum_exp"]
