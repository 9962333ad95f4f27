"""Read a checkpoint's generation settings. Each one is supported, has no effect on the output, or is refused."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specdec.engines.errors import ExportError, InputError
from specdec.export.checkpoints.libraries import brief, quiet_transformers
from specdec.export.checkpoints.locate import read_json
from specdec.runtime.options import check_options

log = logging.getLogger("specdec")

_SAMPLING = ("temperature", "top_k", "top_p")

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
    "sequence_bias",
    "stop_strings",
    *("length_penalty", "early_stopping", "renormalize_logits"),
    *("do_sample", *_SAMPLING),
)

# These settings change how transformers computes or returns its result, but not the result itself.
_INERT = {
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "_from_model_config"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "_commit_hash"),
    "low_memory",
    *("compile_config", "disable_compile", "continuous_batching_config", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_legacy_cache"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
}

# Settings that we do not implement, each with the value at which it has no effect.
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
    "is_assistant": False,
    "use_mtp": False,
    **dict.fromkeys(("exponential_decay_length_penalty", "force_words_ids", "constraints"), None),
    **dict.fromkeys(("forced_decoder_ids", "max_time", "watermarking_config", "dola_layers"), None),
}


@dataclass(frozen=True)
class Generation:
    start_token: int
    defaults: dict[str, Any]  # request options
    beams: int = 1
    family_settings: dict[str, Any] = field(default_factory=dict)  # settings that only this family has, as saved


def read_generation(
    folder: Path,
    saved_config: Mapping[str, Any],
    config: Any,
    dropped: frozenset[str],
    family_names: frozenset[str] = frozenset(),
) -> Generation:
    """Read the settings. transformers' `config` supplies special tokens only if the settings have no start token."""
    file = folder / "generation_config.json"
    settings = _read_settings(file, saved_config, dropped, family_names)
    family_settings = {name: settings.pop(name) for name in sorted(family_names & settings.keys())}
    _refuse_unsupported(settings)

    start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
    if start is None:
        start = _tokens_from_config(config, settings, dropped)
    if type(start) is not int:
        raise ExportError(f"The checkpoint's decoder_start_token_id is {start!r}. Set it to one token id.")
    if settings.get("eos_token_id") in (None, []) and "eos_token_id" not in dropped:
        usual = "ID" if config.eos_token_id in (None, []) else config.eos_token_id
        raise ExportError(
            f"The checkpoint's generation settings have no eos_token_id, so no output would ever end. Add "
            f'"eos_token_id": {usual} to its {file.name if file.is_file() else "config.json"}. To export it as it '
            "is, pass --drop-setting eos_token_id."
        )
    beams = settings.get("num_beams", 1)
    return Generation(start, _request_options(settings), beams if type(beams) is int else 1, family_settings)


def _read_settings(
    file: Path, saved_config: Mapping[str, Any], dropped: frozenset[str], family_names: frozenset[str]
) -> dict[str, Any]:
    """Read generation_config.json. As in transformers, config.json is used only if that file is missing."""
    saved = read_json(file) if file.is_file() else saved_config
    kept = {name: value for name, value in saved.items() if name not in dropped}
    with quiet_transformers() as transformers:
        kind = transformers.GenerationConfig
        known = {*kind().to_dict(), *HONOURED, *_INERT, *_NEUTRAL, *family_names}
        if file.is_file() and (spare := sorted(kept.keys() - known)):
            log.warning("These keys of %s are ignored, as transformers ignores them: %s", file.name, ", ".join(spare))
            kept = {name: value for name, value in kept.items() if name in known}
        try:
            resolved = (kind.from_dict(kept) if file.is_file() else kind.from_model_config(kept)).to_dict()
        except Exception as error:
            if file.is_file():  # name an unsupported setting first, since correcting it would not help
                _refuse_unsupported({name: value for name, value in kept.items() if value is not None})
            named = next((name for name in kept if f"`{name}`" in str(error)), "NAME")
            raise _invalid_error(f"{brief(error)}.", named) from error
    settings = {name: value for name, value in resolved.items() if value is not None}
    # Whisper takes its language and task from config.json, if its generation settings force none.
    if "forced_decoder_ids" in family_names and (forced := saved_config.get("forced_decoder_ids")) is not None:
        settings.setdefault("forced_decoder_ids", forced)
    if absent := sorted(dropped - saved.keys() - settings.keys() - {"eos_token_id"}):
        raise ExportError(f"--drop-setting names {', '.join(absent)}, which this checkpoint does not set.")
    return {name: value for name, value in settings.items() if name not in dropped}


def _refuse_unsupported(settings: Mapping[str, Any]) -> None:
    known = {*HONOURED, "num_beams", *_INERT}
    refused = [name for name, value in settings.items() if name not in known and value != _NEUTRAL.get(name)]
    if settings.get("cache_implementation") == "quantized":
        refused.append("cache_implementation")
    if refused:
        raise ExportError(
            f"The checkpoint sets {', '.join(f'{name}={settings[name]!r:.60}' for name in refused)}, which is not "
            f"supported. To decode without it, export with {' '.join(f'--drop-setting {name}' for name in refused)}."
        )


def _tokens_from_config(config: Any, settings: dict[str, Any], dropped: frozenset[str]) -> Any:
    """Get the start token from the config, and add the config's end token to `settings` if they have none."""
    names = "decoder_start_token_id", "bos_token_id", "pad_token_id"  # T5 starts from its padding
    start = next((token for name in names if (token := getattr(config, name, None)) is not None), None)
    if "eos_token_id" not in dropped:
        settings.setdefault("eos_token_id", config.eos_token_id)
    log.warning(
        "The generation settings name no start token, so the config's are used: start %s, end %s.",
        start,
        settings.get("eos_token_id"),
    )
    return start


def _request_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    options = {}
    for name in (name for name in HONOURED if name in settings):
        try:
            plain = check_options({name: settings[name]})
        except InputError as error:
            if name in _SAMPLING and not settings.get("do_sample"):  # such as temperature 0, which is then unused
                continue
            raise _invalid_error(str(error), name) from None
        options[name] = plain[name] if name == "sequence_bias" else settings[name]  # JSON has no -inf
    return options


def _invalid_error(cause: str, name: str) -> ExportError:
    return ExportError(
        f"The checkpoint's generation settings are not valid. {cause} Correct that, or pass --drop-setting {name}."
    )
