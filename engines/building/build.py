"""Add TensorRT engines to a bundle. This needs neither torch nor the checkpoint."""

import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from specdec.engines.building import targets
from specdec.engines.building.profiles import profiles_for
from specdec.engines.building.worker import Job
from specdec.engines.bundle.files import ENGINES, Bundle, describe_file, flush, write_manifest
from specdec.engines.bundle.manifest import Engine, EngineKind, EngineSet, Precision
from specdec.engines.cuda import Gpu, find_gpu
from specdec.engines.errors import BundleError, DeviceError, InputError, MissingExtraError
from specdec.engines.user_cache import cache_file

log = logging.getLogger("specdec")

_SAY_EVERY = 20  # seconds


@dataclass(frozen=True)
class Target:
    kind: EngineKind
    version: str
    capabilities: tuple[str, ...]
    gpu: Gpu | None = None  # TensorRT times its kernels on the GPU that will run them


def choose_target(kind: str, precision: Precision, capabilities: Sequence[str] = (), index: int = 0) -> Target:
    """For "auto": TensorRT where it has a GPU to build on, and otherwise TensorRT-RTX."""
    if kind not in ("auto", *targets.KINDS):
        raise InputError(f"Bad engine kind {kind!r}. Expected auto, {' or '.join(targets.KINDS)}.")
    if bad := [each for each in capabilities if not re.fullmatch(r"\d+\.\d", each)]:
        raise InputError(f"Bad compute capability {bad[0]!r}. Expected one such as 8.9.")
    gpu, no_gpu = None, ""
    try:
        gpu = find_gpu(index)
    except DeviceError as error:
        if index:
            raise
        no_gpu = str(error)
    here = gpu is not None and set(capabilities) <= {gpu.capability}
    classic = targets.is_installed("tensorrt") and (here or not targets.is_installed("tensorrt-rtx"))
    chosen: EngineKind = "tensorrt" if kind == "tensorrt" or (kind == "auto" and classic) else "tensorrt-rtx"
    if not targets.is_installed(chosen) or importlib.util.find_spec("polygraphy") is None:
        raise MissingExtraError("Building engines", chosen)

    if chosen == "tensorrt" and (gpu is None or not here):
        problem = no_gpu if gpu is None else f"This GPU's compute capability is {gpu.capability}."
        raise DeviceError(
            f"TensorRT builds only on the GPU that will serve. {problem} To build ahead of time, use --engines "
            'tensorrt-rtx: pip install "specdec-export[tensorrt-rtx]"'
        )
    wanted = tuple(sorted(set(capabilities), key=float)) or ((gpu.capability,) if gpu else targets.RTX_CAPABILITIES[1:])
    if chosen == "tensorrt-rtx":
        targets.check_rtx_targets(wanted)
    targets.check_precision(precision, wanted[0])
    return Target(chosen, targets.import_tensorrt(chosen).__version__, wanted, gpu if chosen == "tensorrt" else None)


def build_engines(bundle: Bundle, target: Target) -> EngineSet:
    """The bundle changes in one step, when its manifest is replaced. Engines that the new ones supersede then go."""
    folder = f"{ENGINES}{target.kind}-sm{'-'.join(target.capabilities).replace('.', '')}-{uuid.uuid4().hex[:6]}"
    try:
        (bundle.path / folder).mkdir(parents=True)
    except OSError as error:
        raise BundleError(f"Cannot write to {bundle.path}: {error.strerror}. Build in a writable copy.") from None
    try:
        with tempfile.TemporaryDirectory() as scratch:
            graphs = _parsable(bundle, Path(scratch))
            engines = {
                name: _build(bundle, target, name, graphs, f"{folder}/{name}.plan") for name in bundle.manifest.graphs
            }
        gpu = target.gpu.name if target.gpu else None
        built = EngineSet(target.kind, target.version, target.capabilities, gpu, targets.PLATFORM, engines)
        add_engines(bundle.path, built)
    except BaseException:
        if not any(name.startswith(folder) for name in Bundle.open(bundle.path, with_engines=False).manifest.files):
            shutil.rmtree(bundle.path / folder, ignore_errors=True)
            with suppress(OSError):
                (bundle.path / ENGINES).rmdir()
        raise
    return built


