"""Where a recording has speech, from the detector's probabilities. Times are in frames, of 10 ms each.

A *run* is speech without a pause. A *passage* is the runs between two long pauses, and no window holds more than one,
because Whisper loses words after a long pause and misjudges their times. A passage is cut at shorter pauses into
*chunks*, which fit a window.
"""

from bisect import bisect_left, bisect_right
from itertools import pairwise

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.runtime.speech.detector import STEP
from specdec.runtime.speech.features import HOP
from specdec.runtime.speech.partition import cheapest_spans

# A run lasts while the probability is at least _MAYBE, and must reach _LIKELY. These two are Silero's own thresholds.
_MAYBE = 0.35
_LIKELY = 0.5
_CERTAIN = 0.9

# These count the detector's steps, of 32 ms each.
_MIN_LIKELY_STEPS = 3  # in a passage
_STEPS_OF_A_WORD = 5
_STEPS_OF_A_PHRASE = 60

# These count frames.
_SHORT_PAUSE = 30  # anything shorter is part of a run
_LONG_PAUSE = 300  # a shorter one stays, even at the recording's start or end, so a plain clip is decoded as it is
_SHORTEST_CUT = 9  # a shorter pause may be within a word
_SENTENCE_PAUSE = 60
_PADDING = 40  # before and after a passage, since the detector is late for soft sounds
_SLIVER = 30  # less of a run than this holds no word
_OVERSHOOT = 200  # Whisper's time for the end of a sentence may be this early or late
_MARGIN = 20  # around a segment's speech

# The costs of cutting a passage into chunks. These count windows.
_SHORTEST_CUT_COST = 0.2  # a cut in a pause between sentences costs nothing
_UNCUT_COST = 3  # for each window of a chunk that needs several
_FEW_WORDS = 1 / 3  # Whisper is at its worst on a few words alone, so a shorter chunk costs the difference

# Sound without speech is reported if it lasts, and is loud or stands out from its background. Levels are RMS.
_LOUD = 10 ** (-45 / 20)
_AUDIBLE = 10 ** (-75 / 20)
_ABOVE_BACKGROUND = 10 ** (12 / 20)
_SHORTEST_SOUND = 100


