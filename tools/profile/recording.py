"""Record real inputs for every engine and profile, and run the commands that time them."""

import logging
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from specdec.engines.backends.contract import Call
from specdec.engines.backends.gpu.backend import GpuBackend
from specdec.engines.backends.gpu.device import BoundGraph, Enqueue
from specdec.engines.backends.gpu.host_device import HostDevice, host_bytes
from specdec.engines.backends.gpu.pytorch.runner import TorchRunner
from specdec.engines.building.profiles import profiles_for, step_widths, tightest
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import EngineSet, Manifest, Profile
from specdec.engines.errors import InputError
from specdec.runtime.loop.request import Request
from specdec.runtime.opening import open_batch
from specdec.runtime.options import resolve_options
from specdec.runtime.speech.transcription import first_request
from specdec.runtime.text.languages import any_languages
from specdec.runtime.text.sources import TextOrIds, required
from specdec.runtime.text.tasks import make_request
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.tools.profile import polygraphy, trtexec
from specdec.tools.profile.script import write_script

log = logging.getLogger("specdec")

_RECORDED_STEP = 8  # by then the caches hold something


@dataclass(frozen=True)
class Plan:
    folder: Path
    cases: list[trtexec.Case]
    commands: dict[str, trtexec.Command]  # trtexec's, in order, by the name of their log
    tokens: float  # in an output, on average
    runs: dict[int, dict[str, float]]  # by draft length: how often each case runs for an output, on average


def _profiles(bundle: Bundle, engines: EngineSet | None) -> dict[str, Sequence[Profile]]:
    manifest = bundle.manifest
    if engines is not None:
        return {name: engine.profiles for name, engine in engines.engines.items()}
    return {name: profiles_for(graph, manifest.limits) for name, graph in manifest.graphs.items()}


class _Recorder(TorchRunner):
    """Decodes with the engines' own graphs at the shapes that a GPU would use, and keeps their tensors."""

    def __init__(self, bundle: Bundle, profiles: Mapping[str, Sequence[Profile]], folder: Path) -> None:
        super().__init__(bundle, cuda=None, emulating=True)
        self._specs = bundle.manifest.graphs
        self.runs: Counter[str] | None = None  # by case; nothing is recorded until it is set
        self.cases: dict[str, trtexec.Case] = {}
        self.profiles = profiles
        self._folder = folder
        self._recorded: Counter[str] = Counter()

    def prepare(self, graph: BoundGraph, replay: bool) -> Enqueue:
        run = super().prepare(graph, replay)
        axes = {axis: graph.axes[axis] for axis in self.profiles[graph.name][0]}
        case = trtexec.Case(graph.name, tightest(self.profiles[graph.name], axes), axes)

        def enqueue() -> None:
            if self.runs is None:
                return run()
            self.runs[case.name] += 1
            self._recorded[case.name] += 1
            # An encoder's first run is kept. A step's tensors replace the earlier ones, up to a step well in.
            if self._recorded[case.name] > (_RECORDED_STEP if "width" in axes else 1):
                return run()
            return self._record(case, graph, run)

        return enqueue

    def _record(self, case: trtexec.Case, graph: BoundGraph, run: Enqueue) -> None:
        def save(name: str, suffix: str) -> None:
            spec, _, address = graph.tensors[name]
            host_bytes(address, spec.nbytes(graph.axes)).tofile(folder / f"{name}.{suffix}")

        self.cases[case.name] = case
        folder = self._folder / case.name
        folder.mkdir(exist_ok=True)
        for spec in self._specs[case.graph].inputs:
            save(spec.name, "bin")
        run()
        for spec in polygraphy.compared_outputs(self._specs[case.graph]):
            save(spec.name, "expected")


class _AtOneWidth(GpuBackend):
    """The verifier runs at one width even where a draft is short, so that every profile is recorded."""

    least_width = 1

    def bind(self, graph: str, axes: Mapping[str, int], first_slot: int = 0) -> Call:
        if graph == "verifier":
            axes = {**axes, "width": max(axes["width"], self.least_width)}
        return super().bind(graph, axes, first_slot)


def prepare(bundle: Bundle, engines: EngineSet | None, sources: Sequence[TextOrIds], folder: Path) -> Plan:
    """Fill `folder` with tensors and a script of the commands that use them. Without engines, it builds some."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Remove it, or choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        recorder = _Recorder(bundle, _profiles(bundle, engines), folder)
        tokens, runs = _decode(bundle, recorder, sources)
        cases = sorted(recorder.cases.values(), key=lambda case: (case.graph, case.profile))
        return Plan(folder, cases, write_script(bundle, engines, recorder.profiles, cases, folder), tokens, runs)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _decode(
    bundle: Bundle, recorder: _Recorder, sources: Sequence[TextOrIds]
) -> tuple[float, dict[int, dict[str, float]]]:
    """A Plan's `tokens` and `runs`."""
    manifest = replace(bundle.manifest, defaults={})  # which may ask for beams
    tokenizer = Tokenizer.of(bundle)
    runs = {}
    backend = _AtOneWidth(bundle, HostDevice(), lambda: recorder, slots=1)
    with closing(open_batch(bundle, backend)) as batch:
        for width in reversed(step_widths(manifest.limits)):
            log.info("Decoding with draft length %d", width - 1)
            backend.least_width = width
            recorder.runs = Counter()
            requests = [_request(manifest, tokenizer, source, width - 1) for source in sources]
            batch.run(requests)
            runs[width - 1] = {name: count / len(requests) for name, count in recorder.runs.items()}
    return sum(request.stats.steps for request in requests) / len(requests), runs  # the last were plain


def _request(manifest: Manifest, tokenizer: Tokenizer | None, source: TextOrIds, draft_length: int) -> Request:
    """For a speech model a text is a recording's path, and its first window is decoded."""
    if manifest.speech is None or not isinstance(source, str):
        options = resolve_options(manifest, {"draft_length": draft_length, **any_languages(manifest)})
        options = options.replace(truncate=True)
        return make_request(manifest, tokenizer, source, options)
    settings = resolve_options(manifest, {"draft_length": draft_length, "temperature": 0})
    if (request := first_request(manifest, required(tokenizer), settings, source)) is None:
        raise InputError(f"{source} is silent. Give recordings with speech.")
    return request


def measure(plan: Plan) -> dict[str, trtexec.EngineTiming]:
    for name, command in plan.commands.items():
        log.info("Running %s, logging to %s", command[0], plan.folder / name)
        trtexec.execute(command, plan.folder, name)
    return {case.name: trtexec.read_timing(plan.folder / case.name) for case in plan.cases}
