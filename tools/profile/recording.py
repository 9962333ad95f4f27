"""Record real inputs for every engine and profile, and write and run the commands that time them."""

import logging
import os
import shlex
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from specdec.engines.backends import buffers
from specdec.engines.backends.contract import Call
from specdec.engines.backends.emulated import EmulatedBackend
from specdec.engines.building.profiles import profiles_for, step_widths, tightest
from specdec.engines.bundle import Bundle
from specdec.engines.errors import InputError
from specdec.engines.verifier.replay import TOLERANCE
from specdec.runtime.assembly import make_request, open_loop
from specdec.runtime.resolve import resolve_options
from specdec.runtime.text.languages import any_languages
from specdec.runtime.text.sources import TextOrIds
from specdec.runtime.text.tokenizer import Tokenizer
from specdec.tools.profile import trtexec

log = logging.getLogger("specdec")

SCRIPT = "commands.sh"
_RECORDED_STEP = 8  # by then the caches hold something


@dataclass(frozen=True)
class Plan:
    folder: Path
    cases: list[trtexec.Case]
    commands: dict[str, trtexec.Command]  # trtexec's, in order, by the name of their log
    tokens: float  # in an output, on average
    steps: dict[int, float]  # that an output takes, by draft length


class _Recorder(EmulatedBackend):
    """Decodes with the engines' own graphs at the widths that a GPU would use, and keeps their inputs."""

    def __init__(self, bundle: Bundle, folder: Path) -> None:
        super().__init__(bundle, 1)
        self.draft_length: int | None = None  # nothing is recorded until it is set
        self.cases: dict[str, trtexec.Case] = {}
        self._limits = bundle.manifest.limits
        self._folder = folder
        self._runs: Counter[str] = Counter()

    def round_up(self, axis: str, size: int) -> int:
        return max(size, self.draft_length + 1) if axis == "width" and self.draft_length else size

    def bind(self, graph: str, axes: Mapping[str, int], first_slot: int = 0) -> Call:
        call = super().bind(graph, axes, first_slot)
        if self.draft_length is None:
            return call
        case = trtexec.Case(graph, tightest(profiles_for(self.graphs[graph], self._limits), axes), dict(axes))

        def run() -> None:
            self._record(case)
            call.run()

        return Call(call.host, run, call.fetch)

    def _record(self, case: trtexec.Case) -> None:
        """An encoder's first run is kept. A step's inputs replace the earlier ones, up to a step well in."""
        self._runs[case.name] += 1
        if self._runs[case.name] > (_RECORDED_STEP if "width" in case.axes else 1):
            return
        self.cases[case.name] = case
        folder = self._folder / case.name
        folder.mkdir(exist_ok=True)
        for spec in self.graphs[case.graph].inputs:
            buffers.view(self._memory[spec.buffer], spec, case.axes).tofile(folder / f"{spec.name}.bin")


def prepare(bundle: Bundle, sources: Sequence[TextOrIds], folder: Path) -> Plan:
    """Fill `folder` with input tensors and a script of the commands that use them."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Remove it, or choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        cases, tokens, steps = _record(bundle, sources, folder)
        return Plan(folder, cases, _write_commands(bundle, cases, folder), tokens, steps)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _record(
    bundle: Bundle, sources: Sequence[TextOrIds], folder: Path
) -> tuple[list[trtexec.Case], float, dict[int, float]]:
    manifest = bundle.manifest
    tokenizer = Tokenizer.of(bundle)
    recorder = _Recorder(bundle, folder)
    steps = {}
    with closing(open_loop(bundle, recorder)) as loop:
        for width in reversed(step_widths(manifest.limits)):
            log.info("Decoding with draft length %d", width - 1)
            recorder.draft_length = width - 1
            options = resolve_options(
                manifest, {"draft_length": width - 1, "truncate": True, **any_languages(manifest)}
            )
            requests = [make_request(manifest, tokenizer, source, options) for source in sources]
            loop.run(requests)
            steps[width - 1] = sum(request.stats.steps for request in requests) / len(requests)
    return sorted(recorder.cases.values(), key=lambda case: (case.graph, case.profile)), steps[0], steps


def _write_commands(bundle: Bundle, cases: list[trtexec.Case], folder: Path) -> dict[str, trtexec.Command]:
    manifest = bundle.manifest
    commands = {}
    tolerance = TOLERANCE[manifest.precision] * max((example.spread for example in manifest.examples), default=1.0)
    script = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"']
    for name, graph in manifest.graphs.items():
        onnx = os.path.relpath(bundle.path.resolve() / graph.file, folder.resolve())
        build = commands[f"{name}.log"] = trtexec.build_command(name, graph, profiles_for(graph, manifest.limits), onnx)
        script += ["", f"# Build the {name}", shlex.join(build)]
        for case in (case for case in cases if case.graph == name):
            times, layers = trtexec.run_commands(case, graph)
            commands |= {f"{case.name}/times.log": times, f"{case.name}/layers.log": layers}
            (folder / case.name / "inputs.py").write_text(trtexec.loader_script(case, graph))
            shape = ", ".join(f"{axis} {size}" for axis, size in case.axes.items())
            script += ["", f"# Profile {case.profile} ({shape}): its time, its layers, and against ONNX Runtime"]
            script += map(shlex.join, (times, layers, trtexec.compare_command(case, graph, onnx, tolerance)))
    (folder / SCRIPT).write_text("\n".join(script) + "\n", encoding="utf-8")
    return commands


def measure(plan: Plan) -> dict[str, trtexec.EngineTiming]:
    for name, command in plan.commands.items():
        log.info("Running trtexec, logging to %s", plan.folder / name)
        trtexec.execute(command, plan.folder, name)
    return {case.name: trtexec.read_timing(plan.folder / case.name) for case in plan.cases}
