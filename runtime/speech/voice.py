"""Where a recording has speech, from the detector's probabilities. Times are in frames, of 10 ms each.

A *run* is speech without a pause. A *passage* is the runs between two long pauses, and no window holds more than one,
because Whisper loses words after a long pause and misjudges their times.
"""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.runtime.speech.detector import STEP
from specdec.runtime.speech.features import HOP

# A run lasts while the probability is at least _MAYBE, and must reach _LIKELY. These two are Silero's own thresholds.
_MAYBE = 0.35
_LIKELY = 0.5
# Notes and hums can look likely too, but seldom certain. A passage is doubtful unless it is certain for two seconds,
# or for as long as a short word lasts and in a third of its likely steps.
_MIN_LIKELY_STEPS = 3
_CERTAIN = 0.9
_STEPS_OF_A_WORD = 5
_STEPS_OF_A_PHRASE = 60

_SHORT_PAUSE = 30  # anything shorter is part of a run
_LONG_PAUSE = 200
_KEPT_EDGE = 300  # less silence at the recording's start or end stays, so that a plain clip is decoded just as it is
_PADDING = 40  # before and after a passage, since the detector is late for soft sounds
_SLIVER = 30  # less of a run than this holds no word
_OVERSHOOT = 200  # Whisper may put the end of a sentence this far into the speech before or after the real end
_SEGMENT_MARGIN = 20

# Sound without speech is reported if it lasts, and is loud or stands out from its background. Levels are RMS.
_LOUD = 10 ** (-45 / 20)
_AUDIBLE = 10 ** (-75 / 20)
_ABOVE_BACKGROUND = 10 ** (12 / 20)
_SHORTEST_SOUND = 100


class Passage(NamedTuple):
    frames: range  # with padding
    is_doubtful: bool


class Voice:
    def __init__(self, probabilities: Array, levels: Array, frames: int) -> None:
        """The arrays have a value for each of the detector's steps. `frames` is the recording's length."""
        self.runs: list[range] = []
        self.passages: list[Passage] = []
        self._levels = levels
        self.frames = frames
        found = [run for run in _where(probabilities >= _MAYBE) if probabilities[run.start : run.stop].max() >= _LIKELY]
        for group in _grouped([self._to_frames(run) for run in found], _LONG_PAUSE):
            within = probabilities[_to_steps(_span(group))]
            likely, certain = (int(np.count_nonzero(within >= least)) for least in (_LIKELY, _CERTAIN))
            if likely < _MIN_LIKELY_STEPS:
                continue
            self.runs += map(_span, _grouped(group, _SHORT_PAUSE))
            start = 0 if group[0].start < _KEPT_EDGE and not self.passages else group[0].start - _PADDING
            is_doubtful = certain < min(max(likely / 3, _STEPS_OF_A_WORD), _STEPS_OF_A_PHRASE)
            self.passages.append(Passage(range(start, group[-1].stop + _PADDING), is_doubtful))
        if self.runs and frames - self.runs[-1].stop < _KEPT_EDGE:
            last = self.passages.pop()
            self.passages.append(last._replace(frames=range(last.frames.start, frames)))

    def next_passage(self, frame: int) -> Passage | None:
        """Get the passage at `frame` if it has more speech, or else the next one."""
        first = bisect_right(self.passages, frame, key=lambda passage: passage.frames.stop)
        for passage in self.passages[first : first + 2]:
            if frame <= passage.frames.start or self.speech_in(range(frame, passage.frames.stop)) >= _SLIVER:
                return passage
        return None

    def runs_in(self, frames: range) -> list[range]:
        """Get the parts of the runs that lie within these frames."""
        first = bisect_right(self.runs, frames.start, key=lambda run: run.stop)
        last = bisect_left(self.runs, frames.stop, key=lambda run: run.start)
        return [range(max(run.start, frames.start), min(run.stop, frames.stop)) for run in self.runs[first:last]]

    def speech_in(self, frames: range) -> int:
        return sum(map(len, self.runs_in(frames)))

    def last_pause(self, frames: range) -> int:
        """Get the middle of the last pause in the second half of these frames, or else their end."""
        runs = self.runs_in(frames[len(frames) // 2 :])
        if len(runs) < 2 or runs[-1].stop < frames.stop:
            return frames.stop
        return (runs[-2].stop + runs[-1].start) // 2

    def fitted(self, segment: range, starts_sentence: bool = False, ends_sentence: bool = False) -> range:
        """Move a segment's start and end to its speech. Whisper often starts a segment where the last one ended.

        A segment also loses a short piece of a run that it shares with its neighbour, if the rest is longer.
        """
        runs = self.runs_in(segment)
        for edge, at_sentence in ((0, starts_sentence), (-1, ends_sentence)):
            if len(runs) > 1:
                shared = self.speech_in(_widened(runs[edge], _SLIVER)) - len(runs[edge])
                longest = min(_OVERSHOOT if at_sentence and shared >= _SLIVER else _SLIVER, sum(map(len, runs)) // 2)
                if shared and len(runs[edge]) < longest:
                    del runs[edge]
        if not runs:
            return segment
        speech = _widened(_span(runs), _SEGMENT_MARGIN)
        return range(max(speech.start, segment.start), min(speech.stop, segment.stop))

    def other_sounds(self) -> list[range]:
        """Find the sounds outside the passages: music or noise, or a voice that the detector missed."""
        sounds = []
        edges = [range(0), *(passage.frames for passage in self.passages), range(self.frames, self.frames)]
        for before, after in pairwise(edges):
            steps = _to_steps(range(before.stop, after.start))
            if len(levels := self._levels[steps]):
                threshold = np.clip(_ABOVE_BACKGROUND * np.percentile(levels, 10), _AUDIBLE, _LOUD)
                loud = [range(steps.start + each.start, steps.start + each.stop) for each in _where(levels > threshold)]
                groups = _grouped(list(map(self._to_frames, loud)), _LONG_PAUSE)
                sounds += [_span(group) for group in groups if sum(map(len, group)) >= _SHORTEST_SOUND]
        return sounds

    def _to_frames(self, steps: range) -> range:
        return range(min(steps.start * STEP // HOP, self.frames), min(steps.stop * STEP // HOP, self.frames))


def _to_steps(frames: range) -> slice:
    return slice(-(-frames.start * HOP // STEP), -(-frames.stop * HOP // STEP))


def _where(holds: Array) -> list[range]:
    """Get the stretches in which an array is true."""
    edges = np.flatnonzero(np.diff(holds, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _grouped(stretches: list[range], gap: int) -> list[list[range]]:
    """Group stretches, which are in order, that are less than `gap` apart."""
    groups: list[list[range]] = []
    for stretch in stretches:
        if groups and stretch.start - groups[-1][-1].stop < gap:
            groups[-1].append(stretch)
        else:
            groups.append([stretch])
    return groups


def _span(stretches: list[range]) -> range:
    return range(stretches[0].start, stretches[-1].stop)


def _widened(frames: range, margin: int) -> range:
    return range(frames.start - margin, frames.stop + margin)
