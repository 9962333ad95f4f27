"""Add TensorRT engines to a bundle. This needs neither torch nor the checkpoint."""

import logging
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from specdec.engines.building import targets
from specdec.engines.building.graphs import parsable_graphs
from specdec.engines.building.profiles import profiles_for
from specdec.engines.building.targets import EngineTarget
from specdec.engines.building.worker import BuildJob
from specdec.engines.bundle.files import ENGINES, Bundle, describe_file, read_manifest, write_manifest
from specdec.engines.bundle.manifest import Engine, EngineSet
from specdec.engines.bundle.staging import ENGINES_LOCK, remove_files, unlisted_engines
from specdec.engines.errors import DISK_FULL, BundleError, DeviceError
from specdec.engines.storage import cache_file, scratch_folder, sync

log = logging.getLogger("specdec")

_PROGRESS_SECONDS = 20
_PRECISION_ADVICE = {
    "fp32": "These engines are fp32. On a GPU, --precision fp16 takes half the memory and has fused attention.",
    "int8": "These engines are int8, and turn some whole matrices into fp16 at every step. On a GPU, --precision fp16 "
    "has fewer kernels and is closer to the model.",
}


def build_engines(bundle: Bundle, target: EngineTarget, logs: dict[str, str] | None = None) -> list[EngineSet]:
    """Build engines, add them to the bundle, and remove the engines that they supersede.

    The bundle changes atomically, when its manifest is replaced. `logs` receives the builder's log for each graph,
    which lists the planned kernels.
    """
    if (advice := _PRECISION_ADVICE.get(bundle.manifest.precision)) and not target.is_default_build:
        log.warning("%s specdec verify checks an fp16 bundle on your text, without a GPU too.", advice)
    logs = {} if logs is None else logs
    if not os.access(bundle.path, os.W_OK):
        raise BundleError(f"Cannot write to {bundle.path}. Build in a writable copy.")
    with scratch_folder(bundle.path) as plans, scratch_folder(bundle.path) as copies:
        graphs = parsable_graphs(bundle, copies)
        built = [_build_set(bundle, each, graphs, plans, logs) for each in target.built_apart()]
        add_engines(bundle.path, built, plans)
    return built


def _build_set(bundle: Bundle, target: EngineTarget, graphs: Path, plans: Path, logs: dict[str, str]) -> EngineSet:
    folder = f"{ENGINES}{target.kind}-sm{'-'.join(target.capabilities).replace('.', '')}-{uuid.uuid4().hex[:6]}"
    (plans / folder).mkdir(parents=True)
    engines = {}
    for name in bundle.manifest.graphs:
        engines[name], logs[name] = _build(bundle, target, name, graphs, plans, f"{folder}/{name}.plan")
    gpu = target.gpu.name if target.gpu else None
    described = EngineSet(target.kind, target.version, target.capabilities, gpu, targets.PLATFORM, engines)
    return replace(
        described, any_gpu_of_capability=True, scratch_follows_shape=True, is_default_build=target.is_default_build
    )


def add_engines(path: Path, built: Sequence[EngineSet], made_in: Path) -> None:
    """Move engines into the bundle at `path`, and enter them into its manifest."""
    added = {}
    for file in (engine.file for each in built for engine in each.engines.values()):
        sync(made_in / file)
        added[file] = describe_file(made_in / file)
    (path / ENGINES).mkdir(exist_ok=True)
    with FileLock(path / ENGINES_LOCK):  # machines with different GPUs may build into one shared bundle
        manifest = read_manifest(path)  # another build may have changed it
        kept = tuple(each for each in manifest.engines if not _supersedes(built, each))
        dropped = {engine.file for each in manifest.engines if each not in kept for engine in each.engines.values()}
        files = {name: info for name, info in manifest.files.items() if name not in dropped} | added
        for name in added:
            (path / name).parent.mkdir(exist_ok=True)
            shutil.move(made_in / name, path / name)
        manifest = replace(manifest, engines=(*kept, *built), files=files)
        write_manifest(path, manifest)
        remove_files(path, {*(dropped - added.keys()), *unlisted_engines(path, manifest)})


def _supersedes(new: Sequence[EngineSet], old: EngineSet) -> bool:
    alike = [each for each in new if (each.kind, each.gpu, each.platform) == (old.kind, old.gpu, old.platform)]
    return set(old.capabilities) <= {capability for each in alike for capability in each.capabilities}


def _build(bundle: Bundle, target: EngineTarget, name: str, graphs: Path, plans: Path, file: str) -> tuple[Engine, str]:
    graph = bundle.manifest.graphs[name]
    profiles = profiles_for(graph, bundle.manifest.limits)
    job = BuildJob(target.kind, target.capabilities, graph, profiles, str(graphs / graph.file), str(plans / file))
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
        raise DeviceError(f"{target.kind} could not build the {name}: {_explain(target, status, output)}")
    seconds = round(time.monotonic() - start, 1)
    log.info("  %d profiles, %.0f MB, %.0f s", len(profiles), (plans / file).stat().st_size / 1e6, seconds)
    scratch = tuple(map(int, re.findall(r"Total Activation Memory: (\d+)", output)))
    return Engine(file, profiles, seconds, scratch if len(scratch) == len(profiles) else ()), output


def _explain(target: EngineTarget, status: int, output: str) -> str:
    errors = [line for line in output.splitlines() if line.startswith(("[E]", "[!]"))] or output.splitlines()[-1:]
    reason = "it was killed, probably for lack of memory" if status == -9 else " ".join(errors[:2])[:600].rstrip(".")
    if any(os.strerror(code) in output for code in DISK_FULL):
        return "the disk is full. Free some space there, or build in a copy of the bundle on another disk."
    if re.search(r"out ?of ?memory|(insufficient|not enough|lack of|allocate)[\w ]* memory|MemoryError", reason, re.I):
        fix = "Free some, or export with a smaller --max-batch-size or --max-source-length."
    elif target.kind == "tensorrt-rtx":
        fix = f"Classic TensorRT may succeed: {targets.advice_to_build_on_the_gpu()}."
    else:
        fix = "Another version of TensorRT may succeed."
    return f"{reason or f'exit status {status}'}. {fix} The back ends onnxruntime-cuda and torch need no engines."


def _run_worker(job: BuildJob, environment: dict[str, str]) -> tuple[int, str]:
    command = [sys.executable, "-P", "-m", "specdec.engines.building.worker"]
    pipe = subprocess.PIPE
    unsent: bytes | None = msgspec.json.encode(job)
    start = time.monotonic()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment) as worker:
        try:
            while True:
                try:
                    output, _ = worker.communicate(unsent, timeout=_PROGRESS_SECONDS)
                    return worker.returncode, output.decode(errors="replace")
                except subprocess.TimeoutExpired:
                    unsent = None
                    log.info("  still building, %.0f s", time.monotonic() - start)
        finally:
            worker.kill()
