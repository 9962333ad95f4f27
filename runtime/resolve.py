"""A request's options for one bundle: its defaults, overridden by the caller's, and checked against its limits."""

import sys
import traceback
import warnings
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from specdec.engines.bundle.manifest import Limits, Manifest
from specdec.engines.errors import InputError
from specdec.runtime.option_limits import MOST_SAMPLES, check_sizes
from specdec.runtime.options import Options, parse_options, plain_options, token_ids
from specdec.runtime.text.languages import language_token, splitting_language

_TOKEN_OPTIONS = (
    "eos_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
)
# Two names for one setting: the caller's replaces the bundle's, whichever each used.
_REPLACES = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
# By where a model reads its target language: the option that sets the same token.
_SAME_AS_TARGET_LANG = {"first token": "forced_bos_token_id", "start token": "decoder_start_token_id"}


def resolve_options(manifest: Manifest, given: Mapping[str, Any]) -> Options:
    """`None` switches a setting of the bundle's off."""
    check_sizes(given, manifest.limits)
    merged = overridden(manifest, bundle_defaults(manifest), given)
    if "top_k" in merged and merged["top_k"] is None:  # the one option whose default is not "off"
        merged["top_k"] = 0
    options = _with_languages(manifest, parse_options(merged), given)
    if options.top_logprobs:
        options = replace(options, logprobs=True)
    _check_search(options)
    _check_tokens(options, manifest.model.vocab_size, manifest.limits)
    for name in ("stop_strings", "stop_before"):
        if getattr(options, name) and manifest.tokenizer is None:
            raise InputError(f"{name} needs a tokenizer, and this bundle has none. Export it with --tokenizer NAME.")
    if options.split_lang is not None:
        splitting_language(options.split_lang)
    if not options.do_sample:
        _warn_if_given(given, ("temperature", "top_k", "top_p"), needs="do_sample=True")
    if options.num_beams == 1:
        _warn_if_given(given, ("length_penalty", "early_stopping"), needs="num_beams above 1")
    if options.split == "none":
        _warn_if_given(given, ("split_lang",), needs='split="sentences"')
    return options


def bundle_defaults(manifest: Manifest) -> dict[str, Any]:
    """The checkpoint's settings, under those that were chosen for the bundle."""
    return overridden(manifest, manifest.generation, manifest.defaults)


def given_defaults(defaults: object) -> Mapping[str, Any]:
    """A `defaults` argument, which may be None."""
    if not isinstance(defaults, Mapping | None):
        raise InputError('defaults must be a mapping of request options, such as {"num_beams": 4}.')
    return defaults or {}


def with_defaults(manifest: Manifest, defaults: Mapping[str, Any]) -> Manifest:
    """The manifest with further defaults, which must make a valid request by themselves."""
    if not defaults:
        return manifest
    resolve_options(manifest, defaults)
    return replace(manifest, defaults=overridden(manifest, manifest.defaults, plain_options(defaults)))


def overridden(manifest: Manifest, settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {_REPLACES.get(name) for name in given}
    if _target_token_option(manifest) in given:
        replaced.add("target_lang")
    if given.get("logprobs") is False:
        replaced.add("top_logprobs")
    if given.get("do_sample") is True:  # which excludes beams
        replaced.add("num_beams")
    return {name: value for name, value in settings.items() if name not in replaced} | dict(given)


def _target_token_option(manifest: Manifest) -> str | None:
    return _SAME_AS_TARGET_LANG.get(manifest.languages.target) if manifest.languages else None


def _warn_if_given(given: Mapping[str, Any], names: tuple[str, ...], needs: str) -> None:
    for name in names:
        if given.get(name) is not None:
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
            ours = len(list(takewhile(lambda module: module.startswith("specdec."), modules)))
            warnings.warn(f"{name} has no effect without {needs}.", stacklevel=ours + 1)


def _with_languages(manifest: Manifest, options: Options, given: Mapping[str, Any]) -> Options:
    token_option = _target_token_option(manifest)
    language_token(manifest.languages, "source_lang", options.source_lang)
    token = language_token(manifest.languages, "target_lang", options.target_lang)
    if token is None or token_option is None:
        return options
    if given.get(token_option) not in (None, token):
        raise InputError(f"target_lang and {token_option} both set the first token. Leave one out.")
    return replace(options, **{token_option: token})


def _check_search(options: Options) -> None:
    count = options.num_return_sequences
    if options.do_sample and count > MOST_SAMPLES:
        raise InputError(f"num_return_sequences={count} is over the limit of {MOST_SAMPLES} samples. Lower it.")
    if not options.do_sample and count > options.num_beams:
        raise InputError(
            f"num_return_sequences={count} needs as many beams, and num_beams is {options.num_beams}. "
            "Raise it; for several samples, pass do_sample=True."
        )
    if count > 1 and options.split != "none":
        raise InputError('A text that is split has one result. Pass num_return_sequences=1, or split="none".')
    if options.num_beams > 1 and options.do_sample:
        raise InputError("Sampling with beams is not supported. Pass num_beams=1 or do_sample=False.")
    if options.num_beams > 1 and options.draft_length not in ("auto", 0):
        raise InputError("Beam search runs without speculation. Leave draft_length out, or pass num_beams=1.")
    if options.beta > 1 and (options.num_beams > 1 or options.do_sample):
        raise InputError("beta relaxes greedy decoding only. Leave it out with beams or sampling.")


def _check_tokens(options: Options, vocab_size: int, limits: Limits) -> None:
    target_limit = limits.target_length
    if options.max_tokens(target_limit) > target_limit:
        name = "max_new_tokens" if options.max_new_tokens else "max_length"
        raise InputError(
            f"{name}={getattr(options, name)} is over the bundle's limit of {target_limit} new tokens. "
            "Lower it, or export again with a larger --max-target-length."
        )
    holding_ids = {name: getattr(options, name) for name in _TOKEN_OPTIONS}
    holding_ids["sequence_bias"] = [word for word, _ in options.sequence_bias]
    for name, value in holding_ids.items():
        if (largest := max(token_ids(value), default=0)) >= vocab_size:
            raise InputError(f"{name} holds the token id {largest}, and this model's ids end at {vocab_size - 1}.")
    forced = token_ids(options.forced_bos_token_id) + token_ids(options.forced_eos_token_id)
    if both := set(forced).intersection(options.suppress_tokens):
        raise InputError(f"Token {min(both)} is both forced and in suppress_tokens. Take it out of one of them.")
    if len(set(options.suppress_tokens)) >= vocab_size:
        raise InputError("suppress_tokens holds the whole vocabulary. Leave some tokens allowed.")
    ruled = {*options.suppress_tokens, *options.begin_suppress_tokens, *token_ids(options.eos_token_id)}
    ruled.update(word[-1] for word in options.bad_words_ids)
    if min(len(ruled) + target_limit, vocab_size) > limits.edits:
        raise InputError(
            f"The rules ban {len(ruled)} tokens, and this bundle has room for {limits.edits - target_limit}. "
            "Export again with them as defaults (--default), or in the checkpoint's generation_config.json."
        )
