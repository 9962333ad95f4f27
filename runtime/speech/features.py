"""Whisper's log-mel features, as transformers computes them."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from specdec.engines.backends.contract import Array
from specdec.engines.errors import DISK_FULL, SpecDecError

SAMPLE_RATE = 16_000
FRAME_LENGTH = 400  # samples
HOP = 160
FRAMES_PER_SECOND = SAMPLE_RATE // HOP

_FLOOR = 1e-10  # of a bin's power
_RANGE = 8.0  # powers of ten below the recording's peak, at which the features are cut off
_BLOCK = 100 * HOP  # samples that are transformed at once; more would fall out of the CPU's cache
_KEPT_IN_MEMORY = 2 << 20  # bytes; about a minute


class Window(NamedTuple):
    features: Array  # [frames, bins]
    frames: int  # how many are from the recording; the rest are zeros
    is_silent: bool  # it holds no sound at all, not even noise


class Spectrogram:
    """The features of a whole recording. They depend on its loudest moment, so it is read to its end first.

    Beyond the first minute, the features are kept in a temporary file, so that memory does not grow with the recording.
    """

    def __init__(self, samples: Iterable[Array], bins: int, window: int) -> None:
        """`samples` are the recording's, in pieces of any length. `window` is the frames that the encoder reads."""
        self.frames = 0
        self._samples = 0
        self._bins = bins
        self._window = window
        self._peak = np.float32(np.log10(_FLOOR))
        self._file = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        try:
            for block in log_mel(self._filling_a_window(samples), bins):
                self._file.write(block.tobytes())
                self._peak = max(self._peak, block.max())
                self.frames += len(block)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise SpecDecError(
                    "The disk is too full for the recording's features. Free some space, or set TMPDIR to another."
                ) from error
            raise

    @property
    def duration(self) -> float:
        return self._samples / SAMPLE_RATE

    def window(self, first_frame: int) -> Window:
        count = min(self._window, self.frames - first_frame)
        features = np.zeros((self._window, self._bins), np.float32)
        filled = features[:count]
        self._file.seek(first_frame * features[0].nbytes)
        self._file.readinto(filled.data.cast("B"))
        is_silent = bool(filled.max() <= np.log10(np.float32(_FLOOR)))
        np.maximum(filled, self._peak - _RANGE, out=filled)
        filled += 4
        filled /= 4
        return Window(features, count, is_silent)

    def close(self) -> None:
        self._file.close()

    def _filling_a_window(self, samples: Iterable[Array]) -> Iterator[Array]:
        """Pad a short recording with silent samples. A long one's last window is padded with zero features instead."""
        for piece in samples:
            self._samples += len(piece)
            yield piece
        yield np.zeros(max(self._window * HOP - self._samples, 0), np.float32)


def log_mel(samples: Iterable[Array], bins: int) -> Iterator[Array]:
    """Yield [frames, bins] blocks. Frames are centred `HOP` samples apart, and the signal is mirrored at its ends."""
    margin = FRAME_LENGTH // 2
    pending = np.zeros(0, np.float32)
    is_first = True
    for piece in samples:
        for start in range(0, len(piece), _BLOCK):
            pending = np.concatenate([pending, piece[start : start + _BLOCK]], dtype=np.float32)
            if is_first and len(pending) > margin:
                pending = np.pad(pending, (margin, 0), "reflect")
                is_first = False
            if len(pending) >= _BLOCK:
                block = _transformed(pending[:-HOP], bins)  # the last frame waits, since it may be the very last
                pending = pending[len(block) * HOP :]
                yield block
    # The frame that is centred on the very end is left out.
    yield _transformed(np.pad(pending, (0, margin), "reflect"), bins)[:-1]


def _transformed(samples: Array, bins: int) -> Array:
    frames = sliding_window_view(samples, FRAME_LENGTH)[::HOP]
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
