"""Everything that a program written against a release may use is still there. A failure here is a broken promise.

Each test describes part of today's surface as a set of lines. surface.txt holds those of release d3edbca, under the
test's name. Later releases may add to them, and never take one away.
"""

import dataclasses
import importlib
import inspect
import json
import re
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from specdec import runtime
from specdec.runtime.serving.app import create_app

COMMANDS = ["export", "run", "serve", "verify", "info", "bench", "build", "profile", "doctor", "train"]
CALLABLES = [
    "specdec.cli.main:main",
    "specdec.cli.main:export_main",
    "specdec.export:export",
    "specdec.export.training.train:train",
    "specdec.runtime:Decoder",
    "specdec.runtime:Result",
    "specdec.runtime:Alternative",
    "specdec.runtime:Stats",
    "specdec.runtime.serving.app:create_app",
    "specdec.runtime.serving.ray_data:Generate",
    "specdec.runtime.serving.ray_serve:app",
]
TEXT = "a b c?"

# Each request option with a value, and the same as a flag. They come in groups that may be given together.
OPTIONS = [
    {"draft_length": (3, "3"), "beta": (30, "30"), "tau": (8.5, "8.5"), "truncate": (True, None)},
    {"draft_length": ("auto", "auto"), "prefix": ("none", "none"), "target_prefix": ("12", "12")},
    {"source_lang": ("deu_Latn", "deu_Latn"), "target_lang": ("eng_Latn", "eng_Latn"), "logprobs": (True, None)},
    {"max_new_tokens": (7, "7"), "min_new_tokens": (3, "3"), "forced_eos_token_id": (9, "9")},
    {"max_length": (7, "7"), "min_length": (3, "3"), "forced_eos_token_id": (None, "none")},
    {"eos_token_id": ([2, 5], "2,5"), "forced_bos_token_id": (9, "9"), "no_repeat_ngram_size": (1, "1")},
    {"repetition_penalty": (2.5, "2.5"), "suppress_tokens": ([5, 6], "5,6"), "begin_suppress_tokens": ([], "")},
    {"bad_words_ids": ([[5, 6], [7]], "[[5, 6], [7]]"), "num_beams": (2, "2"), "early_stopping": ("never", "never")},
    {"num_beams": (3, "3"), "num_return_sequences": (2, "2"), "length_penalty": (-1.0, "-1.0")},
    {"num_beams": (2, "2"), "early_stopping": (True, "True"), "renormalize_logits": (True, None)},
    {"do_sample": (True, None), "temperature": (2, "2"), "top_k": (9, "9"), "top_p": (0.9, ".9"), "seed": (1, "1")},
]


@pytest.fixture
def stored(stored, tmp_path):
    stored(1)
    return tmp_path


def assert_still_there(request, found):
    sections = Path(__file__).with_name("surface.txt").read_text().split("\n\n")
    released = {title: lines for title, *lines in map(str.splitlines, sections)}
    assert set(released[f"# {request.node.name}"]) - set(found) == set()


