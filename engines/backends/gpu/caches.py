"""The layouts of the KV caches in device memory."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Protocol

from specdec.engines.backends.gpu.device import ALIGNMENT, Device
from specdec.engines.bundle.manifest import ITEM_BYTES, GraphSpec, Limits, TensorSpec
from specdec.engines.bundle.signatures import cache_kind
from specdec.engines.cuda import Grid


class CacheBlock(Protocol):
    """All cache tensors of one kind and shape. They share an allocation, so that one driver call copies a slot."""

    names: list[str]
    nbytes: int

    def allocate(self, device: Device, transit: int, transit_bytes: int) -> None:
        """Allocate the block. `transit` is a shared buffer that any block may use during one call."""

    def address(self, name: str, batch: int, first_slot: int) -> int: ...

    def copy_slot(self, old: int, new: int, positions: int) -> None: ...

    def clear_slot(self, slot: int) -> None: ...

    def clear(self) -> None: ...


class SlotMajor:
    """[tensors, slots, heads, capacity, head size], which is the layout that TensorRT updates in place."""

    def __init__(self, specs: list[TensorSpec], slots: int) -> None:
        self.names = [spec.name for spec in specs]
        _, self._heads, capacity, head_size = specs[0].resolve({"batch": 1})
        self._position_bytes = head_size * ITEM_BYTES[specs[0].dtype]
        self._head_bytes = capacity * self._position_bytes
        self._slot_bytes = self._heads * self._head_bytes
        self._slots = slots
        self.nbytes = len(specs) * slots * self._slot_bytes

    def allocate(self, device: Device, transit: int, transit_bytes: int) -> None:
        self._device = device
        self._start = device.allocate(self.nbytes)

    def address(self, name: str, batch: int, first_slot: int) -> int:
        return self._start + (self.names.index(name) * self._slots + first_slot) * self._slot_bytes

    def copy_slot(self, old: int, new: int, positions: int) -> None:
        nbytes = positions * self._position_bytes
        self._device.copy_grid(self._grid(new), self._grid(old), nbytes, self._heads, len(self.names))

    def clear_slot(self, slot: int) -> None:
        self._device.zero_rows(
            self._grid(slot).address, self._slots * self._slot_bytes, self._slot_bytes, len(self.names)
        )

    def clear(self) -> None:
        self._device.zero(self._start, self.nbytes)

    def _grid(self, slot: int) -> Grid:
        return Grid(self._start + slot * self._slot_bytes, self._head_bytes, self._slots * self._heads)


class PositionMajor:
    """[tensors, capacity, batch, heads, head size], which is the layout that fused attention reads in place.

    A pass over short sources reads just the start of each tensor. In return, the layout depends on the batch size,
    so everything moves when the batch size changes. A "cell" is one slot's keys or values at one position.
    """

    def __init__(self, specs: list[TensorSpec], batches: list[int], source_limit: int) -> None:
        """`batches` lists the batch sizes that a pass may have, in ascending order."""
        self.names = [spec.name for spec in specs]
        self._cell = specs[0].nbytes({"source": 1, "batch": 1})
        self._head_bytes = int(specs[0].shape[-1]) * ITEM_BYTES[specs[0].dtype]  # in a cell
        self._batches = batches
        self._capacity = self._aligned(source_limit)
        self.tensor_bytes = self._capacity * batches[-1] * self._cell
        self.nbytes = len(specs) * self.tensor_bytes
        self._batch = batches[0]
        self._lengths = [0] * batches[-1]  # the positions that have been written in each slot

    def allocate(self, device: Device, transit: int, transit_bytes: int) -> None:
        self._device = device
        self._start = device.allocate(self.nbytes)
        self._transit = transit
        self._transit_bytes = transit_bytes

    def address(self, name: str, batch: int, first_slot: int) -> int:
        return self._grid(batch, tensor=self.names.index(name)).address

    def encoded_bytes(self, axes: Mapping[str, int]) -> int:
        """Return the size of each of an encoder's outputs, which lie one after another."""
        return self._aligned(axes["source"]) * axes["batch"] * self._cell

    def store(self, encoded: int, axes: Mapping[str, int], rows: int, first_slot: int) -> None:
        """Copy the first `rows` of an encoder's outputs from the address `encoded` into slots, after `make_room`."""
        length = axes["source"]
        outputs = Grid(encoded, axes["batch"] * self._cell, self._aligned(length))
        slots = self._grid(self._batch, first_slot)
        self._device.copy_grid(slots, outputs, rows * self._cell, length, len(self.names))
        self._lengths[first_slot : first_slot + rows] = [length] * rows

    def copy_slot(self, old: int, new: int, positions: int) -> None:
        if not self._lengths[old]:  # a drafter's encoder has not run for it yet
            return
        self.make_room(new + 1)
        target, source = self._grid(self._batch, new), self._grid(self._batch, old)
        self._device.copy_grid(target, source, self._cell, positions, len(self.names))
        self._lengths[new] = positions

    def gather_head(self, name: str, slot: int, head: int, length: int) -> int:
        """Copy one head of a slot into the transit buffer, as [length, head size], and return that address."""
        cells = self._grid(self._batch, slot, self.names.index(name))
        source = cells._replace(address=cells.address + head * self._head_bytes)
        self._device.copy_grid(Grid(self._transit, self._head_bytes, length), source, self._head_bytes, length, 1)
        return self._transit

    def clear_slot(self, slot: int) -> None:
        if slot < self._batch:
            grid = self._grid(self._batch, slot)
            self._device.zero_rows(grid.address, grid.pitch, self._cell, len(self.names) * self._capacity)
            self._lengths[slot] = 0

    def clear(self) -> None:
        self._device.zero(self._start, self.nbytes)
        self._lengths = [0] * len(self._lengths)

    def arrange(self, batch: int) -> None:
        """Lay the slots out for passes of `batch` rows. All later slots must be free."""
        if batch == self._batch:
            return
        if any(self._lengths):
            self._move(batch)
        self._lengths[batch:] = [0] * len(self._lengths[batch:])
        self._batch = batch

    def _move(self, batch: int) -> None:
        """Move the tensors through the transit buffer, a few at a time, so that none is overwritten before it moves."""
        length = max(self._lengths)
        kept = Grid(self._transit, min(batch, self._batch) * self._cell, length)
        at_once = self._transit_bytes // (kept.pitch * length)
        firsts = range(0, len(self.names), at_once)
        for first in reversed(firsts) if batch > self._batch else firsts:
            count = min(at_once, len(self.names) - first)
            old = self._grid(self._batch, tensor=first)
            self._device.copy_grid(kept, old, kept.pitch, length, count)
            # A NaN left behind would now lie in another slot's padding, and masking does not stop a NaN.
            self._device.zero_rows(old.address, old.height * old.pitch, length * old.pitch, count)
            self._device.copy_grid(self._grid(batch, tensor=first), kept, kept.pitch, length, count)

    def make_room(self, slots: int) -> None:
        if slots > self._batch:
            self.arrange(next(batch for batch in self._batches if batch >= slots))

    def _grid(self, batch: int, slot: int = 0, tensor: int = 0) -> Grid:
        pitch = batch * self._cell
        return Grid(self._start + tensor * self._capacity * pitch + slot * self._cell, pitch, self._capacity)

    def _aligned(self, positions: int) -> int:
        """Round `positions` up, so that the next tensor's address is aligned at any batch size."""
        multiple = ALIGNMENT // math.gcd(ALIGNMENT, self._cell)
        return multiple * math.ceil(positions / multiple)


def cache_blocks(graphs: Iterable[GraphSpec], limits: Limits, batches: list[int]) -> list[CacheBlock]:
    alike: dict[object, dict[str, TensorSpec]] = defaultdict(dict)
    for graph in graphs:
        for spec in graph.inputs:
            if spec.role == "cache":
                alike[cache_kind(spec.name), spec.dtype, spec.shape][spec.name] = spec
    blocks: list[CacheBlock] = []
    for by_name in alike.values():
        specs = list(by_name.values())
        if specs[0].shape[0] == "source":
            blocks.append(PositionMajor(specs, batches, limits.source_length))
        else:
            blocks.append(SlotMajor(specs, batches[-1]))
    return blocks
