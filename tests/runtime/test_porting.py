"""What code from other libraries needs: options for each source, errors in place, samples, defaults, and types."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import tiny
from support.service import serving

from specdec import runtime
from specdec.export import export

SOURCE = tiny.sources(1, seed=4)[0]
TOO_LONG = "a " * 400


def test_a_source_may_carry_its_own_options(zoo):
    decoder, model = zoo.decoder("t5-v1.1"), zoo.model("t5-v1.1")
    own = [
        {},
        {"num_beams": 3, "max_new_tokens": 7},
        {"max_length": 4},
        {"forced_bos_token_id": 9, "no_repeat_ngram_size": None},
    ]
    call = {"max_new_tokens": 9, "no_repeat_ngram_size": 1}
    expected = [
        tiny.greedy(model, SOURCE, **call | each | ({"max_new_tokens": None} if "max_length" in each else {}))
        for each in own
    ]
    sources = [{"text": SOURCE, **each} for each in own]
    assert len(set(map(tuple, expected))) == 4
    assert [result.token_ids for result in decoder.generate_batch(sources, **call)] == expected
    assert [result.token_ids for result in decoder.generate_iter(sources, **call)] == expected
    assert decoder.generate(sources[3], **call).token_ids == expected[3]
    with pytest.raises(runtime.InputError, match="Source 1: Unknown or unsupported option id"):
        decoder.generate_batch(["a", {"text": "b", "id": 7}])
    with pytest.raises(runtime.InputError, match="For one source, use generate"):
        decoder.generate_batch({"text": "b"})


def test_with_return_exceptions_a_bad_source_fails_alone(zoo):
    decoder = zoo.decoder("t5-v1.1")
    sources = [
        "a",
        TOO_LONG,
        {"text": "b", "beta": 0},
        {"text": "c. D.", "timeout": 1e-9, "split": "sentences"},
        None,
        "e",
    ]
    options = {"return_exceptions": True, "max_new_tokens": 5}
    kinds = [runtime.Result, runtime.InputError, runtime.InputError, runtime.RequestTimeoutError, runtime.InputError]
    for outcomes in (
        decoder.generate_batch(sources, **options),
        list(decoder.generate_iter(sources, **options)),
        asyncio.run(decoder.agenerate_batch(sources, **options)),
    ):
        assert list(map(type, outcomes)) == [*kinds, runtime.Result]
        assert outcomes[-1].text == decoder.generate("e", max_new_tokens=5).text


def test_several_samples_differ_and_a_seed_repeats_them_all(zoo):
    decoder = zoo.decoder("t5-v1.1")
    options = {"do_sample": True, "temperature": 3.0, "max_new_tokens": 8, "logprobs": True}

    def samples(result):
        return [tuple(each.token_ids) for each in (result, *result.alternatives)]

    result = decoder.generate(SOURCE, num_return_sequences=9, seed=1, **options)  # more than it has slots
    next_seed = decoder.generate(SOURCE, num_return_sequences=9, seed=2, **options)
    assert len({*samples(result), *samples(next_seed)}) == 18
    assert result.token_ids == decoder.generate(SOURCE, seed=1, **options).token_ids
    last = result.alternatives[-1]
    assert last.logprobs == pytest.approx(decoder.score(SOURCE, last.token_ids).logprobs, abs=1e-4)
    stream = decoder.stream(SOURCE, num_return_sequences=9, seed=1, draft_length=0, **options)
    assert "".join(stream) == result.text and samples(stream.result) == samples(result)
    assert samples(decoder.generate(" ", num_return_sequences=2, **options)) == [(), ()]
    with pytest.raises(runtime.InputError, match="limit of 256 samples"):
        decoder.generate(SOURCE, num_return_sequences=257, **options)


def test_a_decoders_defaults_hold_until_a_call_overrides_them(zoo):
    model, defaults = zoo.model("t5-v1.1"), {"num_beams": 3, "truncate": True, "max_new_tokens": 9}
    with runtime.Decoder(zoo.bundle("t5-v1.1"), "cpu", defaults=defaults) as decoder:
        defaults["num_beams"] = 2
        assert decoder.generate(SOURCE).token_ids == tiny.greedy(model, SOURCE, num_beams=3, max_new_tokens=9)
        assert decoder.generate(SOURCE, num_beams=1, max_length=14).token_ids == tiny.greedy(
            model, SOURCE, max_length=14
        )
        assert decoder.generate(SOURCE, do_sample=True, top_k=1).token_ids == tiny.greedy(
            model, SOURCE, max_new_tokens=9
        )
        assert decoder.generate(TOO_LONG, logprobs=True).truncated and decoder.score(TOO_LONG, "a").truncated
    for bad, message in ([{"beam_size": 2}, "Use num_beams"], [{"num_beams": 7}, "needs a slot"], ["beams", "mapping"]):
        with pytest.raises(runtime.InputError, match=message):
            runtime.Decoder(zoo.bundle("t5-v1.1"), "cpu", defaults=bad)


def test_an_exports_defaults_reach_python_http_and_the_commands(zoo, cli, tmp_path):
    bundle, folder, texts = tmp_path / "bundle", zoo.folder("t5-v1.1"), tmp_path / "texts"
    defaults = "num_beams=3", "truncate=true", "max-new-tokens=9", "prefix=do: ", "sequence_bias=[[[7], -Infinity]]"
    flags = [word for default in defaults for word in ("--default", default)]
    assert cli("export", folder, "-o", bundle, "--max-source-length", 40, *flags).status == 0
    source = tiny.make_tokenizer("t5-v1.1")(f"do: {TOO_LONG}", truncation=True, max_length=40)["input_ids"]
    expected = tiny.greedy(zoo.model("t5-v1.1"), source, num_beams=3, max_new_tokens=9, bad_words_ids=[[7]])
    with serving(bundle, defaults={"logprobs": True}) as service:
        result = service.http.post("/generate", json={"text": TOO_LONG}).json()
        assert result["token_ids"] == expected and len(result["logprobs"]) == 9 and result["score"] < 0
        assert service.http.post("/v1/completions", json={"prompt": "a", "temperature": 0.7}).status_code == 200
    assert json.loads(cli("run", bundle, TOO_LONG, "--json", "--batch-size", 1).out)["token_ids"] == expected
    texts.write_text(f"{TOO_LONG}\nthe rain\n")
    assert "2 of 2 identical" in cli("verify", bundle, "--against", folder, "-i", texts).out
    assert "To decode greedily, pass --num-beams 1." in cli("bench", bundle, "-i", texts).out
    assert "3 beams by default" in cli("info", bundle).out


def test_an_export_makes_room_for_its_defaults_and_refuses_bad_ones(zoo, cli, tmp_path):
    with runtime.Decoder(
        export(zoo.folder("t5"), tmp_path / "long", defaults={"max_new_tokens": 300}), "cpu"
    ) as decoder:
        assert len(decoder.generate(SOURCE, suppress_tokens=[1]).token_ids) == 300
    for default, message in {
        "beam_size=4": "Use num_beams",
        "num_beams=33": "--max-batch-size",
        "truncate": "NAME=VALUE",
        "suppress_tokens=999": "id 999",
    }.items():
        done = cli("export", zoo.folder("t5"), "-o", tmp_path / "bad", "--default", default)
        assert done.status == 2 and message in done.err
    assert [path.name for path in tmp_path.iterdir()] == ["long"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("beam_size", "num_beams"),
        ("max_decoding_length", "max_new_tokens"),
        ("num_hypotheses", "num_return_sequences"),
        ("sampling_topk", "top_k"),
    ],
)
def test_ctranslate2s_names_are_answered_with_ours(zoo, cli, theirs, ours):
    with pytest.raises(runtime.InputError, match=f"option {theirs}. Use .*{ours}"):
        zoo.decoder("t5").generate_batch(["a"], **{theirs: 2})
    done = cli("run", zoo.bundle("t5"), "a", f"--{theirs.replace('_', '-')}", 2)
    assert done.status == 2 and f"--{ours.replace('_', '-')}" in done.err


def test_ctranslate2s_tokens_are_answered_too(zoo):
    with pytest.raises(runtime.InputError, match="pass the text itself"):
        zoo.decoder("t5").generate_batch([["▁Hello", "</s>"]])


PROGRAM = """
import specdec

