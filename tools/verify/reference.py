"""The reference for a bundle: its checkpoint, loaded and decoded by transformers and PEFT themselves.

Export's loader is not used, or its bugs would be on both sides of the comparison. An adapter stays unmerged. The one
exception is a bare weights file, which transformers cannot open.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from specdec.engines.errors import ExportError, InputError, SpecDecError
from specdec.export.checkpoints.adapters import model_class, refuse_imports
from specdec.export.checkpoints.fairseq.models import read_fairseq_file
from specdec.export.checkpoints.generation import HONOURED
from specdec.export.checkpoints.libraries import brief, quiet_transformers
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.checkpoints.locate import ADAPTER_WEIGHTS, read_json
from specdec.export.checkpoints.tensors import WEIGHT_FILES, read_tensors
from specdec.export.checkpoints.tokenizer import has_vocabulary
from specdec.export.drafters.file import follow_drafter

_NO_CODE = {"trust_remote_code": False}


class Reference:
    def __init__(self, name: str, vocab_size: int | None = None, **load_options: Any) -> None:
        name, options = follow_drafter(name, LoadOptions.of(load_options))
        try:
            with quiet_transformers():
                self.model, self.tokenizer = _load(name, options, vocab_size)
        except SpecDecError:
            raise
        except Exception as error:
            raise ExportError(
                f"transformers cannot load {name} ({brief(error)}). Pass the same flags as at export."
            ) from error

    def encode(
        self, text: str, limit: int, source_lang: str | None = None, target_lang: str | None = None
    ) -> list[int]:
        if source_lang:
            self.tokenizer.src_lang = source_lang
        elif target_lang:  # Marian reads the target language in the source
            text = f">>{target_lang}<< {text}"
        ids: list[int] = self.tokenizer(text, truncation=True, max_length=limit)["input_ids"]
        return ids

    @torch.inference_mode()
    def generate(
        self, source: list[int], options: Mapping[str, Any]
    ) -> tuple[list[int], list[torch.Tensor], float | None]:
        """Return the ids, each position's scores after the logits processors, and with beams the output's score."""
        if options.get("do_sample") or options.get("target_prefix") or options.get("stop_before"):
            raise InputError(
                "Sampling, target_prefix and stop_before cannot be compared with transformers. Leave them out."
            )
        passed_on = (*HONOURED, "num_beams", "decoder_start_token_id")
        given = {name: value for name, value in options.items() if name in passed_on}
        if options.get("source_lang") and (code := options.get("target_lang")):
            token = getattr(self.tokenizer, "get_lang_id", self.tokenizer.convert_tokens_to_ids)(code)
            starts = type(self.tokenizer).__name__ == "MBartTokenizer"
            given["decoder_start_token_id" if starts else "forced_bos_token_id"] = token
        if biases := given.get("sequence_bias"):  # transformers takes only lists and floats
            given["sequence_bias"] = [[list(word), float(bias)] for word, bias in biases]
        try:
            with quiet_transformers():
                output = self.model.generate(
                    input_ids=torch.tensor([source]),
                    attention_mask=torch.ones(1, len(source), dtype=torch.long),
                    **{"num_beams": 1, **given, "do_sample": False},
                    tokenizer=self.tokenizer,  # for stop strings
                    output_scores=True,
                    return_dict_in_generate=True,
                )
        except ValueError as error:
            raise ExportError(
                f"transformers refuses to decode ({brief(error)}). Give what it lacks as a flag, such as "
                "--decoder-start-token-id and --eos-token-id."
            ) from error
        score = float(output.sequences_scores[0]) if "sequences_scores" in output else None
        return output.sequences[0, 1:].tolist(), [scores[0] for scores in output.scores], score


def _load(name: str, options: LoadOptions, vocab_size: int | None) -> tuple[Any, Any]:
    """Load the model and its tokenizer. Before an adapter is applied, its base is resized to `vocab_size`."""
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
    config = settings.get("config") or transformers.AutoConfig.from_pretrained(name, **where, **_NO_CODE)
    kind = model_class(transformers, config)
    if path.is_file():
        model, report = kind.from_pretrained(None, state_dict=read_tensors(path), **settings)
    else:
        model, report = kind.from_pretrained(name, weights_only=True, **where, **settings, **_NO_CODE)
    if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
        raise ExportError(
            f"transformers finds no {missing[0]} in {name}, and would use random values. Give the weights file."
        )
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
