"""Export: read the checkpoint, write the graphs, check them against torch, and only then publish the bundle."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec.structs import replace

from specdec.engines.building.build import build_engines
from specdec.engines.building.targets import KINDS, EngineTarget, choose_target, is_installed
from specdec.engines.bundle.files import Bundle, describe_file, write_manifest
from specdec.engines.bundle.manifest import Limits, Manifest, Precision
from specdec.engines.bundle.staging import check_destination, staged
from specdec.engines.errors import DeviceError, InputError, MissingExtraError
from specdec.export.checkpoints.checkpoint import Checkpoint, read_checkpoint
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.drafters.contract import Design
from specdec.export.drafters.file import follow_drafter, read_drafter_file
from specdec.export.drafters.load import load_drafter
from specdec.export.graphs.targets import TARGETS
from specdec.export.graphs.targets.contract import Target
from specdec.export.graphs.weights import WEIGHTS
from specdec.export.limits import check_sizes, choose_limits
from specdec.export.parity import check_parity
from specdec.export.samples import sample_sources
from specdec.export.write import write_graphs
from specdec.runtime.options import Options, check_options, resolve_options
from specdec.runtime.options.schema import SPEECH_ONLY, RequestOptions
from specdec.runtime.text.languages import translates

log = logging.getLogger("specdec")


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    drafter: str | os.PathLike[str] | None = None,
    precision: Precision = "fp32",
    engines: str = "auto",
    compute_capabilities: Sequence[str] = (),
    draft_lengths: Sequence[int] = (4, 8, 16),
    max_source_length: int | None = None,
    max_target_length: int | None = None,
    max_batch_size: int = 32,
    prefix: str | None = None,
    defaults: RequestOptions | Mapping[str, Any] | None = None,
    force: bool = False,
    **load_options: Any,
) -> Path:
    """Write the bundle for `model` to the folder `output`. The arguments are `specdec-export`'s flags.

    `defaults` are request options that hold wherever a request does not give them.
    """
    options = LoadOptions.of(load_options)
    if precision not in get_args(Precision):
        raise InputError(f"Bad precision {precision!r}. Expected one of: {', '.join(get_args(Precision))}.")
    check_sizes(
        draft_lengths,
        max_source_length=max_source_length,
        max_target_length=max_target_length,
        max_batch_size=max_batch_size,
    )
    prefix, defaults = _prefix_apart(prefix, defaults)
    destination = Path(output)
    check_destination(destination, force)
    engine_target = _engine_target(engines, precision, compute_capabilities)

    if trained := read_drafter_file(Path(model).expanduser()):  # one file stands for both models
        drafter = drafter or model
    drafter = os.fspath(drafter or "copy")
    if prefix is None:
        trained = trained or read_drafter_file(Path(drafter).expanduser())
        prefix = trained[0].prefix if trained else ""

    log.info("Reading %s", model)
    checkpoint = read_checkpoint(*follow_drafter(os.fspath(model), options))
    neural = None if drafter in ("copy", "none") else load_drafter(drafter, checkpoint)
    if neural is not None:
        draft_lengths = [*draft_lengths, *neural.draft_lengths]
        check_sizes(draft_lengths)
    checkpoint, defaults = _defaults_apart(checkpoint, prefix, defaults)
    limits = choose_limits(checkpoint, max_source_length, max_target_length, max_batch_size, draft_lengths, defaults)
    if max_source_length is None and checkpoint.speech is None:
        checkpoint = _with_its_truncation(checkpoint, limits)
    with staged(destination, force) as folder:
        manifest = write_bundle(
            checkpoint, folder, precision, limits, prefix, neural, drafter != "none", defaults=defaults
        )
        del checkpoint, neural  # the builder needs the memory
        if engine_target is not None:
            _add_engines(Bundle(folder, manifest), engine_target, required=engines != "auto")
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    log.info("Wrote %s (%.0f MB)", destination, size / 1e6)
    if manifest.drafter == "copy" and manifest.speech is not None:
        log.info("There is little to copy in speech, so training a drafter would help. specdec train needs only audio.")
    elif manifest.drafter == "copy" and _may_translate(manifest, prefix):
        log.info(
            "If this model is to translate, the copy drafter will gain little, and training a drafter would help. "
            "specdec train needs only source text, with the model's flags and its task's --prefix."
        )
    return destination


def write_bundle(
    checkpoint: Checkpoint,
    folder: Path,
    precision: Precision,
    limits: Limits,
    prefix: str,
    neural: Design | None = None,
    copies: bool = True,
    targets: Sequence[Target] = TARGETS,
    defaults: Mapping[str, Any] | None = None,
    checked: Sequence[Target] | None = None,
) -> Manifest:
    """Fill an empty folder. The manifest comes last, and only if the graphs agree with torch.

    A bundle that is for one use here and now may have only the targets in `checked` compared.
    """
    targets = [target for target in targets if precision in target.precisions]
    manifest = Manifest(
        model=checkpoint.info,
        precision=precision,
        limits=limits,
        drafter=_drafter_kind(checkpoint, neural, copies),
        neural_drafter=None if neural is None else neural.describe(limits),
        generation=_generation_settings(checkpoint, limits, prefix),
        checkpoint_beams=checkpoint.generation.beams,
        tokenizer=checkpoint.tokenizer.write(folder) if checkpoint.tokenizer else None,
        languages=checkpoint.languages,
        speech=checkpoint.speech,
        weights=WEIGHTS,
        graphs={},
        cpu_graphs={},
    )
    chosen = _checked_defaults(manifest, defaults or {})  # now, before minutes are spent
    log.info("Writing %s graphs for %s parameters", precision, f"{checkpoint.info.parameters:,}")
    sources = sample_sources(checkpoint, limits, prefix)
    for target, graphs in write_graphs(checkpoint, neural, precision, limits, targets, sources, folder).items():
        manifest = manifest.with_graphs(target, graphs)
    manifest = replace(manifest, files={file.name: describe_file(file) for file in sorted(folder.iterdir())})
    log.info("Checking the bundle against the torch model")
    manifest = check_parity(checkpoint, neural, Bundle(folder, manifest), checked or targets, sources)
    manifest = replace(manifest, defaults=chosen)  # after that check, which decodes greedily and in one piece
    write_manifest(folder, manifest)
    return manifest


def _with_its_truncation(checkpoint: Checkpoint, limits: Limits) -> Checkpoint:
    """With truncation=True, transformers cuts a source at the tokenizer's own length."""
    tokenizer = checkpoint.tokenizer
    if tokenizer is None or (length := tokenizer.model_max_length) is None:
        return checkpoint
    if length > limits.source_length and checkpoint.model.encoder.max_length is None:
        log.warning(
            "The tokenizer's model_max_length is %d, and this bundle takes %d. For more, pass --max-source-length.",
            length,
            limits.source_length,
        )
    if length >= limits.source_length:
        return checkpoint
    log.info("With truncate, sources are cut at the tokenizer's model_max_length of %d tokens", length)
    info = replace(tokenizer.info, truncation_length=length)
    return dataclasses.replace(checkpoint, tokenizer=dataclasses.replace(tokenizer, info=info))


