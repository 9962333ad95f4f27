"""Cut a window's output into segments at its timestamps, and check them against the detected speech."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from specdec.engines.verifier.slots import FRAMES_PER_POSITION
from specdec.runtime.speech.voice import Voice

_LONGEST_REPEAT = 3  # words


class Piece(NamedTuple):
    """A segment's tokens, with its times in frames from the start of the window."""

    start: int
    end: int | None  # None if it lasts as long as the window
    tokens: list[int]
    stop: int  # the index after its last token, in the window's output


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
        return Cut([Piece(0, times[-1] if times and times[-1] else None, tokens, len(tokens))] if tokens else [], None)

    if is_whole:
        ends.append(len(tokens))
    pieces = [
        Piece(frame(tokens[start]), frame(tokens[end - 1]), tokens[start:end], end)
        for start, end in pairwise([0, *ends])
    ]
    if is_whole:
        return Cut(pieces, None)
    last = pieces.pop()
    last = last._replace(tokens=[*last.tokens, tokens[last.stop]], stop=last.stop + 1)  # as transformers does
    return Cut([*pieces, last], last.end)


def checked_by_voice(cut: Cut, window: range, voice: Voice) -> Cut:
    """Keep a window's segments up to the first that the detector contradicts.

    Whisper sometimes stops early or jumps over a sentence, and then the rest is decoded again. Text that it places
    after the end of the window's sound is invented.
    """
    next_starts = [piece.start for piece in cut.pieces[1:]] + [cut.resume_at]
    for count, (piece, next_start) in enumerate(zip(cut.pieces, next_starts, strict=False), 1):
        gap = window[piece.end : next_start]
        if piece.end and (frame := voice.left_out(gap, ends_at_a_segment=count < len(cut.pieces))) is not None:
            return Cut(cut.pieces[:count], frame - window.start)
        if next_start is not None and next_start >= len(window):
            return Cut(cut.pieces[:count], len(window))
    return Cut(cut.pieces, cut.resume_at and min(cut.resume_at, len(window)))


def without_repeat(piece: Piece, before: str, text_of: Callable[[Sequence[int]], str]) -> Piece:
    """Take out a window's first words if the text `before` ends in them. The timestamps stay.

    Such words were decoded twice, because Whisper ended the last segment too early. A longer repeat was really said.
    """
    tokens = piece.tokens
    earlier = words_of(before)
    for count in range(len(tokens) - 1, 1, -1):  # the first token is a timestamp
        words = words_of(text_of(tokens[:count]))
        if 0 < len(words) <= _LONGEST_REPEAT and earlier[-len(words) :] == words:
            rest = text_of(tokens[count:])
            if not rest or rest.startswith(" "):  # so the last of the words is whole
                return piece._replace(tokens=[tokens[0], *tokens[count:]])
    return piece


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
