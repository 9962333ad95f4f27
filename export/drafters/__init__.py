"""The drafter designs, and the file that holds a trained drafter. Start at heads.py, the shortest design."""

from specdec.export.graphs.targets import onnx_writer as outputs  # noqa: F401  (tests/export/test_parity.py)
