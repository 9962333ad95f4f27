"""Put a new bundle in place whole, so that a failed export leaves nothing behind and loses nothing."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specdec.engines.atomic import sync
from specdec.engines.bundle.files import ENGINES, MANIFEST, read_manifest
from specdec.engines.errors import BundleError


def check_destination(destination: Path, force: bool) -> None:
    """Refuse a destination whose content would be lost. `force` replaces a bundle, and nothing else."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        manifest = read_manifest(destination)
    except BundleError:
        raise BundleError(
            f"{destination} already exists and is not a bundle that this release reads, so not even --force "
            "replaces it. Remove it, or choose another folder with -o."
        ) from None
    if not force:
        raise BundleError(f"{destination} already exists. Pass --force to replace it, or choose another with -o.")
    present = {file.relative_to(destination).as_posix() for file in destination.rglob("*") if not file.is_dir()}
    if foreign := sorted(name for name in present - {MANIFEST, *manifest.files} if not name.startswith(ENGINES)):
        raise BundleError(f"{destination} holds {foreign[0]}, which is not part of the bundle. Move it away first.")


@contextmanager
def staged(destination: Path, force: bool) -> Iterator[Path]:
    """Yield a new folder beside `destination`, and rename it into place if the block succeeds."""
    check_destination(destination, force)
    destination = destination.resolve()
    stage = destination.with_name(f".{destination.name}.{uuid.uuid4().hex[:8]}.partial")
    replaced = stage.with_suffix(".replaced")
    stage.mkdir(parents=True)
    try:
        yield stage
        for file in stage.rglob("*"):
            if file.is_file():
                sync(file)
        check_destination(destination, force)  # it may have appeared since
        if destination.exists():
            destination.rename(replaced)
        stage.rename(destination)
    except BaseException:
        if replaced.exists() and not destination.exists():
            replaced.rename(destination)
        raise
    finally:
        shutil.rmtree(stage, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)
