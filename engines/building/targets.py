"""Which TensorRT is installed, what it can build for, and which of a bundle's engines suit a GPU."""

import importlib
import importlib.util
import platform
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import EngineKind, EngineSet, Precision
from specdec.engines.cuda import Gpu, find_gpu
from specdec.engines.errors import DeviceError, InputError, MissingExtraError

KINDS: tuple[EngineKind, ...] = get_args(EngineKind)  # the faster first
RTX_CAPABILITIES = ("7.5", "8.0", "8.6", "8.9", "12.0", "12.1")
PLATFORM = f"{sys.platform}-{platform.machine().lower()}"

_OLDEST = {"tensorrt": (10, 15), "tensorrt-rtx": (1, 7)}  # for in-place cache layers


@dataclass(frozen=True)
class EngineTarget:
    """What a set of engines is to be built with, and for which GPUs."""

    kind: EngineKind
    version: str
    capabilities: tuple[str, ...]
    gpu: Gpu | None = None  # TensorRT times its kernels on the GPU that will run them


def choose_target(kind: str, precision: Precision, capabilities: Sequence[str] = (), index: int = 0) -> EngineTarget:
    """For "auto": TensorRT where it has a GPU to build on, and otherwise TensorRT-RTX."""
    if kind not in ("auto", *KINDS):
        raise InputError(f"Bad engine kind {kind!r}. Expected auto, {' or '.join(KINDS)}.")
    if bad := [each for each in capabilities if not re.fullmatch(r"\d+\.\d", each)]:
        raise InputError(f"Bad compute capability {bad[0]!r}. Expected one such as 8.9.")
    try:
        gpu = find_gpu(index)
        gpu_report = f"This GPU's compute capability is {gpu.capability}."
    except DeviceError as error:
        if index:
            raise
        gpu = None
        gpu_report = str(error)
    serves_here = gpu is not None and set(capabilities) <= {gpu.capability}

    prefers_classic = is_installed("tensorrt") and (serves_here or not is_installed("tensorrt-rtx"))
    chosen: EngineKind = "tensorrt" if kind == "tensorrt" or (kind == "auto" and prefers_classic) else "tensorrt-rtx"
    if not is_installed(chosen) or importlib.util.find_spec("polygraphy") is None:
        raise MissingExtraError("Building engines", chosen)
    if chosen == "tensorrt" and not serves_here:
        raise DeviceError(
            f"TensorRT builds only on the GPU that will serve. {gpu_report} To build ahead of time, use --engines "
            'tensorrt-rtx: pip install "specdec-export[tensorrt-rtx]"'
        )

    wanted = tuple(sorted(set(capabilities), key=float))
    if not wanted:
        wanted = (gpu.capability,) if gpu else RTX_CAPABILITIES[1:]
    if chosen == "tensorrt-rtx":
        _check_rtx_capabilities(wanted)
    check_precision(precision, wanted[0])
    return EngineTarget(chosen, import_tensorrt(chosen).__version__, wanted, gpu if chosen == "tensorrt" else None)


def is_installed(kind: EngineKind) -> bool:
    name = kind.replace("-", "_")
    return sys.modules[name] is not None if name in sys.modules else importlib.util.find_spec(name) is not None


def import_tensorrt(kind: EngineKind) -> Any:
    install = f'pip install --upgrade "specdec-export[{kind}]"'
    try:
        module = importlib.import_module(kind.replace("-", "_"))
    except (ImportError, OSError) as error:
        raise DeviceError(f"{kind} cannot be imported ({error}): {install}") from None
    if tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST[kind]:
        raise DeviceError(f"{kind} {module.__version__} is older than {'.'.join(map(str, _OLDEST[kind]))}: {install}")
    return module


def check_precision(precision: Precision, capability: str) -> None:
    if precision == "bf16" and float(capability) < 8:
        raise DeviceError(f"GPUs of compute capability {capability} have no bf16. Export with --precision fp16.")


def _check_rtx_capabilities(capabilities: Sequence[str]) -> None:
    for capability in capabilities:
        if capability not in RTX_CAPABILITIES:
            raise DeviceError(
                f"TensorRT-RTX does not build for compute capability {capability}, only {', '.join(RTX_CAPABILITIES)}. "
                "For other GPUs, such as the H100 and B200, build on the GPU itself with --engines tensorrt."
            )


def rebuild_command(bundle: Bundle, kind: EngineKind, gpu: Gpu) -> str:
    command = f"specdec build {shlex.quote(str(bundle.path))} --engines"
    if kind == "tensorrt-rtx" and gpu.capability in RTX_CAPABILITIES:
        return f"{command} tensorrt-rtx --compute-capability {gpu.capability}"
    return f"{command} tensorrt" + (f" --device cuda:{gpu.index}" if gpu.index else "")


def describe(engines: EngineSet) -> str:
    target = f"compute capability {', '.join(engines.capabilities)}" + (f" ({engines.gpu})" if engines.gpu else "")
    return f"{engines.kind} {engines.version} for {target} on {engines.platform}"


def engines_for(bundle: Bundle, kind: EngineKind, gpu: Gpu) -> EngineSet:
    """An engine loads only in the TensorRT version and on the architecture that it was built for."""
    version = import_tensorrt(kind).__version__
    for each in sorted(bundle.manifest.engines, key=lambda each: each.gpu != gpu.name):
        same_software = (each.kind, each.version, each.platform) == (kind, version, PLATFORM)
        if same_software and gpu.capability in each.capabilities:
            return each
    held = "; ".join(map(describe, bundle.manifest.engines)) or "none"
    raise DeviceError(
        f"The bundle has no engines for {kind} {version} on {gpu.name} (compute capability {gpu.capability}, "
        f"{PLATFORM}). It has: {held}. Build them with: {rebuild_command(bundle, kind, gpu)}"
    )
