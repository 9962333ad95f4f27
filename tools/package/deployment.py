"""What a package is to run on, which follows from the bundle unless the user says."""

import logging
import platform
import sys
from typing import Literal, NamedTuple

from specdec.engines.backends.choice import automatic_cpu_backend, needs_gpu
from specdec.engines.backends.cpu import CpuBackend
from specdec.engines.backends.gpu.ort_cuda_runner import OrtCudaRunner
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.building.targets import describe
from specdec.engines.bundle.manifest import NATIVE_TARGET, EngineSet, Manifest
from specdec.engines.errors import InputError

log = logging.getLogger("specdec")

Device = Literal["auto", "cpu", "cuda"]

_LINUX_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}  # as other systems name them


class Deployment(NamedTuple):
    device: Literal["cpu", "cuda"]
    backend: str  # named, so that a server which cannot use it fails, and does not take a slower one
    machine: str
    tensorrt: dict[str, str]  # the version of each kind that the engines need
    has_extension: bool
    triton_may_use_cpu: bool = False  # if it finds no GPU

    @property
    def extras(self) -> list[str]:
        return list(self.tensorrt) or (["cuda"] if self.device == "cuda" else [])


def choose_deployment(manifest: Manifest, device: Device) -> Deployment:
    """By default, a GPU if the bundle has engines or runs on nothing else."""
    if device == "cpu" and not manifest.cpu_graphs:
        raise InputError(needs_gpu(manifest))
    machine = platform.machine().lower()
    machine = _LINUX_MACHINES.get(machine, machine)
    if device == "cpu" or (device == "auto" and manifest.cpu_graphs and not manifest.engines):
        backend = _cpu_backend(manifest)
        return Deployment("cpu", backend, machine, {}, has_extension=backend == NativeBackend.name)

    for_linux = _engines_for_linux(manifest)
    tensorrt = _tensorrt_versions(for_linux)
    backend = "auto" if len(tensorrt) > 1 else next(iter(tensorrt), OrtCudaRunner.name)
    may_use_cpu = device == "auto" and bool(manifest.cpu_graphs)
    has_extension = may_use_cpu and _cpu_backend(manifest) == NativeBackend.name
    machine = for_linux[-1].platform.removeprefix("linux-") if for_linux else "x86_64"
    return Deployment("cuda", backend, machine, tensorrt, has_extension, may_use_cpu)


def _cpu_backend(manifest: Manifest) -> str:
    backend, drawback = automatic_cpu_backend(manifest)
    if sys.platform != "linux" and manifest.graphs_for(NATIVE_TARGET):
        backend = CpuBackend.name
        drawback = f"That is several times slower than {NativeBackend.name}, for which you must package on Linux."
    if drawback is not None:
        log.warning("On a CPU the package will run on %s. %s", backend, drawback)
    return backend


def _engines_for_linux(manifest: Manifest) -> list[EngineSet]:
    for_linux = [each for each in manifest.engines if each.platform.startswith("linux-")]
    if manifest.engines and not for_linux:
        raise InputError(
            f"The bundle's engines are {describe(manifest.engines[0])}, and a package runs on Linux. "
            "Run specdec build on Linux first, or pass --device cpu."
        )
    return for_linux


def _tensorrt_versions(for_linux: list[EngineSet]) -> dict[str, str]:
    """An engine loads only in the version that built it, and only one of each kind can be installed."""
    versions: dict[str, str] = {each.kind: each.version for each in for_linux}  # of those that were built last
    for each in for_linux:
        if each.version != versions[each.kind]:
            log.warning("The package has %s %s, so it cannot load: %s", each.kind, versions[each.kind], describe(each))
    return versions
