"""Sort a checkpoint's generation settings into those we honour, those that cannot matter, and those we refuse."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdec.engines.errors import ExportError, InputError
from specdec.export.checkpoints.families.description import Family
from specdec.export.checkpoints.locate import read_json
from specdec.runtime.options import parse_options

HONOURED = (
    "eos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "repetition_penalty",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    *("length_penalty", "early_stopping", "renormalize_logits"),
    *("do_sample", "temperature", "top_k", "top_p"),
)

# These say how transformers computes or returns its result, not what the result is.
_INERT = {
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "_from_model_config"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "_commit_hash"),
    "low_memory",
    *("compile_config", "disable_compile", "continuous_batching_config", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_legacy_cache"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
}

# Settings that we do not implement, each with the value at which it does nothing.
_NEUTRAL: dict[str, Any] = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "penalty_alpha": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "remove_invalid_values": False,
    "token_healing": False,
    **dict.fromkeys(("exponential_decay_length_penalty", "sequence_bias", "force_words_ids", "constraints"), None),
    **dict.fromkeys(("forced_decoder_ids", "stop_strings", "max_time", "watermarking_config", "dola_layers"), None),
}


@dataclass(frozen=True)
class Generation:
    start_token: int
    defaults: dict[str, Any]  # request options
    beams: int = 1


def read_generation(folder: Path, config: Mapping[str, Any], family: Family, dropped: frozenset[str]) -> Generation:
    """As in transformers, generation_config.json decides alone, and only without it does config.json."""
    if (folder / "generation_config.json").is_file():
        settings = read_json(folder / "generation_config.json")
    else:
        known = {*HONOURED, "num_beams", *_NEUTRAL, "bos_token_id", "decoder_start_token_id"}
        settings = {**family.token_defaults, **{name: value for name, value in config.items() if name in known}}
    if absent := sorted(dropped - settings.keys()):
        raise ExportError(f"--drop-setting names {', '.join(absent)}, which this checkpoint does not set.")
    settings = {name: value for name, value in settings.items() if value is not None and name not in dropped}

    accounted = {*HONOURED, "num_beams", *_INERT}
    refused = [name for name, value in settings.items() if name not in accounted and value != _NEUTRAL.get(name)]
    if refused:
        raise ExportError(
            f"The checkpoint sets {', '.join(f'{name}={settings[name]!r:.60}' for name in refused)}, which is not "
            f"supported. To decode without it, export with {' '.join(f'--drop-setting {name}' for name in refused)}."
        )

    start = settings.get("decoder_start_token_id", settings.get("bos_token_id", config.get("decoder_start_token_id")))
    if start is None:
        start = family.token_defaults.get("decoder_start_token_id", family.token_defaults.get("bos_token_id"))
    if type(start) is not int:
        raise ExportError(f"The checkpoint's decoder_start_token_id is {start!r}. Set it to one token id.")
    defaults = {name: settings[name] for name in HONOURED if name in settings}
    try:
        parse_options(defaults)
    except InputError as error:
        raise ExportError(f"The checkpoint's generation settings are not valid. {error}") from None
    beams = settings.get("num_beams", 1)
    return Generation(start, defaults, beams if type(beams) is int else 1)
