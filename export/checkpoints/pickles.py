"""Load a torch file without running its code.

Training scripts pickle their options and meters beside the weights. Each such class is replaced by one that only
holds data, so neither it nor its library is imported. Any other name in the file stops the load.
"""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from specdec.engines.errors import ExportError

SAVE_PROPERLY = "Save the weights alone: torch.save(model.state_dict(), 'model.pt')"

_OBJECTS = {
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
_CONTAINERS = {
    "builtins.dict": dict,
    "builtins.list": list,
    "collections.defaultdict": dict,
    "lightning.fabric.utilities.data.AttributeDict": dict,
    "lightning_fabric.utilities.data.AttributeDict": dict,
    "pytorch_lightning.utilities.parsing.AttributeDict": dict,
}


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

    names = [f"{module}.{name}" for module, names in _OBJECTS.items() for name in names.split()]
    return [(Inert, name) for name in names] + [(container(kind), name) for name, kind in _CONTAINERS.items()]


def load_safely(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_stand_ins()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged file fails in many ways
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise ExportError(
                f"{path} holds Python objects ({found[1]}), and loading them would run code. {SAVE_PROPERLY}"
            ) from error
        raise ExportError(f"{path} is damaged or is not a checkpoint. Download or copy it again.") from error
