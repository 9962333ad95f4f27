"""What FFmpeg does not tell about an audio file's bytes: where joined parts meet, and whether its end is there.

FFmpeg just stops at the end of the first part or of a truncated file, and the transcript would silently lack the rest.
Every function here leaves the file's position as it was, because FFmpeg has the file open too.
"""

import logging
import os
import re
from collections.abc import Iterator
from typing import IO

log = logging.getLogger("specdec")

_FILE_STARTS = {  # by FFmpeg's name for the format
    "wav": rb"RIFF.{4}WAVE",
    "avi": rb"RIFF.{4}AVI LIST",
    "aiff": rb"FORM.{4}AIF[FC]",
    "flac": rb"fLaC[\0\x80]\0\0\x22",
    "flv": rb"FLV\x01.\0\0\0\x09",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "matroska": rb"\x1aE\xdf\xa3.{1,40}?(webm|matroska)",
    "ogg": rb"OggS\0\x02\0{8}",  # a stream's first page
}
_SHORTEST_PART = 512  # bytes; first pages that are closer belong to the streams of one Ogg file
_MATROSKA_SEGMENT = re.compile(rb"\x18S\x80g([^\0].{7})", re.DOTALL)
_ID3_TAG = re.compile(rb"ID3[\x02-\x04]\x00[\x00\x10\x40\x80\xc0]([\x00-\x7f]{4})")
_APE_TAG = re.compile(rb"APETAGEX.{4}(.{4}).{7}(.)\x00{8}", re.DOTALL)  # its header or its footer
_ID3_HEADER = 10  # bytes
_LONGEST_MARK = 64
_IS_APE_HEADER = 0x20  # among the flags
_SEARCHED_AT_ONCE = 1 << 20  # bytes
_TAG_START = re.compile(rb"\x00?(ID3|TAG|APETAGEX)")
_CHUNK_START = re.compile(rb"\x00?[A-Za-z_(][ -~]{3}(.{4})", re.DOTALL)  # a byte of padding, a name and a size
# The ranges of sizes that a WAV file claims if it was written to a pipe.
_UNKNOWN_SIZES = (0x7FFF_0000, 0x8000_FFFF), (0xFFFF_0000, 0xFFFF_FFFF)
_RIFF_SLACK = 64  # bytes by which some writers miscount
# A Xing or Info header has the count if the last bit of its flags is set.
_MP3_FRAME_COUNT = re.compile(rb"(?:(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})", re.DOTALL)
_MP3_HEAD = 64  # bytes
_LONGEST_PADDING = 1 << 20
_OGG_PAGE = b"OggS\0"
_OGG_HEADER = 27  # bytes, of which the last counts the sizes that follow
_END_OF_STREAM = 4  # among a page's flags
_LONGEST_OGG_PAGE = 65_307


def read_at(file: IO[bytes], offset: int, count: int) -> bytes:
    position = file.tell()
    file.seek(offset)
    content = file.read(count)
    file.seek(position)
    return content


def size_of(file: IO[bytes]) -> int:
    position = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def find_seams(file: IO[bytes], kind: str) -> Iterator[list[range]]:
    """Yield the ranges of bytes that lie between a file's parts, a few at a time. `kind` is FFmpeg's format name.

    Where one file directly follows another, the range is empty. In an MP3 it is a tag, which may hold a large cover.
    """
    if kind == "mov":
        yield from _mp4_seams(file)
    elif kind == "mp3":
        for offset, block in _blocks(file, 0):  # a tag that is found twice does no harm
            yield [range(offset + tag.start, offset + tag.stop) for tag in _tags(block)]
    elif kind in _FILE_STARTS:
        yield from _later_starts(file, kind)


def _blocks(file: IO[bytes], start: int) -> Iterator[tuple[int, bytes]]:
    """Yield blocks with their offsets. They overlap, so that no mark is cut in two."""
    for offset in range(start, size_of(file), _SEARCHED_AT_ONCE):
        yield offset, read_at(file, offset, _SEARCHED_AT_ONCE + _LONGEST_MARK)


def _later_starts(file: IO[bytes], kind: str) -> Iterator[list[range]]:
    """Find where further files of this format start."""
    own_end = _matroska_end(file) if kind == "matroska" else 0  # a whole file may have another as an attachment
    if own_end < size_of(file) and read_at(file, own_end, 4) != read_at(file, 0, 4):
        own_end = 0
    latest = 0 if own_end else None  # the first mark is the file's own, even if a tag comes before it
    for offset, block in _blocks(file, own_end):
        seams = []
        for found in re.finditer(_FILE_STARTS[kind], block, re.DOTALL):
            start = offset + found.start()
            if latest is not None and start - latest >= (_SHORTEST_PART if kind == "ogg" else 1):
                seams.append(range(start, start))
            latest = max(start, latest or 0)
        yield seams


def _matroska_end(file: IO[bytes]) -> int:
    """Get the offset at which a Matroska or WebM file says that it ends, or 0 if it was streamed."""
    found = _MATROSKA_SEGMENT.search(read_at(file, 0, 2 * _LONGEST_MARK))
    if found is None:
        return 0
    length = 9 - found[1][0].bit_length()  # the size's leading zeros say how many bytes it has
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(found[1][:length]) & unknown
    return 0 if size == unknown else found.start(1) + length + size


