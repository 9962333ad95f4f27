"""How timed words become subtitle cues."""

import random
import unicodedata
from itertools import pairwise

import pytest

from specdec.runtime.result import Segment, Word
from specdec.runtime.speech.cues import cues_of, display_width

SENTENCE = "The old lighthouse keeper climbed the narrow stairs every evening before sunset to light the great lamp."
PIECES = {
    "spaced": [
        *(" a", " the", " of", " river", " mountains", " extraordinarily", " well-known", " Dr.", " Smith", " Yes."),
        *(" there,", " done.", " Why?", ' "Stop!"', " cafe\u0301", " 안녕하세요", " one\ntwo", " " + "x" * 50),
    ],
    "unspaced": [
        "東京",
        "は",
        "に",
        "行き",
        "ました。",
        "、",
        "「",
        "」",
        "ちょ",
        "っと",
        "コーヒー",
        "เ",
        "ป็น",
        "น้ำ",
        " OK",
    ],
}


def spoken(text, start=0.0, pace=0.3, language="en"):
    """Make a segment from a text or its pieces. A number among the pieces is a pause."""
    words, time = [], start
    for piece in [f" {word}" for word in text.split()] if isinstance(text, str) else text:
        if isinstance(piece, str):
            words.append(Word(piece, time, time + pace, 1.0))
        time += pace if isinstance(piece, str) else piece
    return Segment(start, time, "".join(word.word for word in words), [], language=language, words=words)


def cues(*segments, width=42, duration=None):
    return list(cues_of(segments, width, duration))


def texts(*segments, **settings):
    return [" ".join(cue.lines) for cue in cues(*segments, **settings)]


def columns(text):
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text if unicodedata.category(each) != "Mn")


def letters(text):
    return "".join(text.split())


def random_segments(draw, pieces):
    time = 0.0
    for _ in range(draw.randint(1, 12)):
        words = []
        for piece in draw.choices(pieces, k=draw.randint(1, 25)):
            start = time + draw.choices([0, 0.1, 0.6, 1.4, 4], [80, 8, 6, 3, 3])[0]
            time = start + draw.choices([0, 0.06, 0.2, 0.5, 9], [5, 10, 50, 34, 1])[0]
            words.append(Word(piece, start, time, 1.0))
        yield Segment(words[0].start, time, "".join(word.word for word in words), [], words=words)


@pytest.mark.parametrize("script", PIECES)
@pytest.mark.parametrize("width", [1, 16, 42, 200])
def test_any_speech_keeps_its_words_and_the_limits(script, width):
    for seed in range(25):
        segments = list(random_segments(random.Random(seed), PIECES[script]))
        words = [word for segment in segments for word in segment.words]
        duration = words[-1].end + 0.3
        found = cues(*segments, width=width, duration=duration)
        assert found[0].start >= 0 and found[-1].end <= 1000 * duration + 1e-6
        assert all(one.end <= other.start for one, other in pairwise(found))
        whole_words = {" ".join(word.word.split()) for word in words}
        left = iter(words)
        for index, cue in enumerate(found):
            assert 0 < cue.end - cue.start <= 7000 and len(cue.lines) in (1, 2)
            own = []
            for line in cue.lines:
                assert columns(line) <= width or line in whole_words
                rest = letters(line)
                while rest:
                    own.append(next(left))
                    assert rest.startswith(letters(own[-1].word))
                    rest = rest.removeprefix(letters(own[-1].word))
            assert all(other.start - one.end < 1.6 for one, other in pairwise(own))
            assert own[0].start - 1.001 <= cue.start / 1000 <= own[0].start + 0.05
            assert cue.end / 1000 >= own[-1].end - 0.001 or (len(own), cue.end - cue.start) == (1, 7000)
            if cue.end - cue.start < 1000:  # only if there is no room on either side
                assert cue.start == (found[index - 1].end if index else 0)
                assert cue.end == (found[index + 1].start if cue is not found[-1] else round(1000 * duration))
        assert next(left, None) is None


