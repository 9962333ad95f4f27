"""Load a checkpoint as a user of transformers and PEFT would.

Export's own loader is kept out of this, or its faults would be on both sides of the comparison. An adapter stays
unmerged. Only a lone weights file, which transformers cannot open, is read with our reader.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.adapters import model_class, refuse_imports
from specdec.export.checkpoints.fairseq.file import read_fairseq_file
from specdec.export.checkpoints.find_tokenizer import has_vocabulary
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.checkpoints.locate import ADAPTER_WEIGHTS, read_json
from specdec.export.checkpoints.tensors import WEIGHT_FILES, read_tensors

_NO_CODE = {"trust_remote_code": False}


def load_as_a_user(name: str, options: LoadOptions, vocab_size: int | None) -> tuple[Any, Any]:
    """The model and its tokenizer. Before an adapter is applied, its base is resized to `vocab_size`."""
    path = Path(name).expanduser()
    if path.exists():
        name = str(path.parent if path.name in ADAPTER_WEIGHTS else path)
    where = {key: value for key in ("revision", "subfolder") if (value := getattr(options, key))}
    places: list[tuple[str, dict[str, str]]] = [(name, where), (name, where | {"subfolder": ""})]
    adapter_file = None if Path(name).is_file() else transformers.utils.find_adapter_config_file(name, **where)
    if adapter_file is None:
        model = _whole_model(name, where, options.config)
    else:
        import peft

        settings = read_json(Path(adapter_file))
        refuse_imports(settings, name)
        base = options.base or settings["base_model_name_or_path"]
        of_base = {"revision": settings["revision"]} if settings.get("revision") and not options.base else {}
        places.append((base, of_base))
        model = _whole_model(base, of_base, options.config)
        if vocab_size not in (None, len(model.get_output_embeddings().weight)):
            model.resize_token_embeddings(vocab_size)
        model = peft.PeftModel.from_pretrained(model, name, torch_device="cpu", **where).get_base_model()
    if options.config:
        places.append((options.config, {}))
    return model.eval(), _tokenizer([(options.tokenizer, {})] if options.tokenizer else places, model.config)


def _whole_model(name: str, where: dict[str, str], config_name: str | None) -> Any:
    path = Path(name).expanduser() / where.get("subfolder", "")
    if [file for file in WEIGHT_FILES if (path / file).is_file()] == ["model.pt"]:
        path /= "model.pt"
    if read_fairseq_file(path):
        raise ExportError(f"transformers cannot run {name}, a fairseq checkpoint. Compare with fairseq's output.")
    settings: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
    if path.is_file() or config_name:
        config_name = config_name or str(path.parent)
        settings["config"] = transformers.AutoConfig.from_pretrained(config_name, **_NO_CODE)
        settings["generation_config"] = _generation_config(config_name)
    kind = model_class(
        transformers, settings.get("config") or transformers.AutoConfig.from_pretrained(name, **where, **_NO_CODE)
    )
    if path.is_file():
        model, report = kind.from_pretrained(None, state_dict=read_tensors(path), **settings)
    else:
        model, report = kind.from_pretrained(name, weights_only=True, **where, **settings, **_NO_CODE)
    if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
        raise ExportError(f"transformers finds no {missing[0]} in {name}, and would make it up. Give the weights file.")
    return model


def _generation_config(config_name: str) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(_folder(config_name))
    except OSError:
        saved, _ = transformers.PreTrainedConfig.get_config_dict(config_name)
        return transformers.GenerationConfig.from_model_config(saved)


def _tokenizer(places: list[tuple[str, dict[str, str]]], config: Any) -> Any:
    for name, where in places:
        for given in ({}, {"config": config}):  # a folder with no config.json does not say which class it needs
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(_folder(name), **where, **given, **_NO_CODE)
            except (OSError, ValueError, TypeError):
                continue
            if has_vocabulary(tokenizer):
                return tokenizer
    raise ExportError(f"{places[0][0]} has no tokenizer beside it. Name the model's own with --tokenizer.")


def _folder(name: str) -> str:
    path = Path(name).expanduser()
    if not path.exists():
        return name
    return str(path.parent if path.is_file() else path)
