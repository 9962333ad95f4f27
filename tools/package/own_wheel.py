"""A wheel of the specdec-export that is running. It is packed from the installed files, so it needs no source tree."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec
from pathlib import Path

from specdec.engines.errors import SpecDecError
from specdec.engines.scratch import scratch_folder

PROJECT = "specdec-export"
EXTENSION = "specdec.engines.backends.native._native"

_FOLDERS = ("cli", "engines", "export", "runtime", "tools")  # which an editable install keeps apart
_SUFFIXES = (".py", ".pyi", ".jinja", ".template")
_ANY_PYTHON = "Wheel-Version: 1.0\nGenerator: specdec\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def installed_project() -> Distribution:
    """In a checkout there is an .egg-info too, which has no WHEEL."""
    for found in distributions(name=PROJECT):
        if found.read_text("WHEEL"):
            return found
    raise SpecDecError(
        f"{PROJECT} was not installed from a wheel or with pip, so it cannot pack itself. Install it so."
    )


def write_wheel(folder: Path, with_extension: bool) -> Path:
    """With the extension it is for this Python and this kind of machine. Without, it is for any."""
    project = installed_project()
    with scratch_folder() as unpacked:
        for source, name in _files(with_extension):
            (unpacked / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, unpacked / name)
        about = unpacked / f"specdec_export-{project.version}.dist-info"
        (about / "licenses").mkdir(parents=True)
        for each in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
            (about / each).write_text(project.read_text(each) or "", encoding="utf-8")
        if not with_extension:
            (about / "WHEEL").write_text(_ANY_PYTHON)
        command = sys.executable, "-P", "-m", "wheel", "pack", unpacked, "--dest-dir", folder
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise SpecDecError(
            f"Cannot pack a wheel of {PROJECT} ({cause}). Check the disk's space, and: pip install wheel"
        )
    (wheel,) = folder.glob("*.whl")
    return wheel


def _files(with_extension: bool) -> Iterator[tuple[Path, Path]]:
    """Each with its name in the wheel."""
    for file in _origin("specdec").parent.glob("*.py"):
        yield file, Path("specdec", file.name)
    for name in _FOLDERS:
        root = _origin(f"specdec.{name}").parent
        for file in root.rglob("*"):
            if file.suffix in _SUFFIXES:
                yield file, Path("specdec", name, file.relative_to(root))
    if with_extension:
        file = _origin(EXTENSION)
        yield file, Path(*EXTENSION.split(".")).with_name(file.name)


def _origin(module: str) -> Path:
    spec = find_spec(module)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin)
