"""The cache slots of a back end: which source each holds, and the bounds that every pass over them must keep."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array, Backend, Call
from specdec.engines.bundle.manifest import Limits
from specdec.engines.errors import DeviceError

Inputs = Sequence[int] | Array  # token ids, or a window of audio features, [frames, bins]
FRAMES_A_POSITION = 2


class Source(NamedTuple):
    """What a request gives the encoder. For text, all of this follows from its token ids."""

    inputs: Inputs  # what the encoder reads
    encoded_length: int  # the positions that it fills in the cross caches
    copyable: Sequence[int]  # the tokens that a drafter may take from it
    copy_start: int = 0  # where in those the text itself begins, after any prefix

    @classmethod
    def of_tokens(cls, ids: Sequence[int], copy_start: int = 0) -> "Source":
        return cls(ids, len(ids), ids, copy_start)

    @classmethod
    def of_features(cls, features: Array, earlier_text: Sequence[int] = ()) -> "Source":
        return cls(features, len(features) // FRAMES_A_POSITION, earlier_text, len(earlier_text))


class Slots:
    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.limits = limits
        self.is_speech = backend.signatures["encoder"].reads_features
        self._widest = limits.draft_length + 1
        self._sources = [Source.of_tokens([0])] * backend.slots
        self._lengths = [1] * backend.slots  # of those sources, once encoded

    def __len__(self) -> int:
        return len(self._sources)

    def source_lengths(self, count: int) -> list[int]:
        """Of the first `count` slots."""
        return self._lengths[:count]

    def share_a_source(self, count: int) -> bool:
        """Whether the first `count` slots were all filled from one source, as the beams of one request are."""
        first = self._sources[0]
        return all(source is first for source in self._sources[1:count])

    def assign(self, sources: Sequence[Source], first_slot: int) -> None:
        """Give consecutive slots to `sources`, which the caller then encodes."""
        require("batch", first_slot + len(sources), len(self))
        for source in sources:
            require("source length", source.encoded_length, self.limits.source_length)
        self._sources[first_slot : first_slot + len(sources)] = sources
        self._lengths[first_slot : first_slot + len(sources)] = [source.encoded_length for source in sources]

    def bind_encoder(self, graph: str, sources: Sequence[Source], first_slot: int) -> Call:
        """`assign` the sources, and bind an encoder to them with a row of inputs filled in for each."""
        self.assign(sources, first_slot)
        longest = max(source.encoded_length for source in sources)
        axes = {"batch": len(sources), "source": self.backend.round_up("source", longest)}
        call = self.backend.bind(graph, axes, first_slot)
        name = "source_features" if self.is_speech else "source_ids"
        fill_rows(call.host[name], [source.inputs for source in sources])
        return call

    def bind_step(self, graph: str, positions: Sequence[int], width: int, **other_axes: int) -> Call:
        """Bind a graph with a row for each of `positions`, at sizes that the back end has rounded up."""
        self.require_step(positions, width)
        axes = {"batch": len(positions), "width": width, **other_axes}
        for axis, size in axes.items():
            axes[axis] = self.backend.round_up(axis, size)
        return self.backend.bind(graph, axes)

    def bind_unpadded_drafter(self, positions: Sequence[int], width: int) -> Call:
        """With the `attention` inputs of PACKED and NATIVE filled in."""
        call = self.bind_step("drafter", positions, width)
        call.host["positions"][:] = positions
        call.host["source_lengths"][:] = self.source_lengths(len(positions))
        return call

    def require_step(self, positions: Sequence[int], width: int) -> None:
        batch = len(positions)
        if 0 < batch <= len(self._sources) and 0 < width <= self._widest and max(positions) < self.limits.target_length:
            return  # at once, since every step asks twice
        require("batch", batch, len(self._sources))
        require("step width", width, self._widest)
        require("target length", max(positions) + 1, self.limits.target_length)

    def copy(self, old: int, new: int, position: int) -> None:
        """Give slot `new` all that slot `old` holds: its source, and its output up to `position`."""
        source = self._sources[new] = self._sources[old]
        length = self._lengths[new] = source.encoded_length
        filled = {"self": position, "cross": length, "drafter_self": position, "drafter_cross": length}
        self.backend.copy_slot(old, new, filled)

    def copy_output(self, old: int, new: int, position: int) -> None:
        """`copy`, for slots that hold the same source and draft nothing."""
        self.backend.copy_slot(old, new, {"self": position})

    def clear(self, slot: int) -> None:
        self.backend.clear_slot(slot)


def require(what: str, size: int, limit: int) -> None:
    """A write past a cache's end is an error on one back end and silent damage on another."""
    if not 1 <= size <= limit:
        raise DeviceError(f"A {what} of {size} is outside what the bundle was built for, 1 to {limit}.")


def fill_rows(array: Array, rows: Sequence[Inputs]) -> None:
    """Write rows of any lengths into a graph's input, and zeros around them."""
    array.fill(0)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row


def fill_start(array: Array, values: Sequence[int]) -> None:
    """Write `values` at the start of an int32 input, and zeros after them. NumPy takes several times as long."""
    _int32s(len(values), array.nbytes).pack_into(array.data, 0, *values)


@cache
def _int32s(count: int, nbytes: int) -> struct.Struct:
    """The layout of `count` int32 values, padded with zeros to `nbytes` bytes."""
    return struct.Struct(f"{count}i{nbytes - 4 * count}x")


def fill_range(array: Array) -> None:
    array[:] = _range(len(array))


@cache
def _range(length: int) -> Array:
    return np.arange(length, dtype=np.int32)
