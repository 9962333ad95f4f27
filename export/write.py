"""Write every graph of a bundle, and the weights that they share."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from specdec.engines.bundle.manifest import GraphSpec, Limits, Precision
from specdec.engines.bundle.signatures import graph_signatures
from specdec.engines.verifier.slots import Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.autoregressive import AutoregressiveDesign
from specdec.export.drafters.contract import Design
from specdec.export.graphs.calibration import Activations, Calibration, Overflows, calibrate_int8, find_overflows
from specdec.export.graphs.screen import make_screen
from specdec.export.graphs.targets.contract import BundleParts, Target
from specdec.export.graphs.targets.portable import PRODUCT_TYPES
from specdec.export.graphs.weights import WEIGHTS, WeightFile
from specdec.export.model import eager
from specdec.export.model.transformer import Transformer
from specdec.export.samples import sample_output

log = logging.getLogger("specdec")

_CALIBRATION_TOKENS = 128


class Written(NamedTuple):
    graphs: dict[str, dict[str, GraphSpec]]  # by target and name
    weight_types: dict[str, int]  # how many weights are stored in each type of float


def write_graphs(
    checkpoint: Checkpoint,
    drafter: Design | None,
    precision: Precision,
    limits: Limits,
    targets: Sequence[Target],
    sources: list[Inputs],
    folder: Path,
) -> Written:
    """Write the graphs and the weights. `sources` are the samples for calibration."""
    model = checkpoint.model
    modules = nn.ModuleDict(dict(model.named_children()))
    if drafter is not None:
        modules["drafter"] = drafter
    has_int8 = any(drafter_precision(target, drafter, precision) == "int8" for target in targets)
    has_float16 = PRODUCT_TYPES[precision] == "float16"
    activations = Activations(modules, with_medians=has_int8)
    screen = None
    if has_int8 or has_float16:
        log.info("Measuring activations on %d samples", len(sources))
        final_states = _run_samples(checkpoint, drafter, sources, activations)
        if precision == "int8":
            screen = make_screen(model.head, final_states)
    int8_calibration = calibrate_int8(activations, model) if has_int8 else Calibration()
    calibration = int8_calibration if precision == "int8" else Calibration()
    overflows = find_overflows(activations, calibration, model) if has_float16 else Overflows()
    del activations  # it holds the inputs of many layers
    if drafter is not None:
        overflows = drafter.adjust_overflows(overflows, model)
    if precision == "fp16":
        count = len(overflows.in_float32) + len(overflows.scaled)
        log.info("Checked activation ranges: %d layers are protected against fp16 overflow", count)

    log.info("Writing %s graphs for %s parameters", precision, f"{checkpoint.info.parameters:,}")
    with (folder / WEIGHTS).open("wb") as file:
        parts = BundleParts(modules, limits, WeightFile(file, precision, calibration), overflows, screen=screen)
        graphs = {}
        for target in targets:
            drafter_parts = parts
            if drafter_precision(target, drafter, precision) != precision:
                drafter_parts = parts._replace(int8_weights=WeightFile(file, "int8", int8_calibration))
            graphs[target.name] = _write_target(target, model, drafter, parts, drafter_parts, folder)
    return Written(graphs, dict(parts.weights.counts.most_common()))


def drafter_precision(target: Target, drafter: Design | None, precision: Precision) -> Precision:
    """Return the precision of the drafter's matrix products, in a bundle of `precision`."""
    return "int8" if target.quantizes_drafters and drafter is not None and drafter.may_be_quantized else precision


def _write_target(
    target: Target,
    model: Transformer,
    drafter: Design | None,
    parts: BundleParts,
    drafter_parts: BundleParts,
    folder: Path,
) -> dict[str, GraphSpec]:
    info = None if drafter is None else drafter.describe(parts.limits)
    signatures = graph_signatures(target.layout, info, model.is_speech)
    writers = {
        name: target.writer(signature, drafter_parts if name.startswith("drafter") else parts)
        for name, signature in signatures.items()
    }
    sharing_encoder = drafter.model if isinstance(drafter, AutoregressiveDesign) and drafter.shares_encoder else None
    writers["encoder"].encode(model, sharing_encoder)
    writers["verifier"].write_verifier(model, drafter.states_layer if drafter else None)
    if writer := writers.get("ranking"):
        writer.write_ranking(model.vocab_size)
    if drafter is not None:
        if writer := writers.get("drafter_encoder"):
            drafter.encode(writer.ops, writer)
        writer = writers["drafter"]
        drafter.write_head(writer, drafter.forward(writer.ops, writer))
    return {name: writer.save(folder, name + target.suffix) for name, writer in writers.items()}


@torch.no_grad()
def _run_samples(checkpoint: Checkpoint, drafter: Design | None, sources: list[Inputs], ops: eager.TorchOps) -> Tensor:
    """Run both models through `ops`, and return the states that the verifier's head reads."""
    length = min(_CALIBRATION_TOKENS, checkpoint.model.decoder.max_length or _CALIBRATION_TOKENS)
    if checkpoint.model.is_speech:
        parts = [checkpoint.model, *(drafter.children() if drafter else ())]
        for model in {part.encoder: part for part in parts if isinstance(part, Transformer)}.values():
            eager.encode_windows(model, sources, ops)
    final_states = []
    for source in sources:
        history = [checkpoint.info.start_token, *sample_output(checkpoint, source)[:length]]
        encoded = eager.encode_one(checkpoint.model, source, ops)
        final = eager.trace(checkpoint.model, encoded, torch.tensor([history[:-1]]), ops).final
        ops.linear(checkpoint.model.head, final)
        final_states.append(final[0])
        if drafter is not None:
            drafter.run_sample(checkpoint.model, source, history, ops)
    return torch.cat(final_states)
