"""These names live in verifier.logits."""

from specdec.engines.verifier.logits import BANNED, Edits, apply_biases, apply_edits

__all__ = ["BANNED", "Edits", "apply_biases", "apply_edits"]
