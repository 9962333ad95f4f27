"""Read a recording as mono samples at 16 kHz, a piece at a time."""

import io
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.errors import InputError, MissingExtraError
from specdec.runtime.speech.features import SAMPLE_RATE
from specdec.runtime.speech.truncation import Extent, ends_within_its_container

log = logging.getLogger("specdec")

Audio = str | os.PathLike[str] | IO[bytes] | bytes | Array | Sequence[float]

LONGEST_HOURS = 12
_MAX_AMPLITUDE = 64.0  # a float file may pass 1, but 16-bit values that were never scaled pass this
_MAX_BAD_PACKETS = 16
_MAX_CHANNELS = 8  # an array with rows this short is [samples, channels], and not a batch
_SAMPLES_AT_ONCE = 1 << 16  # the resampler gets large pieces, since its calls cost more than its work
# A playlist names other files and URLs, which FFmpeg would go and read.
_ONLY_THIS_FILE = {"protocol_whitelist": "none"}
_COPY_AGAIN = "Copy it again, or keep what there is with: ffmpeg -i FILE whole.wav"


def is_one_recording(given: object) -> bool:
    """Tell a path, a file or an array of samples from a list of recordings."""
    if isinstance(given, str | bytes | os.PathLike) or hasattr(given, "read") or not isinstance(given, Iterable):
        return True
    if isinstance(given, list | tuple):
        return bool(given) and isinstance(given[0], float)
    shape: Sequence[int] = getattr(given, "shape", ())
    return len(shape) == 1 or (len(shape) == 2 and shape[1] <= _MAX_CHANNELS)


def read_samples(audio: Audio) -> Iterator[Array]:
    name, pieces = _open(audio)
    count = 0
    for piece in pieces:
        count += len(piece)
        _require_length(name, count / SAMPLE_RATE)
        if len(piece) and not -_MAX_AMPLITUDE <= piece.min() <= piece.max() <= _MAX_AMPLITUDE:
            raise InputError(f"{name} holds samples that are NaN or far outside -1 to 1. Divide 16-bit ones by 32768.")
        yield piece


def _open(audio: Any) -> tuple[str, Iterator[Array]]:
    """Return the recording's name for messages, and its samples."""
    if isinstance(audio, str | os.PathLike):
        name = f"{os.fsdecode(audio):.300}"
        return name, _from_path(Path(audio), name)
    if isinstance(audio, bytes):
        audio = io.BytesIO(audio)
    if not hasattr(audio, "read"):
        return "The audio", iter([_as_samples(audio)])
    if isinstance(audio, io.TextIOBase) or getattr(audio, "closed", False):
        raise InputError('The audio file is closed, or open as text. Open it with mode "rb".')
    return "The file", _decode(audio, "The file")


def _as_samples(audio: Any) -> Array:
    try:
        samples = np.asarray(audio)
    except (TypeError, ValueError, RuntimeError):
        samples = np.asarray(None)
    if samples.dtype.kind != "f" or samples.ndim != 1:
        found = f"{samples.dtype} of shape {samples.shape}" if samples.ndim else type(audio).__name__
        raise InputError(
            f"Audio is a path, a binary file, or one channel of float samples at 16 kHz, and this is {found}. "
            "Average several channels, and divide 16-bit samples by 32768."
        )
    return samples


def _from_path(path: Path, name: str) -> Iterator[Array]:
    """Open the file in Python, so that FFmpeg never takes its name for a URL."""
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {name}: {getattr(error, 'strerror', error)}. Give an audio file's path."
        ) from None
    with file:
        yield from _decode(file, name)


def _decode(file: IO[bytes], name: str) -> Iterator[Array]:
    try:
        import av
    except ModuleNotFoundError as error:
        raise MissingExtraError("Reading audio files", "speech") from error

    if ends_within_its_container(file):
        raise InputError(f"{name} is cut short: it ends before its own header says. {_COPY_AGAIN}")
    try:
        container = av.open(file, "r", container_options=_ONLY_THIS_FILE, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        raise InputError(
            f"{name} is not audio, or is cut short or empty. Give a whole file in a format such as WAV, MP3 or M4A."
        ) from None
    with container:
        if not container.streams.audio:
            raise InputError(f"{name} holds no audio. Give a recording, or a video with sound.")
        stream = container.streams.best("audio") or container.streams.audio[0]
        extent = Extent(container, stream)
        _require_length(name, extent.declared)

        try:
            yield from _resampled(_frames(container, stream, extent))
        except av.FFmpegError:
            raise InputError(f"{name} is damaged or cut short at {extent.reached:.1f} s. {_COPY_AGAIN}") from None
        if extent.falls_short:
            raise InputError(
                f"{name} is cut short: it has {extent.reached:.1f} s of {extent.declared:.1f}. {_COPY_AGAIN}"
            )


def _frames(container: Any, stream: Any, extent: Extent) -> Iterator[Any]:
    """Decode the packets. A few may not be audio, such as an MP3's padding or the tag between two joined MP3s."""
    import av

    bad_packets = 0
    for packet in container.demux():
        extent.add(packet)
        if packet.stream_index != stream.index:
            continue
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad_packets += 1
            if bad_packets > _MAX_BAD_PACKETS:
                raise
            log.warning("At %.1f s a recording has a packet that is not audio, which is skipped.", extent.reached)


def _resampled(frames: Iterator[Any]) -> Iterator[Array]:
    """Resample, and average the channels. FFmpeg's own downmix would make stereo louder than the same sound in mono."""
    import av

    def mono(converted: list[Any]) -> Iterator[Array]:
        for frame in converted:
            yield frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)

    # A stream may change its rate or its channels on the way, and a resampler cannot.
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name)):
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
        waiting = av.AudioFifo()
        for frame in alike:
            frame.pts = None
            waiting.write(frame)
            if waiting.samples >= _SAMPLES_AT_ONCE:
                yield from mono(resampler.resample(waiting.read()))
        if waiting.samples:
            yield from mono(resampler.resample(waiting.read()))
        yield from mono(resampler.resample(None))


def _require_length(name: str, seconds: float) -> None:
    if seconds > LONGEST_HOURS * 3600:
        raise InputError(f"{name} is over the limit of {LONGEST_HOURS} hours. Split it into parts.")
