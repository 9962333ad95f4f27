"""Whisper's log-mel features, as transformers computes them."""

from bisect import bisect_right
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from specdec.engines.backends.contract import Array
from specdec.engines.storage import SpillFile

SAMPLE_RATE = 16_000
FRAME_LENGTH = 400  # samples
HOP = 160
FRAMES_PER_SECOND = SAMPLE_RATE // HOP

PIECE_LENGTH = 1 << 16  # samples that are read at once
NO_SAMPLES = np.zeros(0, np.float32)

_FLOOR = 1e-10  # of a bin's power
_LOG_FLOOR = np.log10(np.float32(_FLOOR))
_RANGE = 8.0  # powers of ten below the recording's peak, at which the features are cut off
_SILENT = -7.0  # no feature is higher than this while only the lowest of 16 bits flickers
_BLOCK = 100 * HOP  # samples that are transformed at once; more would fall out of the CPU's cache
_MARGIN = FRAME_LENGTH // 2


class Window(NamedTuple):
    features: Array  # [frames, bins]
    frames: int  # how many are from the recording; the rest are padding
    is_silent: bool  # it holds nothing but digital silence, or the dither of a muted input


class Spectrogram:
    """The features of a whole recording. They depend on its loudest moment, so it is read to its end first.

    Frames are centred `HOP` samples apart, and the signal is mirrored at its ends. Beyond the first minute, the
    features are kept in a temporary file, so that memory does not grow with the recording.
    """

    def __init__(self, bins: int, window: int) -> None:
        """`window` is the number of frames that the encoder reads."""
        self.frames = 0
        self._samples = 0
        self._bins = bins
        self._window = window
        self._block_starts: list[int] = []  # the first frame of each block, which is about a second long
        self._block_peaks: list[float] = []
        self._pending = NO_SAMPLES
        self._is_mirrored = False
        self._file = SpillFile()

    @property
    def duration(self) -> float:
        return self._samples / SAMPLE_RATE

    @property
    def own_frames(self) -> int:
        """The number of frames without a short recording's padding."""
        return self._samples // HOP

    def add(self, samples: Array) -> None:
        """Take the recording's next samples, however many they are."""
        self._samples += len(samples)
        self._transform(samples)

    def finish(self) -> None:
        """Pad a short recording with silent samples. A long one's last window is padded with zero features instead."""
        self._transform(np.zeros(max(self._window * HOP - self._samples, 0), np.float32))
        # The frame that is centred on the very end is left out.
        self._store(_transformed(np.pad(self._pending, (0, _MARGIN), "reflect"), self._bins)[:-1])

    def window(self, first_frame: int, passage: range | None = None) -> Window:
        """Get the window that starts at a frame, as transformers does.

        With a `passage`, only its own loudest moment counts. A loud voice would otherwise blot out a faint one.
        """
        window = self.joined([range(first_frame, self.frames)], passage)
        window.features[window.frames :] = 0
        return window

    def joined(self, stretches: list[range], passage: range | None = None) -> Window:
        """Make a window of as much of these frames as fits. Silence follows them, as it follows a short recording."""
        features = np.full((self._window, self._bins), _LOG_FLOOR, np.float32)
        file = self._file.rewound()
        count = 0
        for stretch in stretches:
            part = features[count : count + len(stretch)]
            file.seek(stretch.start * features[0].nbytes)
            part[:] = np.frombuffer(file.read(part.nbytes), np.float32).reshape(part.shape)
            count += len(part)
        is_silent = bool(features.max() <= _SILENT)
        np.maximum(features, self._peak_in(passage or range(self.frames)) - _RANGE, out=features)
        features += 4
        features /= 4
        return Window(features, count, is_silent)

    def seconds(self, frames: range) -> tuple[float, float]:
        """Convert frames to a start and an end within the recording. A short recording's frames include padding."""
        start = min(frames.start / FRAMES_PER_SECOND, self.duration)
        return start, max(min(frames.stop / FRAMES_PER_SECOND, self.duration), start)

    def close(self) -> None:
        self._file.close()

    def _peak_in(self, frames: range) -> np.float32:
        first = bisect_right(self._block_starts, frames.start) - 1
        return np.float32(max(self._block_peaks[first : bisect_right(self._block_starts, frames.stop)]))

    def _transform(self, samples: Array) -> None:
        for start in range(0, len(samples), _BLOCK):
            pending = np.concatenate([self._pending, samples[start : start + _BLOCK]], dtype=np.float32)
            if not self._is_mirrored and len(pending) > _MARGIN:
                pending = np.pad(pending, (_MARGIN, 0), "reflect")
                self._is_mirrored = True
            if len(pending) >= _BLOCK:
                block = _transformed(pending[:-HOP], self._bins)  # the last frame waits, since it may be the very last
                self._store(block)
                pending = pending[len(block) * HOP :]
            self._pending = pending

    def _store(self, block: Array) -> None:
        self._file.write(block.tobytes())
        self._block_starts.append(self.frames)
        self._block_peaks.append(float(block.max()))
        self.frames += len(block)


def _transformed(samples: Array, bins: int) -> Array:
    frames = sliding_window_view(samples, FRAME_LENGTH)[::HOP]
    if not samples.any():
        return np.full((len(frames), bins), _LOG_FLOOR, np.float32)
    # Without a norm, NumPy would convert to float64 and take ten times as long.
    spectrum = np.fft.rfft(frames * _hann_window(), norm="forward") * np.float32(FRAME_LENGTH)
    power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32, copy=False)
    # Not a matrix product, after which BLAS's threads would spin on the cores that the encoder needs.
    frequencies, weights, starts = _mel_filters(bins)
    mels = np.add.reduceat(power[:, frequencies] * weights, starts, axis=1)
    logs: Array = np.log10(np.maximum(mels, np.float32(_FLOOR)))
    return logs


@cache
def _hann_window() -> Array:
    return np.hanning(FRAME_LENGTH + 1)[:-1].astype(np.float32)


@cache
def _mel_filters(bins: int) -> tuple[Array, Array, Array]:
    """Make triangular filters of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic above.

    Return them concatenated: the frequencies that they cover, the weight of each, and where each filter starts.
    """
    mels_at_1_khz = 15
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, mels_at_1_khz + np.log(SAMPLE_RATE / 2 / 1000) / log_step, bins + 2)
    corners = 1000 * np.where(mels < mels_at_1_khz, mels / mels_at_1_khz, np.exp(log_step * (mels - mels_at_1_khz)))
    low, centre, high = corners[:-2], corners[1:-1], corners[2:]
    frequencies = np.fft.rfftfreq(FRAME_LENGTH, 1 / SAMPLE_RATE)[:, None]
    triangles = np.minimum((frequencies - low) / (centre - low), (high - frequencies) / (high - centre))
    filters = (np.maximum(triangles, 0) * 2 / (high - low)).T.astype(np.float32)
    is_under = (filters > 0) | (triangles == triangles.max(axis=0)).T  # at least one, however narrow it is
    of_bin, under = np.nonzero(is_under)
    return under, filters[is_under], np.searchsorted(of_bin, range(bins))
