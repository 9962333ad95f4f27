"""Decode a sound track with PyAV, and place every frame at its time on the container's clock."""

import logging
from collections.abc import Iterator
from typing import IO, Any

import av
import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.errors import InputError
from specdec.runtime.speech import layout
from specdec.runtime.speech.container import (
    BROADCAST_FORMATS,
    MEASURED_FORMATS,
    PRIMING,
    format_of,
    has_lost_its_start,
    promised_end,
    start_time,
)
from specdec.runtime.speech.features import NO_SAMPLES, PIECE_LENGTH, SAMPLE_RATE

log = logging.getLogger("specdec")

_COPY_AGAIN = "Copy it again, or keep what there is with: ffmpeg -i FILE whole.wav"
_SAMPLE_RATES = range(2_000, 1_000_001)
_UNCOMPRESSED_FORMATS = ("wav", "w64", "aiff", "caf", "au")
_PACKETS_AT_ONCE = 256  # after this many, the caller gets the chance to stop, even if they gave no sound
_FEW_BYTES = 4096  # a bad packet, a small tag or some padding
_WHOLE_SAMPLES = 24  # bytes; every size of a sample divides it
_INVERTED = -0.5  # a channel whose correlation with the loudest one is below this has inverted polarity

# These are in seconds.
_JITTER = 0.1  # a frame that is later than this follows a gap
_DRIFT = 0.15  # a shorter gap comes from a sound card that is slower than the container's clock, and is not listed
_MAX_OVERLAP = 1.0  # a frame that is earlier than this starts a new clock, as in joined files
_BROADCAST_TRAILER = 2.0  # a broadcast's offsets are not exact, and padding may follow its last packet
_LONGEST_BROADCAST_GAP = 600.0  # a longer jump forward starts a new clock too


