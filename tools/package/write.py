"""Write a package whole, or not at all."""

import json
import logging
import math
import re
import shutil
import sys
from importlib import resources
from pathlib import Path
from string import Template

from specdec.engines.bundle import Bundle
from specdec.engines.bundle.files import MANIFEST
from specdec.engines.errors import InputError
from specdec.engines.scratch import is_scratch, scratch_folder
from specdec.tools.package.deployment import Deployment, Device, choose_deployment
from specdec.tools.package.own_wheel import EXTENSION, write_wheel
from specdec.tools.package.requirements import pin

log = logging.getLogger("specdec")

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,49}", re.ASCII)
_TRITON_NUMPY = "1.26.4"  # Triton 2.51's Python back end aborts under NumPy 2


def write_package(bundle: Bundle, folder: Path, device: Device = "auto", name: str | None = None) -> None:
    """`name` is the Triton model's, and by default that of the bundle's folder."""
    name = _model_name(bundle, name)
    _check_folder(folder)
    if bundle.manifest.tokenizer is None:
        raise InputError(
            "A package takes text, and this bundle has no tokenizer. Export it again with --tokenizer NAME."
        )
    deployment = choose_deployment(bundle.manifest, device)
    is_speech = bundle.manifest.speech is not None
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder if folder.exists() else folder.parent) as stage:
        _copy_bundle(bundle, stage / "models" / name / "1" / "bundle")
        if not is_speech:
            _write_triton_models(stage / "models", name, deployment)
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
    if is_speech:
        log.info("It is for specdec serve alone, since our Triton models take only text.")
    if deployment.triton_may_use_cpu:
        log.info("That is because the bundle has engines. For a machine without a GPU, pass --device cpu.")


def _model_name(bundle: Bundle, given: str | None) -> str:
    if given is None:
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", bundle.path.resolve().name).strip("_.-")[:50] or "model"
    if not _NAME.fullmatch(given):
        raise InputError(
            f"Bad name {given!r:.80}. Use up to 50 of A-Z, a-z, 0-9 and ._-, starting with a letter or digit."
        )
    return given


def _check_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(map(is_scratch, folder.iterdir()))):
        raise InputError(f"{folder} already exists, and may hold your own edits. Remove it, or choose another with -o.")


def _copy_bundle(bundle: Bundle, copy: Path) -> None:
    copy.mkdir(parents=True)
    for name in bundle.manifest.files:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle.checked(name), copy / name)
    shutil.copyfile(bundle.path / MANIFEST, copy / MANIFEST)


def _write_triton_models(models: Path, name: str, deployment: Deployment) -> None:
    tensors = _template("tensors.pbtxt")
    device, backend = ("auto", "auto") if deployment.triton_may_use_cpu else (deployment.device, deployment.backend)
    _write(models / name / "config.pbtxt", _template("decoding.pbtxt", tensors=tensors, device=device, backend=backend))
    _write(models / name / "1/model.py", _template("model.py", module="decoding", model="DecodingModel"))
    unary = models / f"{name}_unary"
    _write(unary / "config.pbtxt", _template("unary.pbtxt", tensors=tensors, name=name))
    _write(unary / "1/model.py", _template("model.py", module="unary", model="UnaryModel"))


def _write_requirements(folder: Path, wheel: str, deployment: Deployment, is_speech: bool) -> None:
    extras = ["serve", *(["speech"] if is_speech else []), *deployment.extras]
    for_server = pin(extras, deployment.tensorrt, deployment.machine)
    files = [("requirements.txt", "specdec serve", for_server)]
    if not is_speech:
        for_triton = pin(deployment.extras, deployment.tensorrt | {"numpy": _TRITON_NUMPY}, deployment.machine)
        files.append(("requirements-triton.txt", "the Python that Triton runs", for_triton))
    for file, user, pins in files:
        lines = [f"# For {user}. Install them from this folder: pip install -r {file}", f"./{wheel}", *pins.lines()]
        _write(folder / file, "\n".join(lines) + "\n")
    if for_server.ranges:
        log.warning(
            "These are not installed here, so they are not pinned: %s. To pin them, first run: "
            'pip install "specdec-export[%s]"',
            ", ".join(sorted(for_server.ranges)),
            ",".join(extras),
        )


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
    manifest = _template(
        "kubernetes.yaml",
        image=image,
        gibibytes=math.ceil(weights / 2**30) + 2,
        limits="nvidia.com/gpu: 1" if on_gpu else 'cpu: "2"',
    )
    _write(folder / "kubernetes.yaml", manifest)


def _template(name: str, /, **values: object) -> str:
    return Template((resources.files(__package__) / f"{name}.template").read_text(encoding="utf-8")).substitute(values)


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8", newline="\n")