def test_sentences_get_their_own_cues_whatever_the_segments():
    first, second = spoken("We met Dr. Smith at the"), spoken("station on Monday. He was late again.", start=1.5)
    assert texts(first, second) == ["We met Dr. Smith at the station on Monday.", "He was late again."]


def test_a_long_sentence_breaks_at_a_comma_or_else_at_a_pause():
    head, tail = SENTENCE.split(" every")
    assert texts(spoken(f"{head}, every{tail}"))[0] == f"{head},"
    pieces = [f" {word}" for word in SENTENCE.split()]
    assert texts(spoken([*pieces[:4], 0.5, *pieces[4:]]))[0] == "The old lighthouse keeper"


def test_cues_and_lines_are_balanced_and_leave_no_orphan():
    found = cues(spoken(f"Well, {SENTENCE[:-1]}, too."))
    assert len(found) == 2 and all(len(line) >= 20 for cue in found for line in cue.lines)
    assert cues(spoken("Oh, nobody there ever seen anything like that."))[0].lines[1] == "seen anything like that."
    assert cues(spoken("When the rain stopped, we walked all the way back home."))[0].lines[0].endswith("stopped,")


def test_a_brief_cue_is_joined_or_lengthened():
    assert texts(spoken("No. Nobody came to see us.")) == ["No. Nobody came to see us."]
    assert cues(spoken("No.", start=2), spoken("Yes.", start=9)) == [(2000, 3000, ["No."]), (9000, 10_000, ["Yes."])]
    assert cues(spoken("No.", start=2), duration=2.5) == [(1500, 2500, ["No."])]
    assert cues(spoken("No."), duration=0.4) == [(0, 400, ["No."])]


def test_words_without_duration_at_the_very_end_are_still_shown():
    found = cues(spoken(f"{SENTENCE} {SENTENCE}", start=5, pace=0), duration=5)
    assert len(found) > 2 and all(cue.start < cue.end <= 5000 for cue in found)


def test_pieces_of_one_word_and_its_punctuation_stay_together():
    pieces = [" See", " example", ".com", "/a", "-long", "-path", " ", "now", " «", " oui", " »", " !"]
    lines = [line for cue in cues(spoken(pieces), width=9) for line in cue.lines]
    assert lines == ["See", "example.com/a-long-path", "now", "« oui » !"]
    assert texts(spoken(["one"]), spoken(["two"], start=0.3)) == ["one two"]


@pytest.mark.parametrize("has_times", [True, False])
def test_japanese_gains_no_spaces_and_no_line_starts_with_a_closing_mark(has_times):
    text = "昨日は東京の友達と「ちょっとコーヒーでも」と言って、駅の近くの店に行きました。とても楽しかったです。"
    segment = spoken(list(text), pace=0.15, language="ja") if has_times else Segment(0, 8, text, [])
    for width in range(8, 44):
        lines = [line for cue in cues(segment, width=width) for line in cue.lines]
        assert "".join(lines) == text and max(map(columns, lines)) <= width
        assert not any(line[0] in "、。」ょっー" or line[-1] == "「" for line in lines)


def test_width_counts_wide_characters_twice_and_combining_marks_not_at_all():
    assert [display_width(text) for text in ("abc", "東京a", "e\u0301", "か\u3099", "น้ำ", "Ａ")] == [3, 5, 1, 2, 2, 2]


def test_a_segment_without_word_times_is_one_cue_with_wrapped_lines():
    before, cue = cues(spoken("Hi."), Segment(0.5, 12.25, f" {SENTENCE}", []))
    assert (before.end, cue.start, cue.end, " ".join(cue.lines)) == (500, 500, 12_250, SENTENCE)
    assert len(cue.lines) == 3 and all(28 <= len(line) <= 42 for line in cue.lines)


def test_cues_come_while_segments_still_arrive():
    segments = iter([spoken("and it goes on and on without any stop at all", start=3.3 * n) for n in range(100)])
    next(cues_of(segments, 42, None))
    assert len(list(segments)) >= 94
