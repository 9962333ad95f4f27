"""These names live in storage."""

from specdec.engines.storage import is_scratch, scratch_folder

__all__ = ["is_scratch", "scratch_folder"]
