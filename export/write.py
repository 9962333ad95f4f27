"""Write every graph of a bundle, and the weights that they share."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from specdec.engines.bundle.manifest import GraphSpec, Limits, Precision
from specdec.engines.bundle.signatures import Signature, graph_signatures
from specdec.engines.verifier.slots import Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.contract import Design
from specdec.export.graphs.calibration import Calibration, Overflows, calibrate_int8, find_overflows
from specdec.export.graphs.native import programs
from specdec.export.graphs.native.ops import NativeOps
from specdec.export.graphs.targets.contract import GraphTarget, Target
from specdec.export.graphs.targets.portable import PRODUCT_TYPES
from specdec.export.graphs.weights import WEIGHTS, WeightFile
from specdec.export.model import eager
from specdec.export.samples import sample_output

log = logging.getLogger("specdec")

_WATCHED_TOKENS = 128


def write_graphs(
    checkpoint: Checkpoint,
    drafter: Design | None,
    precision: Precision,
    limits: Limits,
    targets: Sequence[Target],
    sources: list[Inputs],
    folder: Path,
) -> dict[str, dict[str, GraphSpec]]:
    """The graphs by target and name. `sources` are samples to calibrate a narrow precision on."""
    model = checkpoint.model
    modules = nn.ModuleDict(dict(model.named_children()))  # their paths name the graphs' nodes
    if drafter is not None:
        modules["drafter"] = drafter
    run_samples = partial(_run_samples, checkpoint, drafter, sources)
    calibration = calibrate_int8(run_samples) if precision == "int8" else Calibration()
    overflows = Overflows()
    if PRODUCT_TYPES[precision] == "float16":
        overflows = find_overflows(modules, run_samples, calibration, drafter)
    if drafter is not None:
        overflows = drafter.adjust_overflows(overflows, model)
    if precision == "fp16":
        log.info("Checked activation ranges: %d layers get fp32's range", len(overflows.wide) + len(overflows.shrunk))

    states_layer = drafter.states_layer if drafter else None

    def in_onnx(target: GraphTarget, signatures: dict[str, Signature]) -> dict[str, GraphSpec]:
        ops = {name: target.new_ops(signature, modules, weights, overflows) for name, signature in signatures.items()}
        target.write_encoder(ops["encoder"], model, limits)
        target.write_verifier(ops["verifier"], model, limits, states_layer)
        if "ranking" in signatures:
            target.write_ranking(ops["ranking"].graph, model.vocab_size)
        if drafter is not None:
            if "drafter_encoder" in signatures:
                drafter.write_encoder(target, ops["drafter_encoder"], limits)
            drafter.write_graph(target, ops["drafter"], limits)
        return {name: ops[name].graph.save(folder, name + target.suffix) for name in signatures}

    def as_programs(target: Target, signatures: dict[str, Signature]) -> dict[str, GraphSpec]:
        ops = {name: NativeOps(signature, weights, overflows) for name, signature in signatures.items()}
        programs.write_encoder(ops["encoder"], model)
        programs.write_verifier(ops["verifier"], model, limits, states_layer)
        if drafter is not None:
            if "drafter_encoder" in signatures:
                drafter.write_encoder_program(ops["drafter_encoder"])
            drafter.write_program(ops["drafter"], limits)
        return {name: ops[name].save(folder, name + target.suffix) for name in signatures}

    def write_for(target: Target) -> dict[str, GraphSpec]:
        signatures = graph_signatures(target.layout, drafter.convention if drafter else None, model.is_speech)
        return in_onnx(target, signatures) if isinstance(target, GraphTarget) else as_programs(target, signatures)

    with (folder / WEIGHTS).open("wb") as file:
        weights = WeightFile(file, precision, calibration)
        return {target.name: write_for(target) for target in targets}


@torch.no_grad()
def _run_samples(checkpoint: Checkpoint, drafter: Design | None, sources: list[Inputs], ops: eager.TorchOps) -> None:
    length = min(_WATCHED_TOKENS, checkpoint.model.decoder.max_length or _WATCHED_TOKENS)
    for source in sources:
        history = [checkpoint.info.start_token, *sample_output(checkpoint, source)[:length]]
        eager.score(checkpoint.model, source, history[:-1], ops)
        if drafter is not None:
            drafter.run_sample(checkpoint.model, source, history, ops)
