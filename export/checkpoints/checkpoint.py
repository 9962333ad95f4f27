"""Read a checkpoint into our Transformer, with its tokenizer and its generation settings."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from specdec.engines.bundle.manifest import Languages, ModelInfo, SpeechInfo
from specdec.engines.errors import ExportError, InputError
from specdec.export.checkpoints.adapters import merged_model
from specdec.export.checkpoints.fairseq.models import END, FairseqFile, build_verifier, read_fairseq_file
from specdec.export.checkpoints.fairseq.text import fairseq_tokenizer
from specdec.export.checkpoints.families import family_of
from specdec.export.checkpoints.families.whisper import WHISPER, from_openai
from specdec.export.checkpoints.generation import Generation, read_generation
from specdec.export.checkpoints.libraries import brief, quiet_transformers
from specdec.export.checkpoints.load_options import FAIRSEQ_ONLY, LoadOptions
from specdec.export.checkpoints.locate import Location, locate
from specdec.export.checkpoints.speech import SPEECH_SETTINGS, read_speech
from specdec.export.checkpoints.tensors import Tensors, read_tensors
from specdec.export.checkpoints.tokenizer import ShippedTokenizer, find_tokenizer, ship_tokenizer
from specdec.export.model.transformer import Transformer
from specdec.runtime.options.resolve import language_token

log = logging.getLogger("specdec")

_FAIRSEQ_MAX_NEW_TOKENS = 200  # as in fairseq's own decoding
# Config keys that we do not support, each with the value at which it has no effect.
_NEUTRAL = {"is_encoder_decoder": True, "is_causal": True, "per_layer_config": None}


@dataclass(frozen=True)
class Checkpoint:
    info: ModelInfo
    model: Transformer
    generation: Generation
    tokenizer: ShippedTokenizer | None
    source_length: int  # the maximum that the model was made for
    speech: SpeechInfo | None = None

    @property
    def languages(self) -> Languages | None:
        return self.tokenizer.languages if self.tokenizer else None


def is_speech_model(name: str, options: LoadOptions) -> bool:
    """Check the config alone, which is fast for a model of any size."""
    location = locate(name, options, with_weights=False)
    return location.config is not None and location.read_config().get("model_type") == "whisper"


def read_checkpoint(name: str, options: LoadOptions | None = None, with_generation: bool = True) -> Checkpoint:
    """Read a checkpoint. A drafter is read without its generation settings, because it follows its verifier's."""
    options = options or LoadOptions()
    location = locate(name, options)
    if Path(name).expanduser().is_file() and (file := read_fairseq_file(location.weights)):
        return _from_fairseq(location, file, options)
    if flag := next((flag for flag in FAIRSEQ_ONLY if getattr(options, flag)), None):
        raise InputError(f"--{flag.replace('_', '-')} is for fairseq checkpoints, and {name} is not one. Leave it out.")

    saved = location.read_config()
    family = family_of(saved)
    config = _resolve_config(saved, name)
    generation = Generation(0, {})
    if with_generation:
        family_settings = SPEECH_SETTINGS if family is WHISPER else frozenset()
        generation = read_generation(location.folder, saved, config, frozenset(options.drop_settings), family_settings)
    if location.adapter is None:
        tensors = Tensors(from_openai(read_tensors(location.weights)))
    else:
        config, merged = merged_model(location, config)
        tensors = Tensors(merged)
    model = family.build(architecture_settings(config, saved), tensors)
    tensors.require_all_used(family.ignored)
    if not 0 <= generation.start_token < model.vocab_size:
        raise ExportError(f"decoder_start_token_id={generation.start_token} is outside the vocabulary. Correct it.")

    original = find_tokenizer(location, options, config)
    with quiet_transformers():
        tokenizer = None if original is None else ship_tokenizer(original, model.vocab_size)
    generation = _with_languages(generation, tokenizer.languages if tokenizer else None, options)
    info = _describe(location, saved["model_type"], model, generation, tokenizer)
    info = structs.replace(
        info, subfolder=options.subfolder, pad_token=tokenizer.pad_token if tokenizer else config.pad_token_id
    )
    speech = None
    if model.is_speech:
        speech = read_speech(location.folder, model, generation, tokenizer)
        model.alignment_heads = speech.alignment_heads
    source_length = model.encoder.max_length or saved.get("n_positions") or 512
    return Checkpoint(info, model, generation, tokenizer, source_length, speech)


