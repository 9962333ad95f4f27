"""Merge a PEFT adapter into its base model, and check that the merged model computes the same outputs."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.engines.errors import ExportError, MissingExtraError
from specdec.engines.verifier.replay import babble
from specdec.export.checkpoints.libraries import brief, quiet_transformers
from specdec.export.checkpoints.locate import ADAPTER, ADAPTER_WEIGHTS, Location, read_json
from specdec.export.checkpoints.tensors import load_safely, read_tensors

_TOLERANCE = 0.002  # in standard deviations of the outputs


def merged_model(location: Location, config: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return the config, whose vocabulary may have been resized, and the weights with the adapter merged in."""
    folder = location.adapter
    assert folder is not None
    refuse_imports(read_json(folder / ADAPTER), str(folder))
    with quiet_transformers() as transformers:
        model = _load_base(transformers, location, config)
        saved = load_safely(next(folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()))
        if (rows := _saved_vocabulary(saved)) not in (None, len(model.get_input_embeddings().weight)):
            model.resize_token_embeddings(rows, mean_resizing=False)
        adapted = _with_adapter(model, folder, saved)
        before = _outputs(model)
        merged = _merged(adapted, folder)
        after = _outputs(merged)
    for part, expected in before.items():
        if not (after[part] - expected).abs().max() <= _TOLERANCE * expected.std():
            raise ExportError(
                f"PEFT's merge of {folder} changes the model's {part}, so no bundle can follow the adapter. "
                "Train it without adapting tied embeddings, or put them in modules_to_save."
            )
    return merged.config, dict(merged.state_dict())


def refuse_imports(settings: dict[str, Any], name: str) -> None:
    if settings.get("megatron_config"):
        raise ExportError(f"{name} sets megatron_config, which makes PEFT import the module it names. Remove it.")


def model_class(transformers: Any, config: Any) -> Any:
    """Get transformers' class for generation with this config."""
    if config.model_type == "whisper":
        return transformers.WhisperForConditionalGeneration
    return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]


def _load_base(transformers: Any, location: Location, config: Any) -> Any:
    kind = model_class(transformers, config)
    tensors = read_tensors(location.weights)
    try:
        model, report = kind.from_pretrained(
            None, config=copy.deepcopy(config), state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:
        raise ExportError(f"transformers cannot load {location.name} ({brief(error)}). Check its files.") from error
    if missing := sorted(set(report["missing_keys"]) - {"final_logits_bias"}):
        raise ExportError(f"The base model has no tensor {missing[0]}. Name a complete one with --base MODEL.")
    return model.eval()


def _saved_vocabulary(saved: dict[str, Tensor]) -> int | None:
    """Count the rows of the adapter's own embeddings. An adapter has them if they were resized."""
    for module in ("shared", "embed_tokens", "lm_head", "proj_out"):
        for name, tensor in saved.items():
            if name.replace(".token_adapter", "").replace(".base_layer", "").endswith(f".{module}.weight"):
                return len(tensor)
    return None


def _with_adapter(model: Any, folder: Path, saved: dict[str, Tensor]) -> Any:
    try:
        import peft
    except ModuleNotFoundError as error:
        raise MissingExtraError("Merging an adapter", "export") from error
    try:
        settings = peft.PeftConfig.from_pretrained(str(folder))
        if settings.is_prompt_learning:
            raise _cannot_merge(folder, f"{peft.PeftType(settings.peft_type).value} adds inputs, and changes no weight")
        adapted = peft.PeftModel(model, settings)
        outcome = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"PEFT cannot apply {folder} ({brief(error)}). Check its --base model.") from error
    # PEFT saves a tied or resized matrix under several names, and reads only one of them.
    unread = [name for name in outcome.unexpected_keys if not _holds(adapted, saved.get(name.replace(".default", "")))]
    if unmatched := [*outcome.missing_keys, *unread]:
        raise ExportError(
            f"{folder} does not fit its base model, at {unmatched[0]}. Name the right one with --base. If PEFT also "
            "warns about that key when it loads, save the trained model's merge_and_unload(), and export that."
        )
    return adapted.eval()


def _holds(model: Any, tensor: Tensor | None) -> bool:
    return tensor is not None and any(torch.equal(each, tensor.to(each.dtype)) for each in model.parameters())


def _merged(adapted: Any, folder: Path) -> Any:
    # Merging into a tied matrix would change its other users too, which the adapter did not do in training.
    for stack in (adapted.get_encoder(), adapted.get_decoder()):
        # After resizing, both stacks share one embedding module. A speech encoder has none.
        if isinstance(getattr(stack, "embed_tokens", None), torch.nn.Embedding):
            stack.embed_tokens = copy.deepcopy(stack.embed_tokens)
    for name, module in adapted.named_modules():
        is_head = isinstance(module, torch.nn.Linear) and ("lm_head" in name or "proj_out" in name)
        if is_head or isinstance(module, torch.nn.Embedding):
            module.weight = torch.nn.Parameter(module.weight.detach().clone())
    try:
        return adapted.merge_and_unload(safe_merge=True)
    except Exception as error:
        raise _cannot_merge(folder, brief(error)) from error


def _cannot_merge(folder: Path, cause: str) -> ExportError:
    return ExportError(f"PEFT cannot merge {folder} ({cause}). Use an adapter that can be merged, such as LoRA.")


@torch.no_grad()
def _outputs(model: Any) -> dict[str, Tensor]:
    """Compute some logits and every embedding, since an adapter may change only a few embeddings."""
    encoder, decoder = model.get_encoder(), model.get_decoder()
    target_ids = torch.arange(len(decoder.embed_tokens.weight))
    outputs = {"output embeddings": decoder.embed_tokens(target_ids)}
    if model.main_input_name == "input_features":
        source = torch.from_numpy(babble(0, model.config.max_source_positions, model.config.num_mel_bins)).T
    else:
        source_ids = torch.arange(len(encoder.embed_tokens.weight))
        source = source_ids[4:12]
        outputs["source embeddings"] = encoder.embed_tokens(source_ids)
    return {"logits": model(source[None], decoder_input_ids=target_ids[None, 4:12]).logits} | outputs
