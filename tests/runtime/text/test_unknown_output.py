"""An unknown token in the output shows as U+FFFD, and every kind of loss is counted wherever a result goes."""

import json

import pytest
from support import tiny
from support.service import events, metrics, serving

from specdec import runtime
from specdec.runtime.serving import ray_data

# Its source is truncated and has two unknown characters, and its output starts with the unknown token.
TEXT = "Ж a Ж " + "a " * 400
OPTIONS = {"truncate": True, "forced_bos_token_id": 2, "max_new_tokens": 1}
COUNTS = {"truncated": True, "unknown_tokens": 2, "unknown_output_tokens": 1}


@pytest.mark.parametrize("kind", ["t5", "bart", "byt5", "marian", "m2m100"])
def test_the_unknown_token_shows_where_transformers_leaves_it_out(zoo, kind):
    tokenizer = tiny.make_tokenizer(kind)
    start, end = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in ("the rain", "near"))
    ids = [*start, tokenizer.unk_token_id, tokenizer.unk_token_id, *end]
    options = {"target_prefix": ids, "max_new_tokens": len(ids), "forced_eos_token_id": None}
    if kind == "m2m100":
        options |= {"source_lang": "en", "target_lang": "de", "max_new_tokens": len(ids) + 1}
    stream = zoo.decoder(kind).stream("a", **options)
    assert "".join(stream) == stream.result.text
    assert stream.result.text.count("\ufffd") == stream.result.unknown_output_tokens == 2
    assert stream.result.text.replace("\ufffd", "") == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.hub
def test_t5_small_shows_the_letter_that_it_cannot_write_and_verify_accepts_that(t5_small, cli):
    with runtime.Decoder(t5_small, "cpu") as decoder:
        result = decoder.generate("Good morning. Austria is a small country.")
    assert (result.text, result.unknown_output_tokens) == ("Guten Morgen. \ufffdsterreich ist ein kleines Land.", 1)
    texts = b"Austria is a small country.\nHello {name}. Thank you.\n"
    assert "2 of 2 identical" in cli("verify", t5_small, "--against", "google-t5/t5-small", "-i", "-", stdin=texts).out


def test_the_counts_reach_every_route_and_the_metrics(zoo):
    bodies = {
        "/generate": {"text": TEXT},
        "/v1/completions": {"prompt": TEXT},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}]},
    }
    with serving(zoo.bundle("t5")) as service:
        for route, body in bodies.items():
            whole = service.http.post(route, json=body | OPTIONS).json()
            with service.http.stream("POST", route, json=body | OPTIONS | {"stream": True}) as response:
                if route == "/generate":
                    outputs = [whole, events(response)[-1]["result"]]
                else:
                    *_, last, _ = filter(None, response.iter_lines())
                    outputs = [whole["choices"][0], json.loads(last.removeprefix("data: "))["choices"][0]]
            assert [{name: output[name] for name in COUNTS} for output in outputs] == [COUNTS, COUNTS]
        totals = {name: value for (name, *_), value in metrics(service).items()}
    assert [totals[f"specdec_{name}_total"] for name in COUNTS] == [6, 12, 6]


def test_the_counts_reach_ray_data(zoo):
    rows = ray_data.Generate(str(zoo.bundle("t5")), **OPTIONS)({"text": [TEXT, ""]})
    assert {name: rows[name] for name in COUNTS} == {name: [count, 0] for name, count in COUNTS.items()}


def test_the_commands_summary_names_the_rows(zoo, cli):
    flags = "--truncate", "--forced-bos-token-id", 2, "--max-new-tokens", 1
    done = cli("run", zoo.bundle("t5"), *flags, stdin=f"\n{TEXT}\n".encode() + b"a\n" * 21)
    rows = ", ".join(f"line {number}" for number in range(2, 22)) + ", and 2 more; --json shows all"
    assert done.err.splitlines()[-4:] == [
        "Inputs that were truncated to 350 tokens: 1 (line 2)",
        f"Outputs that stopped at the length limit: 22 ({rows})",
        "Inputs with characters that the model cannot read: 1 (line 2)",
        f"Outputs with a character that the model cannot write, shown as U+FFFD: 22 ({rows})",
    ]
