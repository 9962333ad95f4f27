"""Choose the back end for a device. What was asked for is used or raises, and "auto" never falls back silently."""

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from specdec.engines.backends.contract import Backend
from specdec.engines.backends.cpu import CpuBackend
from specdec.engines.backends.gpu.backend import GpuBackend, Runner
from specdec.engines.backends.gpu.ort_cuda_runner import OrtCudaRunner
from specdec.engines.backends.gpu.tensorrt_runner import TensorRtRunner
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.backends.native.extension import KNOWN_FASTER, choose_kernels
from specdec.engines.building.targets import KINDS, check_precision, is_installed
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import NATIVE_TARGET, Manifest
from specdec.engines.cuda import Cuda, Gpu, find_gpu
from specdec.engines.errors import DeviceError, InputError
from specdec.engines.threads import default_threads

log = logging.getLogger("specdec")

GPU_RUNNERS: dict[str, Callable[[Bundle, Cuda], Runner]] = {kind: partial(TensorRtRunner, kind) for kind in KINDS}
GPU_RUNNERS[OrtCudaRunner.name] = OrtCudaRunner
CPU_BACKENDS: dict[str, Callable[[Bundle, int, int | None], Backend]] = {
    NativeBackend.name: NativeBackend,
    CpuBackend.name: CpuBackend,
}
BACKENDS = (*GPU_RUNNERS, *CPU_BACKENDS)  # the fastest first

_DRIVER_FILE = Path("/proc/driver/nvidia/version")


def gpu_index(device: str) -> int:
    found = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device) if isinstance(device, str) else None
    if not found:
        raise InputError(f"Bad device {device!r}. Expected auto, cpu, cuda or cuda:N.")
    return int(found[1] or 0)


def open_backend(bundle: Bundle, device: str, backend: str, threads: int | None, slots: int | None) -> Backend:
    index = gpu_index(device)
    _check_request(bundle, device, backend, threads, slots)
    if device == "cpu" or backend in CPU_BACKENDS:
        return _open_cpu(bundle, backend, threads, slots)
    if device != "auto" or backend != "auto":
        return _open_gpu(bundle, find_gpu(index), backend, slots)

    gpu = None
    try:
        gpu = find_gpu(index)
        return _open_gpu(bundle, gpu, backend, slots)
    except DeviceError as error:
        if not bundle.manifest.cpu_graphs:
            raise DeviceError(f"{error} {_needs_gpu(bundle)}") from None
        if gpu is not None or _DRIVER_FILE.exists():
            log.warning("Running on the CPU although this machine has a GPU; device='cpu' silences this. %s", error)
        return _open_cpu(bundle, backend, threads, slots)


def _check_request(bundle: Bundle, device: str, backend: str, threads: int | None, slots: int | None) -> None:
    if backend not in ("auto", *BACKENDS):
        raise InputError(f"Bad back end {backend!r}. Expected auto or one of: {', '.join(BACKENDS)}.")
    runs_on_cpu = backend in CPU_BACKENDS
    if "auto" not in (device, backend) and runs_on_cpu != (device == "cpu"):
        raise InputError(f"The back end {backend} does not run on {device}. Leave one of the two at auto.")
    for name, value in (("threads", threads), ("max_batch_size", slots)):
        if value is not None and (type(value) is not int or value < 1):
            raise InputError(f"Bad option {name}={value!r}. Expected a whole number from 1, or None.")
    if slots is not None and slots > bundle.manifest.limits.batch_size:
        raise InputError(
            f"A batch of {slots} is over the bundle's limit of {bundle.manifest.limits.batch_size}. "
            "Lower it, or export again with a larger --max-batch-size."
        )


def _needs_gpu(bundle: Bundle) -> str:
    return (
        f"This {bundle.manifest.precision} bundle runs only on a GPU. For a CPU, export with --precision int8 or fp32."
    )


def _open_cpu(bundle: Bundle, backend: str, threads: int | None, slots: int | None) -> Backend:
    if not bundle.manifest.cpu_graphs:
        raise DeviceError(_needs_gpu(bundle))
    if backend == "auto":
        backend, drawback = automatic_cpu_backend(bundle.manifest)
        if drawback is not None:
            log.warning("Running on %s; backend=%r silences this. %s", backend, backend, drawback)
    return CPU_BACKENDS[backend](bundle, threads or default_threads(), slots)


def automatic_cpu_backend(manifest: Manifest) -> tuple[str, str | None]:
    """The one that "auto" takes, and why not native-cpu if the bundle has programs for that."""
    if not manifest.graphs_for(NATIVE_TARGET):
        return CpuBackend.name, None
    try:
        kernels = choose_kernels()
    except DeviceError as error:
        return CpuBackend.name, f"That is several times slower than {NativeBackend.name}. {error}"
    if kernels not in KNOWN_FASTER:
        return CpuBackend.name, (
            f"The {kernels} kernels of {NativeBackend.name} have not been timed on real hardware. "
            f"To compare the two, run specdec bench with --backend {NativeBackend.name} and without."
        )
    return NativeBackend.name, None


def _open_gpu(bundle: Bundle, gpu: Gpu, backend: str, slots: int | None) -> Backend:
    check_precision(bundle.manifest.precision, gpu.capability)
    built = {engines.kind for engines in bundle.manifest.engines}
    likely = [*(kind for kind in KINDS if kind in built or is_installed(kind)), OrtCudaRunner.name]
    failures = []
    for name in likely if backend == "auto" else [backend]:
        try:
            opened = GpuBackend(bundle, gpu, GPU_RUNNERS[name], slots)
        except DeviceError as error:
            failures.append(str(error))
            continue
        if failures and name == OrtCudaRunner.name:
            log.warning("Running on %s, which is slower than TensorRT. %s", name, "\n".join(failures))
        return opened
    raise DeviceError("\n".join(failures))
