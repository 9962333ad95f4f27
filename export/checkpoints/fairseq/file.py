"""The former home of `read_fairseq_file`."""

from specdec.export.checkpoints.fairseq.models import UNKNOWN, read_fairseq_file

__all__ = ["UNKNOWN", "read_fairseq_file"]
