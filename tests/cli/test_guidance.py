"""What the commands tell their user: --help, the next command after export, and progress."""

import itertools
import re
import shlex

import pytest
from support.tables import WRITE
from support.terminal import watch_bars

from specdec.cli import export, main, run
from specdec.engines.bundle import Bundle
from specdec.runtime.records.record import Fields
from specdec.tools.jobs import job

SHORT = "--max-new-tokens", 2
SMALL = "--max-batch-size", 1, "--draft-lengths", 4, "--max-target-length", 16
ROWS = [{"id": number, "text": f"line one\nof row {number}"} for number in range(5)]
PROGRAMS = {"specdec": main.main, "specdec-export": main.export_main}


def help_of(program, capsys):
    name, *arguments = program.split()
    with pytest.raises(SystemExit, match="0"):
        PROGRAMS[name]([*arguments, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("program", [*PROGRAMS, *(f"specdec {name}" for name in main.COMMANDS)])
def test_each_help_has_an_example_that_parses_and_its_flags_in_groups(program, capsys, monkeypatch):
    text = help_of(program, capsys)
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE))
    for name in main.COMMANDS:
        monkeypatch.setattr(main._command(name), "run", lambda args: 42)
    for line in sections["example"].splitlines():
        name, *arguments = shlex.split(line)
        assert line.startswith(f"  {program} ") and PROGRAMS[name](arguments) == 42
    assert set(re.findall(r"--[\w-]+", sections["options"])) <= {"--help", "--quiet", "--version"}
    assert text.count("default to the bundle's settings") == ("--num-beams" in text)


def test_specdec_export_is_the_same_with_a_space_or_a_hyphen(capsys):
    spaced, hyphenated = (help_of(program, capsys) for program in ("specdec export", "specdec-export"))
    assert spaced == hyphenated.replace("specdec-export", "specdec export")


def test_export_ends_with_a_command_that_works(zoo, cli, tmp_path, capsys):
    bundle = tmp_path / "it's a $bundle"
    assert main.main(["export", str(zoo.folder("t5")), "-o", str(bundle), *map(str, SMALL)]) == 0
    out, err = capsys.readouterr()
    program, *arguments = shlex.split(err.splitlines()[-1])
    assert (out, program, arguments[:2]) == (f"{bundle}\n", "specdec", ["run", str(bundle)])
    assert cli(*arguments).status == 0


def test_the_next_command_has_the_languages_that_the_bundle_needs(zoo, cli):
    def next_command(bundle):
        return export._next_command(str(bundle), Bundle.open(bundle).manifest)

    command = next_command(zoo.bundle("nllb"))
    assert "--target-lang" in command and cli(*command[1:], *SHORT).status == 0


@pytest.mark.parametrize("suffix", WRITE)
def test_run_shows_the_total_and_the_time_left_for_every_format(zoo, cli, tmp_path, monkeypatch, suffix):
    (source := tmp_path / f"in.{suffix}").write_bytes(WRITE[suffix](ROWS))
    bars = watch_bars(monkeypatch)
    monkeypatch.setattr(job, "monotonic", lambda: 0.0)
    done = cli("run", zoo.bundle("t5"), "-i", source, *SHORT)
    assert re.search(r"\| 1 of 5 rows \[\S+ so far, \S+ left]", done.err)
    assert bars[-1] == (5, 5) and len(done.out.splitlines()) == 5


def test_a_pipe_has_no_total_and_there_is_no_bar_when_quiet_or_in_a_log(zoo, cli, monkeypatch):
    command = "run", zoo.bundle("t5"), *SHORT
    assert "so far" not in cli(*command, "a", "b").err
    watch_bars(monkeypatch)
    assert "2 of 2 rows" in cli(*command, "a", "b").err
    assert "so far" not in cli(*command, "a", "b", "-q").err
    assert re.search(r"\r2 rows \[\S+ so far]", cli(*command, stdin=b"a\nb\n").err)


def test_rows_are_counted_a_little_at_a_time_and_without_repeating_warnings(tmp_path, monkeypatch, caplog):
    (tmp_path / "in.csv").write_text("A title\n\nid,text\n" + "1,a\n" * 1000 + ",\n")
    monkeypatch.setattr(job, "monotonic", itertools.count(step=0.001).__next__)
    counter = job.count_gradually(str(tmp_path / "in.csv"), "auto", Fields())
    assert next(counter) is None
    job.log.warning("from the job")
    assert list(counter)[-1] == 1000 and caplog.messages == ["from the job"]


def test_a_file_that_grows_after_it_is_counted_is_still_decoded(zoo, cli, tmp_path, monkeypatch):
    drawn = watch_bars(monkeypatch)
    monkeypatch.setattr(run, "count_gradually", lambda *_: (total for total in [2]))
    (tmp_path / "in.txt").write_text("a\n" * 5)
    done = cli("run", zoo.bundle("t5"), "-i", tmp_path / "in.txt", "-o", tmp_path / "out.txt", *SHORT)
    assert done.status == 0 and (5, 2) in drawn
    assert (tmp_path / "out.txt").read_text().count("\n") == 5


def test_a_file_that_is_gone_when_it_is_counted_only_has_no_total(tmp_path):
    assert list(job.count_gradually(str(tmp_path / "moved.txt"), "auto", Fields(None))) == [0]
