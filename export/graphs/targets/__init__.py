"""The targets that graphs are written for. A new one is a file here and a line in TARGETS."""

from specdec.export.graphs.targets.contract import Target
from specdec.export.graphs.targets.cpu import CpuTarget
from specdec.export.graphs.targets.native import NativeTarget
from specdec.export.graphs.targets.portable import PortableTarget

TARGETS: list[Target] = [
    PortableTarget(),
    CpuTarget(),
    NativeTarget(),
]
