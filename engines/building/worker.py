"""Build one engine with Polygraphy. This runs as a process of its own, started by build.py.

Polygraphy binds to TensorRT or to TensorRT-RTX when it is imported, and a builder that crashes or runs out of memory
should take nothing else with it.
"""

import os
import sys
from pathlib import Path
from typing import Any

import msgspec

from specdec.engines.building.profiles import corner
from specdec.engines.bundle.manifest import EngineKind, GraphSpec, Profile


class BuildJob(msgspec.Struct):
    kind: EngineKind
    capabilities: tuple[str, ...]
    graph: GraphSpec
    profiles: tuple[Profile, ...]
    onnx: str
    output: str
    timing_cache: str | None = None


def parse(kind: EngineKind, onnx: str) -> tuple[Any, Any, Any]:
    """The builder, the network and its parser. The graph's own types decide every layer's precision."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if kind == "tensorrt-rtx" else "0"
    from polygraphy.backend.trt import network_from_onnx_path
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.WARNING
    G_LOGGER.colors = False
    return tuple(network_from_onnx_path(onnx, strongly_typed=True))


def build(job: BuildJob) -> None:
    builder, network, parser = parse(job.kind, job.onnx)
    from polygraphy.backend import tensorrt_rtx
    from polygraphy.backend import trt as polygraphy
    from polygraphy.mod.trt_importer import lazy_import_trt

    trt = lazy_import_trt()
    # A cache that is not updated in place would be copied whole at every step.
    in_place = sum(network.get_layer(i).type == trt.LayerType.KV_CACHE_UPDATE for i in range(network.num_layers))
    if in_place != sum(spec.aliases is not None for spec in job.graph.outputs):
        sys.exit(f"[E] The parser made only {in_place} of the caches in-place layers.")

    profiles = []
    for profile in job.profiles:
        profiles.append(polygraphy.Profile())
        for spec in job.graph.inputs:
            profiles[-1].add(spec.name, *(spec.resolve(corner(profile, which)) for which in ("min", "opt", "max")))
    shared = {"profiles": profiles, "profiling_verbosity": trt.ProfilingVerbosity.DETAILED}  # keeps layers' names
    if job.kind == "tensorrt-rtx":
        targets = [tuple(map(int, capability.split("."))) for capability in job.capabilities]
        config = tensorrt_rtx.CreateConfigRTX(compute_capabilities=targets, **shared)(builder, network)
        config.clear_flag(trt.BuilderFlag.TF32)
    else:
        known = job.timing_cache if job.timing_cache and Path(job.timing_cache).exists() else None
        config = polygraphy.CreateConfig(tf32=False, load_timing_cache=known, **shared)(builder, network)
    plan = polygraphy.engine_bytes_from_network((builder, network, parser), config, job.timing_cache)
    Path(job.output).write_bytes(plan)


if __name__ == "__main__":
    build(msgspec.json.decode(sys.stdin.buffer.read(), type=BuildJob))