def _resolve_config(saved: Mapping[str, Any], name: str) -> Any:
    """Let transformers read config.json, so that its defaults, aliases and old keys apply."""
    if saved.get("quantization_config"):
        raise ExportError(f"{name} is already quantized. Export the original weights with --precision int8.")
    for key, neutral in _NEUTRAL.items():
        if saved.get(key, neutral) != neutral:
            raise ExportError(f"config.json sets {key}={saved[key]!r:.60}, which is not supported. Remove it.")
    if saved.get("auto_map"):
        log.warning(
            "The checkpoint's auto_map names custom code, which is never run. The bundle follows transformers' %s.",
            saved["model_type"],
        )
    with quiet_transformers() as transformers:
        try:
            return transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(copy.deepcopy(dict(saved)))
        except Exception as error:  # transformers' validators raise many kinds of error
            raise ExportError(f"config.json is not valid: {brief(error)}. Correct it, or save it again.") from error


def architecture_settings(config: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Get the settings that a family builds from. transformers calls every T5 tied, which would hide a missing head."""
    untied = saved.get("tie_word_embeddings") is False
    return dict(config.to_dict(), tie_word_embeddings=not untied)


def _from_fairseq(location: Location, file: FairseqFile, options: LoadOptions) -> Checkpoint:
    if flag := next((flag for flag in ("tokenizer", "config", "drop_settings") if getattr(options, flag)), None):
        raise InputError(
            f"A fairseq checkpoint takes no {flag}. Its text is set by --bpe-codes, --sentencepiece or --gpt2-bpe."
        )
    model = build_verifier(file)
    length = min(_FAIRSEQ_MAX_NEW_TOKENS, model.decoder.max_length or _FAIRSEQ_MAX_NEW_TOKENS)
    generation = Generation(END, {"eos_token_id": END, "max_new_tokens": length})
    tokenizer = fairseq_tokenizer(file, model, options)
    info = structs.replace(_describe(location, "fairseq", model, generation, tokenizer), pad_token=tokenizer.pad_token)
    return Checkpoint(info, model, generation, tokenizer, model.encoder.max_length or 1024)


def _with_languages(generation: Generation, languages: Languages | None, options: LoadOptions) -> Generation:
    """Make the languages that the user gave the defaults for requests."""
    language_token(languages, "source_lang", options.source_lang)
    target = language_token(languages, "target_lang", options.target_lang)
    given = {name: code for name in ("source_lang", "target_lang") if (code := getattr(options, name))}
    if languages is not None and languages.target == "start token" and target is not None:
        generation = replace(generation, start_token=target)
    return replace(generation, defaults=generation.defaults | given)


def _describe(
    location: Location,
    family: str,
    model: Transformer,
    generation: Generation,
    tokenizer: ShippedTokenizer | None,
) -> ModelInfo:
    source_vocab_size = len(model.encoder.tokens.weight)
    has_target_tokens = tokenizer is not None and tokenizer.target_tokens is not None
    # A speech model copies from its own earlier output.
    shares_tokens = model.is_speech or (source_vocab_size == model.vocab_size and not has_target_tokens)
    return ModelInfo(
        name=location.name,
        family=family,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        vocab_size=model.vocab_size,
        start_token=generation.start_token,
        source_vocab_size=None if shares_tokens else source_vocab_size,
        commit=location.commit,
    )
