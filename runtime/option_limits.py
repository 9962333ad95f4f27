"""How large a caller's options may be. These are checked before anything is parsed, and docs/python.md states them.

A bundle's own defaults are exempt. The limits that depend on the model are in resolve.py.
"""

from collections.abc import Mapping
from operator import length_hint
from typing import Any

from specdec.engines.bundle.manifest import Limits
from specdec.engines.errors import InputError

MOST_ENTRIES = {
    "eos_token_id": 256,
    "forced_eos_token_id": 256,
    "suppress_tokens": 65_536,
    "begin_suppress_tokens": 65_536,
    "bad_words_ids": 16_384,
    "sequence_bias": 16_384,
}
LONGEST_WORD = 64  # ids, of a bad word or a biased sequence
MOST_STOP_STRINGS = 64
MOST_SAMPLES = 256
_USUAL_BEAMS = 16  # which one client may have even if they take every slot
_PREFIX_CHARACTERS_A_TOKEN = 16
_MOST_BITS = 64  # in a whole number
_MOST_SEED_BITS = 256


def check_sizes(given: Mapping[str, Any], limits: Limits) -> None:
    most_entries = MOST_ENTRIES | {
        "prefix": max(_PREFIX_CHARACTERS_A_TOKEN * limits.source_length, 4096),
        "target_prefix": max(_PREFIX_CHARACTERS_A_TOKEN * limits.target_length, 4096),
    }
    for name, value in given.items():
        if name in most_entries and length_hint(value) > most_entries[name]:
            size = f"{length_hint(value):,} {'characters' if isinstance(value, str) else 'entries'}"
            raise InputError(f"{name} has {size}, over the limit of {most_entries[name]:,}. Shorten it.")
        bits = _MOST_SEED_BITS if name == "seed" else _MOST_BITS
        if isinstance(value, int) and value.bit_length() > bits:
            raise InputError(f"{name:.80} is over the limit of 2**{bits} - 1. Lower it.")
    _check_words("bad_words_ids", given.get("bad_words_ids"))
    biases = given.get("sequence_bias")
    if isinstance(biases, list | tuple):
        biases = [pair[0] for pair in biases if isinstance(pair, list | tuple) and pair]
    _check_words("sequence_bias", biases)
    for name in ("stop_strings", "stop_before"):
        if not isinstance(given.get(name), str) and (count := length_hint(given.get(name))) > MOST_STOP_STRINGS:
            raise InputError(f"{name} has {count:,} entries, over the limit of {MOST_STOP_STRINGS}. Shorten it.")


def check_a_clients_beams(beams: object, slots: int) -> None:
    """For a server, whose Decoder has other clients. `beams` is as the request gave it."""
    if slots > _USUAL_BEAMS and isinstance(beams, int) and beams >= slots:
        raise InputError(f"num_beams={beams} would leave no slot for other clients. The limit is {slots - 1}.")


def _check_words(name: str, words: Any) -> None:
    if length_hint(words) and (longest := max(map(length_hint, words))) > LONGEST_WORD:
        raise InputError(f"{name} holds a word of {longest:,} ids, over the limit of {LONGEST_WORD}. Shorten it.")