def _drafter_kind(checkpoint: Checkpoint, neural: Design | None, copies: bool) -> Literal["none", "copy", "neural"]:
    if neural is not None:
        return "neural"
    if copies and checkpoint.info.source_vocab_size is not None:
        log.warning("This model's source and output have different tokens, so nothing can be copied. Train a drafter.")
        return "none"
    return "copy" if copies else "none"


def _may_translate(manifest: Manifest, prefix: str) -> bool:
    """By its prefix or its family. T5 does whatever a request's prefix asks, if the bundle has none."""
    return translates(manifest, prefix) or (manifest.model.family in ("t5", "mt5", "umt5") and not prefix)


def _prefix_apart(prefix: str | None, defaults: Mapping[str, Any] | None) -> tuple[str | None, dict[str, Any]]:
    """The prefix is no ordinary default: calibration and the checks read it too."""
    if not isinstance(defaults, Mapping | None):
        raise InputError('defaults must be a mapping of request options, such as {"num_beams": 4}.')
    others = dict(defaults or {})
    check_options({name: value for name, value in others.items() if name not in SPEECH_ONLY})  # before the model loads
    if "prefix" not in others:
        return prefix, others
    if prefix is not None:
        raise InputError("The prefix is given twice, once as a default. Leave one out.")
    return others.pop("prefix") or "", others


