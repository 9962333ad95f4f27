"""Choose what a package runs on, and write its files. A failure leaves nothing behind."""

import json
import logging
import math
import platform
import re
import shutil
import sys
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Literal, NamedTuple

from msgspec.structs import replace

from specdec.engines.backends.choice import advice_to_export_again, automatic_cpu_backend
from specdec.engines.backends.cpu import CpuBackend
from specdec.engines.backends.gpu.ort_cuda_runner import OrtCudaRunner
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.building.targets import describe
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.files import ENGINES, MANIFEST, read_manifest, write_manifest
from specdec.engines.bundle.manifest import NATIVE_TARGET, EngineSet, Manifest
from specdec.engines.errors import InputError, install_command
from specdec.engines.storage import is_scratch, scratch_folder
from specdec.tools.package.requirements import EXTENSION, pin, write_wheel

log = logging.getLogger("specdec")

Device = Literal["auto", "cpu", "cuda"]

_LINUX_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}  # other systems' names for Linux's machines
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,49}", re.ASCII)
_TRITON_NUMPY = "1.26.4"  # Triton 2.51's Python back end aborts under NumPy 2


class Deployment(NamedTuple):
    device: Literal["cpu", "cuda"]
    backend: str  # named, so that a server fails instead of falling back to a slower back end
    machine: str
    tensorrt: dict[str, str]  # the version of each kind that the engines need
    has_extension: bool
    triton_may_use_cpu: bool = False  # if it finds no GPU

    @property
    def extras(self) -> list[str]:
        return list(self.tensorrt) or (["cuda"] if self.device == "cuda" else [])


def write_package(bundle: Bundle, folder: Path, device: Device = "auto", name: str | None = None) -> None:
    """Write the package. `name` names the Triton model, and defaults to the name of the bundle's folder."""
    name = _model_name(bundle, name)
    _check_folder(folder)
    if bundle.manifest.tokenizer is None:
        raise InputError("A package takes text, but this bundle has no tokenizer. Export it again with --tokenizer.")
    deployment = _choose_deployment(bundle.manifest, device)
    is_speech = bundle.manifest.speech is not None
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder if folder.exists() else folder.parent) as stage:
        _copy_bundle(bundle, stage / "models" / name / "1" / "bundle", with_engines=deployment.device == "cuda")
        _write_triton_models(stage / "models", name, deployment, is_speech)
        wheel = write_wheel(stage, deployment.has_extension)
        _write_requirements(stage, wheel.name, deployment, is_speech)
        _write_container(stage, name, wheel.name, deployment, bundle)
        _check_folder(folder)  # it may have been filled since
        if folder.exists():  # it may be a mounted volume, or someone's working directory
            for entry in list(stage.iterdir()):
                entry.rename(folder / entry.name)
        else:
            stage.rename(folder)
    log.info("Packaged %s for %s with %s.", name, deployment.device, deployment.backend)
    if deployment.triton_may_use_cpu:
        log.info("It is for a GPU because the bundle has engines. For a machine without a GPU, pass --device cpu.")
    elif device == "auto" and deployment.device == "cpu" and bundle.manifest.engines:
        log.warning("It is for a CPU because no GPU was named at export. To use the engines, pass --device cuda.")


def _choose_deployment(manifest: Manifest, device: Device) -> Deployment:
    """Choose the device and back end. "auto" takes a GPU if the user chose a precision or engines for one."""
    if device == "cpu" and not manifest.cpu_graphs:
        raise InputError(advice_to_export_again(manifest))
    wants_gpu = manifest.is_for_gpus or not all(engines.is_default_build for engines in manifest.engines)
    machine = platform.machine().lower()
    machine = _LINUX_MACHINES.get(machine, machine)
    if device == "cpu" or (device == "auto" and not wants_gpu):
        backend = _cpu_backend(manifest)
        return Deployment("cpu", backend, machine, {}, has_extension=backend == NativeBackend.name)

    for_linux = _engines_for_linux(manifest)
    tensorrt = _tensorrt_versions(for_linux)
    backend = "auto" if len(tensorrt) > 1 else next(iter(tensorrt), OrtCudaRunner.name)
    may_use_cpu = device == "auto" and not manifest.is_for_gpus
    has_extension = may_use_cpu and _cpu_backend(manifest) == NativeBackend.name
    machine = for_linux[-1].platform.removeprefix("linux-") if for_linux else "x86_64"
    return Deployment("cuda", backend, machine, tensorrt, has_extension, may_use_cpu)


