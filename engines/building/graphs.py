"""Prepare a bundle's portable graphs for TensorRT's parser."""

import shutil
from pathlib import Path
from typing import BinaryIO

import numpy as np

from specdec.engines.bundle import Bundle

_ALIGNMENT = 64


def parsable_graphs(bundle: Bundle, copies: Path) -> Path:
    """Return a folder with the checked graphs and weights. It is `copies` if the bundle's own files will not do."""
    manifest = bundle.manifest
    weights = bundle.checked(manifest.weights)
    graphs = [bundle.checked(graph.file) for graph in manifest.graphs.values()]
    has_symlinks = any(file.is_symlink() for file in (weights, *graphs))  # which the parser refuses
    if not manifest.has_narrowed_weights and not has_symlinks:
        return bundle.path.resolve()
    copies.mkdir(exist_ok=True)
    if manifest.has_narrowed_weights:
        _write_widened(graphs, weights, copies)
    else:
        for file in (weights, *graphs):
            shutil.copyfile(file, copies / file.name)
    return copies


def _write_widened(graphs: list[Path], weights: Path, folder: Path) -> None:
    """Copy the graphs, with all their 16-bit weights in float32.

    TensorRT would widen the matrices by itself. But it would keep a tied embedding table in both types, and GPUs before
    compute capability 8.0 have no bfloat16.
    """
    import onnx

    stored = np.memmap(weights, np.uint8, mode="r")
    narrow_types = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
    places: dict[tuple[int, int], tuple[int, int]] = {}  # a tensor's offset and length, before and after
    with (folder / weights.name).open("wb") as file:
        for graph in graphs:
            model = onnx.load_model(graph, load_external_data=False)
            for tensor in model.graph.initializer:
                if not tensor.external_data:
                    continue
                entries = {entry.key: entry for entry in tensor.external_data}
                offset, length = old = int(entries["offset"].value), int(entries["length"].value)
                is_narrow = tensor.data_type in narrow_types
                if old not in places:
                    values = stored[offset : offset + length].view(
                        onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                    )
                    places[old] = _append(file, values.astype(np.float32) if is_narrow else values)
                entries["offset"].value, entries["length"].value = map(str, places[old])
                if is_narrow:
                    tensor.data_type = onnx.TensorProto.FLOAT
            (folder / graph.name).write_bytes(model.SerializeToString())


def _append(file: BinaryIO, values: np.ndarray) -> tuple[int, int]:
    """Write an array, and return its offset and its length in bytes."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    return file.tell(), file.write(values.data)
