"""`specdec run` translates each cue of an SRT or WebVTT file, and keeps everything else."""

import av
import pytest

from specdec.runtime.records.files import read_lines

FLAGS = "--prefix", "translate English to German: ", "--target-prefix", "ab cd", "--max-new-tokens", 4
SRT = """\
7
00:00:01,000 --> 00:00:04,000 X1:10 X2:20
If you cannot sign in, reset your
password.

8
00:00:05,000 --> 00:00:07,500
{\\an8}<i>Where is it?</i>

9
00:00:08,000 --> 00:00:09,000

10
01:00:10,000 --> 01:00:11,000
<i>It is in</i>
<i>the hall.</i>

11
01:00:12,000 --> 01:00:13,000
1984
"""
VTT = """\
WEBVTT - A title

STYLE
::cue { color: red }

intro
00:01.000 --> 00:04.000 align:start
<v Ann>Good morning.

NOTE Check this
line later.

00:05.000 --> 00:07.000
It rains &amp; snows.
"""


@pytest.fixture
def translate(zoo, cli, tmp_path):
    """The model writes "ab cd" for every cue."""

    def run(content, source="in.srt", target="out.srt", *flags):
        (tmp_path / source).write_bytes(content if isinstance(content, bytes) else content.encode())
        done = cli("run", zoo.bundle("t5"), "-i", tmp_path / source, "-o", tmp_path / target, *FLAGS, *flags)
        return (tmp_path / target).read_bytes().decode() if done.status == 0 else done.err

    return run


def translated_srt():
    text = SRT.replace("If you cannot sign in, reset your\npassword.", "ab\ncd").replace("Where is it?", "ab cd")
    return text.replace("It is in", "ab").replace("the hall.", "cd")


def cues_by_ffmpeg(path):
    with av.open(str(path)) as file:
        return [(packet.pts, packet.duration, bytes(packet)) for packet in file.demux() if packet.size]


def test_only_the_texts_of_an_srt_file_change(translate, zoo, cli):
    assert translate(SRT) == translated_srt()
    assert cli("run", zoo.bundle("t5"), *FLAGS, stdin=SRT.encode()).out == translated_srt()
    assert "{\\an8}<i>ab cd</i>" in translate(SRT, "in.srt", "out.srt", "--prefix", "")  # whatever the task is


@pytest.mark.parametrize(
    ("saved", "flags"),
    [
        (SRT.replace("\n", "\r\n").encode("utf-8-sig"), ()),
        (SRT.encode("utf-16"), ()),
        (SRT.replace("Where", "Whére").encode("cp1252"), ("--encoding", "cp1252")),
        (f"\n{SRT.rstrip()}".encode(), ()),
        (SRT.replace("\n\n", "\n").encode(), ()),
        (SRT.replace("your\n", "your\n\n").encode(), ()),
    ],
)
def test_an_srt_file_as_people_save_it_gives_the_same_cues(translate, saved, flags):
    assert translate(saved, "in.srt", "out.srt", *flags).lstrip("\ufeff").split() == translated_srt().split()


def test_a_cue_is_one_text_with_a_line_for_each_speaker(tmp_path):
    (tmp_path / "in.srt").write_text(SRT + "\n12\n02:00:00,000 --> 02:00:01,000\n- Who is\nit?\n<i>- Me.</i>\n")
    first, *_, last = read_lines(str(tmp_path / "in.srt"))
    assert (first.text, last.text) == ("If you cannot sign in, reset your password.", "- Who is it?\n<i>- Me.</i>")


@pytest.mark.parametrize(
    "text",
    [
        "JOHN: Where is it?\nMARY: Here.",
        "♪ We stay ♪\n♪ We go ♪",
        "[door slams]\nWho is it?",
        "8:15 <i>go</i> 8:30",
    ],
)
def test_names_lyrics_and_sounds_keep_their_own_lines(tmp_path, text):
    (tmp_path / "in.srt").write_text(f"1\n00:00:01,000 --> 00:00:02,000\n{text}\n", encoding="utf-8")
    assert [cue.text for cue in read_lines(str(tmp_path / "in.srt"))] == [text]


def test_each_speaker_gets_as_many_lines_as_before(translate):
    cue = "1\n00:00:01,000 --> 00:00:02,000\n- Who is\nit?\n- Me.\n"
    assert [line[:2] == "- " for line in translate(cue).splitlines()[2:]] == [True, False, True]


def test_a_job_that_counted_lines_does_not_resume_by_cue(translate):
    """The identity of a job with --format text is the one that journal format 1 has for subtitles."""
    assert translate(SRT, "in.srt", "out.srt", "--resume", "--format", "text").startswith("7\n")
    assert "have changed after the job began: --format" in translate(SRT, "in.srt", "out.srt", "--resume")


def test_a_webvtt_file_keeps_its_header_styles_notes_and_settings(translate):
    head, _, last = translate(VTT, "in.vtt", "out.vtt").rstrip().rpartition("\n")
    assert head == VTT.rstrip().rpartition("\n")[0].replace("Good morning.", "ab cd")
    assert last.startswith("ab cd &amp; ")


def test_the_outputs_name_converts_between_the_formats(translate, tmp_path):
    translate(SRT)
    translate(SRT, "in.srt", "out.vtt")
    translate((tmp_path / "out.vtt").read_bytes(), "back.vtt", "back.srt")
    srt, vtt, back = (cues_by_ffmpeg(tmp_path / name) for name in ("out.srt", "out.vtt", "back.srt"))
    expected = [(start, length, text.replace(b"{\\an8}", b"")) for start, length, text in srt]
    assert vtt == back == expected and len(expected) == 4


def test_an_output_cannot_start_a_cue_and_a_failed_cue_keeps_its_text(translate):
    cue = "1\n00:00:01,000 --> 00:00:02,000\nHello.\n"
    assert translate(cue, "in.srt", "out.srt", "--target-prefix", "a-->").endswith("000\na->\n")
    both = cue + "\n2\n00:00:03,000 --> 00:00:04,000\n" + "a " * 399 + "a\n"
    skipping = "--split", "none", "--on-error", "skip"
    assert translate(both, "in.srt", "out.srt", *skipping) == both.replace("Hello.", "ab cd")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("Just a line.\n", (), "does not start with a cue"),
        (SRT.replace("05,000 -->", "05,000 ->"), (), "line 7: write a cue's times like"),
        (SRT.replace("Where", "Whére").encode("cp1252"), (), "--encoding cp1252"),
        (SRT, ("--output-field", "de"), "Subtitles have no fields"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(translate, tmp_path, content, flags, message):
    assert message in translate(content, "in.srt", "out.srt", *flags)
    assert not (tmp_path / "out.srt").exists()