class Voice:
    """The speech in one recording.

    Attributes:
        runs: The runs, in order.
        passages: The passages, in order and with their padding.
        frames: The recording's length.
    """

    def __init__(self, probabilities: Array, levels: Array, frames: int) -> None:
        """The arrays have a value for each of the detector's steps."""
        self.runs: list[range] = []
        self.passages: list[range] = []
        self.frames = frames
        self._probabilities = probabilities
        self._levels = levels
        quiet = map(self._to_frames, _where(probabilities < _MAYBE))
        self._pauses = [pause for pause in quiet if len(pause) >= _SHORTEST_CUT]
        found = [run for run in _where(probabilities >= _MAYBE) if probabilities[run.start : run.stop].max() >= _LIKELY]
        for group in _grouped([self._to_frames(run) for run in found], _LONG_PAUSE):
            if self._count_steps(_span(group), _LIKELY) >= _MIN_LIKELY_STEPS:
                self.runs += map(_span, _grouped(group, _SHORT_PAUSE))
                self.passages.append(_widened(_span(group), _PADDING))
        if self.runs and self.runs[0].start < _LONG_PAUSE:
            self.passages[0] = range(self.passages[0].stop)
        if self.runs and frames - self.runs[-1].stop < _LONG_PAUSE:
            self.passages[-1] = range(self.passages[-1].start, frames)

    def is_doubtful(self, frames: range) -> bool:
        """Check whether the detector is unsure that these frames hold speech.

        A note or a hum can reach the likely threshold, but seldom the certain one. So enough steps must be certain:
        a third of the likely ones, but at least as many as a word has, and never more than a phrase has.
        """
        needed = min(max(self._count_steps(frames, _LIKELY) / 3, _STEPS_OF_A_WORD), _STEPS_OF_A_PHRASE)
        return self._count_steps(frames, _CERTAIN) < needed

    def holds_a_word(self, frames: range) -> bool:
        return self.speech_in(frames) >= _SLIVER

    def last_word(self, frames: range) -> int:
        """Get the last of these frames at which a word can start, or else the first frame."""
        return max((run.stop - _SLIVER for run in self.runs_in(frames) if len(run) >= _SLIVER), default=frames.start)

    def chunks(self, passage: range, window: int) -> list[range]:
        """Cut a passage in its pauses, into few chunks of up to `window` frames. Unbroken speech is never cut."""
        if len(passage) <= window:
            return [passage]
        margin = window // 6  # so that no chunk holds only the passage's padding
        first = bisect_left(self._pauses, passage.start + margin, key=_middle)
        pauses = self._pauses[first : bisect_left(self._pauses, passage.stop - margin, key=_middle)]
        cuts = [passage.start, *map(_middle, pauses), passage.stop]
        # A long pause is more likely to end a sentence, which Whisper then gets whole.
        cut_costs = [0, *(_SHORTEST_CUT_COST * max(1 - len(pause) / _SENTENCE_PAUSE, 0) for pause in pauses), 0]

        def cost(start: int, stop: int) -> float | None:
            if cuts[stop - 1] - cuts[start] > window:
                return None
            windows = (cuts[stop] - cuts[start]) / window
            if windows > 1:  # Whisper's own timestamps must then cut it, which is slower and can lose words
                return _UNCUT_COST * windows
            return 1 + cut_costs[stop] + max(_FEW_WORDS - windows, 0)

        return [range(cuts[start], cuts[stop]) for start, stop in cheapest_spans(len(cuts) - 1, cost)]

    def left_out(self, gap: range, ends_at_a_segment: bool) -> int | None:
        """Find the frame at which speech without text starts in a gap after a segment. Return None if there is none.

        Whisper's times are not exact, so a run that a segment holds may reach a little into the gap.
        """
        for run in self.runs_in(gap):
            touches_a_segment = run.start == gap.start or (ends_at_a_segment and run.stop == gap.stop)
            if len(run) >= (_OVERSHOOT if touches_a_segment else _SLIVER):
                return max(run.start - _MARGIN, gap.start)
        return None

    def runs_in(self, frames: range) -> list[range]:
        """Get the parts of the runs that lie within these frames."""
        first = bisect_right(self.runs, frames.start, key=lambda run: run.stop)
        last = bisect_left(self.runs, frames.stop, key=lambda run: run.start)
        return [range(max(run.start, frames.start), min(run.stop, frames.stop)) for run in self.runs[first:last]]

    def speech_in(self, frames: range) -> int:
        return sum(map(len, self.runs_in(frames)))

    def fitted(self, segment: range, starts_sentence: bool = False, ends_sentence: bool = False) -> range:
        """Move a segment's start and end to its speech. Whisper often starts a segment where the last one ended."""
        runs = self.runs_in(segment)
        if len(runs) > 1 and self._belongs_to_neighbour(runs[0], runs, starts_sentence):
            del runs[0]
        if len(runs) > 1 and self._belongs_to_neighbour(runs[-1], runs, ends_sentence):
            del runs[-1]
        if not runs:
            return segment
        speech = _widened(_span(runs), _MARGIN)
        return range(max(speech.start, segment.start), min(speech.stop, segment.stop))

    def _belongs_to_neighbour(self, edge: range, runs: list[range], is_between_sentences: bool) -> bool:
        """Check whether a segment's first or last speech is only a bit of a neighbouring segment's run.

        For example, a sentence ends at 14 s, the next starts at 15.5 s, and Whisper puts the boundary at 16.5 s.
        """
        outside = self.speech_in(_widened(edge, _SLIVER)) - len(edge)
        longest = _OVERSHOOT if is_between_sentences and outside >= _SLIVER else _SLIVER
        return outside > 0 and len(edge) < min(longest, sum(map(len, runs)) // 2)

    def other_sounds(self) -> list[range]:
        """Find the sounds outside the passages: music or noise, or a voice that the detector missed."""
        sounds = []
        edges = [range(0), *self.passages, range(self.frames, self.frames)]
        for before, after in pairwise(edges):
            steps = _to_steps(range(before.stop, after.start))
            if len(levels := self._levels[steps]):
                threshold = np.clip(_ABOVE_BACKGROUND * np.percentile(levels, 10), _AUDIBLE, _LOUD)
                loud = [range(steps.start + each.start, steps.start + each.stop) for each in _where(levels > threshold)]
                groups = _grouped(list(map(self._to_frames, loud)), _LONG_PAUSE)
                sounds += [_span(group) for group in groups if sum(map(len, group)) >= _SHORTEST_SOUND]
        return [sound for sound in sounds if not self._is_room_tone(sound)]

    def _is_room_tone(self, frames: range) -> bool:
        """Check for faint and steady noise, which stands out only from digital silence."""
        low, high = np.percentile(self._levels[_to_steps(frames)], (10, 90))
        return bool(high < min(_ABOVE_BACKGROUND * low, _LOUD))

    def _count_steps(self, frames: range, probability: float) -> int:
        return int(np.count_nonzero(self._probabilities[_to_steps(frames)] >= probability))

    def _to_frames(self, steps: range) -> range:
        return range(min(steps.start * STEP // HOP, self.frames), min(steps.stop * STEP // HOP, self.frames))


def _middle(frames: range) -> int:
    return (frames.start + frames.stop) // 2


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
