"""The few sizes at which a GPU runs each dynamic axis. Each combination is prepared once, and then kept."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import product

from specdec.engines.building.profiles import FEW_EDITS, encoder_passes, largest_filled, largest_top, step_widths
from specdec.engines.bundle.manifest import GraphSpec, Limits

Axes = dict[str, int]

_LINGERING_STEPS = 16


def _up_to(last: int, sizes: Iterable[int]) -> list[int]:
    """A size just short of the last would save nothing."""
    return [*sorted(size for size in sizes if size <= 0.8 * last), last]


class Buckets:
    def __init__(self, graphs: Mapping[str, GraphSpec], limits: Limits, slots: int) -> None:
        self._graphs = graphs
        self._limits = limits
        doubling = [2**power for power in range(24)]
        sources = [step * factor for factor in doubling for step in (64, 96)]
        self.sizes = {
            "batch": _up_to(slots, doubling),
            "width": step_widths(limits),
            "source": _up_to(limits.source_length, (size for size in sources if size >= limits.shortest_source)),
            # Few outputs pass 128 tokens, and a summary spends most of its steps below that.
            "filled": _up_to(largest_filled(limits), (96, *(64 * factor for factor in doubling))),
            "span": _up_to(limits.target_length + limits.draft_length + 1, (32 * factor for factor in doubling)),
            "edits": _up_to(limits.edits, (FEW_EDITS, 256)),
        }
        if "ranking" in graphs:
            self.sizes["top"] = _up_to(largest_top(graphs["ranking"]), (1, 16, 64))
        self.largest: Axes = {axis: sizes[-1] for axis, sizes in self.sizes.items()}
        self._batch = 1
        self._lingered = 0

    def fitting(self, axis: str, size: int) -> int:
        sizes = self.sizes[axis]
        return sizes[bisect_left(sizes, size)]

    def batch_for(self, rows: int) -> int:
        """The batch size for a step. A change of it moves the cross caches, so it falls by one bucket only late."""
        batch = self.fitting("batch", rows)
        just_below = batch < self._batch and self.fitting("batch", batch + 1) == self._batch
        return self._batch if just_below and self._lingered < _LINGERING_STEPS else batch

    def note_step(self, rows: int) -> None:
        self._batch = self.batch_for(rows)
        self._lingered = self._lingered + 1 if self._batch > self.fitting("batch", rows) else 0

    def hungriest(self) -> Iterator[tuple[str, Axes]]:
        """For each graph and profile, the shape that needs most memory. Largest first, so that a pool grows once."""
        for name, graph in self._graphs.items():
            if "width" in graph.axes:
                yield from ((name, self.largest | {"width": width}) for width in reversed(self.sizes["width"]))
            else:
                for length, batch in reversed(encoder_passes(self._limits).items()):
                    yield name, {"batch": min(batch, self.largest["batch"]), "source": length}

    def usual(self, edits: int) -> list[tuple[str, Axes]]:
        """Every shape with up to so many edits, and one source at a time for an encoder.

        Every request starts with a short output, so those shapes come first.
        """
        most_edits = self.fitting("edits", min(edits, self.largest["edits"]))
        shapes = []
        for name, graph in self._graphs.items():
            choices = {axis: self.sizes[axis] for axis in sorted(graph.axes)}
            if "edits" in choices:
                choices["edits"] = [size for size in choices["edits"] if size <= most_edits]
            if "width" not in choices:
                choices["batch"] = [1]
            shapes += [(name, dict(zip(choices, sizes, strict=True))) for sizes in product(*choices.values())]
        return sorted(shapes, key=lambda shape: (self._rarity(shape[1]), shape[1]["batch"]))

    def _rarity(self, axes: Axes) -> int:
        return sum(self.sizes[axis].index(axes[axis]) for axis in axes.keys() & {"filled", "span", "top"})
