"""A model's config as transformers resolves it: with its defaults, its other names for keys, and its old keys."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.libraries import brief, quiet_transformers

log = logging.getLogger("specdec")

# Keys with which transformers would compute something else, each with the value at which it does nothing.
_NEUTRAL = {"is_encoder_decoder": True, "is_causal": True, "per_layer_config": None}


def resolve_config(saved: Mapping[str, Any], name: str) -> Any:
    if saved.get("quantization_config"):
        raise ExportError(f"{name} is already quantized. Export the original weights with --precision int8.")
    for key, neutral in _NEUTRAL.items():
        if saved.get(key, neutral) != neutral:
            raise ExportError(
                f"The model's config.json sets {key}={saved[key]!r:.60}, which is not supported. Remove it."
            )
    if saved.get("auto_map"):
        log.warning(
            "The checkpoint's auto_map names code of its own. That is never run: the bundle follows transformers' %s.",
            saved["model_type"],
        )
    with quiet_transformers() as transformers:
        try:
            return transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(copy.deepcopy(dict(saved)))
        except Exception as error:  # its validators raise many kinds
            raise ExportError(
                f"The model's config.json is not valid: {brief(error)}. Correct it, or save it again."
            ) from error


def architecture_settings(config: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """For a family to build from. transformers calls every T5 tied, which would hide that its head is missing."""
    untied = saved.get("tie_word_embeddings") is False
    return dict(config.to_dict(), tie_word_embeddings=not untied)
