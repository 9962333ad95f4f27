"""The costliest requests that a server accepts, for load.py. Each reaches a limit of the bundle or of an option."""

import random
from typing import Any, NamedTuple

from specdec import runtime
from specdec.runtime.options import TEXT_OPTIONS
from specdec.runtime.options.resolve import MAX_WORD_LENGTH
from specdec.runtime.options.schema import MAX_TOP_LOGPROBS

PROMPTS = 256


class Load(NamedTuple):
    name: str
    route: str
    body: dict[str, Any]
    clients: int = 1


def long_source(decoder: runtime.Decoder, texts: list[str]) -> list[int]:
    return decoder.tokenize(" ".join(texts), truncate=True)


def costliest_loads(decoder: runtime.Decoder, texts: list[str]) -> list[Load]:
    limits = decoder.manifest.limits
    slots = decoder.max_batch_size
    vocabulary = range(3, decoder.manifest.model.vocab_size)
    draw = random.Random(0)
    long = long_source(decoder, texts)
    to_the_end = {"min_new_tokens": limits.target_length, "max_new_tokens": limits.target_length}
    # A source that repeats one token makes every draft as long as possible.
    repeating = {"prompt": [long[-2:-1] * (len(long) - 1) + long[-1:]] * PROMPTS, "draft_length": limits.draft_length}
    rules = {
        "bad_words_ids": [
            [*draw.choices(vocabulary, k=MAX_WORD_LENGTH - 1 if number < 500 else 2), draw.randrange(3, 500)]
            for number in range(TEXT_OPTIONS["bad_words_ids"].max_items)
        ],
        "suppress_tokens": draw.choices(range(500, 900), k=TEXT_OPTIONS["suppress_tokens"].max_items),
        "no_repeat_ngram_size": 2,
        "repetition_penalty": 1.2,
    }
    beams = {"num_beams": slots - 1}
    ends = {"eos_token_id": list(range(3, 3 + TEXT_OPTIONS["eos_token_id"].max_items))}
    sampling = {"temperature": 1.0, "top_p": 0.999, "logprobs": 0}
    megabyte = {"text": "word " * 200_000}

    def many(name: str, body: dict[str, Any]) -> Load:
        return Load(f"{PROMPTS} {name}", "/v1/completions", {"prompt": [long] * PROMPTS} | to_the_end | body)

    return [
        Load("Nothing", "/generate", {}, clients=0),
        many("long prompts, one token each", {"min_new_tokens": 0, "max_new_tokens": 1}),
        many("long prompts, the longest outputs", {}),
        many("prompts, every rule at its limit", {"prompt": ["Hello."] * PROMPTS} | rules),
        many("long prompts, the widest drafts, top logprobs", repeating | {"logprobs": MAX_TOP_LOGPROBS}),
        many("long prompts, the widest drafts, relaxed", repeating | {"beta": 5}),
        many("long prompts, sampled from all tokens, the widest drafts", repeating | sampling),
        many(f"long prompts, {slots - 1} beams, the most end tokens", beams | ends),
        Load(f"{slots} clients, long sources, one token each", "/generate", {"text": long, "max_new_tokens": 1}, slots),
        Load(
            f"{slots - 1} clients, long sources, the longest outputs",
            "/generate",
            {"text": long} | to_the_end,
            slots - 1,
        ),
        Load("4 clients, 1 MB of text to cut", "/generate", megabyte | {"split": "none", "truncate": True}, 4),
        Load("4 clients, 1 MB of text to split", "/generate", megabyte | {"split": "sentences"}, 4),
    ]