def arguments(name, function):
    """An argument keeps its name, its default, and its place if it can be given by place."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            yield f"{name} takes any keyword"
            continue
        yield f"{name} takes {each.name}"
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {each.name} in place {place}"
        if each.default is not each.empty:
            yield f"{name} defaults {each.name} to {each.default!r}"


def members(name, value):
    for member in dir(value):
        if not member.startswith("_") or re.fullmatch("__a?(enter|exit|iter|next)__", member):
            yield f"{name}.{member}"
            if inspect.ismethod(getattr(value, member)) and not member.startswith("_"):
                yield from arguments(f"{name}.{member}", getattr(value, member))


def keys(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", inner)
    elif isinstance(value, list):
        for item in value:
            yield from keys(f"{name}[]", item)


def test_modules(request):
    def found():
        for name in ("specdec.runtime", "specdec.export"):
            module = importlib.import_module(name)
            for member in module.__all__:
                value = getattr(module, member)
                yield f"{name}.{member}"
                yield from (f"{member} is a {base.__name__}" for base in getattr(value, "__mro__", ())[1:-1])
        for name in CALLABLES:
            module, _, member = name.partition(":")
            yield from arguments(name, getattr(importlib.import_module(module), member))
        installed = distribution("specdec-export")
        yield from (f"extra {extra}" for extra in installed.metadata.get_all("Provides-Extra"))
        yield from (f"program {entry.name}" for entry in installed.entry_points)

    assert_still_there(request, found())


def test_decoder(request, stored):
    with runtime.Decoder(stored / "bundles/attached", "cpu") as decoder:
        found = [*members("Decoder", decoder), *members("Decoder.tokenizer", decoder.tokenizer)]
        found += members("Decoder.manifest", decoder.manifest)
        found += members("Decoder.manifest.limits", decoder.manifest.limits)
        found += members("Decoder.manifest.model", decoder.manifest.model)
        found += (f"Decoder.status[{place}] is {name}" for place, name in enumerate(decoder.status._fields))
        found += [*members("stream", decoder.stream(TEXT)), *members("astream", decoder.astream(TEXT))]
        found += keys("Result", dataclasses.asdict(decoder.generate(TEXT, num_beams=2, num_return_sequences=2)))
        assert isinstance(decoder.generate_iter([TEXT], timeout=60.0), Iterator)
        assert decoder.step_seconds(2.5, 2) > 0
    assert_still_there(request, found)


def test_flags(request, cli):
    def found():
        for command in COMMANDS:
            listed = re.findall(r"^  (-\S.*?)(?:  |$)", cli(command, "--help").out, re.MULTILINE)
            yield from (f"{command} {flag}" for line in listed for flag in re.findall(r"(?:^|, )(-[\w-]+)", line))
        yield from (f"specdec {flag}" for flag in ("--help", "--version") if cli(flag).status == 0)

    assert_still_there(request, found())


@pytest.mark.parametrize(
    ("command", "flag", "values"),
    [
        ("export ./absent", "--precision", "fp32 int8 fp16 bf16"),
        ("export ./absent", "--engines", "auto none tensorrt tensorrt-rtx"),
        ("build absent", "--engines", "auto tensorrt tensorrt-rtx"),
        ("run absent", "--backend", "auto tensorrt tensorrt-rtx onnxruntime-cuda onnxruntime-cpu"),
        ("run absent", "--format", "auto text jsonl"),
        ("bench absent -i absent", "--peers", "ctranslate2 transformers"),
        ("train ./absent -i absent -o absent", "--design", "attached independent heads"),
    ],
)
def test_a_flags_values(cli, tmp_path, monkeypatch, command, flag, values):
    """A missing file exits with 1, and a usage error with 2."""
    monkeypatch.chdir(tmp_path)
    assert {cli(*command.split(), flag, value).status for value in values.split()} == {1}
    assert cli(*command.split(), flag, "no-such").status == 2


@pytest.mark.parametrize("group", OPTIONS, ids="-".join)
def test_an_option_means_the_same_in_python_as_a_flag_and_over_http(stored, cli, group):
    bundle, options, flags = stored / "bundles/multilingual", {}, []
    for name, (value, text) in group.items():
        options[name] = value
        flags += [f"--{name.replace('_', '-')}"] + ([] if text is None else [text])
    with runtime.Decoder(bundle, "cpu") as decoder:
        expected = decoder.generate(TEXT, **options).token_ids
        served = TestClient(create_app(decoder)).post("/generate", json={"text": TEXT, **options}).json()
    assert json.loads(cli("run", bundle, TEXT, "--json", *flags).out)["token_ids"] == served["token_ids"] == expected


def test_json_from_commands(request, stored, cli):
    bundle, texts = stored / "bundles/attached", ("-i", stored / "texts", "--limit", 2, "--device", "cpu")
    report = "--report", stored / "report.html", "--references", stored / "texts"
    commands = {
        "run": ("run", bundle, TEXT, "--num-beams", 2, "--num-return-sequences", 2),
        "bench": ("bench", bundle, *texts),
        "bench --report": ("bench", bundle, *texts, *report),
        "bench --against": ("bench", bundle, *texts, "--against", stored / "model", "--peers", "transformers"),
    }
    found = [key for name, words in commands.items() for key in keys(name, json.loads(cli(*words, "--json").out))]
    assert_still_there(request, found)


def test_http(request, stored, monkeypatch):
    def found(client):
        for path, methods in client.get("/openapi.json").json()["paths"].items():
            yield from (f"{method} {path}" for method in methods)
        for path in ("/docs", "/openapi.json", "/health", "/metrics", "/v1/models"):
            yield f"{path} without the key gives {client.get(path).status_code}"
        client.headers["Authorization"] = "Bearer sesame"
        for path in ("/health", "/v1/models"):
            yield from keys(path, client.get(path).json())

        neutral = {"n": 1, "best_of": 1, "echo": False, "frequency_penalty": 0, "presence_penalty": 0}
        neutral |= {"logit_bias": {}, "stop": [], "suffix": "", "user": "someone", "top_p": 1, "temperature": 0}
        completion = {"prompt": TEXT, "model": "any", "max_tokens": 5, "logprobs": 0, **neutral}
        completion |= {"stream_options": {"include_usage": True}}
        for path, body in (("/generate", {"text": TEXT}), ("/v1/completions", completion)):
            # With no content type, as from `curl -d`.
            yield from keys(path, client.post(path, content=json.dumps(body)).json())
            yield from keys(f"{path} error", client.post(path, json={}).json())
            for event in client.post(path, json=body | {"stream": True}).text.removesuffix("\n\n").split("\n\n"):
                data = event.removeprefix("data: ")
                yield from [f"{path} event [DONE]"] if data == "[DONE]" else keys(f"{path} event", json.loads(data))

        for family in text_string_to_metric_families(client.get("/metrics").text):
            for sample in family.samples:
                if sample.name.startswith("specdec_") and not sample.name.endswith("_created"):
                    yield f"{family.type} {sample.name} {sample.labels.get('finish_reason', '')}".strip()

    monkeypatch.setenv("SPECDEC_API_KEY", "sesame")
    with runtime.Decoder(stored / "bundles/attached", "cpu") as decoder, TestClient(create_app(decoder)) as client:
        assert_still_there(request, found(client))


def test_ray(request, stored):
    from specdec.runtime.serving import ray_data, ray_serve

    found = list(keys("Generate", ray_data.Generate(str(stored / "bundles/fp32"), truncate=True)({"text": [TEXT]})))
    with pytest.raises(runtime.InputError) as refusal:
        ray_serve.app({"no_such": "1"})
    found += (f"app {name}" for name in re.findall(r"\w+", str(refusal.value).partition("arguments are:")[2]))
    assert_still_there(request, found)
