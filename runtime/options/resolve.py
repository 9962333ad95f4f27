"""Check a caller's options, and resolve them against a bundle's defaults and limits.

Each layer overrides those before it: the checkpoint's settings, the export's defaults, the Decoder's defaults, the
call's options, and a source's own. docs/python.md states the limits.
"""

import difflib
import reprlib
import sys
import traceback
import warnings
from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from operator import length_hint
from typing import Any

import msgspec

from specdec.engines.bundle.manifest import Languages, Limits, Manifest, SpeechInfo
from specdec.engines.errors import InputError
from specdec.runtime.options.schema import (
    ALL_OPTIONS,
    SPEECH_OPTIONS,
    TEXT_OPTIONS,
    Option,
    Options,
    find_option,
    token_ids,
)

MAX_WORD_LENGTH = 64  # ids in a bad word or a biased sequence
HOW_TO_GAIN_A_DETECTOR = "To add one, export the model again: specdec-export MODEL -o BUNDLE --force"
_MAX_SAMPLES = 256
_MAX_BITS = 64  # in a whole number
_MAX_SEED_BITS = 256
_PREFIX_CHARACTERS_PER_TOKEN = 16
_LOWEST_BIAS = -1e30  # stands for minus infinity, which JSON cannot hold

_TOKEN_OPTIONS = (
    "eos_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
)
# These pairs are two names for one setting. A later layer's replaces an earlier one's, whichever name each used.
_REPLACES = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
# The option that sets the same token as target_lang, by where the model reads its target language.
_SAME_AS_TARGET_LANG = {"first token": "forced_bos_token_id", "start token": "decoder_start_token_id"}

Given = Mapping[str, Any]  # options as a caller or a manifest wrote them


def resolve_options(manifest: Manifest, given: Given, defaults: Given | None = None) -> Options:
    """Apply a caller's options to `defaults`, or else to the bundle's. Raise InputError if the result is not valid."""
    is_speech = manifest.speech is not None
    _check_sizes(given, manifest.limits)
    checked = check_options(given, manifest.speech)
    # A speech model's defaults include text options, such as its end token, which a caller cannot set.
    declared = TEXT_OPTIONS | SPEECH_OPTIONS if is_speech else TEXT_OPTIONS
    values = {"temperature": declared["temperature"].default}  # text and speech have different defaults for it
    if defaults is None:
        defaults = bundle_defaults(manifest)
    for name, value in merge_options(manifest, defaults, checked).items():
        option = declared.get(name) or find_option(name)
        if value is None:
            values[name] = option.off
        else:
            values[name] = value if name in checked else _convert(option, value)
    options = Options(**values)
    options.logprobs |= options.top_logprobs > 0
    if is_speech:
        options.do_sample = False  # a window's temperature decides that
    else:
        _resolve_languages(manifest, options, given)
    _check_search(options)
    _check_against_bundle(options, manifest)
    _warn_of_unused(options, given, is_speech)
    return options


def bundle_defaults(manifest: Manifest) -> dict[str, Any]:
    """Get the checkpoint's generation settings, overridden by the defaults that were given at export."""
    defaults = merge_options(manifest, manifest.generation, manifest.defaults)
    if manifest.speech is None:
        return defaults
    defaults.pop("temperature", None)  # a checkpoint's is for sampling; for speech, the option lists the fallbacks
    return defaults | manifest.speech.defaults


def merge_options(manifest: Manifest, earlier: Given, later: Given) -> dict[str, Any]:
    """Override one layer of options with the next. Earlier options that contradict a later one are dropped."""
    dropped = {_REPLACES.get(name) for name in later}
    if _target_token_option(manifest) in later:
        dropped.add("target_lang")
    if later.get("logprobs") is False:
        dropped.add("top_logprobs")
    if later.get("language"):
        dropped.add("multilingual")
    if rules_out_beams(later):
        dropped.add("num_beams")
    return {name: value for name, value in earlier.items() if name not in dropped} | dict(later)


