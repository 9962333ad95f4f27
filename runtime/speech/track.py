"""Decode a sound track with PyAV, and place every frame at its time on the container's clock."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from types import SimpleNamespace
from typing import IO, Any

import av
import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.errors import InputError
from specdec.runtime.speech import layout
from specdec.runtime.speech.features import NO_SAMPLES, PIECE_LENGTH, SAMPLE_RATE

_COPY_AGAIN = "Copy it again, or keep what there is with: ffmpeg -i FILE whole.wav"

# A playlist names other files and URLs, which FFmpeg would go and read.
_OPENING: dict[str, Any] = {"container_options": {"protocol_whitelist": "none"}}
if int(av.__version__.partition(".")[0]) < 19:  # later versions never fail on a tag that is not UTF-8
    _OPENING["metadata_errors"] = "ignore"

_SAMPLE_RATES = range(2_000, 1_000_001)
_UNCOMPRESSED_FORMATS = ("wav", "w64", "aiff", "caf", "au")
_PACKETS_AT_ONCE = 256  # after this many, the caller gets the chance to stop, even if they gave no sound
_INVERTED = -0.5  # a channel whose correlation with the loudest one is below this is wired in reverse

# These are in seconds.
_JITTER = 0.1  # a frame that is later than this follows a gap
_MAX_OVERLAP = 1.0  # a frame that is earlier than this starts a new clock, as in joined files
_LONGEST_GAP = 600.0  # in a broadcast format, a longer jump forward starts a new clock too
_PADDING = 0.5  # by which a whole file may fall short of its header

_BROADCAST_FORMATS = ("mpegts", "mpeg")
_MEASURED_FORMATS = ("wav", "w64", "ogg")  # FFmpeg's duration is that of the sound which is really there
_PACKETS_BEFORE_A_PICTURE = 10_000
_FEW_BYTES = 4096  # a bad packet, a small tag or some padding


def open_container(file: Any, kind: str | None = None) -> Any:
    """Open a file, or return None if FFmpeg cannot read it."""
    with suppress(av.FFmpegError):
        return av.open(file, "r", format=kind, **_OPENING)
    return None


def format_of(container: Any) -> str:
    return str(container.format.name).partition(",")[0]


class Track:
    """One sound track of one file.

    Attributes:
        expected_seconds: How long the file says that it is, or 0 if it does not say.
        damaged: The stretches that could not be decoded, which are read as silence. Each is a start and an end.
    """

    def __init__(self, file: IO[bytes], container: Any, index: int, name: str, start: float) -> None:
        """`start` is the file's place in the recording, if it is one of several parts."""
        self.damaged: list[tuple[float, float]] = []
        self._file = file
        self._container = container
        self._kind = format_of(container)
        self._name = name
        self._stream = container.streams.audio[index]
        if self._stream.codec_context is None:
            raise InputError(f"{name} has sound in a format that cannot be decoded. Convert it to WAV, MP3 or M4A.")
        if layout.is_cut_short(file, self._kind):
            raise InputError(f"{name} is cut short: it ends before its own header says. {_COPY_AGAIN}")
        self._units = [float(stream.time_base or 0) for stream in container.streams]  # seconds in a stream's tick
        self._resampler = _Resampler(name)
        self._start = self._position = start  # of the next sample, in the recording
        self._origin = self._first_time()  # the container's time at the start
        self._reached = 0.0  # the latest time of any packet
        self._track_reached = 0.0  # the same for this track alone
        self._sound_seconds = 0.0  # without the silence that fills gaps
        self._sound_bytes = 0
        self._read_to = 0  # the offset after the last packet that was not bad
        self._follows_bad_packets = False
        self._promised = self._promised_end()
        measured = (container.duration or 0) / av.time_base if self._kind in _MEASURED_FORMATS else 0.0
        self.expected_seconds = max((self._promised or measured) - max(self._origin, 0), 0.0)

    def samples(self) -> Iterator[Array]:
        try:
            for count, packet in enumerate(self._packets()):
                yield from self._decoded(packet)
                if count % _PACKETS_AT_ONCE == 0:
                    yield NO_SAMPLES
            yield from self._decoded(None)
            yield from self._ending()
        except av.FFmpegError:
            raise InputError(f"{self._name} is damaged or cut short at {self._position:.1f} s. {_COPY_AGAIN}") from None

    def _first_time(self) -> float:
        """Get the time at which a player starts the file."""
        start: float = (self._container.start_time or 0) / av.time_base
        if start <= _PADDING:
            return start
        if not self._container.streams.video:
            is_late = start < _LONGEST_GAP and self._kind not in _BROADCAST_FORMATS
            return 0.0 if is_late else start  # otherwise it was taken from a stream, whose clock began long before
        # FFmpeg's start time overlooks a picture that is stored after the first sound.
        with self._as_stream() as again, suppress(av.FFmpegError):
            for packet in islice(again.demux() if again else (), _PACKETS_BEFORE_A_PICTURE):
                if packet.stream.type == "video" and packet.pts is not None:
                    return min(start, max(float(packet.pts * packet.time_base), 0.0))
        return start

    def _promised_end(self) -> float:
        """Get the time at which the header says that the file ends, or 0 if it does not say."""
        if self._kind == "mov":  # its header may come last, but has each track's own duration
            return float((self._stream.duration or 0) * self._units[self._stream.index])
        if self._kind == "mp3":
            rate: int = self._stream.codec_context.sample_rate or SAMPLE_RATE
            samples_per_frame = 1152 if rate >= 32_000 else 576
            return layout.counted_mp3_frames(self._file) * samples_per_frame / rate
        if self._kind in (*_MEASURED_FORMATS, *_BROADCAST_FORMATS):
            return 0.0
        with self._as_stream() as header:  # FFmpeg would otherwise guess a duration from the file's size
            return max(float((header and header.duration) or 0) / av.time_base, 0.0)

    @contextmanager
    def _as_stream(self) -> Iterator[Any]:
        """Open the file a second time, as a stream of unknown size. Yield None if it cannot be read like that."""
        position = self._file.tell()
        self._file.seek(0)
        with open_container(SimpleNamespace(read=self._file.read), self._kind) or nullcontext() as container:
            yield container
        self._file.seek(position)

    def _packets(self) -> Iterator[Any]:
        """Yield the packets of all streams, and then the samples that a stale header leaves out."""
        last = None
        for packet in self._container.demux():
            if packet.size:
                yield (last := packet)
            elif packet.pts is None and packet.dts is None:  # PyAV's packet for flushing a decoder
                break
        is_uncompressed = self._kind in _UNCOMPRESSED_FORMATS and "pcm" in self._stream.codec_context.name
        if last is None or last.pos is None or not is_uncompressed:
            return
        # A recorder that is stopped by force does not update the header. Each read is a whole number of packets.
        offset = last.pos + last.size
        if layout.holds_samples_at(self._file, offset):
            self._file.seek(offset)
            while content := self._file.read(last.size * (PIECE_LENGTH // last.size + 1)):
                yield av.Packet(content)

    def _decoded(self, packet: Any) -> Iterator[Array]:
        """Decode a packet if it is this track's. None stands for the end."""
        if packet is not None and not self._note(packet):
            return
        try:
            frames = self._stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._follows_bad_packets = True
            return
        for frame in frames:
            gap = self._gap_before(frame)
            if self._follows_bad_packets and packet is not None and packet.pos is not None:
                self._require_time_for(packet.pos - self._read_to, gap)
            if self._follows_bad_packets or gap > _JITTER:
                is_late_start = self._sound_seconds < _PADDING  # an encoder's priming may come before the gap
                yield from self._silence(gap, is_damage=self._follows_bad_packets or not is_late_start)
            yield from self._resampler.write(frame)
            self._position += frame.samples / frame.sample_rate
            self._sound_seconds += frame.samples / frame.sample_rate
            self._follows_bad_packets = False
        if frames and packet is not None:
            self._sound_bytes += packet.size
            self._read_to = (packet.pos or self._read_to) + packet.size

    def _note(self, packet: Any) -> bool:
        """Note a packet's time, and return whether it is this track's."""
        is_ours = packet.stream is None or packet.stream_index == self._stream.index
        if not is_ours and packet.pos is not None:
            self._read_to = packet.pos + packet.size
        if packet.pts is None:
            return is_ours
        unit = self._units[packet.stream_index]
        end = (packet.pts + (packet.duration or 0)) * unit
        self._reached = max(self._reached, end)
        if is_ours:
            self._track_reached = max(self._track_reached, end)
        return is_ours

    def _gap_before(self, frame: Any) -> float:
        """Get the seconds between the sound so far and a frame. Sound that overlaps is kept, and comes later."""
        if frame.pts is None:
            return 0.0
        gap: float = self._in_recording(frame.pts * self._units[self._stream.index]) - self._position
        if gap < -_MAX_OVERLAP or (gap > _LONGEST_GAP and self._kind in _BROADCAST_FORMATS):
            self._origin += gap
            return 0.0
        return max(gap, 0.0)

    def _in_recording(self, time: float) -> float:
        return self._start + time - self._origin

    def _require_time_for(self, bad_bytes: int, gap: float) -> None:
        """Refuse damage of unknown length. In formats such as MP3 the clock only counts frames, and shows no gap."""
        if bad_bytes > _FEW_BYTES and self._sound_bytes:
            seconds = bad_bytes / self._sound_bytes * self._sound_seconds
            if seconds > _PADDING + 2 * gap:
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

    def _ending(self) -> Iterator[Array]:
        """Check that the file holds all that it promised. A video may outlast its sound."""
        reached = (self._track_reached if self._kind == "mov" else self._reached) - min(self._origin, 0)
        reached = max(reached, self._position - self._start)
        if reached < self._promised - _PADDING:
            raise InputError(
                f"{self._name} is cut short or damaged: it has {reached:.1f} s of {self._promised:.1f}. {_COPY_AGAIN}"
            )
        if self._follows_bad_packets:
            if not self._sound_seconds:
                raise InputError(f"{self._name} is not audio, or is damaged throughout. Copy it again.")
            gap = max(self._in_recording(self._track_reached) - self._position, 0.0)
            is_fragmented = self._kind == "mov" and not self._stream.frames  # its header grows as it is read
            if not self._promised or is_fragmented:
                self._require_time_for(layout.size_of(self._file) - self._read_to, gap)
            if gap > _JITTER:  # less is a tag or padding, or the last frame of a stream
                yield from self._silence(gap, is_damage=True)
        # FFmpeg may also pass over bytes without a word: in a WebM that was streamed, and after damage in raw AAC.
        elif (self._kind == "matroska" and not self._promised) or (self._kind == "aac" and self.damaged):
            self._require_time_for(layout.size_of(self._file) - self._read_to, 0.0)
        yield from self._resampler.flush()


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

    A channel that is wired in reverse would cancel the others, so it is inverted first.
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
