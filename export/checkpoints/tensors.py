"""A checkpoint's tensors, with a record of which were used, so that none is dropped silently."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.pickles import SAVE_PROPERLY, load_safely
from specdec.export.model.transformer import Linear

log = logging.getLogger("specdec")

# In order of preference: safetensors hold no pickle.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.pt",
)

_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "module")
# A tensor that every model has once. What comes before it in its name is a wrapper's, except BART's own "model.".
_LANDMARK = re.compile(
    r"(|.*?\.)(encoder\.block\.0\.layer\.0\.layer_norm|(model\.)?encoder\.layers\.0\.self_attn_layer_norm)\.weight"
)
# The words in a tensor's name which say that it may take part in generation, and so is more than a spare head.
_MAY_GENERATE = re.compile(r"(^|\.)(encoder|decoder|shared)\.|lm_head|proj_out|logits|embed|prompt|prefix|adapter|lora")


class Tensors:
    def __init__(self, tensors: Mapping[str, Tensor], description: str = "config.json") -> None:
        self._advice = f"Check that it and its {description} belong together"
        self._unused = dict(tensors)
        self.names = frozenset(tensors)

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unused:
            raise ExportError(f"The checkpoint has no tensor {name}. {self._advice}.")
        tensor = self._unused.pop(name)
        if tuple(tensor.shape) != shape:
            raise ExportError(
                f"The checkpoint's {name} has shape {tuple(tensor.shape)}, and its config implies {shape}. "
                f"{self._advice}."
            )
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise ExportError(f"The checkpoint's {name} is quantized ({tensor.dtype}). Export the original weights.")
        tensor = tensor.detach().float()
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise ExportError(f"The checkpoint's {name} holds NaN or infinity. Export an earlier, healthy checkpoint.")
        return tensor

    def linear(
        self, names: Iterable[str], outputs: int, inputs: int, bias: bool, unbiased: Collection[str] = ()
    ) -> Linear:
        """The named layers side by side as one, each of `outputs` rows. Those that are `unbiased` get zeros."""
        names = list(names)
        weights = [self.take(f"{name}.weight", outputs, inputs) for name in names]
        parts = (torch.zeros(outputs) if name in unbiased else self.take(f"{name}.bias", outputs) for name in names)
        biases = torch.cat(list(parts)) if bias else None
        return Linear(weights[0] if len(names) == 1 else torch.cat(weights), biases)

    def embeddings(self, shared: str, users: Iterable[str], rows: int, width: int) -> list[nn.Parameter]:
        """A matrix for each of `users`: its own if the checkpoint has one that differs, else the shared one.

        The values decide. Configs misstate tying, and saving may split or merge storage.
        """
        users = list(users)
        found: dict[str, nn.Parameter] = {}
        for name in (name for name in dict.fromkeys((shared, *users)) if name in self.names):
            matrix = self.take(name, rows, width)
            twin = next((other for other in found.values() if torch.equal(other, matrix)), None)
            found[name] = nn.Parameter(matrix, requires_grad=False) if twin is None else twin
        if not found:
            self.take(shared, rows, width)  # raises
        return [found.get(name, next(iter(found.values()))) for name in users]

    def require_all_used(self, ignored: Iterable[str]) -> None:
        """`ignored` holds patterns for the tensors that a family is known not to compute with."""
        patterns = list(ignored)
        left = sorted(name for name in self._unused if not any(re.fullmatch(p, name) for p in patterns))
        if suspect := [name for name in left if _MAY_GENERATE.search(name)]:
            raise ExportError(
                f"The checkpoint has tensors that its architecture does not use: {_listed(suspect)}. Leaving them "
                f"out could change the output. {self._advice}, or remove them."
            )
        if left:
            log.warning(
                "These tensors are left out, since transformers' generation never uses them: %s. If code of your own "
                "feeds them to the model, its output differs from the bundle's.",
                _listed(left),
            )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].values()))
        if all(Path(name).name == name for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise ExportError(f"{index} is not a list of shards in its own folder. Download or save the model again.")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a weights file, or every shard of an index. No code from the file is run."""
    shards = [path.parent / name for name in shard_names(path)] if path.name.endswith(".index.json") else [path]
    tensors = {name: tensor for shard in shards for name, tensor in _read_file(shard).items()}
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}  # torch.compile's
    wrappers = sorted(found[1] for name in tensors if (found := _LANDMARK.fullmatch(name)))
    if len(wrappers) > 1:
        listed = " and ".join(repr(wrapper) for wrapper in wrappers)
        raise ExportError(f"{path} holds several models, under {listed}. For the one that you want: {SAVE_PROPERLY}")
    if not any(wrappers):
        return tensors
    # What the wrapper holds beside the model must not pass for a part of it.
    return {
        name.removeprefix(wrappers[0]) if name.startswith(wrappers[0]) else f"(wrapper).{name}": tensor
        for name, tensor in tensors.items()
    }


def _read_file(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise ExportError(f"{path} is missing. Download or copy the model again.")
    if path.suffix != ".safetensors":
        return state_dict_in(load_safely(path), path)
    try:
        return state_dict_in(safetensors.torch.load_file(path), path)
    except (safetensors.SafetensorError, OSError) as error:
        raise ExportError(f"{path} is damaged or is not a checkpoint. Download or copy it again.") from error


def state_dict_in(content: Any, path: Path) -> dict[str, Tensor]:
    for _ in _NESTED_UNDER:
        if not isinstance(content, Mapping) or not content:
            break
        tensors = {
            name: value for name, value in content.items() if isinstance(name, str) and isinstance(value, Tensor)
        }
        if len(tensors) == len(content) or _holds_a_model(tensors):
            return tensors
        keys = [key for key in _NESTED_UNDER if isinstance(content.get(key), Mapping)][:1]
        keys = keys or [key for key, value in content.items() if _holds_a_model(value)]
        if len(keys) > 1:
            listed = " and ".join(map(repr, keys))
            raise ExportError(
                f"{path} holds several models, under {listed}. For the one that you want: {SAVE_PROPERLY}"
            )
        content = content[keys[0]] if keys else None
    raise ExportError(f"{path} is not a state dict, and holds none. {SAVE_PROPERLY}")


def _holds_a_model(value: Any) -> bool:
    return isinstance(value, Mapping) and any(_LANDMARK.fullmatch(str(name)) for name in value)
