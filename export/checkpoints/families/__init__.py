"""The model families, by the `model_type` in their config.json."""

from collections.abc import Mapping
from typing import Any

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.families import bart, t5, whisper
from specdec.export.checkpoints.families.description import Family

FAMILIES: dict[str, Family] = {
    "t5": t5.T5,
    "mt5": t5.MT5,
    "umt5": t5.UMT5,
    "bart": bart.BART,
    "mbart": bart.MBART,
    "marian": bart.MARIAN,
    "pegasus": bart.PEGASUS,
    "m2m_100": bart.M2M100,
    "whisper": whisper.WHISPER,
}


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        found = f"is of type {model_type!r}" if model_type else "has no model_type in its config.json"
        raise ExportError(
            f"This model {found}, which is not supported. Supported encoder-decoder types: {', '.join(FAMILIES)}, "
            "and fairseq's transformer and BART."
        )
    return FAMILIES[model_type]
