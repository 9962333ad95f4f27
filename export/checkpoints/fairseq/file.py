"""A fairseq checkpoint's options and tensors, from either layout and under today's names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.pickles import Inert, load_safely
from specdec.export.checkpoints.tensors import state_dict_in

START, PADDING, END, UNKNOWN = range(4)

_NORMS = {
    "encoder": ("self_attn_layer_norm", "final_layer_norm"),
    "decoder": ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"),
}


@dataclass(frozen=True)
class FairseqFile:
    path: Path
    options: dict[str, Any]  # flat, as in `encoder_layers`; the task's too
    tensors: dict[str, Tensor]


def read_fairseq_file(path: Path) -> FairseqFile | None:
    """None for any other kind of checkpoint."""
    if not path.is_file() or path.suffix in (".safetensors", ".json"):
        return None
    content = load_safely(path)
    if not isinstance(content, dict) or not isinstance(content.get("model"), dict):
        return None
    try:
        options = _flat(_plain(content.get("args")))
        if not options:
            tree = _plain(content.get("cfg"))
            options = _flat(tree.get("task")) | _flat(tree.get("model")) if isinstance(tree, dict) else {}
    except RecursionError:
        raise ExportError(f"{path} is damaged: its options contain themselves. Copy it again.") from None
    architecture = options.get("arch") or options.get("_name")
    if not architecture or not ("optimizer_history" in content or "encoder.version" in content["model"]):
        return None
    return FairseqFile(path, options | {"arch": str(architecture)}, _renamed(state_dict_in(content, path)))


def _plain(value: Any) -> Any:
    """An omegaconf tree or an argparse namespace, as dicts."""
    if isinstance(value, Inert):
        state = value.state if isinstance(value.state, dict) else {}
        return _plain(state.get("_content", state.get("_val")) if "_parent" in state else state)
    return {key: _plain(child) for key, child in value.items()} if isinstance(value, dict) else value


def _flat(options: Any) -> dict[str, Any]:
    """Later releases nest some options, as in `encoder.layers`."""
    flat: dict[str, Any] = {}
    for name, value in options.items() if isinstance(options, dict) else ():
        if isinstance(value, dict):
            flat |= {f"{name}_{inner}": each for inner, each in value.items() if each is not None}
        elif value is not None:
            flat[name] = value
    return flat


def _renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*)\.in_proj_(weight|bias)", name):
            renamed |= {
                f"{found[1]}.{part}_proj.{found[2]}": each for part, each in zip("qkv", tensor.chunk(3), strict=False)
            }
        elif found := re.fullmatch(r"(encoder|decoder)(\.layers\.\d+\.)layer_norms\.(\d)(\..*)", name):
            norm = dict(enumerate(_NORMS[found[1]])).get(int(found[3]), f"layer_norms.{found[3]}")
            renamed[f"{found[1]}{found[2]}{norm}{found[4]}"] = tensor
        else:
            renamed["decoder.output_projection.weight" if name == "decoder.embed_out" else name] = tensor
    return renamed
