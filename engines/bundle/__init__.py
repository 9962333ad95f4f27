"""A bundle on disk: its manifest, its files, and the signatures of its graphs."""

from specdec.engines.bundle.files import Bundle

__all__ = ["Bundle"]
