"""Write every graph of a bundle, and the weights that they share."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from specdec.engines.bundle.manifest import GraphSpec, Limits, Precision
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.batch import run_verifier
from specdec.export.drafters.block import BlockDrafter
from specdec.export.drafters.designs import Attached, Heads, Independent
from specdec.export.drafters.pairing import AnyDrafter
from specdec.export.graphs import block
from specdec.export.graphs.calibration import Calibration, Overflows, calibrate_int8, find_overflows
from specdec.export.graphs.drafter import drafter_graph
from specdec.export.graphs.ops import OnnxOps
from specdec.export.graphs.targets import cpu, portable
from specdec.export.graphs.targets.contract import Target, verifier_graph
from specdec.export.graphs.targets.cpu_ops import CpuOps
from specdec.export.graphs.weights import WEIGHTS, WeightFile
from specdec.export.model import eager
from specdec.export.model.transformer import Transformer

log = logging.getLogger("specdec")

# The type of matrix products on a GPU. There, int8 is only how the weights are stored.
_GPU_TYPES = {"fp32": "float32", "int8": "float16", "fp16": "float16", "bf16": "bfloat16"}
_WATCHED_TOKENS = 128


def write_graphs(
    checkpoint: Checkpoint,
    drafter: AnyDrafter | None,
    precision: Precision,
    limits: Limits,
    sources: list[list[int]],
    folder: Path,
) -> dict[str, Any]:
    """Returns the manifest's `graphs` and `cpu_graphs`."""
    model, narrow = checkpoint.model, _GPU_TYPES[precision]
    modules = nn.ModuleDict({**dict(model.named_children()), **({} if drafter is None else {"drafter": drafter})})
    run = partial(_run_samples, checkpoint, drafter, sources)
    calibration = calibrate_int8(run) if precision == "int8" else Calibration()
    overflows = find_overflows(modules, run, calibration) if narrow == "float16" else Overflows()
    if isinstance(drafter, Attached):
        overflows = _with_shared_caches(overflows, model, drafter)
    if precision == "fp16":
        log.info("Checked activation ranges: %d layers get fp32's range", len(overflows.wide) + len(overflows.shrunk))

    def write(target: Target, new_ops: Callable[[], OnnxOps]) -> dict[str, GraphSpec]:
        states_at = drafter.first_layer if isinstance(drafter, Attached) else 0 if isinstance(drafter, Heads) else None
        graphs = {
            "encoder": target.encoder(new_ops(), model, limits, ""),
            "verifier": verifier_graph(target, new_ops(), model, limits, states_at),
        }
        own = drafter.model if isinstance(drafter, Independent) else drafter
        if isinstance(own, Transformer):
            graphs["drafter_encoder"] = target.encoder(new_ops(), own, limits, "drafter_")
        if isinstance(drafter, BlockDrafter):
            graphs["drafter_encoder"] = block.encoder(new_ops(), drafter, limits)
            graphs["drafter"] = block.drafter_graph(new_ops(), drafter, limits)
        elif drafter is not None:
            graphs["drafter"] = drafter_graph(target, new_ops(), drafter, limits)
        return {name: graph.save(folder, name + target.suffix) for name, graph in graphs.items()}

    with (folder / WEIGHTS).open("wb") as file:
        weights = WeightFile(file, precision, calibration)
        graphs = write(portable.PORTABLE, lambda: OnnxOps(modules, weights, narrow, overflows))
        cpu_graphs = write(cpu.CPU, lambda: CpuOps(modules, weights)) if precision in ("fp32", "int8") else {}
    return {"graphs": graphs, "cpu_graphs": cpu_graphs}


@torch.no_grad()
def _run_samples(
    checkpoint: Checkpoint, drafter: AnyDrafter | None, sources: list[list[int]], ops: eager.TorchOps
) -> None:
    """Each source is its own target too: any fluent text shows which channels are large."""
    start = checkpoint.info.start_token
    for model in (checkpoint.model, drafter):
        for source in sources:
            target = source[: min(_WATCHED_TOKENS, checkpoint.model.decoder.max_length or _WATCHED_TOKENS)]
            target = [token % checkpoint.info.vocab_size for token in target]
            if isinstance(model, Transformer):
                eager.score(model, source, [start, *target[:-1]], ops)
            elif isinstance(model, BlockDrafter):
                model.logits(source, target[: len(target) // 2], ops)
            elif model is not None:
                batch = run_verifier(checkpoint.model, [(source, target)], start)
                states = model.states(batch, min(3, model.config.block), ops)
                for reader in (model.head.common, model.head.link and model.head.link.context):
                    if reader:
                        ops.linear(reader, states)


def _with_shared_caches(overflows: Overflows, model: Transformer, drafter: Attached) -> Overflows:
    """An attached drafter's attention reads the verifier's caches, and so takes their type."""
    wide = set(overflows.wide)
    for ours, theirs in zip(drafter.decoder, list(model.decoder)[drafter.first_layer :], strict=True):
        for attention, owner in ((ours.attention, theirs.attention), (ours.cross, theirs.cross)):
            assert attention is not None
            wide = wide | {attention} if owner in wide else wide - {attention}
    return Overflows(wide, overflows.shrunk)
