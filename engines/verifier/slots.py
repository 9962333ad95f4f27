"""A back end's KV cache slots: which source each slot holds, and the limits that every pass is checked against."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array, Backend, Call
from specdec.engines.bundle.manifest import Limits
from specdec.engines.errors import DeviceError

Inputs = Sequence[int] | Array  # token ids, or a window of audio features, [frames, bins]
FRAMES_PER_POSITION = 2  # a speech encoder turns this many frames into one position


class Source(NamedTuple):
    """What a request gives the encoder. For text, all of this follows from its token ids."""

    inputs: Inputs  # what the encoder reads
    encoded_length: int  # the positions that it fills in the cross caches
    copyable: Sequence[int]  # the tokens that a drafter may take from it
    copy_start: int = 0  # where the text itself begins in `copyable`, after any prefix

    @classmethod
    def of_tokens(cls, ids: Sequence[int], copy_start: int = 0) -> "Source":
        return cls(ids, len(ids), ids, copy_start)

    @classmethod
    def of_features(cls, features: Array, earlier_text: Sequence[int] = ()) -> "Source":
        return cls(features, len(features) // FRAMES_PER_POSITION, earlier_text, len(earlier_text))


class Slots:
    """Tracks the source in each slot, and binds graphs to slots."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.limits = limits
        self.is_speech = backend.signatures["encoder"].reads_features
        self._max_width = limits.draft_length + 1
        self._sources = [Source.of_tokens([0])] * backend.slots
        self._lengths = [1] * backend.slots  # each source's encoded length

    def __len__(self) -> int:
        return len(self._sources)

    def source_lengths(self, count: int) -> list[int]:
        """Return the encoded lengths of the sources in the first `count` slots."""
        return self._lengths[:count]

    def holds(self, slot: int, source: Source) -> bool:
        """Tell whether a slot was last filled from a source with the same inputs."""
        return np.array_equal(self._sources[slot].inputs, source.inputs)

    def share_a_source(self, count: int) -> bool:
        """Tell whether the first `count` slots were all filled from one source, as the beams of one request are."""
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
        """Assign slots to the sources, bind an encoder, and fill in a row of its input for each source."""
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
        """Bind the drafter in the PACKED or NATIVE layout, and fill in its `attention` inputs."""
        call = self.bind_step("drafter", positions, width)
        call.host["positions"][:] = positions
        call.host["source_lengths"][:] = self.source_lengths(len(positions))
        return call

    def require_step(self, positions: Sequence[int], width: int) -> None:
        """Raise unless a step of this size fits the caches."""
        batch = len(positions)
        fits = 0 < batch <= len(self._sources) and 0 < width <= self._max_width
        if fits and max(positions) < self.limits.target_length:
            return  # the fast path, since every step checks twice
        require("batch", batch, len(self._sources))
        require("step width", width, self._max_width)
        require("target length", max(positions) + 1, self.limits.target_length)

    def copy(self, old: int, new: int, position: int) -> None:
        """Copy slot `old` to slot `new`: its source, and its output up to `position`."""
        source = self._sources[new] = self._sources[old]
        length = self._lengths[new] = source.encoded_length
        filled = {"self": position, "cross": length, "drafter_self": position, "drafter_cross": length}
        self.backend.copy_slot(old, new, filled)

    def copy_output(self, old: int, new: int, position: int) -> None:
        """Copy only the output's KV cache. The two slots must hold the same source, and use no drafter."""
        self.backend.copy_slot(old, new, {"self": position})

    def source_keys(self, slot: int, layer: int, head: int) -> Array:
        """Get one cross-attention head's keys for a slot's source: [head size, source]."""
        return self.backend.source_keys(slot, layer, head, self._lengths[slot])

    def clear(self, slot: int) -> None:
        self.backend.clear_slot(slot)


def require(what: str, size: int, limit: int) -> None:
    """Raise unless `size` is from 1 to `limit`. On some back ends, a write past a cache's end does silent damage."""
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
    """Return the binary layout of `count` int32 values, padded with zeros to `nbytes` bytes."""
    return struct.Struct(f"{count}i{nbytes - 4 * count}x")


def fill_range(array: Array) -> None:
    """Write 0, 1, 2, ... into an input."""
    array[:] = _range(len(array))


@cache
def _range(length: int) -> Array:
    return np.arange(length, dtype=np.int32)
