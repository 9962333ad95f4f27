"""Which of the things in a bundle's folder are ours to delete."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from specdec.engines.bundle.files import ENGINES, MANIFEST
from specdec.engines.bundle.manifest import Manifest
from specdec.engines.scratch import is_scratch

ENGINES_LOCK = f"{ENGINES}.lock"

_BUILT_FOLDER = re.compile(rf"{ENGINES}tensorrt(-rtx)?-sm[\d-]+-[0-9a-f]{{6}}")
_OF_THE_VOLUME = "lost+found"


def unlisted_engines(folder: Path, manifest: Manifest) -> list[str]:
    """What a build left that was killed as it changed the manifest."""
    plans = (file for file in (folder / ENGINES).glob("*/*.plan") if file.stem in manifest.graphs)
    names = (file.relative_to(folder).as_posix() for file in plans)
    return [name for name in names if _BUILT_FOLDER.fullmatch(name.rpartition("/")[0]) and name not in manifest.files]


def own_files(folder: Path, manifest: Manifest) -> set[str]:
    return {MANIFEST, ENGINES_LOCK, *manifest.files, *unlisted_engines(folder, manifest)}


def foreign_names(folder: Path, own: set[str], below: str = "") -> Iterator[str]:
    """The files, links and folders that are not `own`. No link is followed."""
    for path in sorted((folder / below).iterdir()):
        name = below + path.name
        if name in own or name == _OF_THE_VOLUME or is_scratch(path):
            continue
        holds_ours = any(each.startswith(f"{name}/") for each in own) or _BUILT_FOLDER.fullmatch(name)
        if holds_ours and path.is_dir() and not path.is_symlink():
            yield from foreign_names(folder, own, f"{name}/")
        else:
            yield name


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """And the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()
