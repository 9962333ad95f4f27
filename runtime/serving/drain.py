"""This is defined in transport.py."""

from specdec.runtime.serving.transport import GRACE_SECONDS

__all__ = ["GRACE_SECONDS"]
