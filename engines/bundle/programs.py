"""These names live in bundle.manifest."""

from specdec.engines.bundle.manifest import Instruction, Program

__all__ = ["Instruction", "Program"]