def beams_for(manifest: Manifest, defaults: Given, given: Given) -> int:
    """Get the number of beams before the options are checked. A value that will be refused counts as 1."""
    beams = merge_options(manifest, defaults, given).get("num_beams")
    return beams if type(beams) is int and beams > 0 else 1


def rules_out_beams(options: Given) -> bool:
    """Check whether the options ask for sampling or for speculation. They may not have been checked yet."""
    draft_length, beta = options.get("draft_length"), options.get("beta")
    speculates = (isinstance(draft_length, int) and draft_length > 0) or (isinstance(beta, int) and beta > 1)
    return speculates or options.get("do_sample") is True


def given_defaults(defaults: object) -> Given:
    """Read a `defaults` argument, which may be None."""
    if not isinstance(defaults, Mapping | None):
        raise InputError('defaults must be a mapping of request options, such as {"num_beams": 4}.')
    return defaults or {}


def check_options(given: Given, speech: SpeechInfo | None = None) -> dict[str, Any]:
    """Check each option's name and type. Return the values in a form that JSON can hold and that cannot change."""
    checked = {}
    for name, value in given.items():
        option = find_option(name, for_speech=speech is not None)
        checked[name] = None if value is None else _convert(option, value)
    if speech is not None:
        if (task := checked.get("task")) and task not in (speech.tasks or ["transcribe"]):
            raise InputError(f"This model cannot {task}. Use a multilingual one, such as openai/whisper-base.", "task")
        if checked.get("vad_filter") and speech.voice_detector is None:
            raise InputError(f"This bundle has no voice detector. {HOW_TO_GAIN_A_DETECTOR}", "vad_filter")
        if checked.get("word_timestamps") and not speech.alignment_heads:
            raise InputError(
                "An earlier release wrote this bundle, and it lacks the alignment heads that time the words. "
                "Export the model again: specdec-export MODEL -o BUNDLE --force",
                "word_timestamps",
            )
        if checked.get("multilingual") and not speech.languages:
            raise InputError(
                "This model knows only English. For multilingual, use one such as openai/whisper-base.", "multilingual"
            )
        if checked.get("multilingual") and checked.get("language"):
            raise InputError(
                "multilingual detects each window's language, and language names one. Leave one out.", "multilingual"
            )
        if (language := checked.get("language")) is not None:
            checked["language"] = _spoken_language(speech, language)
    return checked


def _convert(option: Option, value: Any) -> Any:
    plain = value.tolist() if hasattr(value, "tolist") else value  # a tensor or a scalar of any library
    if option.name == "sequence_bias" and isinstance(plain, Mapping):  # transformers' older form
        plain = list(plain.items())
    try:
        converted = msgspec.convert(plain, option.type)
    except msgspec.ValidationError as error:
        expected = f"Expected {option.expected}" if option.expected else str(error).replace("`", "")
        raise InputError(f"Bad option {option.name}={reprlib.repr(value)}. {expected}.", option.name) from None
    if option.name == "sequence_bias":
        return tuple((word, max(bias, _LOWEST_BIAS)) for word, bias in converted)
    return converted


def _check_sizes(given: Given, limits: Limits) -> None:
    """Refuse a value that is too large, before any time is spent on converting it."""
    prefix_limits = {
        "prefix": max(_PREFIX_CHARACTERS_PER_TOKEN * limits.source_length, 4096),
        "target_prefix": max(_PREFIX_CHARACTERS_PER_TOKEN * limits.target_length, 4096),
    }
    for name, value in given.items():
        limit = prefix_limits.get(name)
        if limit is None and name in TEXT_OPTIONS and not isinstance(value, str):
            limit = TEXT_OPTIONS[name].max_items
        if limit is not None and length_hint(value) > limit:
            size = f"{length_hint(value):,} {'characters' if isinstance(value, str) else 'entries'}"
            raise InputError(f"{name} has {size}, over the limit of {limit:,}. Shorten it.", name)
        bits = _MAX_SEED_BITS if name == "seed" else _MAX_BITS
        if name in ALL_OPTIONS and isinstance(value, int) and value.bit_length() > bits:
            raise InputError(f"{name} is over the limit of 2**{bits} - 1. Lower it.", name)
    biased: Any = given.get("sequence_bias")
    if isinstance(biased, list | tuple):
        biased = [pair[0] for pair in biased if isinstance(pair, list | tuple) and pair]
    for name, words in (("bad_words_ids", given.get("bad_words_ids", ())), ("sequence_bias", biased)):
        if length_hint(words) and (longest := max(map(length_hint, words))) > MAX_WORD_LENGTH:
            raise InputError(
                f"{name} holds a word of {longest:,} ids, over the limit of {MAX_WORD_LENGTH}. Shorten it.", name
            )


