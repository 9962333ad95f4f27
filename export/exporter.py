"""Export: read the checkpoint, write the graphs, check them against torch, and only then publish the bundle."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from specdec.engines.building.build import Target, build_engines, choose_target
from specdec.engines.building.targets import KINDS, is_installed
from specdec.engines.bundle.files import Bundle, check_destination, describe_file, staged, write_manifest
from specdec.engines.bundle.manifest import Limits, Manifest, Precision
from specdec.engines.errors import DeviceError, InputError, MissingExtraError
from specdec.export.checkpoints.checkpoint import Checkpoint, read_checkpoint
from specdec.export.checkpoints.load_options import Reading
from specdec.export.drafters.block import BlockDrafter
from specdec.export.drafters.file import read_drafter_file
from specdec.export.drafters.pairing import AnyDrafter, describe_drafter, load_drafter
from specdec.export.graphs.weights import WEIGHTS
from specdec.export.limits import check_sizes, choose_limits
from specdec.export.parity import check_bundle
from specdec.export.samples import sample_sources
from specdec.export.write import write_graphs
from specdec.runtime.options import parse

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
    force: bool = False,
    **reading_options: Any,
) -> Path:
    """Write the bundle for `model` to the folder `output`. The arguments are `specdec-export`'s flags."""
    reading = Reading.of(reading_options)
    if precision not in get_args(Precision):
        raise InputError(f"Bad precision {precision!r}. Expected one of: {', '.join(get_args(Precision))}.")
    check_sizes(
        draft_lengths,
        max_source_length=max_source_length,
        max_target_length=max_target_length,
        max_batch_size=max_batch_size,
    )
    destination = Path(output)
    check_destination(destination, force)
    target = _engine_target(engines, precision, compute_capabilities)

    if trained := read_drafter_file(Path(model).expanduser()):  # one file stands for both models
        drafter = drafter or model
    drafter = os.fspath(drafter or "copy")
    if prefix is None:
        trained = trained or read_drafter_file(Path(drafter).expanduser())
        prefix = trained[0].prefix if trained else ""

    log.info("Reading %s", model)
    checkpoint = read_checkpoint(os.fspath(model), reading)
    loaded = drafter if drafter in ("copy", "none") else load_drafter(drafter, checkpoint)
    if isinstance(loaded, BlockDrafter):
        draft_lengths = [*draft_lengths, loaded.block]
        check_sizes(draft_lengths)
    limits = choose_limits(checkpoint, max_source_length, max_target_length, max_batch_size, draft_lengths)
    with staged(destination, force) as folder:
        manifest = write_bundle(checkpoint, loaded, precision, limits, prefix, folder, for_gpu=target is not None)
        del checkpoint, loaded  # the builder needs the memory
        if target is not None:
            build_engines(Bundle(folder, manifest), target)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    log.info("Wrote %s (%.0f MB)", destination, size / 1e6)
    return destination


def write_bundle(
    checkpoint: Checkpoint,
    drafter: AnyDrafter | str,
    precision: Precision,
    limits: Limits,
    prefix: str,
    folder: Path,
    for_gpu: bool = False,
) -> Manifest:
    """Fill an empty folder. The manifest comes last, and only if the graphs have passed their check."""
    neural = None if isinstance(drafter, str) else drafter
    if drafter == "copy" and checkpoint.info.source_vocab_size is not None:
        log.warning("This model's source and output have different tokens, so nothing can be copied. Train a drafter.")
        drafter = "none"
    defaults, sources = _request_defaults(checkpoint, limits, prefix), sample_sources(checkpoint, limits, prefix)
    log.info("Writing %s graphs for %s parameters", precision, f"{checkpoint.info.parameters:,}")
    manifest = Manifest(
        model=checkpoint.info,
        precision=precision,
        limits=limits,
        generation=defaults,
        checkpoint_beams=checkpoint.generation.beams,
        tokenizer=checkpoint.tokenizer.write(folder) if checkpoint.tokenizer else None,
        languages=checkpoint.languages,
        drafter="neural" if neural is not None else "copy" if drafter == "copy" else "none",
        neural_drafter=None if neural is None else describe_drafter(neural, limits),
        weights=WEIGHTS,
        **write_graphs(checkpoint, neural, precision, limits, sources, folder),
    )
    files = {file.name: describe_file(file) for file in sorted(folder.iterdir())}
    log.info("Checking the bundle against the torch model")
    manifest = check_bundle(checkpoint, Bundle(folder, replace(manifest, files=files)), sources, for_gpu)
    write_manifest(folder, manifest)
    return manifest


def _request_defaults(checkpoint: Checkpoint, limits: Limits, prefix: str) -> dict[str, Any]:
    """The checkpoint's generation settings as the bundle's defaults, and a word on each way that they differ."""
    defaults = dict(checkpoint.generation.defaults)
    if (asked := parse(defaults).most_tokens(limits.target_length)) > limits.target_length:
        log.warning("The checkpoint allows %d new tokens; this bundle stops at %d.", asked, limits.target_length)
        defaults.pop("max_length", None)
        defaults["max_new_tokens"] = limits.target_length
    listed = ", ".join(f"{name}={value!s:.60}" for name, value in defaults.items())
    log.info("Generation settings honoured: %s", listed or "the checkpoint sets none")
    if checkpoint.generation.beams > 1:
        log.warning(
            "The checkpoint asks for beam search (num_beams=%d). This bundle decodes greedily by default: its "
            "output is that of transformers with num_beams=1. Pass num_beams for beams, which run without speculation.",
            checkpoint.generation.beams,
        )
    if checkpoint.tokenizer is None:
        log.warning("No tokenizer is beside the model, so the bundle takes only token ids. Add one with --tokenizer.")
    return defaults | ({"prefix": prefix} if prefix else {})


def _engine_target(engines: str, precision: Precision, capabilities: Sequence[str]) -> Target | None:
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
