"""TensorRT optimization profiles: one for plain steps, and one for each draft length."""

from collections.abc import Mapping, Sequence

from specdec.engines.bundle.manifest import GraphSpec, Limits, Profile, Span
from specdec.engines.errors import DeviceError

FEW_EDITS = 16  # covers the usual rules


def step_widths(limits: Limits) -> list[int]:
    """A step holds the last accepted token and then the draft."""
    return [1, *(length + 1 for length in sorted(limits.draft_lengths))]


def profiles_for(graph: GraphSpec, limits: Limits) -> tuple[Profile, ...]:
    spans = {
        "batch": Span(1, 1, limits.batch_size),
        "source": Span(1, min(limits.source_length, max(64, limits.source_length // 4)), limits.source_length),
        "span": Span(1, min(64, limits.target_length), limits.target_length + limits.draft_length + 1),
        "edits": Span(1, min(FEW_EDITS, limits.edits), limits.edits),
    }
    used = {axis for spec in graph.inputs for axis in spec.shape}
    shared = {axis: span for axis, span in spans.items() if axis in used}
    if "width" not in used:
        return (shared,)
    widths = step_widths(limits)
    return tuple(shared | {"width": Span(low + 1, top, top)} for low, top in zip([0, *widths], widths, strict=False))


def corner(profile: Profile, which: str) -> dict[str, int]:
    """The axes' sizes at "min", "opt" or "max"."""
    return {axis: getattr(span, which) for axis, span in profile.items()}


def tightest(profiles: Sequence[Profile], axes: Mapping[str, int]) -> int:
    fitting = [
        index
        for index, profile in enumerate(profiles)
        if all(span.min <= axes[axis] <= span.max for axis, span in profile.items())
    ]
    if not fitting:
        raise DeviceError(f"No profile of the engine takes the shape {dict(axes)}. Export again with larger limits.")
    return min(fitting, key=lambda index: [span.max for span in profiles[index].values()])
