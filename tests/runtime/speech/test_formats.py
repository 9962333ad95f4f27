"""Subtitles, as FFmpeg reads them back."""

import io

import av
import pytest

from specdec.runtime import Segment
from specdec.runtime.speech.formats import lines_of

AWKWARD = [
    " <i>not italic</i> & <b>not bold</b>",
    " one\n\n2\n00:00:05,000 --> 00:00:06,000\ntwo",
    " 1 < 2 &amp; 東京",
    " {\\an8}not at the top",
]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_a_player_shows_the_text_as_it_is_and_at_its_times(kind):
    segments = [Segment(3599.5 + index, 3600.48 + index, text, []) for index, text in enumerate(AWKWARD)]
    written = "".join(lines_of([Segment(0, 1, " \n", []), *segments], kind))
    with av.open(io.BytesIO(written.encode())) as container:
        packets = [packet for packet in container.demux() if packet.size]
        shown = [each.ass.decode().split(",", 8)[-1] for packet in packets for each in packet.decode()]
    assert [(packet.pts, packet.duration) for packet in packets] == [(3_599_500 + 1000 * i, 980) for i in range(4)]
    assert [text.replace("\u2060", "") for text in shown[:3]] == [" ".join(text.split()) for text in AWKWARD[:3]]
    assert "{\\an8}" not in shown[3]
    assert shown[3].endswith("an8}not at the top")


def test_plain_text_has_a_line_for_each_segment_and_cannot_steer_a_terminal():
    segments = [Segment(0, 1, " red\x1b[31m\r\nalert", []), Segment(1, 2, "", []), Segment(2, 3, " <b>", [])]
    assert list(lines_of(segments, "txt")) == ["red [31m alert\n", "<b>\n"]