def _tags(block: bytes) -> Iterator[range]:
    for found in _ID3_TAG.finditer(block):
        yield range(found.start(), found.start() + _id3_size(found))
    for found in _APE_TAG.finditer(block):
        size = int.from_bytes(found[1], "little")  # with the footer, and without the header
        is_header = found[2][0] & _IS_APE_HEADER
        yield range(found.start(), found.end() + size) if is_header else range(found.end() - size, found.end())


def _id3_size(tag: re.Match[bytes]) -> int:
    return _ID3_HEADER + sum(byte << shift for byte, shift in zip(tag[1], (21, 14, 7, 0), strict=True))


def _mp4_seams(file: IO[bytes]) -> Iterator[list[range]]:
    """Step from box to box. Every MP4 file starts with a box named ftyp."""
    offset = 0
    end = size_of(file)
    while offset < end:
        header = read_at(file, offset, 16)
        yield [range(offset, offset)] if header[4:8] == b"ftyp" else []
        size = int.from_bytes(header[:4])
        if size == 1:  # the real size has 64 bits
            size = int.from_bytes(header[8:])
        if size < 8:
            return
        offset += size


def parts_between(seams: list[range], size: int) -> list[range]:
    parts = []
    start = 0
    for seam in sorted([*seams, range(size, size)], key=lambda seam: seam.start):
        if seam.start > start:
            parts.append(range(start, seam.start))
        start = max(start, seam.stop)
    return parts


def holds_samples_at(file: IO[bytes], offset: int) -> bool:
    """Tell more samples from the chunks and tags that may follow the samples which a header counts."""
    following = read_at(file, offset, 16)
    if len(following) < 16 or _TAG_START.match(following):
        return False
    chunk = _CHUNK_START.match(following)
    if chunk is None:
        return True
    return min(int.from_bytes(chunk[1], "little"), int.from_bytes(chunk[1], "big")) > size_of(file) - offset


def counted_mp3_frames(file: IO[bytes]) -> int:
    """Get the number of frames that an MP3's first frame announces, or 0. Without it, FFmpeg's duration is a guess."""
    tag = _ID3_TAG.match(read_at(file, 0, _ID3_HEADER))
    frames = read_at(file, _id3_size(tag) if tag else 0, _LONGEST_PADDING).lstrip(b"\0")
    found = _MP3_FRAME_COUNT.search(frames[:_MP3_HEAD])
    return int.from_bytes(found[1]) if found else 0


def wav_data(file: IO[bytes]) -> range:
    """Get the bytes that a WAV file's header says are its samples. The range is empty for any other file."""
    if read_at(file, 0, 4) not in (b"RIFF", b"RF64"):
        return range(0)
    offset = 12
    while len(header := read_at(file, offset, 8)) == 8:
        size = int.from_bytes(header[4:], "little")
        offset += 8
        if header.startswith(b"data"):
            return range(offset, offset + size)
        offset += size + size % 2
    return range(0)


def has_placeholder_size(file: IO[bytes]) -> bool:
    """Check whether a WAV or AVI file was written to a pipe, so that its header does not know its size."""
    head = read_at(file, 0, 8)
    return head.startswith(b"RIFF") and _is_placeholder(int.from_bytes(head[4:], "little"))


def _is_placeholder(size: int) -> bool:
    return any(low <= size <= high for low, high in _UNKNOWN_SIZES)


def ends_in_zeros(file: IO[bytes]) -> bool:
    offset = size_of(file) - _LONGEST_PADDING
    return offset > 0 and not read_at(file, offset, _LONGEST_PADDING).strip(b"\0")


def is_cut_short(file: IO[bytes], kind: str) -> bool:
    """Check a file's own structure, in the formats whose duration does not always show that they are cut short."""
    if kind == "ogg":
        return _ends_within_an_ogg_page(file)
    head = read_at(file, 0, 28)
    end = 0
    if kind == "matroska":
        end = _matroska_end(file)
    elif kind == "w64" or head.startswith(b"RF64"):  # these two have a size of 64 bits at a fixed place
        end = int.from_bytes(head[16:24] if kind == "w64" else head[20:28], "little")
    elif kind == "wav" and not _is_placeholder(len(data := wav_data(file))):
        end = data.stop
    return size_of(file) + _RIFF_SLACK < end < 2**62


def _ends_within_an_ogg_page(file: IO[bytes]) -> bool:
    tail = read_at(file, max(size_of(file) - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE)
    page = tail[tail.rfind(_OGG_PAGE) :]
    if len(page) < _OGG_HEADER:
        return True
    count = page[_OGG_HEADER - 1]
    length = _OGG_HEADER + count + sum(page[_OGG_HEADER : _OGG_HEADER + count])
    if page[len(_OGG_PAGE)] & _END_OF_STREAM:
        return len(page) < length  # a tag may follow
    if len(page) == length:
        log.warning("A recording lacks its mark of an end. Unless it was taken from a live stream, it is cut short.")
    return len(page) != length
