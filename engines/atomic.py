"""These names live in storage."""

from specdec.engines.storage import replacing

__all__ = ["replacing"]
