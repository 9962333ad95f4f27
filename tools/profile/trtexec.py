"""trtexec and Polygraphy command lines for a bundle's graphs, and what trtexec writes back."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from specdec.engines.building.profiles import corner
from specdec.engines.bundle.manifest import GraphSpec, Profile
from specdec.engines.errors import DeviceError

Command = list[str]  # to be run in the folder that holds the input files


@dataclass(frozen=True)
class Case:
    """One profile of one graph, with the tensors of a real run in the folder `name`."""

    graph: str
    profile: int
    axes: Mapping[str, int]

    @property
    def name(self) -> str:
        return f"{self.graph}.{self.profile}"


@dataclass(frozen=True)
class EngineTiming:
    milliseconds: float  # the median GPU time of a run
    layers: list[tuple[str, float]]  # name and milliseconds, slowest first


def _shapes(graph: GraphSpec, axes: Mapping[str, int]) -> str:
    return ",".join(f"{spec.name}:{'x'.join(map(str, spec.resolve(axes)))}" for spec in graph.inputs)


def build_command(name: str, graph: GraphSpec, profiles: Sequence[Profile], onnx: str) -> Command:
    command = ["trtexec", f"--onnx={onnx}", f"--saveEngine={name}.plan", "--stronglyTyped", "--noTF32"]
    command += ["--profilingVerbosity=detailed", "--skipInference"]
    for index, profile in enumerate(profiles):
        command.append(f"--profile={index}")
        command += [f"--{which}Shapes={_shapes(graph, corner(profile, which))}" for which in ("min", "opt", "max")]
    return command


def run_commands(case: Case, graph: GraphSpec) -> tuple[Command, Command]:
    """One to time whole runs, and one to time layers, which slows them.

    Every input is loaded: trtexec would fill ids and positions with random numbers, negative ones included.
    """
    files = ",".join(f"{spec.name}:{case.name}/{spec.name}.bin" for spec in graph.inputs)
    command = ["trtexec", f"--loadEngine={case.graph}.plan", f"--useProfile={case.profile}"]
    command += [f"--shapes={_shapes(graph, case.axes)}", f"--loadInputs={files}", "--noDataTransfers", "--useSpinWait"]
    return (
        [*command, "--useCudaGraph", f"--exportTimes={case.name}/times.json"],
        [*command, "--dumpProfile", f"--exportProfile={case.name}/layers.json"],
    )


def compare_command(case: Case, graph: GraphSpec, onnx: str, tolerance: float) -> Command:
    """Compare TensorRT's outputs with ONNX Runtime's. Ids and ranks are left out, since a near tie may flip them."""
    compared = [spec.name for spec in graph.outputs if spec.dtype != "int32" and spec.name != "gaps"]
    command = ["polygraphy", "run", onnx, "--trt", "--strongly-typed", "--onnxrt", "--providers", "cuda"]
    command += ["--data-loader-script", f"{case.name}/inputs.py", "--atol", f"{tolerance:.3g}", "--rtol", "0.01"]
    command += ["--check-error-stat", "mean"]
    if left_out := [spec.name for spec in graph.outputs if spec.name not in compared]:
        command += ["--trt-exclude-outputs", *left_out, "--onnx-exclude-outputs", *left_out]
    return [
        *command,
        "--input-shapes",
        *(f"{s.name}:{list(s.resolve(case.axes))}".replace(" ", "") for s in graph.inputs),
    ]


def loader_script(case: Case, graph: GraphSpec) -> str:
    """What `compare_command` reads the inputs with. Polygraphy takes bfloat16 only as torch tensors."""
    tensors = {spec.name: (spec.dtype, spec.resolve(case.axes)) for spec in graph.inputs}
    if any(spec.dtype == "bfloat16" for spec in graph.inputs):
        library, read = "torch", "torch.frombuffer(data, dtype=getattr(torch, dtype))"
    else:
        library, read = "numpy", "numpy.frombuffer(data, dtype)"
    return (
        f"import {library}\n\nTENSORS = {tensors!r}\n\n\n"
        "def read(name, dtype, shape):\n"
        f'    with open(f"{case.name}/{{name}}.bin", "rb") as file:\n'
        "        data = bytearray(file.read())\n"
        f"    return {read}.reshape(shape)\n\n\n"
        "def load_data():\n"
        "    yield {name: read(name, *form) for name, form in TENSORS.items()}\n"
    )


def execute(command: Command, folder: Path, log: str) -> None:
    with (folder / log).open("wb") as file:
        status = subprocess.run(command, cwd=folder, stdout=file, stderr=subprocess.STDOUT).returncode
    if status:
        errors = [line for line in (folder / log).read_text(errors="replace").splitlines() if "[E]" in line]
        raise DeviceError(f"trtexec failed: {errors[0] if errors else f'exit status {status}'}. See {folder / log}.")


def read_timing(folder: Path) -> EngineTiming:
    try:
        runs, rows = (json.loads((folder / name).read_bytes()) for name in ("times.json", "layers.json"))
        layers = [(str(row["name"]), float(row["averageMs"])) for row in rows if "name" in row]
        return EngineTiming(median(run["computeMs"] for run in runs), sorted(layers, key=lambda layer: -layer[1]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DeviceError(f"Cannot read what trtexec wrote in {folder}: {error!r}. See its logs there.") from error
