"""These are defined in models.py."""

from specdec.runtime.serving.models import named_bundles, open_bundles

__all__ = ["named_bundles", "open_bundles"]
