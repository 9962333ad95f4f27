"""These names live in verifier.contract."""

from specdec.engines.verifier.contract import judge

__all__ = ["judge"]
