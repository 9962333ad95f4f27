"""Read a checkpoint's tensors without running its code, and track their use so that none is dropped silently."""

import json
import logging
import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from specdec.engines.errors import ExportError
from specdec.export.graphs.weights import narrowest_exact_type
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
# Every model has this tensor once. Any prefix on its name comes from a wrapper class, except BART's own "model.".
_FIRST_NORM = re.compile(
    r"(|.*?\.)(encoder\.block\.0\.layer\.0\.layer_norm|(model\.)?encoder\.layers\.0\.self_attn_layer_norm)\.weight"
)
# A tensor with such a name may take part in generation, unlike a spare head for classification.
_MAY_AFFECT_OUTPUT = re.compile(
    r"(^|\.)(encoder|decoder|shared)\.|lm_head|proj_out|logits|embed|prompt|prefix|adapter|lora"
)

_HOW_TO_SAVE = "Save the weights alone: torch.save(model.state_dict(), 'model.pt')"
# Training scripts pickle their options and meters beside the weights. Each of these classes is replaced by one that
# only holds data, so its library is never imported. Any other class in a file stops the load.
_PICKLED_OBJECTS = {
    "argparse": "Namespace",
    "builtins": "bool float int object str tuple",
    "fairseq.logging.meters": "AverageMeter StopwatchMeter TimeMeter",
    "fairseq.meters": "AverageMeter StopwatchMeter TimeMeter",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.multiarray": "_reconstruct scalar",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    "pathlib": "PosixPath WindowsPath",
    "typing": "Any",
}
_PICKLED_CONTAINERS = {
    "builtins.dict": dict,
    "builtins.list": list,
    "collections.defaultdict": dict,
    "lightning.fabric.utilities.data.AttributeDict": dict,
    "lightning_fabric.utilities.data.AttributeDict": dict,
    "pytorch_lightning.utilities.parsing.AttributeDict": dict,
}


class Tensors:
    def __init__(self, tensors: Mapping[str, Tensor], description: str = "config.json") -> None:
        self._advice = f"Check that it and its {description} belong together"
        self._unused = dict(tensors)
        self.names = frozenset(tensors)

    def take(self, name: str, *shape: int) -> Tensor:
        """Copy a tensor as float32. A view would keep every page that was read of the mapped file in memory."""
        return self._checked(name, *shape).to(torch.float32, copy=True)

    def _matrix(self, name: str, *shape: int) -> Tensor:
        """Copy a matrix in 16 bits if that is exact. One that needs 32 stays in the mapped file."""
        matrix = self._checked(name, *shape)
        dtype = matrix.dtype if matrix.element_size() == 2 else narrowest_exact_type(matrix.float())
        return matrix.to(dtype, copy=dtype != torch.float32)

    def _checked(self, name: str, *shape: int) -> Tensor:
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
        tensor = tensor.detach()
        if not all(bound.float().isfinite() for bound in tensor.aminmax()):
            raise ExportError(f"The checkpoint's {name} holds NaN or infinity. Export an earlier, healthy checkpoint.")
        return tensor

    def linear(
        self, names: Iterable[str], outputs: int, inputs: int, bias: bool, unbiased: Collection[str] = ()
    ) -> Linear:
        """Join the named layers, each of `outputs` rows, into one. The layers in `unbiased` get a bias of zeros."""
        names = list(names)
        weights = [self._matrix(f"{name}.weight", outputs, inputs) for name in names]
        parts = (torch.zeros(outputs) if name in unbiased else self.take(f"{name}.bias", outputs) for name in names)
        biases = torch.cat(list(parts)) if bias else None
        return Linear(weights[0] if len(names) == 1 else torch.cat(weights), biases)

    def embeddings(self, shared: str, users: Iterable[str], rows: int, width: int) -> list[nn.Parameter]:
        """Get an embedding matrix for each of `users`: its own if it has a different one, or else the shared one.

        The values decide, because configs misstate tying and saving may split or merge storage.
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
        """Refuse or warn about unused tensors, except those that match a pattern in `ignored`."""
        patterns = list(ignored)
        left = sorted(name for name in self._unused if not any(re.fullmatch(p, name) for p in patterns))
        if suspect := [name for name in left if _MAY_AFFECT_OUTPUT.search(name)]:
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
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}  # added by torch.compile
    wrappers = sorted(found[1] for name in tensors if (found := _FIRST_NORM.fullmatch(name)))
    if len(wrappers) > 1:
        raise _several_models_error(path, wrappers)
    if not any(wrappers):
        return tensors
    # The wrapper's own tensors are marked, so that they cannot be mistaken for the model's.
    return {
        name.removeprefix(wrappers[0]) if name.startswith(wrappers[0]) else f"(wrapper).{name}": tensor
        for name, tensor in tensors.items()
    }


def _read_file(path: Path) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise ExportError(f"{path} is missing. Download or copy the model again.")
    return state_dict_in(load_safely(path), path)


def state_dict_in(content: Any, path: Path) -> dict[str, Tensor]:
    """Find the state dict in a file's content, where a training script may have nested it."""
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
            raise _several_models_error(path, keys)
        content = content[keys[0]] if keys else None
    raise ExportError(f"{path} is not a state dict, and holds none. {_HOW_TO_SAVE}")


def _several_models_error(path: Path, names: list[Any]) -> ExportError:
    return ExportError(f"{path} holds several models, under {' and '.join(map(repr, names))}. Pick one. {_HOW_TO_SAVE}")


def _holds_a_model(value: Any) -> bool:
    return isinstance(value, Mapping) and any(_FIRST_NORM.fullmatch(str(name)) for name in value)


class Inert:
    """Stands in for a pickled object. `state` is its attributes."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stand_ins() -> list[Any]:
    def container(kind: type) -> type:
        return type("Container", (), {"__new__": lambda *_: kind()})

    names = [f"{module}.{name}" for module, names in _PICKLED_OBJECTS.items() for name in names.split()]
    return [(Inert, name) for name in names] + [(container(kind), name) for name, kind in _PICKLED_CONTAINERS.items()]


def load_safely(path: Path) -> Any:
    """Load a safetensors or torch file without running any code from it."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_stand_ins()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged file fails in many ways
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise ExportError(
                f"{path} holds Python objects ({found[1]}), and loading them would run code. {_HOW_TO_SAVE}"
            ) from error
        raise ExportError(f"{path} is damaged or is not a checkpoint. Download or copy it again.") from error