def _cpu_backend(manifest: Manifest) -> str:
    backend, drawback = automatic_cpu_backend(manifest)
    if sys.platform != "linux" and manifest.graphs_for(NATIVE_TARGET):
        backend = CpuBackend.name
        drawback = f"That is slower than {NativeBackend.name}, for which you must package on Linux."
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
    """Choose a version of each TensorRT. Only one can be installed, and an engine needs the one that built it."""
    versions: dict[str, str] = {each.kind: each.version for each in for_linux}  # the latest build wins
    for each in for_linux:
        if each.version != versions[each.kind]:
            log.warning("The package has %s %s, so it cannot load: %s", each.kind, versions[each.kind], describe(each))
    return versions


def _model_name(bundle: Bundle, given: str | None) -> str:
    if given is None:
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", bundle.path.resolve().name).strip("_.-")[:50] or "model"
    if not _NAME.fullmatch(given):
        raise InputError(f"Bad name {given!r:.80}. Use up to 50 of A-Z, a-z, 0-9 and ._-, with no punctuation first.")
    return given


def _check_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(map(is_scratch, folder.iterdir()))):
        raise InputError(f"{folder} already exists, and may hold your own edits. Remove it, or choose another with -o.")


def _copy_bundle(bundle: Bundle, copy: Path, with_engines: bool) -> None:
    files = {name: file for name, file in bundle.manifest.files.items() if with_engines or not name.startswith(ENGINES)}
    copy.mkdir(parents=True)
    for name in files:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle.checked(name), copy / name)
    if files == bundle.manifest.files:
        shutil.copyfile(bundle.path / MANIFEST, copy / MANIFEST)
    else:
        write_manifest(copy, replace(read_manifest(bundle.path), engines=(), files=files))


def _write_triton_models(models: Path, name: str, deployment: Deployment, is_speech: bool) -> None:
    tensors = _template("speech_tensors.pbtxt" if is_speech else "text_tensors.pbtxt")
    example = "word_timestamps" if is_speech else "truncate"
    device, backend = ("auto", "auto") if deployment.triton_may_use_cpu else (deployment.device, deployment.backend)
    config = _template("decoding.pbtxt", tensors=tensors, device=device, backend=backend, example=example)
    _write(models / name / "config.pbtxt", config)
    _write(models / name / "1/model.py", _template("model.py", module="decoding", model="DecodingModel"))
    unary = models / f"{name}_unary"
    _write(unary / "config.pbtxt", _template("unary.pbtxt", tensors=tensors, name=name))
    _write(unary / "1/model.py", _template("model.py", module="unary", model="UnaryModel"))


def _write_requirements(folder: Path, wheel: str, deployment: Deployment, is_speech: bool) -> None:
    common = [*(["speech"] if is_speech else []), *deployment.extras]
    extras = ["serve", *common]
    for_server = pin(extras, deployment.tensorrt, deployment.machine)
    for_triton = pin(common, deployment.tensorrt | {"numpy": _TRITON_NUMPY}, deployment.machine)
    lists = [
        ("requirements.txt", "specdec serve", for_server),
        ("requirements-triton.txt", "the Python that Triton runs", for_triton),
    ]
    for file, user, pins in lists:
        lines = [f"# For {user}. Install them from this folder: pip install -r {file}", f"./{wheel}", *pins.lines()]
        _write(folder / file, "\n".join(lines) + "\n")
    if for_server.ranges:
        names, install = ", ".join(sorted(for_server.ranges)), install_command(*extras)
        log.warning("These are not installed here, so they are not pinned: %s. To pin them, run: %s", names, install)


def _write_container(folder: Path, name: str, wheel: str, deployment: Deployment, bundle: Bundle) -> None:
    on_gpu = deployment.device == "cuda"
    checks_extension = deployment.has_extension and not on_gpu
    command = ["specdec", "serve", "/app/bundle", "--host", "0.0.0.0"]
    command += ["--device", deployment.device, "--backend", deployment.backend]
    image = "specdec-" + re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")  # also a name in Kubernetes' DNS
    dockerfile = _template(
        "Dockerfile",
        image=image,
        run_flags="--gpus all " if on_gpu else "",
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        wheel=wheel,
        check=f' && python -c "import {EXTENSION}"' if checks_extension else "",
        name=name,
        command=json.dumps(command),
    )
    _write(folder / "Dockerfile", dockerfile)
    weights = bundle.manifest.files[bundle.manifest.weights].size
    if deployment.backend == CpuBackend.name and bundle.manifest.precision != "int8":  # it widens every weight
        weights = max(weights, 4 * bundle.manifest.model.parameters)
    resources = {"gibibytes": math.ceil(weights / 2**30) + 2, "limits": "nvidia.com/gpu: 1" if on_gpu else 'cpu: "2"'}
    _write(folder / "kubernetes.yaml", _template("kubernetes.yaml", image=image, **resources))


def _template(name: str, /, **values: object) -> str:
    return Template((files(__package__) / f"{name}.template").read_text(encoding="utf-8")).substitute(values)


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8", newline="\n")
