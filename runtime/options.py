"""A request's options: the bundle's defaults, overridden by the caller's and checked."""

import difflib
import math
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from specdec.engines.bundle.manifest import Limits, Manifest, Positive
from specdec.engines.errors import InputError
from specdec.runtime.text.languages import language_token

Count = Annotated[int, Meta(ge=0)]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    draft_length: Literal["auto"] | Count = "auto"
    beta: Positive = 1
    tau: Annotated[float, Meta(ge=0)] = math.inf
    prefix: str = ""
    target_prefix: str | tuple[Count, ...] = ()
    source_lang: str | None = None
    target_lang: str | None = None
    truncate: bool = False
    logprobs: bool = False
    timeout: Annotated[float, Meta(gt=0)] | None = None  # seconds

    # As in transformers, where max_length and min_length count the decoder's start token.
    max_new_tokens: Positive | None = None
    max_length: Annotated[int, Meta(ge=2)] | None = None
    min_new_tokens: Count | None = None
    min_length: Count = 0
    eos_token_id: Count | tuple[Count, ...] = ()
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Count | tuple[Count, ...] = ()
    no_repeat_ngram_size: Count = 0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    suppress_tokens: tuple[Count, ...] = ()
    begin_suppress_tokens: tuple[Count, ...] = ()
    bad_words_ids: tuple[Annotated[tuple[Count, ...], Meta(min_length=1)], ...] = ()

    num_beams: Positive = 1
    num_return_sequences: Positive = 1
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False

    do_sample: bool = False
    temperature: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    top_k: Count = 50
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    seed: Count | None = None

    def most_tokens(self, limit: int) -> int:
        return self.max_new_tokens or (self.max_length - 1 if self.max_length else limit)

    @property
    def fewest_tokens(self) -> int:
        return self.min_length - 1 if self.min_new_tokens is None else self.min_new_tokens


OPTION_TYPES = {field.name: field.type for field in msgspec.structs.fields(Options)}
OPTION_NAMES = frozenset(OPTION_TYPES)

_TOKEN_OPTIONS = (
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
)
_EXPECTED = {
    "draft_length": '"auto" or a whole number from 0',
    "temperature": "a number above 0. For greedy decoding, leave do_sample off",
    "early_stopping": 'True, False or "never"',
    "bad_words_ids": "a list of lists of token ids, none of them empty",
}
# Two names for one setting: the caller's replaces the bundle's, whichever each used.
_REPLACES = {"max_length": "max_new_tokens", "min_length": "min_new_tokens", "forced_bos_token_id": "target_lang"}
_FOR_SAMPLING, _FOR_BEAMS = ("temperature", "top_k", "top_p"), ("length_penalty", "early_stopping")


def token_ids(value: Any) -> tuple[int, ...]:
    """Every id in an option that holds none, one, a list or lists."""
    if isinstance(value, int):
        return (value,)
    return tuple(token for item in value or () for token in token_ids(item))


def resolve(manifest: Manifest, given: Mapping[str, Any]) -> Options:
    """`None` switches a setting of the bundle's off."""
    replaced = {_REPLACES.get(name) for name in given}
    merged = {name: value for name, value in manifest.generation.items() if name not in replaced} | dict(given)
    options = _with_languages(manifest, parse(merged | ({"top_k": 0} if given.get("top_k", 0) is None else {})), given)
    _check_search(options)
    _check_tokens(options, manifest.model.vocab_size, manifest.limits)
    idle = (() if options.do_sample else _FOR_SAMPLING) + (() if options.num_beams > 1 else _FOR_BEAMS)
    for name in idle:
        if given.get(name) is not None:
            needs = "do_sample=True" if name in _FOR_SAMPLING else "num_beams above 1"
            warnings.warn(f"{name} has no effect without {needs}.", stacklevel=4)
    return options


def _with_languages(manifest: Manifest, options: Options, given: Mapping[str, Any]) -> Options:
    languages = manifest.languages
    language_token(languages, "source_lang", options.source_lang)
    token = language_token(languages, "target_lang", options.target_lang)
    if token is None or languages is None or languages.target != "first token":
        return options
    if given.get("forced_bos_token_id") not in (None, token):
        raise InputError("target_lang and forced_bos_token_id both set the first token. Leave one out.")
    return msgspec.structs.replace(options, forced_bos_token_id=token)


def parse(values: Mapping[str, Any]) -> Options:
    for name in values.keys() - OPTION_NAMES:
        close = difflib.get_close_matches(name[:80], OPTION_NAMES, n=1, cutoff=0.75)
        fix = f"Did you mean {close[0]}?" if close else f"The options are: {', '.join(OPTION_TYPES)}."
        raise InputError(f"Unknown or unsupported option {name:.80}. {fix}")
    return Options(**{name: _convert(name, value) for name, value in values.items() if value is not None})


def _convert(name: str, value: Any) -> Any:
    try:
        return msgspec.convert(
            value.tolist() if isinstance(value, np.ndarray | np.generic) else value, OPTION_TYPES[name]
        )
    except msgspec.ValidationError as error:
        expected = f"Expected {_EXPECTED[name]}" if name in _EXPECTED else str(error).replace("`", "")
        raise InputError(f"Bad option {name}={value!r:.80}. {expected}.") from None


def _check_search(options: Options) -> None:
    if options.num_return_sequences > options.num_beams:
        raise InputError(
            f"num_return_sequences={options.num_return_sequences} needs as many beams, and num_beams is "
            f"{options.num_beams}. Raise it; for several samples, send a request for each."
        )
    if options.num_beams > 1 and options.do_sample:
        raise InputError("Sampling with beams is not supported. Pass num_beams=1 or do_sample=False.")
    if options.num_beams > 1 and options.draft_length not in ("auto", 0):
        raise InputError("Beam search runs without speculation. Leave draft_length out, or pass num_beams=1.")
    if options.beta > 1 and (options.num_beams > 1 or options.do_sample):
        raise InputError("beta relaxes greedy decoding only. Leave it out with beams or sampling.")


def _check_tokens(options: Options, vocab_size: int, limits: Limits) -> None:
    target_limit = limits.target_length
    if options.most_tokens(target_limit) > target_limit:
        name = "max_new_tokens" if options.max_new_tokens else "max_length"
        raise InputError(
            f"{name}={getattr(options, name)} is over the bundle's limit of {target_limit} new tokens. "
            "Lower it, or export again with a larger --max-target-length."
        )
    for name in _TOKEN_OPTIONS:
        if (largest := max(token_ids(getattr(options, name)), default=0)) >= vocab_size:
            raise InputError(f"{name} holds the token id {largest}, and this model's ids end at {vocab_size - 1}.")
    forced = token_ids((options.forced_bos_token_id, options.forced_eos_token_id))
    if both := set(forced).intersection(options.suppress_tokens):
        raise InputError(f"Token {min(both)} is both forced and in suppress_tokens. Take it out of one of them.")
    if len(set(options.suppress_tokens)) >= vocab_size:
        raise InputError("suppress_tokens holds the whole vocabulary. Leave some tokens allowed.")
    ruled = {*token_ids((options.suppress_tokens, options.begin_suppress_tokens, options.eos_token_id))}
    ruled.update(word[-1] for word in options.bad_words_ids)
    if min(len(ruled) + target_limit, vocab_size) > limits.edits:
        raise InputError(
            f"The rules ban {len(ruled)} tokens, and this bundle has room for {limits.edits - target_limit}. "
            "Put them in the checkpoint's generation_config.json, and export again."
        )
