"""Write a transcript as plain text, subtitles or JSON. Whatever the model wrote never acts as markup."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from specdec.runtime.result import Segment, Skipped, Transcript
from specdec.runtime.speech.cues import MAX_LINE_WIDTH, Cue, cues_of, on_one_line

TextFormat = Literal["txt", "srt", "vtt"]

# Players turn a line break into \N, so a brace or a backslash before one counts too.
_SRT_MARKUP = re.compile(r"<(?=\s*/?\s*[A-Za-z])|\{(?=[\\\n]|[A-Za-z]:)|\\(?=[Nnh\n])|--(?=>)")
_WORD_JOINER = "\u2060"  # SRT has no escapes, so this invisible character breaks markup up
_LISTED_STRETCHES = 5


def lines_of(
    segments: Iterable[Segment], kind: TextFormat, max_line_width: int = MAX_LINE_WIDTH, duration: float | None = None
) -> Iterator[str]:
    """Yield a line for each segment that has text, or the subtitle cues, as the segments come.

    Give the recording's `duration`, so that a short last cue is not lengthened beyond it.
    """
    if kind == "txt":
        yield from (f"{text}\n" for segment in segments if (text := on_one_line(segment.text)))
        return
    if kind == "vtt":
        yield "WEBVTT\n\n"
    for number, cue in enumerate(cues_of(segments, max_line_width, duration), 1):
        text = "\n".join(cue.lines)
        if kind == "vtt":
            yield f"{_span(cue, '.')}\n{html.escape(text, quote=False)}\n\n"
        else:
            yield f"{number}\n{_span(cue, ',')}\n{inert_in_srt(text)}\n\n"


def inert_in_srt(text: str) -> str:
    return _SRT_MARKUP.sub(lambda found: found[0] + _WORD_JOINER, text)


def as_plain_values(transcript: Transcript) -> dict[str, Any]:
    """Convert a transcript to values that JSON can hold."""
    fields = {name: value for name, value in vars(transcript).items() if name not in ("segments", "stats")}
    segments = [_plain_segment(each) for each in transcript.segments]
    skipped = [vars(each) for each in transcript.skipped]
    return fields | {"skipped": skipped, "finish_reason": transcript.finish_reason, "segments": segments}


def describe_stretches(stretches: Sequence[Skipped]) -> str:
    """List the first few for a message, as in "8.0 to 12.1 s, 40.0 to 41.5 s"."""
    listed = ", ".join(f"{each.start:.1f} to {each.end:.1f} s" for each in stretches[:_LISTED_STRETCHES])
    more = len(stretches) - _LISTED_STRETCHES
    return f"{listed} and {more} more" if more > 0 else listed


def _plain_segment(segment: Segment) -> dict[str, Any]:
    words = None if segment.words is None else [dict(vars(word)) for word in segment.words]
    return {"start": segment.start, "end": segment.end, "text": segment.text} | vars(segment) | {"words": words}


def _span(cue: Cue, decimal_mark: str) -> str:
    return f"{_clock(cue.start, decimal_mark)} --> {_clock(cue.end, decimal_mark)}"


def _clock(time: int, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(time, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"
