"""The former home of `has_vocabulary`."""

from specdec.export.checkpoints.tokenizer import has_vocabulary

__all__ = ["has_vocabulary"]
