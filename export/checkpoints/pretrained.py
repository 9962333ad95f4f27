"""A checkpoint as transformers loads it, with its LoRA adapter as PEFT applies it."""

import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from specdec.engines.errors import ExportError, MissingExtraError
from specdec.export.checkpoints.locate import Location, read_json
from specdec.export.checkpoints.tensors import WEIGHT_FILES, read_tensors


def load_pretrained(location: Location) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = _load_base(location)
    return model if location.adapter is None else _with_adapter(model, location.adapter)


def merged_tensors(location: Location) -> dict[str, torch.Tensor]:
    """The base model's weights with the adapter's changes added in."""
    model = load_pretrained(location)
    try:
        return dict(model.merge_and_unload(safe_merge=True).state_dict())
    except (ValueError, NotImplementedError) as error:
        raise ExportError(f"PEFT cannot merge {location.adapter} ({_brief(error)}). Export a plain LoRA.") from error


def _brief(error: object) -> str:
    return " ".join(str(error).split())[:200]


def _load_base(location: Location) -> Any:
    def load(folder: Path) -> Any:
        auto = transformers.AutoModelForSeq2SeqLM
        try:
            return auto.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False, weights_only=True).eval()
        except Exception as error:
            raise ExportError(
                f"transformers cannot load {location.name} ({_brief(error)}). Check its files."
            ) from error

    location.read_config()
    preferred = next((name for name in WEIGHT_FILES[:-1] if (location.folder / name).is_file()), "")
    if (location.weights, location.config) == (location.folder / preferred, location.folder / "config.json"):
        return load(location.folder)
    with tempfile.TemporaryDirectory() as scratch:  # transformers finds files only under its own names
        shutil.copyfile(str(location.config), Path(scratch, "config.json"))
        if (location.folder / "generation_config.json").is_file():
            shutil.copyfile(location.folder / "generation_config.json", Path(scratch, "generation_config.json"))
        torch.save(read_tensors(location.weights), Path(scratch, "pytorch_model.bin"))
        return load(Path(scratch))


def _with_adapter(model: Any, folder: Path) -> Any:
    config = read_json(folder / "adapter_config.json")
    if config.get("peft_type") != "LORA" or config.get("megatron_config"):  # that one imports a module by its name
        kind = "Megatron LoRA" if config.get("peft_type") == "LORA" else config.get("peft_type")
        raise ExportError(f"{folder} is a {kind} adapter, and only LoRA can be merged. Save the whole model instead.")
    try:
        import peft
    except ModuleNotFoundError as error:
        raise MissingExtraError("Merging an adapter", "export") from error

    # Merging into a tied matrix would change its other users too, which the adapter did not do in training.
    for module in (*(each for each in model.modules() if isinstance(each, torch.nn.Embedding)), model.lm_head):
        module.weight = torch.nn.Parameter(module.weight.detach().clone())
    try:
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.PeftModel(model, peft.LoraConfig.from_pretrained(str(folder)))
            outcome = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    except Exception as error:
        raise ExportError(
            f"PEFT cannot apply {folder} ({_brief(error)}). Check its base model: --base MODEL."
        ) from error
    if unmatched := [*outcome.missing_keys, *outcome.unexpected_keys]:
        raise ExportError(f"{folder} does not fit its base model, at {unmatched[0]}. Name the right one with --base.")
    return adapted.eval()