def add_engines(path: Path, built: EngineSet) -> None:
    """Enter engines whose files are in place into the manifest."""
    added = {}
    for engine in built.engines.values():
        flush(path / engine.file)
        added[engine.file] = describe_file(path / engine.file)
    with FileLock(path / ENGINES / ".lock"):  # machines with different GPUs may build into one shared bundle
        manifest = Bundle.open(path, with_engines=False).manifest
        kept = tuple(each for each in manifest.engines if not _supersedes(built, each))
        dropped = {engine.file for each in manifest.engines if each not in kept for engine in each.engines.values()}
        files = {name: info for name, info in manifest.files.items() if name not in dropped} | added
        write_manifest(path, replace(manifest, engines=(*kept, built), files=files))
    for name in dropped & manifest.files.keys():
        (path / name).unlink(missing_ok=True)
        with suppress(OSError):
            (path / name).parent.rmdir()


def _supersedes(new: EngineSet, old: EngineSet) -> bool:
    same = (new.kind, new.gpu, new.platform) == (old.kind, old.gpu, old.platform)
    return same and set(old.capabilities) <= set(new.capabilities)


def _parsable(bundle: Bundle, scratch: Path) -> Path:
    """A folder of checked graphs and weights. The parser refuses weights that a link takes outside their folder."""
    manifest = bundle.manifest
    files = [bundle.checked(name) for name in (manifest.weights, *(graph.file for graph in manifest.graphs.values()))]
    if not any(file.is_symlink() for file in files):
        return bundle.path.resolve()
    for file in files:
        shutil.copyfile(file, scratch / file.name)
    return scratch


def _build(bundle: Bundle, target: Target, name: str, graphs: Path, file: str) -> Engine:
    graph = bundle.manifest.graphs[name]
    profiles = profiles_for(graph, bundle.manifest.limits)
    job = Job(target.kind, target.capabilities, graph, profiles, str(graphs / graph.file), str(bundle.path / file))
    environment = dict(os.environ)
    if target.gpu is not None:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[target.gpu.index] if visible else str(target.gpu.index)
        timings = cache_file(re.sub(r"[^\w.]+", "-", f"tensorrt-{target.version}-{target.gpu.name}.timings"))
        job.timing_cache = str(timings) if timings else None

    capabilities = ", ".join(target.capabilities)
    log.info("Building the %s with %s %s for compute capability %s", name, target.kind, target.version, capabilities)
    start = time.monotonic()
    status, output = _run_worker(job, environment)
    if status:
        errors = [line for line in output.splitlines() if line.startswith(("[E]", "[!]"))] or output.splitlines()[-1:]
        reason = "it was killed, probably for want of memory" if status == -9 else " ".join(errors[:2])[:600]
        raise DeviceError(
            f"{target.kind} could not build the {name}: {reason or f'exit status {status}'}. Try a smaller "
            "--max-batch-size, or export with --engines none and use the back end onnxruntime-cuda."
        )
    seconds = round(time.monotonic() - start, 1)
    log.info("  %d profiles, %.0f MB, %.0f s", len(profiles), (bundle.path / file).stat().st_size / 1e6, seconds)
    return Engine(file, profiles, seconds)


def _run_worker(job: Job, environment: dict[str, str]) -> tuple[int, str]:
    command = [sys.executable, "-P", "-m", "specdec.engines.building.worker"]
    pipe, start, request = subprocess.PIPE, time.monotonic(), msgspec.json.encode(job)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment) as worker:
        try:
            while True:
                try:
                    output, _ = worker.communicate(request or None, timeout=_SAY_EVERY)
                    return worker.returncode, output.decode(errors="replace")
                except subprocess.TimeoutExpired:
                    request = b""
                    log.info("  still building, %.0f s", time.monotonic() - start)
        finally:
            worker.kill()
