"""Find a model's files: a folder, a weights file beside its config, or a name on Hugging Face."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.families import family_of
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.checkpoints.tensors import WEIGHT_FILES, shard_names

TOKENIZER_FILES = ("tokenizer.json", "spiece.model", "sentencepiece.bpe.model", "vocab.json")
_SMALL_FILES = ["*config.json", "*tokens*.json", "merges.txt", "target_vocab.json", "*.spm", *TOKENIZER_FILES]
_ADAPTER = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


@dataclass(frozen=True)
class Location:
    name: str  # for the manifest, which holds no absolute path
    config: Path | None  # None for a lone weights file, which may be fairseq's
    weights: Path
    adapter: Path | None = None  # a PEFT adapter's folder; the rest is then its base model's

    @property
    def folder(self) -> Path:
        """Where the generation settings are."""
        return (self.config or self.weights).parent

    def read_config(self) -> dict[str, Any]:
        if self.config is None:
            raise ExportError(
                f"There is no config.json beside {self.weights}. Name the model's own with --config NAME."
            )
        return read_json(self.config)


def locate(model: str, options: LoadOptions) -> Location:
    path = Path(model).expanduser()
    folder = path.parent if path.is_file() else small_files(model)
    if (folder / _ADAPTER).is_file() and (not path.is_file() or path.name in _ADAPTER_WEIGHTS):
        return _locate_adapter(model, folder, options)
    if options.base:
        raise ExportError(f"--base is for a PEFT adapter, and {model} has no {_ADAPTER}. Leave it out.")
    config = folder / "config.json"
    if options.config:
        given = Path(options.config).expanduser()
        config = given if given.is_file() else small_files(options.config) / "config.json"
    if path.is_file():
        name = f"{path.absolute().parent.name}/{path.name}"
        return Location(name, config if options.config or config.is_file() else None, path)
    if not config.is_file():
        raise ExportError(f"{model} has no config.json. Give the folder that save_pretrained wrote, or --config NAME.")
    family_of(read_json(config))  # refuse before a large download
    for name in WEIGHT_FILES:
        holder = folder if path.is_dir() else _download(model, [name])
        if (holder / name).is_file():
            if name.endswith(".index.json") and not path.is_dir():
                _download(model, shard_names(folder / name))
            return Location(path.resolve().name if path.is_dir() else model, config, folder / name)
    raise ExportError(f"{model} holds no weights. Expected one of: {', '.join(WEIGHT_FILES)}.")


def _locate_adapter(model: str, folder: Path, options: LoadOptions) -> Location:
    local = Path(model).expanduser().exists()
    if not local:
        _download(model, list(_ADAPTER_WEIGHTS))
    if not any((folder / name).is_file() for name in _ADAPTER_WEIGHTS):
        raise ExportError(f"{model} holds no adapter weights. Expected one of: {', '.join(_ADAPTER_WEIGHTS)}.")
    base = options.base or read_json(folder / _ADAPTER).get("base_model_name_or_path")
    if not base or not isinstance(base, str) or (Path(base).expanduser() / _ADAPTER).is_file():
        raise ExportError(f"{model} does not name its base model. Give it with --base MODEL.")
    try:
        found = locate(base, LoadOptions(config=options.config))
    except ExportError as error:
        raise ExportError(f"Cannot read the adapter's base model; name it with --base MODEL. {error}") from None
    return replace(found, name=f"{found.name} with {folder.resolve().name if local else model}", adapter=folder)


def small_files(model: str) -> Path:
    """The folder with a model's config and tokenizer."""
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or model.endswith(_WEIGHT_SUFFIXES):
        raise ExportError(f"There is no file or folder at {model}. Check the path, or give a Hugging Face name.")
    return _download(model, _SMALL_FILES)


def _download(model: str, patterns: list[str]) -> Path:
    try:
        return Path(str(huggingface_hub.snapshot_download(model, allow_patterns=patterns)))
    except Exception as error:  # the hub's, the network's and the disk's errors share no base
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise ExportError(
            f"{model} is not a local file or folder, and Hugging Face did not supply it ({reason}). "
            "Check the name and the connection, and set HF_TOKEN for a private model."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and byte-order marks
    except (OSError, ValueError) as error:
        raise ExportError(f"Cannot read {path}: {error}. Correct it, or save the model again.") from error
    if not isinstance(content, dict):
        raise ExportError(f"{path} does not hold a JSON object. Save the model again.")
    return content
