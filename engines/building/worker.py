"""Build one engine with Polygraphy. This runs as a process of its own, started by build.py.

It is a separate process for two reasons. Polygraphy binds to either TensorRT or TensorRT-RTX when it is imported, and
a builder that crashes or runs out of memory should not take the caller down.
"""

import sys
from pathlib import Path
from typing import Any

import msgspec

from specdec.engines.building.profiles import corner
from specdec.engines.building.targets import TURING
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
    """Return the builder, the network and its parser. The graph's own types decide every layer's precision."""
    from polygraphy import config

    config.USE_TENSORRT_RTX = kind == "tensorrt-rtx"  # before the back end is imported, which reads it once
    from polygraphy.backend.trt import network_from_onnx_path
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.EXTRA_VERBOSE  # only this log gives the plan and its scratch memory
    G_LOGGER.colors = False
    return tuple(network_from_onnx_path(onnx, strongly_typed=True))


def build(job: BuildJob) -> None:
    builder, network, parser = parse(job.kind, job.onnx)
    from polygraphy.backend import trt as polygraphy
    from polygraphy.mod.trt_importer import lazy_import_trt

    trt = lazy_import_trt()
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    # A cache that is not updated in place would be copied whole at every step.
    in_place = sum(layer.type == trt.LayerType.KV_CACHE_UPDATE for layer in layers)
    if in_place != sum(spec.aliases is not None for spec in job.graph.outputs):
        sys.exit(f"[E] The parser made only {in_place} of the caches in-place layers.")

    products = [layer for layer in layers if layer.type == trt.LayerType.MATRIX_MULTIPLY]
    wide = [layer.name for layer in products if layer.get_output(0).dtype == trt.float32]
    if wide and job.kind == "tensorrt-rtx" and TURING in job.capabilities:
        sys.exit(f"[E] It has no fp32 products for compute capability {TURING}, and {wide[0]} would overflow in fp16.")
    sum_in_float32(trt, network, layers, products)

    config = configure(trt, job, builder, network)
    plan = polygraphy.engine_bytes_from_network((builder, network, parser), config, job.timing_cache)
    Path(job.output).write_bytes(plan)


def configure(trt: Any, job: BuildJob, builder: Any, network: Any) -> Any:
    """Return the builder's config, with the job's profiles and GPUs."""
    from polygraphy.backend import tensorrt_rtx
    from polygraphy.backend import trt as polygraphy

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
        return config
    return polygraphy.CreateConfig(
        tf32=False,
        load_timing_cache=job.timing_cache if job.timing_cache and Path(job.timing_cache).exists() else None,
        # Without it, an engine may fail or deadlock on another model of GPU, such as one with fewer multiprocessors.
        hardware_compatibility_level=trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY,
        # Without it, a context asks for the scratch memory of its profile's largest shape at any batch size.
        preview_features=[trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10],
        **shared,
    )(builder, network)


def sum_in_float32(trt: Any, network: Any, layers: list[Any], products: list[Any]) -> None:
    """Make every fp16 matrix product accumulate in fp32, which is how export checked the model.

    TensorRT takes casts around a product as a request for that. It fuses them into the kernel, whose inputs stay fp16.
    """
    # Chosen first, since a product's type follows its inputs', and so changes with the product before it.
    in_fp16 = [product for product in products if product.get_output(0).dtype == trt.float16]
    narrowed = {}
    for product in in_fp16:
        for index in range(2):
            product.set_input(index, network.add_cast(product.get_input(index), trt.float32).get_output(0))
        output = product.get_output(0)
        narrowed[output.name] = network.add_cast(output, trt.float16).get_output(0)
    for layer in layers:
        for index in range(layer.num_inputs):
            if (tensor := layer.get_input(index)) is not None and tensor.name in narrowed:
                layer.set_input(index, narrowed[tensor.name])


if __name__ == "__main__":
    build(msgspec.json.decode(sys.stdin.buffer.read(), type=BuildJob))
