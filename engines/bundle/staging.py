"""Put a new bundle in place whole, so that a failed export leaves nothing behind and loses nothing.

A new folder is renamed into place. One that exists may be a mounted volume or someone's working directory, so it
stays, and the finished files move into it. If that is cut short, the next export to the folder completes it.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specdec.engines.atomic import sync
from specdec.engines.bundle.files import MANIFEST, read_manifest
from specdec.engines.bundle.ownership import foreign_names, own_files, remove_files
from specdec.engines.errors import BundleError
from specdec.engines.scratch import scratch_folder, sweep

_FINISHED = ".specdec-finished"  # in the destination: a whole bundle, whose files may have started to move


def check_destination(destination: Path, force: bool) -> None:
    """Refuse a destination whose content would be lost. `force` replaces a bundle, and nothing else."""
    if not destination.exists():
        return
    if destination.is_dir():
        _move_in(destination)
        if not any(foreign_names(destination, own=set())):
            return
    try:
        manifest = read_manifest(destination, checked=False)
    except BundleError:
        raise BundleError(
            f"{destination} already exists and is neither empty nor a bundle that this release reads, so not even "
            "--force replaces it. Choose another folder with -o, such as a new one inside it."
        ) from None
    if not force:
        raise BundleError(f"{destination} already exists. Pass --force to replace it, or choose another with -o.")
    if foreign := next(foreign_names(destination, own_files(destination, manifest)), None):
        raise BundleError(f"{destination} holds {foreign}, which is not part of the bundle. Move it away first.")


@contextmanager
def staged(destination: Path, force: bool) -> Iterator[Path]:
    """Yield an empty folder, whose files become `destination`'s if the block succeeds."""
    check_destination(destination, force)
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    if destination.exists():
        sweep(destination.parent, destination.name)  # where an export worked before the destination was there
    with scratch_folder(destination if destination.exists() else destination.parent, destination.name) as stage:
        yield stage
        for file in stage.rglob("*"):
            if file.is_file():
                sync(file)
        check_destination(destination, force)  # it may have appeared since
        if not destination.exists():
            stage.rename(destination)
            return
        try:
            stage.rename(destination / _FINISHED)
            _move_in(destination)
        except BaseException:  # such as Ctrl-C: the old bundle is no longer whole, so the new must become so
            _move_in(destination)
            raise


def _move_in(destination: Path) -> None:
    """This may be repeated. The manifest moves last, and until then the old one's checksums refuse the mixture."""
    finished = destination / _FINISHED
    if (finished / MANIFEST).exists():
        new = read_manifest(finished, checked=False)
        if (destination / MANIFEST).exists():
            old = own_files(destination, read_manifest(destination, checked=False))
            remove_files(destination, old - {MANIFEST, *new.files})
        for name in (*new.files, MANIFEST):
            if (finished / name).exists():
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                (finished / name).replace(destination / name)
    shutil.rmtree(finished, ignore_errors=True)
