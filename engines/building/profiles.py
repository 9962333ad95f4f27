"""TensorRT optimization profiles: one for plain steps, and one for each draft length."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from specdec.engines.bundle.manifest import AxisRange, GraphSpec, Limits, Profile
from specdec.engines.errors import DeviceError

FEW_EDITS = 16  # covers the usual rules


def step_widths(limits: Limits) -> list[int]:
    """A step holds the last accepted token and then the draft."""
    return [1, *(length + 1 for length in sorted(limits.draft_lengths))]


def profiles_for(graph: GraphSpec, limits: Limits) -> tuple[Profile, ...]:
    ranges = {
        "batch": AxisRange(1, 1, limits.batch_size),
        "source": AxisRange(1, min(limits.source_length, max(64, limits.source_length // 4)), limits.source_length),
        "span": AxisRange(1, min(64, limits.target_length), limits.target_length + limits.draft_length + 1),
        "edits": AxisRange(1, min(FEW_EDITS, limits.edits), limits.edits),
    }
    used = {axis for spec in graph.inputs for axis in spec.shape}
    shared = {axis: sizes for axis, sizes in ranges.items() if axis in used}
    if "width" not in used:
        return (shared,)
    widths = step_widths(limits)
    return tuple(
        shared | {"width": AxisRange(narrower + 1, width, width)} for narrower, width in pairwise([0, *widths])
    )


def corner(profile: Profile, which: str) -> dict[str, int]:
    """The axes' sizes at "min", "opt" or "max"."""
    return {axis: getattr(sizes, which) for axis, sizes in profile.items()}


def tightest(profiles: Sequence[Profile], axes: Mapping[str, int]) -> int:
    fitting = [
        index
        for index, profile in enumerate(profiles)
        if all(sizes.min <= axes[axis] <= sizes.max for axis, sizes in profile.items())
    ]
    if not fitting:
        raise DeviceError(f"No profile of the engine takes the shape {dict(axes)}. Export again with larger limits.")
    return min(fitting, key=lambda index: [sizes.max for sizes in profiles[index].values()])
