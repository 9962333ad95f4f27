"""Record real inputs for every engine and profile, time the engines on them, and predict the speedup."""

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
from specdec.engines.backends.gpu.device import BoundGraph, Enqueue, HostDevice, host_bytes
from specdec.engines.backends.gpu.pytorch.runner import TorchRunner
from specdec.engines.building.profiles import profiles_for, step_widths, tightest
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import EngineSet, Manifest, Profile
from specdec.engines.errors import InputError
from specdec.runtime.loop.request import Request
from specdec.runtime.opening import open_batch
from specdec.runtime.options import resolve_options
from specdec.runtime.speech.transcription import first_request
from specdec.runtime.text.sources import TextOrIds, any_languages, required
from specdec.runtime.text.tasks import make_request
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.tools.profile import trtexec

log = logging.getLogger("specdec")


_RECORDED_STEP = 8  # by this step the KV cache holds real values


@dataclass(frozen=True)
class Plan:
    folder: Path
    cases: list[trtexec.Case]
    commands: dict[str, trtexec.Command]  # in order, by log name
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
            # Keep an encoder's first run. A step's tensors replace the previous step's, up to _RECORDED_STEP.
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
        for spec in trtexec.compared_outputs(self._specs[case.graph]):
            save(spec.name, "expected")


class _AtOneWidth(GpuBackend):
    """Runs the verifier at `min_width` even if the draft is shorter, so that every profile is recorded."""

    min_width = 1

    def bind(self, graph: str, axes: Mapping[str, int], first_slot: int = 0) -> Call:
        if graph == "verifier":
            axes = {**axes, "width": max(axes["width"], self.min_width)}
        return super().bind(graph, axes, first_slot)


def prepare(bundle: Bundle, engines: EngineSet | None, sources: Sequence[TextOrIds], folder: Path) -> Plan:
    """Fill `folder` with tensors, and a script that uses them. Without engines, the script builds some."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Remove it, or choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        recorder = _Recorder(bundle, _profiles(bundle, engines), folder)
        tokens, runs = _decode(bundle, recorder, sources)
        cases = sorted(recorder.cases.values(), key=lambda case: (case.graph, case.profile))
        commands = trtexec.write_script(bundle, engines, recorder.profiles, cases, folder)
        return Plan(folder, cases, commands, tokens, runs)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _decode(
    bundle: Bundle, recorder: _Recorder, sources: Sequence[TextOrIds]
) -> tuple[float, dict[int, dict[str, float]]]:
    """Decode the sources at each draft length, and return a Plan's `tokens` and `runs`."""
    manifest = replace(bundle.manifest, defaults={})  # the defaults may ask for beams
    tokenizer = Tokenizer.of(bundle)
    runs = {}
    backend = _AtOneWidth(bundle, HostDevice(), lambda: recorder, slots=1)
    with closing(open_batch(bundle, backend)) as batch:
        for width in reversed(step_widths(manifest.limits)):
            log.info("Decoding with draft length %d", width - 1)
            backend.min_width = width
            recorder.runs = Counter()
            requests = [_request(manifest, tokenizer, source, width - 1) for source in sources]
            batch.run(requests)
            runs[width - 1] = {name: count / len(requests) for name, count in recorder.runs.items()}
    return sum(request.stats.steps for request in requests) / len(requests), runs  # plain decoding ran last


def _request(manifest: Manifest, tokenizer: Tokenizer | None, source: TextOrIds, draft_length: int) -> Request:
    """Make a request. For a speech model, a text is a recording's path, and only its first window is decoded."""
    if manifest.speech is None or not isinstance(source, str):
        options = resolve_options(manifest, {"draft_length": draft_length, "num_beams": 1, **any_languages(manifest)})
        options = options.replace(truncate=True)
        return make_request(manifest, tokenizer, source, options)
    settings = resolve_options(manifest, {"draft_length": draft_length, "num_beams": 1, "temperature": 0})
    if (request := first_request(manifest, required(tokenizer), settings, source)) is None:
        raise InputError(f"{source} is silent. Give recordings with speech.")
    return request


def measure(plan: Plan) -> dict[str, trtexec.EngineTiming]:
    for name, command in plan.commands.items():
        log.info("Running %s, logging to %s", command[0], plan.folder / name)
        trtexec.execute(command, plan.folder, name)
    return {case.name: trtexec.read_timing(plan.folder / case.name) for case in plan.cases}


@dataclass(frozen=True)
class Prediction:
    draft_length: int
    verify_ms: float
    draft_ms: float  # per step: every pass of the drafter, and a share of the drafter's encoder
    tokens_per_step: float
    decode_speedup: float
    speedup: float  # with the encoder


def predict(plan: Plan, timings: Mapping[str, trtexec.EngineTiming]) -> list[Prediction]:
    """Apply the paper's cost model: L tokens at Tok tokens per step take L / Tok * (t_d + t_v), plus the encoder."""

    def runs(length: int, graph: str) -> dict[str, float]:
        return {case.name: plan.runs[length].get(case.name, 0) for case in plan.cases if case.graph == graph}

    def milliseconds(length: int, *graphs: str) -> float:
        """Add up the time that these graphs take for one output."""
        return sum(n * timings[name].milliseconds for graph in graphs for name, n in runs(length, graph).items())

    encoder = milliseconds(0, "encoder")
    plain = milliseconds(0, "verifier", "ranking")
    predictions = []
    for length in sorted(plan.runs):
        steps = sum(runs(length, "verifier").values())
        verify = milliseconds(length, "verifier", "ranking")
        draft = milliseconds(length, "drafter", "drafter_encoder")
        speedups = plain / (draft + verify), (encoder + plain) / (encoder + draft + verify)
        predictions.append(Prediction(length, verify / steps, draft / steps, plan.tokens / steps, *speedups))
    return predictions
