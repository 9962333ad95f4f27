"""The former home of `choose_limits`."""

from specdec.export.exporter import choose_limits

__all__ = ["choose_limits"]
