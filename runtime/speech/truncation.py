"""Detect a truncated audio file. FFmpeg usually just stops, and the transcript would silently lack its end."""

import logging
import os
from typing import IO, Any

log = logging.getLogger("specdec")

_WAV_SIZES = {b"RIFF": slice(4, 8), b"riff": slice(16, 24), b"RF64": slice(20, 28)}  # where each kind says its size
# The ranges of sizes that a WAV file claims if it was written to a pipe.
_UNKNOWN_SIZES = (0x7FFF_0000, 0x8000_FFFF), (0xFFFF_0000, 0xFFFF_FFFF), (2**62, 2**64)
_RIFF_SLACK = 64  # bytes by which some writers miscount
_OGG_PAGE = b"OggS\0"
_OGG_HEADER = 27  # bytes, of which the last counts the sizes that follow
_END_OF_STREAM = 4  # among a page's flags
_LONGEST_OGG_PAGE = 65_307
_SECONDS_OF_SLACK = 0.5  # for an encoder's padding
_MICROSECONDS = 1e6


def ends_within_its_container(file: IO[bytes]) -> bool:
    """Check a WAV or Ogg file's own structure, since FFmpeg computes their duration from the bytes that are there."""
    if not (hasattr(file, "seekable") and file.seekable()):
        return False
    start = file.tell()
    head = file.read(28)
    size = file.seek(0, os.SEEK_END) - start
    file.seek(max(start, start + size - _LONGEST_OGG_PAGE))
    tail = file.read()
    file.seek(start)
    if head[:4] in _WAV_SIZES:
        declared = int.from_bytes(head[_WAV_SIZES[head[:4]]], "little")
        return size + _RIFF_SLACK < declared and not any(low <= declared <= high for low, high in _UNKNOWN_SIZES)
    if head.startswith(_OGG_PAGE):
        page = tail[tail.rfind(_OGG_PAGE) :]
        if len(page) < _OGG_HEADER:
            return True
        count = page[_OGG_HEADER - 1]
        if len(page) < _OGG_HEADER + count + sum(page[_OGG_HEADER : _OGG_HEADER + count]):
            return True
        if not page[len(_OGG_PAGE)] & _END_OF_STREAM:
            log.warning(
                "A recording lacks its mark of an end. Unless it was taken from a live stream, it is cut short."
            )
    return False


class Extent:
    """Compares a container's declared duration with the time that its packets reach. Both are in seconds."""

    def __init__(self, container: Any, audio: Any) -> None:
        self.declared: float = (container.duration or 0) / _MICROSECONDS
        self._bit_rate = (audio.bit_rate or 0) if len(container.streams.audio) == 1 else 0
        self._bytes = 0
        self._last: dict[int, Any] = {}  # every stream's last packet, since a video may outlast its sound

    def add(self, packet: Any) -> None:
        self._bytes += packet.size
        if packet.pts is not None:
            self._last[packet.stream_index] = packet

    @property
    def reached(self) -> float:
        ends = (float((each.pts + (each.duration or 0)) * each.time_base) for each in self._last.values())
        return max(ends, default=0.0)

    @property
    def falls_short(self) -> bool:
        """Whether audio is missing. An MP3 without a header declares only a guess, so its bytes are counted too."""
        wanted = self.declared - _SECONDS_OF_SLACK
        is_guess = bool(self._bit_rate) and 8 * self._bytes >= wanted * self._bit_rate
        return self.reached < wanted and not is_guess
