"""Cut a window's output into segments, at the timestamps that the model wrote."""

from itertools import pairwise
from typing import NamedTuple

from specdec.engines.verifier.slots import FRAMES_PER_POSITION


class Piece(NamedTuple):
    """A segment's tokens, with its times in frames from the start of the window."""

    start: int
    end: int | None  # None if it lasts as long as the window
    tokens: list[int]


class Cut(NamedTuple):
    pieces: list[Piece]
    resume_at: int | None  # the frame from which the rest of the window must be decoded again, if any


def cut_window(tokens: list[int], timestamps: range) -> Cut:
    """Cut a window's output between adjacent timestamps. Text after the last such pair is incomplete, and dropped."""

    def frame(token: int) -> int:
        return (token - timestamps.start) * FRAMES_PER_POSITION if token in timestamps else 0

    is_time = [token in timestamps for token in tokens]
    ends = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
    is_whole = is_time[-2:] == [False, True]
    # Resuming at frame 0 would decode the same window for ever.
    if not ends or not (is_whole or frame(tokens[ends[-1] - 1])):
        times = [frame(token) for token in tokens if token in timestamps]
        return Cut([Piece(0, times[-1] if times and times[-1] else None, tokens)] if tokens else [], None)

    if is_whole:
        ends.append(len(tokens))
    pieces = [
        Piece(frame(tokens[start]), frame(tokens[end - 1]), tokens[start:end]) for start, end in pairwise([0, *ends])
    ]
    if is_whole:
        return Cut(pieces, None)
    pieces[-1].tokens.append(tokens[ends[-1]])  # as transformers does
    return Cut(pieces, pieces[-1].end)
