"""A stand-in for trtexec or tensorrt_rtx, as the first argument says. It checks the others, and makes up timings."""

import json
import math
import sys
from pathlib import Path

from specdec.engines.building.profiles import corner
from specdec.engines.bundle.files import read_manifest
from specdec.engines.bundle.manifest import ITEM_BYTES

SWITCHES = {"stronglyTyped", "noTF32", "skipInference", "noDataTransfers", "useSpinWait", "dumpProfile"}


def pairs(text):
    return dict(item.rsplit(":", 1) for item in text.split(","))


def shapes(text):
    return {name: [int(size) for size in shape.split("x")] for name, shape in pairs(text).items()}


def read_engine(path):
    """Return an engine's input item sizes and its profiles. The engine is this script's own, or one in a bundle."""
    if path.parent == Path():
        return json.loads(path.read_text())
    manifest = read_manifest(path.parents[2])
    inputs = manifest.graphs[path.stem].inputs
    profiles = [
        {f"{which}Shapes": {s.name: s.resolve(corner(each, which)) for s in inputs} for which in ("min", "max")}
        for each in manifest.engines[0].engines[path.stem].profiles
    ]
    return {spec.name: ITEM_BYTES[spec.dtype] for spec in inputs}, profiles


def main():
    options, profiles = {}, []
    switches = SWITCHES | ({"useCudaGraph"} if sys.argv[1].endswith("trtexec") else set())
    for argument in sys.argv[2:]:
        name, _, value = argument.removeprefix("--").partition("=")
        assert value or name in switches, f"unknown option {name}"
        if name == "profile":
            assert int(value) == len(profiles)
            profiles.append({})
        elif name in ("minShapes", "optShapes", "maxShapes"):
            profiles[-1][name] = shapes(value)
        else:
            options[name] = value
    if "onnx" in options:
        import onnx  # most of this script's time, and most calls do not need it

        inputs = onnx.load(options["onnx"], load_external_data=False).graph.input
        sizes = {
            each.name: onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).itemsize for each in inputs
        }
        assert all(corner.keys() == sizes.keys() for profile in profiles for corner in profile.values())
        Path(options["saveEngine"]).write_text(json.dumps([sizes, profiles]))
        return
    sizes, profiles = read_engine(Path(options["loadEngine"]))
    profile, given, files = (
        profiles[int(options["useProfile"])],
        shapes(options["shapes"]),
        pairs(options["loadInputs"]),
    )
    for name, size in sizes.items():
        limits = zip(profile["minShapes"][name], given[name], profile["maxShapes"][name], strict=True)
        assert all(low <= length <= high for low, length, high in limits), f"{name} is outside the profile"
        assert Path(files[name]).stat().st_size == size * math.prod(given[name]), f"{name} has the wrong size"
    if "exportTimes" in options:
        usual = 0.9 + 0.1 * given["ids"][1] if "ids" in given else 3.0
        Path(options["exportTimes"]).write_text(json.dumps([{"computeMs": ms} for ms in (50.0, usual, usual)]))
    else:
        layers = [{"count": 3}, {"name": "quick", "averageMs": 0.1}, {"name": "head/MatMul", "averageMs": 0.5}]
        Path(options["exportProfile"]).write_text(json.dumps(layers))


if __name__ == "__main__":
    main()