def _defaults_apart(checkpoint: Checkpoint, prefix: str, defaults: dict[str, Any]) -> tuple[Checkpoint, dict[str, Any]]:
    """Those that only speech has go into the checkpoint. The rest are request options."""
    if checkpoint.speech is None:
        return checkpoint, check_options(defaults)
    if prefix:
        raise InputError("A speech model takes no prefix. For text that guides it, pass --default prompt=TEXT.")
    checked = check_options(defaults, checkpoint.speech)
    own = {name: checked.pop(name) for name in SPEECH_ONLY if name in checked}
    speech = replace(checkpoint.speech, defaults=checkpoint.speech.defaults | own)
    return dataclasses.replace(checkpoint, speech=speech), checked


def _checked_defaults(manifest: Manifest, defaults: Mapping[str, Any]) -> dict[str, Any]:
    chosen = dict(defaults)
    if chosen:
        resolve_options(manifest, chosen)
    if (beams := chosen.get("num_beams") or 1) > manifest.limits.batch_size:
        raise InputError(f"num_beams={beams} needs a slot for each. Lower it, or raise --max-batch-size to that.")
    if chosen:
        log.info("Defaults of your own: %s", _listed(chosen))
    if manifest.checkpoint_beams > 1 and "num_beams" not in chosen:
        log.warning(
            "The checkpoint asks for beam search (num_beams=%d). This bundle decodes greedily by default: its output "
            "is that of transformers with num_beams=1. For beams, which run without speculation, pass num_beams with "
            "a request, or export with --default num_beams=%d.",
            manifest.checkpoint_beams,
            manifest.checkpoint_beams,
        )
    return chosen


def _listed(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!s:.60}" for name, value in options.items())


def _generation_settings(checkpoint: Checkpoint, limits: Limits, prefix: str) -> dict[str, Any]:
    """The checkpoint's generation settings as the bundle's defaults, and a word on each way that they differ."""
    defaults = dict(checkpoint.generation.defaults)
    if (asked := Options.of(defaults).max_tokens(limits.target_length)) > limits.target_length:
        log.warning("The checkpoint allows %d new tokens; this bundle stops at %d.", asked, limits.target_length)
        defaults.pop("max_length", None)
        defaults["max_new_tokens"] = limits.target_length
    log.info("Generation settings honoured: %s", _listed(defaults) or "the checkpoint sets none")
    if checkpoint.tokenizer is None:
        log.warning("No tokenizer is beside the model, so the bundle takes only token ids. Add one with --tokenizer.")
    return defaults | ({"prefix": prefix} if prefix else {})


def _add_engines(bundle: Bundle, target: EngineTarget, required: bool) -> None:
    try:
        build_engines(bundle, target)
    except DeviceError as error:
        if required:
            raise
        log.warning("The bundle is written without engines; specdec build can add them later. %s", error)


def _engine_target(engines: str, precision: Precision, capabilities: Sequence[str]) -> EngineTarget | None:
    if engines == "none":
        if capabilities:
            raise InputError("A compute capability was given, but no engines are to be built. Leave one out.")
        return None
    if engines != "auto" or capabilities:
        return choose_target(engines, precision, capabilities)
    try:
        return choose_target(engines, precision) if any(map(is_installed, KINDS)) else None
    except (DeviceError, MissingExtraError) as error:
        log.warning("No engines will be built. %s", error)
        return None