decoder = specdec.Decoder("bundle", defaults={"num_beams": 4})
text: str = decoder.generate("a", max_new_tokens=12, split="sentences").text
decoder.generate("a", stop_strings=["."], sequence_bias=[[[5], -1.0]])
texts: list[str] = [result.text for result in decoder.generate_batch(["a", {"text": "b", "num_beams": 2}], top_p=0.9)]
logprobs: list[float] = decoder.score("a", "b", truncate=True).logprobs
decoder.generate("a", max_new_token="12")  # wrong
decoder.generate("a", max_new_tokens="12")  # wrong
decoder.stream("a", split="words")  # wrong
decoder.generate_batch(["a"], beam_size=2)  # wrong
decoder.generate_batch(["a"], return_exceptions=True)[0].text  # wrong
decoder.score("a", "b", num_beams=2)  # wrong
"""


def test_mypy_rejects_a_wrong_option_and_nothing_else(tmp_path):
    root, package = Path(__file__).parents[2], tmp_path / "specdec"
    package.mkdir()
    for name in ("runtime", "engines", "package/__init__.py"):
        (package / Path(name).name).symlink_to(root / name)
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-site-packages", "--cache-dir", os.devnull]
    report = subprocess.run([*command, "program.py"], cwd=tmp_path, capture_output=True, text=True).stdout
    rejected = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert rejected == {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
