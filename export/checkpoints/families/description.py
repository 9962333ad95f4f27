"""The description of a model family, and the config parsing that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.tensors import Tensors
from specdec.export.model.transformer import Activation, Transformer

Config = TypeVar("Config")

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Family:
    build: Callable[[Mapping[str, Any], Tensors], Transformer]  # takes the config as transformers resolves it
    ignored: tuple[str, ...] = ()  # patterns for tensors that checkpoints hold but the model does not use


def parse_config(config: Mapping[str, Any], schema: type[Config]) -> Config:
    try:
        return msgspec.convert(config, schema)
    except msgspec.ValidationError as error:
        raise ExportError(f"config.json is not valid: {error}. Correct it, or save it again.") from error


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ExportError(f"The activation {name!r} is not supported. Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]
