"""TensorRT optimization profiles: one for plain steps, and one for each draft length."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from specdec.engines.bundle.manifest import AxisRange, GraphSpec, Limits, Profile
from specdec.engines.bundle.signatures import MAX_TOP
from specdec.engines.errors import DeviceError

FEW_EDITS = 16  # enough for the usual logits processors
_MAX_ENCODER_TOKENS = 2048  # in one pass
_MAX_ENCODER_SCORES = 1024**2  # in one pass, for each attention head
_SHORT_SOURCE = 128


def step_widths(limits: Limits) -> list[int]:
    """List the widths of a plain step and of each draft length. A row is the last accepted token plus the draft."""
    return [1, *(length + 1 for length in sorted(limits.draft_lengths))]


def largest_filled(limits: Limits) -> int:
    """Return the largest size of the axis `filled`. Every self-attention cache has at least this capacity."""
    return 8 * math.ceil((limits.target_length + limits.draft_length + 1) / 8)


def largest_top(ranking: GraphSpec) -> int:
    return min(MAX_TOP, int(ranking.tensor("logits").shape[-1]))


def encoder_passes(limits: Limits) -> dict[int, int]:
    """Map a maximum source length to the batch size of an encoder's pass. This bounds the encoder's scratch memory."""
    short = max(_SHORT_SOURCE, limits.shortest_source)
    lengths = sorted({min(short, limits.source_length), limits.source_length})
    most = {length: min(_MAX_ENCODER_TOKENS // length, _MAX_ENCODER_SCORES // length**2) for length in lengths}
    return {length: min(limits.batch_size, max(most[length], limits.encoder_windows)) for length in lengths}


def profiles_for(graph: GraphSpec, limits: Limits) -> tuple[Profile, ...]:
    if "width" not in graph.axes:
        return tuple(
            {"batch": AxisRange(1, 1, batch), "source": _sources(limits, length // 2, length)}
            for length, batch in encoder_passes(limits).items()
        )
    ranges = {
        "batch": AxisRange(1, 1, limits.batch_size),
        "source": _sources(limits, limits.source_length // 4, limits.source_length),
        "filled": AxisRange(1, min(64, limits.target_length), largest_filled(limits)),
        "span": AxisRange(1, min(64, limits.target_length), limits.target_length + limits.draft_length + 1),
        "edits": AxisRange(1, min(FEW_EDITS, limits.edits), limits.edits),
    }
    shared = {axis: sizes for axis, sizes in ranges.items() if axis in graph.axes}
    widths = step_widths(limits)
    if "top" in graph.axes:  # the ranking graph has no product that a width would tune
        top = largest_top(graph)
        return (shared | {"width": AxisRange(1, 1, widths[-1]), "top": AxisRange(1, min(16, top), top)},)
    return tuple(
        shared | {"width": AxisRange(narrower + 1, width, width)} for narrower, width in pairwise([0, *widths])
    )


def _sources(limits: Limits, usual: int, longest: int) -> AxisRange:
    return AxisRange(limits.shortest_source, min(longest, max(64, usual, limits.shortest_source)), longest)


def corner(profile: Profile, which: str) -> dict[str, int]:
    """Return the axes' sizes at "min", "opt" or "max"."""
    return {axis: getattr(sizes, which) for axis, sizes in profile.items()}


def tightest(profiles: Sequence[Profile], axes: Mapping[str, int]) -> int:
    """Return the index of the first profile that fits. Profiles are sorted from narrow to wide, or short to long."""
    fitting = [
        index
        for index, profile in enumerate(profiles)
        if all(sizes.min <= axes[axis] <= sizes.max for axis, sizes in profile.items())
    ]
    if not fitting:
        raise DeviceError(f"No profile of the engine takes the shape {dict(axes)}. Export again with larger limits.")
    return fitting[0]
