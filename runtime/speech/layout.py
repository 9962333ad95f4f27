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

_FILE_STARTS = {
    "wav": re.compile(rb"RIFF.{4}WAVE", re.DOTALL),
    "aiff": re.compile(rb"FORM.{4}AIF[FC]", re.DOTALL),
    "matroska": re.compile(rb"\x1aE\xdf\xa3.{1,40}(webm|matroska)", re.DOTALL),
}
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
    FFmpeg reads the joined files of other formats by itself.
    """
    if kind == "mov":
        yield from _mp4_seams(file)
    if kind != "mp3" and kind not in _FILE_STARTS:
        return
    for offset in range(0, size_of(file), _SEARCHED_AT_ONCE):
        block = read_at(file, offset, _SEARCHED_AT_ONCE + _LONGEST_MARK)  # a seam that is found twice does no harm
        if kind == "mp3":
            seams = list(_tags(block))
        else:
            seams = [range(found.start(), found.start()) for found in _FILE_STARTS[kind].finditer(block)]
        yield [range(offset + seam.start, offset + seam.stop) for seam in seams]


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
    found = _MP3_FRAME_COUNT.search(read_at(file, _id3_size(tag) if tag else 0, _MP3_HEAD))
    return int.from_bytes(found[1]) if found else 0


def is_cut_short(file: IO[bytes], kind: str) -> bool:
    """Check a WAV or Ogg file's own structure, since FFmpeg computes their duration from the bytes that are there."""
    if kind == "ogg":
        return _ends_within_an_ogg_page(file)
    size = size_of(file)
    head = read_at(file, 0, 36)
    if kind == "w64" or head.startswith(b"RF64"):  # these two have a size of 64 bits at a fixed place
        declared = int.from_bytes(head[16:24] if kind == "w64" else head[20:28], "little")
        return size + _RIFF_SLACK < declared < 2**62
    if kind != "wav" or not head.startswith(b"RIFF"):
        return False
    offset = 12
    while len(header := read_at(file, offset, 8)) == 8:
        declared = int.from_bytes(header[4:], "little")
        offset += 8 + declared + declared % 2
        if header.startswith(b"data"):
            return size + _RIFF_SLACK < offset and not any(low <= declared <= high for low, high in _UNKNOWN_SIZES)
    return False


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