def _check_search(options: Options) -> None:
    count = options.num_return_sequences
    if options.do_sample and count > _MAX_SAMPLES:
        raise InputError(
            f"num_return_sequences={count} is over the limit of {_MAX_SAMPLES} samples. Lower it.",
            "num_return_sequences",
        )
    if not options.do_sample and count > options.num_beams:
        raise InputError(
            f"num_return_sequences={count} needs as many beams, and num_beams is {options.num_beams}. "
            "Raise it; for several samples, pass do_sample=True.",
            "num_return_sequences",
        )
    if options.num_beams > 1 and options.do_sample:
        raise InputError("Sampling with beams is not supported. Pass num_beams=1 or do_sample=False.", "num_beams")
    if options.num_beams > 1 and options.draft_length not in ("auto", 0):
        raise InputError(
            "Beam search runs without speculation. Leave draft_length out, or pass num_beams=1.", "draft_length"
        )
    if options.beta > 1 and (options.num_beams > 1 or options.do_sample):
        raise InputError("beta relaxes greedy decoding only. Leave it out with beams or sampling.", "beta")


def _check_against_bundle(options: Options, manifest: Manifest) -> None:
    vocab_size = manifest.model.vocab_size
    limits = manifest.limits
    target_limit = limits.target_length
    if options.max_tokens(target_limit) > target_limit:
        name = "max_new_tokens" if options.max_new_tokens else "max_length"
        raise InputError(
            f"{name}={getattr(options, name)} is over the bundle's limit of {target_limit} new tokens. "
            "Lower it, or export again with a larger --max-target-length.",
            name,
        )
    holding_ids = {name: getattr(options, name) for name in _TOKEN_OPTIONS}
    holding_ids["sequence_bias"] = [word for word, _ in options.sequence_bias]
    for name, value in holding_ids.items():
        if (largest := max(token_ids(value), default=0)) >= vocab_size:
            raise InputError(
                f"{name} holds the token id {largest}, and this model's ids end at {vocab_size - 1}.", name
            )
    forced = token_ids(options.forced_bos_token_id) + token_ids(options.forced_eos_token_id)
    if both := set(forced).intersection(options.suppress_tokens):
        raise InputError(
            f"Token {min(both)} is both forced and in suppress_tokens. Take it out of one of them.", "suppress_tokens"
        )
    if len(set(options.suppress_tokens)) >= vocab_size:
        raise InputError("suppress_tokens holds the whole vocabulary. Leave some tokens allowed.", "suppress_tokens")
    banned = {*options.suppress_tokens, *options.begin_suppress_tokens, *token_ids(options.eos_token_id)}
    banned.update(word[-1] for word in options.bad_words_ids)
    if min(len(banned) + target_limit, vocab_size) > limits.edits:
        raise InputError(
            f"The rules ban {len(banned)} tokens, and this bundle has room for {limits.edits - target_limit}. "
            "Export again with them as defaults (--default), or in the checkpoint's generation_config.json.",
            "suppress_tokens",
        )
    for name in ("stop_strings", "stop_before"):
        if getattr(options, name) and manifest.tokenizer is None:
            raise InputError(
                f"{name} needs a tokenizer, and this bundle has none. Export it with --tokenizer NAME.", name
            )


