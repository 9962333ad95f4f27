"""The interface of a back end."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from specdec.engines.bundle.manifest import GraphSpec
from specdec.engines.bundle.signatures import Layout, Signature

Array = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Call:
    """A graph bound to buffers at fixed shapes. Fill the inputs in `host`, `run`, then read the outputs there.

    `host` has every host tensor of the graph's signature. The arrays are views of buffers that calls share, so
    they are valid only until the next call is filled or run.
    """

    host: Mapping[str, Array]
    run: Callable[[], None]


class Backend(Protocol):
    """Owns the buffers and the KV caches, and runs a bundle's graphs over them."""

    name: str
    device: str
    is_gpu: bool  # true for the GPU back end, also where the CPU emulates it
    layout: Layout  # of the graphs that it runs
    graphs: Mapping[str, GraphSpec]
    signatures: Mapping[str, Signature]  # of those graphs
    slots: int  # how many hypotheses the KV caches hold

    def round_up(self, axis: str, size: int) -> int:
        """Return the size, at least `size`, at which this back end runs a dynamic axis in the coming step."""

    def bind(self, graph: str, axes: Mapping[str, int], first_slot: int = 0) -> Call:
        """Bind a graph's rows to consecutive cache slots. Binding the same shapes again is cheap."""

    def copy_slot(self, old: int, new: int, filled: Mapping[str, int]) -> None:
        """Copy slot `old` to `new`. `filled` says how many positions of each kind of cache to copy."""

    def source_keys(self, slot: int, layer: int, head: int, length: int) -> Array:
        """Copy one head's keys out of a slot's cross-attention KV cache, as float32 [head size, length]."""

    def clear_slot(self, slot: int) -> None:
        """Zero a slot's caches."""

    def close(self) -> None:
        """Free everything. Calls that were bound must not be used again."""


class Chained(NamedTuple):
    """The result of `run_chain`."""

    logits: dict[int, Array]  # by slot; these are copies that the caller may keep
    drafter_seconds: float


class PaddedBackend(Backend, Protocol):
    """A back end that runs the portable graphs, and keeps logits on the device. No two graphs share a host array."""

    def run_chain(
        self, rows: int, verifier: Call, ranking: Call | None, drafter: Call | None, logits: Mapping[int, int]
    ) -> Chained:
        """Run a step's calls one after another, and synchronize once.

        `logits` maps a slot to the number of its tokens whose logits are downloaded.
        """

    def fetch_logits(self, verifier: Call, logits: Mapping[int, int]) -> dict[int, Array]:
        """Download logits after `run_chain` has returned. This synchronizes again."""

    def replaying_at_once(self) -> AbstractContextManager[None]:
        """Within this block, a new shape gets its CUDA graph at its first run."""

    def warm_up(self, edits: int) -> None:
        """Run the usual shapes with up to `edits` edits, so that no request has to wait for a shape's setup."""
