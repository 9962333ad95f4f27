"""Buckets: the few sizes to which a GPU rounds each dynamic axis up. Each combination is prepared once, and then kept.

Every combination takes time to warm up and memory to keep. So the buckets are far apart wherever padding costs a GPU
little.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise, product

from specdec.engines.building.profiles import FEW_EDITS, encoder_passes, largest_filled, largest_top, step_widths
from specdec.engines.bundle.manifest import GraphSpec, Limits, NeuralDrafterInfo

Axes = dict[str, int]

_STEPS_BEFORE_SHRINKING = 16
_USUAL_TOP = 64  # enough for sampling with the default top_k, and for 32 beams
_DOUBLING = [2**power for power in range(24)]


def _up_to(last: int, sizes: Iterable[int]) -> list[int]:
    """List the sizes below `last`, and then `last`. A size just below `last` would save nothing, and is left out."""
    return [*sorted(size for size in sizes if size <= 0.8 * last), last]


class Buckets:
    """The bucket sizes of each axis for one bundle, and the batch size that steps currently run at."""

    def __init__(
        self, graphs: Mapping[str, GraphSpec], limits: Limits, slots: int, drafter: NeuralDrafterInfo | None = None
    ) -> None:
        self._graphs = graphs
        self._limits = limits
        # For these drafters the width is the draft length, which is seldom 1 and never more than their block.
        self._drafter_widths = step_widths(limits)
        if drafter is not None and drafter.design in ("attached", "heads", "block"):
            self._drafter_widths = [
                width for narrower, width in pairwise(step_widths(limits)) if narrower < max(drafter.block, 2)
            ]
        sources = [64 * factor for factor in _DOUBLING]
        self.sizes = {
            "batch": _up_to(slots, (size for size in _DOUBLING if size != 2)),  # four rows take as long as two
            "width": step_widths(limits),
            "source": _up_to(limits.source_length, (size for size in sources if size >= limits.shortest_source)),
            # Few sentences pass 96 tokens, and a summary spends most of its steps below that.
            "filled": _up_to(largest_filled(limits), (96 * factor**2 for factor in _DOUBLING)),
            "span": _up_to(limits.target_length + limits.draft_length + 1, (32 * factor for factor in _DOUBLING)),
            "edits": _up_to(limits.edits, (FEW_EDITS, 256)),
        }
        if "ranking" in graphs:
            self.sizes["top"] = _up_to(largest_top(graphs["ranking"]), (16, _USUAL_TOP))
        self.largest: Axes = {axis: sizes[-1] for axis, sizes in self.sizes.items()}
        self._batch = 1
        self._oversized_steps = 0

    def fitting(self, axis: str, size: int) -> int:
        sizes = self.sizes[axis]
        return sizes[bisect_left(sizes, size)]

    def shape_for(self, name: str, axes: Mapping[str, int]) -> Axes:
        """Return the shape that a graph runs at, given bucket sizes. Encoders and drafters have fewer buckets."""
        shape = dict(axes)
        if "width" not in axes:
            batches = self._encoder_batches(axes["source"])
            shape["batch"] = batches[bisect_left(batches, axes["batch"])]
        elif name == "drafter":
            shape["width"] = max(axes["width"], self._drafter_widths[0])
        return shape

    def _encoder_batches(self, source: int) -> list[int]:
        most = max(batch for length, batch in encoder_passes(self._limits).items() if source <= length)
        return _up_to(min(most, self.largest["batch"]), _DOUBLING)

    def batch_for(self, rows: int) -> int:
        """Return a step's batch size. A change moves the cross caches, so a drop by one bucket waits some steps."""
        batch = self.fitting("batch", rows)
        just_below = batch < self._batch and self.fitting("batch", batch + 1) == self._batch
        return self._batch if just_below and self._oversized_steps < _STEPS_BEFORE_SHRINKING else batch

    def note_step(self, rows: int) -> None:
        self._batch = self.batch_for(rows)
        self._oversized_steps = self._oversized_steps + 1 if self._batch > self.fitting("batch", rows) else 0

    def largest_shapes(self) -> Iterator[tuple[str, Axes]]:
        """Yield the shape that needs most memory, for each graph and profile. Largest first, so a pool grows once."""
        for name, graph in self._graphs.items():
            if "width" in graph.axes:
                yield from ((name, self.largest | {"width": width}) for width in reversed(self.sizes["width"]))
            else:
                for length, batch in reversed(encoder_passes(self._limits).items()):
                    yield name, {"batch": min(batch, self.largest["batch"]), "source": length}

    def usual(self, edits: int) -> list[tuple[str, Axes]]:
        """List the shapes with up to `edits` edits. Short outputs come first, since every request needs them."""
        max_edits = self.fitting("edits", min(edits, self.largest["edits"]))
        shapes = []
        for name, graph in self._graphs.items():
            if "width" not in graph.axes:
                for source in self.sizes["source"]:
                    shapes += [(name, {"batch": batch, "source": source}) for batch in self._encoder_batches(source)]
                continue
            choices = {axis: self.sizes[axis] for axis in sorted(graph.axes)}
            if "edits" in choices:
                choices["edits"] = [size for size in choices["edits"] if size <= max_edits]
            if "top" in choices:
                choices["top"] = [size for size in choices["top"] if size <= _USUAL_TOP]
            if name == "drafter":
                choices["width"] = self._drafter_widths
            shapes += [(name, dict(zip(choices, sizes, strict=True))) for sizes in product(*choices.values())]
        return sorted(shapes, key=lambda shape: (self._rarity(shape[1]), shape[1]["batch"]))

    def _rarity(self, axes: Axes) -> int:
        return sum(self.sizes[axis].index(axes[axis]) for axis in axes.keys() & {"filled", "span", "top"})
