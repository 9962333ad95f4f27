"""Subtitles, as FFmpeg reads them back."""

import io
import json

import av
import pytest

from specdec.runtime.result import Segment, Stats, Transcript, Word
from specdec.runtime.speech.formats import as_plain_values, lines_of

AWKWARD = [
    " <i>not italic</i> & <b>not bold</b>",
    " one\n\n2\n00:00:05,000 --> 00:00:06,000\ntwo",
    " 1 < 2 &amp; 東京",
    " {\\an8}not at the top",
]


def played(written):
    """Return the packets, and the text of each in the markup of ASS."""
    with av.open(io.BytesIO(written.encode())) as container:
        packets = [packet for packet in container.demux() if packet.size]
        return packets, [each.ass.decode().split(",", 8)[-1] for packet in packets for each in packet.decode()]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_a_player_shows_the_text_as_it_is_and_at_its_times(kind):
    segments = [Segment(3599.5 + index, 3600.48 + index, text, []) for index, text in enumerate(AWKWARD)]
    packets, shown = played("".join(lines_of([Segment(0, 1, " \n", []), *segments], kind)))
    assert [(packet.pts, packet.duration) for packet in packets] == [(3_599_500 + 1000 * i, 980) for i in range(4)]
    assert [text.replace("\u2060", "") for text in shown[:3]] == [" ".join(text.split()) for text in AWKWARD[:3]]
    assert "{\\an8}" not in shown[3]
    assert shown[3].endswith("an8}not at the top")


@pytest.mark.parametrize("kind", ["srt", "vtt"])
@pytest.mark.parametrize("width", [1, 4, 9, 42])
def test_no_markup_forms_where_words_or_lines_join(kind, width):
    pieces = [" <", "i", ">", " <", " b>", " 7", " 00:00:05,000", " --", ">", " 00:00:06,000", " &", "lt;", " 8"]
    words = [Word(piece, index / 2, index / 2 + 0.5, 1) for index, piece in enumerate(pieces)]
    written = list(lines_of([Segment(0, 7, "".join(pieces), [], words=words)], kind, width))
    packets, shown = played("".join(written))
    assert len(packets) == len(written) - (kind == "vtt")
    assert " ".join(shown).replace("\u2060", "").replace("\\N", " ") == "".join(pieces).strip()


def test_a_brace_at_the_end_of_a_line_opens_no_override():
    _, shown = played("".join(lines_of([Segment(0, 1, " { ab cd}", [])], "srt", 3)))
    assert shown == ["{\u2060\\Nab\\Ncd}"]


def test_words_are_plain_values():
    segments = [Segment(0, 1, " Hi", [], words=[Word(" Hi", 0.2, 0.8, 0.5)]), Segment(1, 2, " there", [])]
    values = json.loads(json.dumps(as_plain_values(Transcript(" Hi there", "en", 1, 2, segments, Stats()))))
    word = {"word": " Hi", "start": 0.2, "end": 0.8, "probability": 0.5}
    assert [each["words"] for each in values["segments"]] == [[word], None]


def test_plain_text_has_a_line_for_each_segment_and_cannot_steer_a_terminal():
    segments = [Segment(0, 1, " red\x1b[31m\r\nalert", []), Segment(1, 2, "", []), Segment(2, 3, " <b>", [])]
    assert list(lines_of(segments, "txt")) == ["red [31m alert\n", "<b>\n"]
