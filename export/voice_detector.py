"""Copy Silero VAD, with its licence, from its makers' package into a speech model's bundle."""

import shutil
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

from specdec.engines.errors import MissingExtraError

VOICE_DETECTOR = "silero_vad.onnx"
_NAMES_IN_BUNDLE = {"silero_vad_16k_sequence.onnx": VOICE_DETECTOR, "LICENSE": "silero_vad.LICENSE"}


def copy_voice_detector(folder: Path) -> None:
    """Copy the files without importing the package, which would set the number of PyTorch's threads to 1."""
    try:
        installed = {file.name: file for file in files("silero-vad") or ()}
    except PackageNotFoundError:
        installed = {}
    for name, name_in_bundle in _NAMES_IN_BUNDLE.items():
        if name not in installed:  # versions before 6.3 lack this form of the model
            raise MissingExtraError("A speech model's voice detector", "export")
        shutil.copyfile(str(installed[name].locate()), folder / name_in_bundle)
