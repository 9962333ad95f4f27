"""A trained drafter's model.pt: tensors and plain values only, so that it loads with weights_only=True."""

import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash

from specdec.engines.bundle.files import flush
from specdec.engines.errors import ExportError
from specdec.export.checkpoints.load_options import Reading
from specdec.export.drafters.designs import Drafter, DrafterConfig, make_drafter
from specdec.export.model.transformer import Transformer

FORMAT = "specdec-drafter"
FORMAT_VERSION = 1


class VerifierInfo(msgspec.Struct, frozen=True):
    name: str  # on Hugging Face, or if `local` a path from the drafter file's folder
    local: bool
    fingerprint: str
    reading: Reading = msgspec.field(default_factory=Reading)  # with paths from that folder too


class DrafterFile(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    verifier: VerifierInfo
    config: DrafterConfig
    prefix: str
    minutes: float  # of training, distillation included
    tokens_per_step: float  # on held-out text

    def verifier_name(self, path: Path) -> str:
        return (
            os.path.normpath(path.resolve().parent / self.verifier.name) if self.verifier.local else self.verifier.name
        )


def fingerprint(model: Transformer) -> str:
    """Of the weights as we compute with them, and so the same however the checkpoint was saved."""
    digest = xxhash.xxh3_128()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def own_tensors(drafter: Drafter) -> dict[str, torch.Tensor]:
    trained = {name: each for name, each in drafter.named_parameters() if each.requires_grad}
    return {name: tensor.detach().cpu() for name, tensor in (trained | dict(drafter.named_buffers())).items()}


def save_atomically(content: Mapping[str, Any], path: Path) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("wb") as file:
            torch.save(content, file)
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_drafter(path: Path, description: DrafterFile, drafter: Drafter) -> None:
    save_atomically(msgspec.to_builtins(description) | {"tensors": own_tensors(drafter)}, path)


def read_drafter_file(path: Path) -> tuple[DrafterFile, dict[str, torch.Tensor]] | None:
    """None if the path is anything else, which is then for the checkpoint readers to judge."""
    if not path.is_file() or not zipfile.is_zipfile(path):
        return None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:
        return None
    if not isinstance(content, dict) or not isinstance(content.get("format"), str) or content["format"] != FORMAT:
        return None
    if content.get("format_version") != FORMAT_VERSION:
        raise ExportError(
            f"{path} has drafter format {content.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Upgrade specdec-export."
        )
    try:
        return msgspec.convert(content, DrafterFile), dict(content["tensors"])
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise ExportError(f"{path} is damaged ({error}). Copy it again.") from error


def restore(verifier: Transformer, config: DrafterConfig, tensors: Mapping[str, torch.Tensor], filler: int) -> Drafter:
    shortlist = tensors.get("head.shortlist")
    if shortlist is not None and 0 <= int(shortlist.min()) <= int(shortlist.max()) < verifier.vocab_size:
        drafter = make_drafter(verifier, config, shortlist.clone(), filler)
        shapes = [{name: tensor.shape for name, tensor in each.items()} for each in (tensors, own_tensors(drafter))]
        if shapes[0] == shapes[1] and all(tensor.isfinite().all() for tensor in tensors.values()):
            drafter.load_state_dict(tensors, strict=False)
            return drafter
    raise ExportError("The drafter's tensors are damaged, or do not fit its own description. Copy or train it again.")
