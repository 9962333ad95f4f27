"""Open a file with PyAV, and find where its clock starts and where its header says that it ends.

All times here are in seconds on the container's clock, which need not start at 0.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from types import SimpleNamespace
from typing import IO, Any

import av

from specdec.runtime.speech import layout

BROADCAST_FORMATS = ("mpegts", "mpeg")  # they have no header, and their clocks may jump
MEASURED_FORMATS = ("wav", "w64", "ogg")  # FFmpeg's duration is that of the sound which is really there
PRIMING = 0.5  # seconds; an encoder adds no more than this at a file's start or end

_PACKETS_BEFORE_A_PICTURE = 10_000
_LARGEST_HEADER = 8192  # bytes, without a cover

# A playlist names other files and URLs, which FFmpeg would go and read.
_OPTIONS = {"protocol_whitelist": "none"}
# From version 19 on, PyAV never fails on a tag that is not UTF-8, and has no argument for that.
_ARGUMENTS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}


def open_container(file: Any, kind: str | None = None) -> Any:
    """Open a file, or return None if FFmpeg cannot read it."""
    with suppress(av.FFmpegError):
        return av.open(file, "r", format=kind, container_options=_OPTIONS, **_ARGUMENTS)
    return None


def format_of(container: Any) -> str:
    return str(container.format.name).partition(",")[0]


def start_time(file: IO[bytes], container: Any) -> float:
    """Get the time at which a player starts the file: that of its first sound or picture."""
    start: float = (container.start_time or 0) / av.time_base
    if start <= PRIMING or not container.streams.video:
        return start
    # FFmpeg's start time overlooks a picture that is stored after the first sound.
    with _reopened(file, container) as again, suppress(av.FFmpegError):
        for packet in islice(again.demux() if again else (), _PACKETS_BEFORE_A_PICTURE):
            if packet.stream.type == "video" and packet.pts is not None:
                return min(start, max(float(packet.pts * packet.time_base), 0.0))
    return start


def has_lost_its_start(file: IO[bytes], container: Any, start: float) -> bool:
    """Tell a file whose start FFmpeg passed over from a piece of a longer recording. Both have a late first packet.

    In the first, that packet lies about as far into the bytes as it does into the time.
    """
    if start <= PRIMING or not container.duration or format_of(container) not in ("ogg", "matroska", "flac"):
        return False
    offset = 0
    with _reopened(file, container) as again, suppress(av.FFmpegError):
        if again and (first := next(again.demux())).pos is not None:
            offset = first.pos + first.size
    end: float = container.duration / av.time_base
    return offset > _LARGEST_HEADER and offset / layout.size_of(file) > start / end / 2


def promised_end(file: IO[bytes], container: Any, stream: Any, start: float) -> float | None:
    """Get the time at which the header says that the file ends. For an MP4, that is the end of `stream` alone."""
    kind = format_of(container)
    if kind == "mov":
        first = (stream.start_time or 0) if stream.frames else 0  # a fragmented file's duration counts from 0
        return stream.duration and float((first + stream.duration) * stream.time_base)
    if kind == "mp3":
        rate = stream.codec_context.sample_rate
        samples_per_frame = 1152 if rate >= 32_000 else 576
        frames = layout.counted_mp3_frames(file)
        return frames * samples_per_frame / rate if frames and rate else None
    if kind in (*MEASURED_FORMATS, *BROADCAST_FORMATS) or layout.has_placeholder_size(file):
        return None
    with _reopened(file, container) as header:  # otherwise FFmpeg may guess a duration from the file's size
        duration: float = (header.duration or 0) / av.time_base if header else 0.0
    if duration <= 0:
        return None
    return duration if duration > start else start + duration  # some formats give the end, and others the length


@contextmanager
def _reopened(file: IO[bytes], container: Any) -> Iterator[Any]:
    """Open the file a second time, like a pipe, whose size is unknown. Yield None if it cannot be read like that."""
    position = file.tell()
    file.seek(0)
    with open_container(SimpleNamespace(read=file.read), format_of(container)) or nullcontext() as again:
        yield again
    file.seek(position)