def _warn_of_unused(options: Options, given: Given, is_speech: bool) -> None:
    """Warn of each given option that has no effect without another."""
    needs: dict[str, str] = {}
    if not options.do_sample and not is_speech:
        needs |= dict.fromkeys(("temperature", "top_k", "top_p"), "do_sample=True")
    if options.num_beams == 1:
        needs |= dict.fromkeys(("length_penalty", "early_stopping"), "num_beams above 1")
    if options.split == "none":
        needs["split_lang"] = 'split="auto" or "sentences"'
    for name, needed in needs.items():
        if given.get(name) is not None:
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
            our_frames = len(list(takewhile(lambda module: module.startswith("specdec."), modules)))
            warnings.warn(f"{name} has no effect without {needed}.", stacklevel=our_frames + 1)


def _resolve_languages(manifest: Manifest, options: Options, given: Given) -> None:
    """Check the language codes, and set the token that tells the model its target language."""
    language_token(manifest.languages, "source_lang", options.source_lang)
    token = language_token(manifest.languages, "target_lang", options.target_lang)
    token_option = _target_token_option(manifest)
    if token is not None and token_option is not None:
        if given.get(token_option) not in (None, token):
            raise InputError(f"target_lang and {token_option} both set the first token. Leave one out.", "target_lang")
        setattr(options, token_option, token)
    if options.split_lang is not None:
        splitting_language(options.split_lang)


def _target_token_option(manifest: Manifest) -> str | None:
    return _SAME_AS_TARGET_LANG.get(manifest.languages.target) if manifest.languages else None


def language_token(languages: Languages | None, option: str, code: str | None) -> int | None:
    """Get the token of the code that was given for source_lang or target_lang."""
    if code is None:
        return None
    if languages is None or (option == "source_lang" and languages.source is None):
        raise InputError(f"This model takes no {option}. Leave it out.", option)
    if code not in languages.codes:
        starting = [each for each in languages.codes if each.lower().startswith(code[:2].lower())]
        close = difflib.get_close_matches(code[:20], starting, 3, 0) or list(languages.codes)[:3]
        raise InputError(
            f"Unknown {option} {code!r:.40}. This model's codes are like {', '.join(close)}; specdec info lists them.",
            option,
        )
    return languages.codes[code]


@lru_cache(maxsize=256)
def splitting_language(code: str) -> str:
    """Get the code that the sentence splitter knows, such as de for deu_Latn or de_DE."""
    import langcodes  # which takes 40 ms to load

    if len(code) <= 40 and langcodes.tag_is_valid(code):
        return langcodes.Language.get(code).prefer_macrolanguage().language or "en"
    raise InputError(f"Unknown split_lang {code!r:.40}. Give a language code, such as de or zho_Hans.", "split_lang")


def _spoken_language(speech: SpeechInfo, language: str) -> str:
    """Get a speech model's language code from a code, a name, Whisper's own token, or a tag such as pt-BR."""
    known = speech.languages or ["en"]
    written = language.strip().strip("<|>")
    lower = written.lower()
    for code in (written, speech.language_names.get(lower)):
        if code is not None and code in known:
            return code
    by_standard_code = {_standard_code(code): code for code in known}
    for tag in (lower, lower.replace("_", "-").partition("-")[0]):
        if (standard := _standard_code(tag)) and standard in by_standard_code:
            return by_standard_code[standard]
    raise InputError(
        f"This model does not know the language {language!r}. Leave it out, or give one of: {', '.join(known)}.",
        "language",
    )


@lru_cache(maxsize=256)
def _standard_code(tag: str) -> str | None:
    """Get today's ISO 639 code for a tag's language. Whisper has some older codes, such as jw for jv."""
    import langcodes

    if not langcodes.tag_is_valid(tag):
        return None
    code = langcodes.Language.get(tag).prefer_macrolanguage().language
    return "no" if code == "nb" else code  # Whisper's Norwegian is Bokmål
