"""The docs' Python examples run, their command lines parse, and what they link to exists."""

import argparse
import importlib
import re
import runpy
import shlex
import sys
import tomllib

import pytest
import transformers
from support import docs, speech
from support.drafting import loop_of
from support.native import need_kernels
from support.service import KEY, serving

from specdec import runtime
from specdec.export import export
from specdec.runtime.options import OPTION_TYPES
from specdec.runtime.speech.options import TRANSCRIBE_OPTIONS

# Those for Ray Data and Triton run in test_ray.py and test_triton.py, which have the servers.
EXAMPLES = [example for example in docs.python_examples() if not re.search("import ray|tritonclient", example.code)]
NATIVE_BENCHMARKS = {"backends.py", "ceiling.py", "step.py"}


@pytest.fixture(scope="module")
def bundles(zoo, whisper, tmp_path_factory):
    """Tiny bundles under the names that the docs use."""
    folder = tmp_path_factory.mktemp("docs")
    (folder / "bart").symlink_to(zoo.bundle("bart"))
    (folder / "nllb").symlink_to(zoo.bundle("nllb"))
    (folder / "whisper").symlink_to(whisper.bundle())
    speech.write_audio(folder / "talk.mp3", speech.sound(3), "libmp3lame")
    export(zoo.folder("t5-v1.1"), folder / "t5", prefix="translate English to German: ", engines="none")
    return folder


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.place)
def test_a_python_example_runs_and_prints(example, bundles, monkeypatch, capsys):
    monkeypatch.chdir(bundles)
    monkeypatch.setenv("SPECDEC_API_KEY", KEY)
    with serving("whisper" if ".audio." in example.code else "t5") as service:
        exec(example.code.replace("http://localhost:8000", service.url), {"__name__": "__main__"})
    assert capsys.readouterr().out


class Parsed(Exception):
    pass


@pytest.fixture
def stop_once_parsed(monkeypatch):
    """A wrong command line exits before this is raised."""

    def stopping(parse):
        def parse_and_stop(*arguments):
            monkeypatch.undo()  # they call one another
            parse(*arguments)
            raise Parsed

        return parse_and_stop

    for name in ("parse_args", "parse_known_args", "parse_intermixed_args"):
        monkeypatch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))


def lines_starting(*starts):
    found = [pytest.param(line, id=place) for place, line in docs.command_lines() if line.startswith(starts)]
    assert found
    return found


@pytest.mark.parametrize(
    "line", lines_starting("specdec", "python -m specdec", "python benchmarks/", "PYTHONPATH=tests python")
)
def test_a_command_line_parses(line, stop_once_parsed):
    from specdec.cli.main import export_main, main

    line = line.removeprefix("PYTHONPATH=tests ")  # which is on the tests' own path
    program, *arguments = shlex.split(line.removeprefix("python -m ").removeprefix("python "), comments=True)
    with pytest.raises(Parsed), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [program, *arguments])
        if program.startswith("benchmarks/"):
            if program.removeprefix("benchmarks/") in NATIVE_BENCHMARKS:
                need_kernels()
            patch.syspath_prepend(docs.ROOT / "benchmarks")  # as Python does for a script
            runpy.run_path(str(docs.ROOT / program), run_name="__main__")
        else:
            {"specdec": main, "specdec-export": export_main}[program]()


@pytest.mark.parametrize("line", lines_starting('pip install "'))
def test_an_install_line_names_real_extras(line):
    extras = tomllib.loads((docs.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"\[(.*?)\]", line)[1].split(",")) <= extras.keys()


@pytest.mark.parametrize("line", lines_starting("serve run"))
def test_a_ray_command_builds_its_application(line):
    _, _, application, *arguments = shlex.split(line)
    module, name = application.split(":")
    assert getattr(importlib.import_module(module), name)(dict(each.split("=", 1) for each in arguments))


@pytest.mark.parametrize(("route", "body"), docs.curl_requests("/generate"))
def test_a_curl_command_gets_an_answer(route, body, bundles):
    with serving(bundles / "t5") as service:
        answer = service.http.post(route, content=body)
    assert answer.json()["token_ids"]


@pytest.mark.hub
def test_the_worked_step_is_what_t5_small_does(t5_small, monkeypatch):
    page = (docs.ROOT / "docs/method.md").read_text(encoding="utf-8")
    row, best = (
        re.findall("`(.*?)`", line) for line in re.findall(r"^\| The (?:row|verifier's).*", page, re.MULTILINE)
    )
    passes = []
    with runtime.Decoder(t5_small, "cpu") as decoder:
        verifier = loop_of(decoder).verifier
        verify = verifier.verify
        monkeypatch.setattr(verifier, "verify", lambda rows: passes.append((rows, verify(rows))) or passes[-1][1])
        result = decoder.generate(re.search('translates "(.*?)"', page)[1], draft_length=4)
    pieces = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").convert_ids_to_tokens
    (first_row,), (verdict,) = passes[0]
    assert (pieces(first_row.tokens), pieces(verdict.best)) == (row, best)
    assert f'"{result.text}", takes {result.stats.steps} steps for its {len(result.token_ids)} tokens' in page


def test_every_flag_and_option_that_the_docs_name_exists_and_every_option_is_named(cli):
    commands = ("export", "run", "serve", "verify", "info", "bench", "build", "profile", "doctor", "selftest", "train")
    commands += ("package", "transcribe")
    known = " ".join(cli(command, "--help").out for command in commands)
    known += " --model-repository --stop-timeout --no-deps "  # Triton's, Docker's and pip's
    known += " ".join(script.read_text() for script in (docs.ROOT / "benchmarks").glob("*.py"))
    text = " ".join(page.read_text(encoding="utf-8") for page in docs.PAGES)
    assert set(re.findall(r"[` ](--[a-z][\w-]+)", text)) - set(re.findall(r"--[\w-]+", known)) == set()
    assert [name for name in OPTION_TYPES if f"`{name}`" not in (docs.ROOT / "docs/python.md").read_text()] == []
    assert [name for name in TRANSCRIBE_OPTIONS if f"`{name}`" not in (docs.ROOT / "docs/speech.md").read_text()] == []


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
