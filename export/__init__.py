"""Turn a checkpoint into a bundle, and train drafters. This package needs the `export` extra."""

from specdec.engines.errors import ExportError, MissingExtraError

try:
    from specdec.export.exporter import export
except ModuleNotFoundError as error:
    raise MissingExtraError(f"Reading checkpoints ({error.name} is not installed)", "export") from error

__all__ = ["ExportError", "export"]
