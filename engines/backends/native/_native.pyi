from collections.abc import Mapping, Sequence

from specdec.engines.backends.contract import Array
from specdec.engines.bundle.manifest import Instruction

class Fault(Exception):
    """A shape, an index or an offset is out of bounds."""

class WeightsChanged(Exception):
    """The weights file no longer holds what it held at load."""

def supported_kernels() -> list[str]:
    """List the kernels that this CPU can run, the fastest first."""

class Model:
    def __init__(
        self,
        programs: Mapping[str, tuple[str, str, str, list[Instruction]]],  # the fields of a Program
        weights: bytes,  # the file's path
        kernels: str,
        threads: int,
        slots: int,
        source_capacity: int,  # positions in a slot's caches
        output_capacity: int,
    ) -> None: ...
    @property
    def slot_bytes(self) -> int: ...
    def copy_slot(self, old: int, new: int, filled: Mapping[str, int], /) -> None: ...
    def source_keys(self, slot: int, layer: int, head: int, length: int, /) -> Array: ...

class BoundProgram:
    def __init__(
        self, model: Model, program: str, arrays: Mapping[str, Array], first_slot: int, end_slot: int
    ) -> None: ...
    def run(self) -> None:
        """Run one whole pass, without holding the GIL."""

    def run_and_draft(self, drafter: BoundProgram, end_tokens: Sequence[int], /) -> float | None:
        """Run this verifier, accept greedily, and run the drafter. Return its seconds, or None if all rows ended."""

PANEL: int  # a product writes whole panels of this many outputs

def has_openmp() -> bool:
    """Say whether the process has loaded an OpenMP runtime, as importing torch does on Linux."""

class TrainingMatrix:
    """The right side of an int8 product, which runs on OpenMP's threads."""

    def __init__(self, kernels: str, weights: Array, factors: Array | None, threads: int) -> None:
        """Round `weights`, [outputs, inputs], after dividing each input's weights by its factor."""

    def multiply(self, left: Array, output: Array) -> None:
        """Write left @ weights.T into `output`, whose width is rounded up to a multiple of PANEL."""