class Track:
    """One sound track of one file. A *time* is on the container's clock, and a *position* is in the recording.

    Attributes:
        expected_seconds: How long the file says that it is, or 0 if it does not say.
        damaged: The stretches that could not be decoded, which are read as silence. Each is a pair of positions.
    """

    def __init__(self, file: IO[bytes], container: Any, index: int, name: str, position: float) -> None:
        """`position` is where the file starts, which is not 0 if it is one of several parts."""
        self.damaged: list[tuple[float, float]] = []
        self._file = file
        self._container = container
        self._kind = format_of(container)
        self._name = name
        self._stream = container.streams.audio[index]
        if self._stream.codec_context is None:
            raise InputError(f"{name} has sound in a format that cannot be decoded. Convert it to WAV, MP3 or M4A.")
        self._is_uncompressed = self._kind in _UNCOMPRESSED_FORMATS and "pcm" in self._stream.codec_context.name
        if layout.is_cut_short(file, self._kind):
            raise InputError(f"{name} is cut short: it ends before its own header says. {_COPY_AGAIN}")
        if not self._is_uncompressed and self._kind != "mov" and layout.ends_in_zeros(file):  # FFmpeg would load them
            raise InputError(f"{name} is cut short: it ends in zeros, as an unfinished download does. {_COPY_AGAIN}")

        start = start_time(file, container)
        self._follows_damage = has_lost_its_start(file, container, start)
        self._start_time = 0.0 if self._follows_damage else start
        self._promised_time = promised_end(file, container, self._stream, self._start_time)
        measured = (container.duration or 0) / av.time_base if self._kind in MEASURED_FORMATS else 0.0
        self.expected_seconds = max((self._promised_time or measured) - max(self._start_time, 0), 0.0)

        self._position = position  # of the next sample
        self._time_to_position = position - self._start_time
        self._units = [float(stream.time_base or 0) for stream in container.streams]  # seconds in a stream's tick
        self._end_times = [self._start_time] * len(self._units)  # the latest that each stream's packets reach
        self._read_to = 0  # the offset after the last packet that was not bad
        self._sound_seconds = 0.0  # that were decoded, without the silence that fills gaps
        self._sound_bytes = 0
        self._resampler = _Resampler(name)

    def samples(self) -> Iterator[Array]:
        try:
            for count, packet in enumerate(self._packets()):
                if packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * self._units[packet.stream_index]
                    self._end_times[packet.stream_index] = max(self._end_times[packet.stream_index], end)
                if packet.stream is None or packet.stream_index == self._stream.index:
                    yield from self._decoded(packet)
                elif packet.pos is not None:
                    self._read_to = packet.pos + packet.size
                if count % _PACKETS_AT_ONCE == 0:
                    yield NO_SAMPLES
            yield from self._decoded(None)
            self._require_promised_end()
            yield from self._damaged_end()
            yield from self._resampler.flush()
        except av.FFmpegError:
            raise InputError(f"{self._name} is damaged or cut short at {self._position:.1f} s. {_COPY_AGAIN}") from None

    def _packets(self) -> Iterator[Any]:
        """Yield the packets of all streams, and then the samples that a stale header leaves out."""
        last = None
        for packet in self._container.demux():
            if packet.size:
                yield (last := packet)
            elif packet.pts is None and packet.dts is None:  # PyAV's packet for flushing a decoder
                break
        if not self._is_uncompressed:
            return
        # A recorder that is stopped by force does not update the header. Each read must hold whole samples.
        if last is not None and last.pos is not None:
            offset, unit = last.pos + last.size, last.size
        else:
            offset, unit = (
                layout.wav_data(self._file).start,
                _WHOLE_SAMPLES * self._stream.codec_context.layout.nb_channels,
            )
        if offset and layout.holds_samples_at(self._file, offset):
            self._file.seek(offset)
            while content := self._file.read(unit * max(_FEW_BYTES // unit, 1)):
                yield av.Packet(content)

    def _decoded(self, packet: Any) -> Iterator[Array]:
        """Decode a packet of this track. None stands for the end."""
        try:
            frames = self._stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._follows_damage = True
            return
        for frame in frames:
            gap = self._gap_before(frame)
            if self._follows_damage and packet is not None and packet.pos is not None:
                self._require_gap_for(packet.pos - self._read_to, gap)
            if self._follows_damage or gap > _JITTER:
                is_late_start = self._sound_seconds < PRIMING
                yield from self._silence(gap, is_damage=self._follows_damage or (gap > _DRIFT and not is_late_start))
            yield from self._resampler.write(frame)
            self._position += frame.samples / frame.sample_rate
            self._sound_seconds += frame.samples / frame.sample_rate
            self._follows_damage = False
        if frames and packet is not None:
            self._sound_bytes += packet.size
            self._read_to = (packet.pos or self._read_to) + packet.size

    def _gap_before(self, frame: Any) -> float:
        """Get the seconds between the sound so far and a frame. Sound that overlaps is kept, and comes later."""
        if frame.pts is None:
            return 0.0
        gap: float = frame.pts * self._units[self._stream.index] + self._time_to_position - self._position
        if gap < -_MAX_OVERLAP or (gap > _LONGEST_BROADCAST_GAP and self._kind in BROADCAST_FORMATS):
            self._time_to_position -= gap
            return 0.0
        return max(gap, 0.0)

    def _seconds_in(self, bad_bytes: int, good_bytes: int) -> float:
        """Estimate how much sound was in bytes that gave none, from the bytes that gave the sound so far."""
        return bad_bytes / good_bytes * self._sound_seconds if bad_bytes > _FEW_BYTES and good_bytes else 0.0

    def _require_gap_for(self, bad_bytes: int, gap: float) -> None:
        """Refuse damage that would shift all later times. In formats such as MP3 the clock only counts frames."""
        if self._seconds_in(bad_bytes, self._sound_bytes) / 2 > gap + _DRIFT:  # the estimate may be off by that much
            first = self.damaged[0][0] if self.damaged else self._position
            raise InputError(
                f"{self._name} is damaged at {first:.1f} s, and how much is missing is not known. {_COPY_AGAIN}"
            )

    def _silence(self, seconds: float, is_damage: bool) -> Iterator[Array]:
        yield from self._resampler.flush()
        if is_damage and seconds >= 0.001:
            self.damaged.append((self._position, self._position + seconds))
        self._position += seconds
        for left in range(round(seconds * SAMPLE_RATE), 0, -PIECE_LENGTH):
            yield np.zeros(min(left, PIECE_LENGTH), np.float32)

    def _require_promised_end(self) -> None:
        """Check that the file holds all that its header says. A video may outlast its sound."""
        if not self._sound_seconds and (self._follows_damage or layout.size_of(self._file) > 2 * _FEW_BYTES):
            raise InputError(f"{self._name} has no sound that can be decoded. It is damaged, or its track is empty.")
        end = self._end_times[self._stream.index] if self._kind == "mov" else max(self._end_times)
        end = max(end, self._position - self._time_to_position)
        if self._promised_time is None or end >= self._promised_time - PRIMING:
            return
        amount = f"it has {end - self._start_time:.1f} s of {self._promised_time - self._start_time:.1f}"
        # Cutting a FLAC file on purpose leaves its header as it was, but unlike an accident it ends on a whole frame.
        if self._kind == "flac" and not self._follows_damage and self._read_to == layout.size_of(self._file):
            log.warning("%s is shorter than its header says: %s.", self._name, amount)
        else:
            raise InputError(f"{self._name} is cut short or damaged: {amount}. {_COPY_AGAIN}")

    def _damaged_end(self) -> Iterator[Array]:
        """Give silence for the bytes at the end that gave no sound. FFmpeg may pass over them without an error."""
        unread = layout.size_of(self._file) - self._read_to
        if self._kind == "aac" and self.damaged:  # its offsets leave out damage, so those bytes show up only here
            self._require_gap_for(unread, 0.0)
        seconds = 0.0
        if self._follows_damage:
            seconds = self._end_times[self._stream.index] + self._time_to_position - self._position
        is_fragmented = self._kind == "mov" and not self._stream.frames  # its header grows as it is read
        if self._promised_time is None or is_fragmented:
            estimate = self._seconds_in(unread, self._read_to)
            if self._kind in BROADCAST_FORMATS and estimate < _BROADCAST_TRAILER:
                estimate = 0.0
            if self._follows_damage or self._kind in ("matroska", *BROADCAST_FORMATS):
                seconds = max(seconds, estimate)
        if seconds > _JITTER:  # less is a tag or padding, or the last frame of a stream
            yield from self._silence(seconds, is_damage=True)


class _Resampler:
    """Converts frames to mono at 16 kHz. A stream may change its rate or its channels on the way."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shape: tuple[int, str, str] | None = None
        self._waiting = av.AudioFifo()  # FFmpeg gets large pieces, since its calls cost more than its work
        self._converter = av.AudioResampler("flt", rate=SAMPLE_RATE)

    def write(self, frame: Any) -> Iterator[Array]:
        shape = frame.sample_rate, frame.format.name, frame.layout.name
        if shape != self._shape:
            if frame.sample_rate not in _SAMPLE_RATES:
                raise InputError(
                    f"{self._name} says that its sample rate is {frame.sample_rate:,} Hz. Its header is damaged, or it "
                    f"is not speech. Give a recording with {_SAMPLE_RATES[0]:,} to {_SAMPLE_RATES[-1]:,} Hz."
                )
            yield from self.flush()
            self._shape = shape
        frame.pts = None
        self._waiting.write(frame)
        while self._waiting.samples >= PIECE_LENGTH:
            yield from self._convert(self._waiting.read(PIECE_LENGTH))

    def flush(self) -> Iterator[Array]:
        if self._shape is None:
            return
        if self._waiting.samples:
            yield from self._convert(self._waiting.read())
        yield from self._convert(None)
        self._shape = None
        self._waiting = av.AudioFifo()
        self._converter = av.AudioResampler("flt", rate=SAMPLE_RATE)

    def _convert(self, frame: Any) -> Iterator[Array]:
        for converted in self._converter.resample(frame):
            yield _mono(converted.to_ndarray().reshape(converted.samples, -1))


def _mono(samples: Array) -> Array:
    """Average [samples, channels]. FFmpeg's own downmix would make stereo louder than the same sound in mono.

    A channel with inverted polarity would cancel the others, so it is turned back first.
    """
    channels = samples.shape[1]
    if channels == 1:
        return samples[:, 0]
    with np.errstate(all="ignore"):  # a silent channel has no correlation, and the caller refuses wild samples
        energies = np.einsum("sc,sc->c", samples, samples)
        loudest = energies.argmax()
        correlations = np.einsum("sc,s->c", samples, samples[:, loudest]) / np.sqrt(energies * energies[loudest])
        signs = np.where(correlations < _INVERTED, -1, 1).astype(np.float32)
        # The first channel keeps its sign, so that the sum does not flip when another channel becomes the loudest.
        mono: Array = np.einsum("sc,c->s", samples, signs * signs[0] / channels)
    return mono
