"""This is defined in files.py."""

from specdec.runtime.records.files import list_recordings

__all__ = ["list_recordings"]
