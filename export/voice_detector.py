"""Copy Silero VAD, with its licence, from its makers' package into a speech model's bundle."""

import shutil
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

import onnx
from onnx import helper

from specdec.engines.errors import MissingExtraError

VOICE_DETECTOR = "silero_vad.onnx"
_MODEL = "silero_vad_16k_sequence.onnx"  # versions before 6.3 lack this form of the model


def copy_voice_detector(folder: Path) -> None:
    """Copy the files without importing the package, which would set the number of PyTorch's threads to 1."""
    try:
        installed = {file.name: file for file in files("silero-vad") or ()}
    except PackageNotFoundError:
        installed = {}
    if not {_MODEL, "LICENSE"} <= installed.keys():
        raise MissingExtraError("A speech model's voice detector", "export")
    shutil.copyfile(str(installed["LICENSE"].locate()), folder / "silero_vad.LICENSE")
    model = onnx.load(str(installed[_MODEL].locate()))
    _convolve_steps_together(model.graph)
    onnx.save(model, folder / VOICE_DETECTOR)


def _convolve_steps_together(graph: onnx.GraphProto) -> None:
    """Make each convolution treat the batch of steps as one image. The arithmetic is the same, in half the time.

    ONNX Runtime convolves a batch row by row, and here a row has only up to four outputs for each channel.
    """
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes += _as_image(node) if node.op_type == "Conv" else [node]
    weights = {node.input[1] for node in graph.node if node.op_type == "Conv"}
    for tensor in graph.initializer:
        if tensor.name in weights:
            tensor.dims.append(1)
    graph.initializer.append(helper.make_tensor("first_axis", onnx.TensorProto.INT64, [1], [0]))
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))


def _as_image(conv: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Convolve [steps, channels, time] as [1, channels, time, steps], with a kernel that is one step wide."""
    (result,) = conv.output
    settings = {attribute.name: attribute.ints for attribute in conv.attribute}
    strides, (before, after) = [*settings["strides"], 1], settings["pads"]
    moved, image, convolved, squeezed = (f"{result}/{name}" for name in ("moved", "image", "convolved", "squeezed"))
    yield helper.make_node("Transpose", conv.input[:1], [moved], perm=[1, 2, 0])
    yield helper.make_node("Unsqueeze", [moved, "first_axis"], [image])
    yield helper.make_node("Conv", [image, *conv.input[1:]], [convolved], strides=strides, pads=[before, 0, after, 0])
    yield helper.make_node("Squeeze", [convolved, "first_axis"], [squeezed])
    yield helper.make_node("Transpose", [squeezed], [result], perm=[2, 0, 1])
