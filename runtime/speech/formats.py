"""Write a transcript as plain text, subtitles or JSON. Whatever the model wrote never acts as markup."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from specdec.runtime.result import Segment, Skipped, Transcript

TextFormat = Literal["txt", "srt", "vtt"]

_SPACES = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")  # a line break would end a cue, and an escape would steer a terminal
_SRT_MARKUP = re.compile(r"<(?=\s*/?\s*[A-Za-z])|\{(?=\\|[A-Za-z]:)|\\(?=[Nnh])|--(?=>)")
_WORD_JOINER = "\u2060"  # SRT has no escapes, so this invisible character breaks markup up
_LISTED_STRETCHES = 5


def lines_of(segments: Iterable[Segment], kind: TextFormat) -> Iterator[str]:
    """Yield the line or the subtitle cue for each segment that has text, as soon as the segment comes."""
    if kind == "vtt":
        yield "WEBVTT\n\n"
    number = 0
    for segment in segments:
        text = _SPACES.sub(" ", segment.text).strip()
        if not text:
            continue
        number += 1
        if kind == "txt":
            yield f"{text}\n"
        elif kind == "vtt":
            yield f"{_span(segment, '.')}\n{html.escape(text, quote=False)}\n\n"
        else:
            yield f"{number}\n{_span(segment, ',')}\n{inert_in_srt(text)}\n\n"


def inert_in_srt(text: str) -> str:
    return _SRT_MARKUP.sub(lambda found: found[0] + _WORD_JOINER, text)


def as_plain_values(transcript: Transcript) -> dict[str, Any]:
    """Convert a transcript to values that JSON can hold."""
    fields = {name: value for name, value in vars(transcript).items() if name not in ("segments", "stats")}
    segments = [{"start": each.start, "end": each.end, "text": each.text} | vars(each) for each in transcript.segments]
    skipped = [vars(each) for each in transcript.skipped]
    return fields | {"skipped": skipped, "finish_reason": transcript.finish_reason, "segments": segments}


def describe_stretches(stretches: Sequence[Skipped]) -> str:
    """List the first few for a message, as in "8.0 to 12.1 s, 40.0 to 41.5 s"."""
    listed = ", ".join(f"{each.start:.1f} to {each.end:.1f} s" for each in stretches[:_LISTED_STRETCHES])
    more = len(stretches) - _LISTED_STRETCHES
    return f"{listed} and {more} more" if more > 0 else listed


def _span(segment: Segment, decimal_mark: str) -> str:
    return f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}"


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
