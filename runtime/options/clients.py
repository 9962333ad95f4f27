"""Read the options that a server's client sends. Clients made for other servers send some values by habit."""

from collections.abc import Mapping
from typing import Any

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError

_USUAL_BEAMS = 16  # a client may ask for this many, even if they take every slot
_NOT_SET = -1  # what the clients of vLLM and llama.cpp send for no seed, no top_k and no maximum


def from_client(given: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Turn a client's usual values into our options. Other values are left for the Decoder to check."""
    options = dict(given)
    if isinstance(seed := options.get("seed"), int) and seed < 0:
        options["seed"] = None if seed == _NOT_SET else seed % 2**64  # OpenAI's seeds are signed
    if options.get("top_k") == _NOT_SET:
        options["top_k"] = None
    if manifest.speech is None and options.get("temperature") == 0:
        del options["temperature"]
        options["do_sample"] = False
    # max_tokens is a ceiling. If the request also has a lower max_new_tokens or max_length, that one applies.
    if (ceiling := options.pop("max_tokens", None)) not in (None, _NOT_SET):
        if type(ceiling) is not int or ceiling < 1:
            raise InputError("Bad max_tokens. Expected a whole number from 1.", "max_tokens")
        asked = options.get("max_new_tokens")
        if isinstance(length := options.get("max_length"), int) and asked is None:
            asked = length - 1  # max_length counts the decoder's start token
        limit = min(ceiling, manifest.limits.target_length)  # chat clients send thousands, whatever the model
        if asked is None or (isinstance(asked, int) and asked > limit):
            options["max_new_tokens"] = limit
    return options


def check_client_beams(beams: object, slots: int) -> None:
    """Refuse beams that would shut a server's other clients out. `beams` has not been checked yet."""
    if slots > _USUAL_BEAMS and isinstance(beams, int) and beams >= slots:
        message = f"num_beams={beams} would leave no slot for other clients. The limit is {slots - 1}."
        raise InputError(message, "num_beams")
