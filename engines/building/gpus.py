"""These names live in building.targets."""

from specdec.engines.building.targets import capability_of

__all__ = ["capability_of"]
