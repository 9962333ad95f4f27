"""These names live in verifier."""

from specdec.engines.verifier import open_verifier

__all__ = ["open_verifier"]
