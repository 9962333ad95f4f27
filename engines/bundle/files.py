"""Open a bundle and check its files; write one so that a failure leaves nothing behind."""

import os
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec
import xxhash

from specdec.engines.bundle.manifest import FORMAT, FORMAT_VERSION, FileInfo, Manifest
from specdec.engines.errors import BundleError

MANIFEST = "manifest.json"
ENGINES = "engines/"
_REPAIR = "Copy the bundle again, or export it again."


class _Header(msgspec.Struct):
    format: str = ""
    format_version: int = 0


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str], with_engines: bool = True) -> "Bundle":
        """Read the manifest and check that every file is there at its full size. A rebuild need not check engines."""
        folder = Path(path)
        bundle = cls(folder, _read_manifest(folder))
        for name, expected in bundle.manifest.files.items():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise BundleError(f"{folder / MANIFEST} names {name}, which is outside the bundle. {_REPAIR}")
            if name.startswith(ENGINES) and not with_engines:
                continue
            if not (folder / name).is_file():
                raise bundle._fault(name, "missing")
            if (size := (folder / name).stat().st_size) != expected.size:
                fault = "truncated" if size < expected.size else "damaged"
                raise bundle._fault(name, f"{fault}: {size:,} bytes, not {expected.size:,}")
        return bundle

    def checked(self, name: str) -> Path:
        """The path of a file, once its content has matched the manifest's checksum."""
        try:
            found = describe_file(self.path / name)
        except OSError as error:
            raise BundleError(f"Cannot read {self.path / name}: {error.strerror}. Check its permissions.") from error
        if found != self.manifest.files.get(name):
            raise self._fault(name, "damaged: its checksum differs from the manifest's")
        return self.path / name

    def _fault(self, name: str, state: str) -> BundleError:
        repair = _REPAIR
        for built in self.manifest.engines:
            if any(engine.file == name for engine in built.engines.values()):
                target = f"--engines {built.kind} --compute-capability {','.join(built.capabilities)}"
                repair = f"Copy it again, or rebuild it with: specdec build {shlex.quote(str(self.path))} {target}"
        return BundleError(f"{self.path / name} is {state}. {repair}")


def _read_manifest(folder: Path) -> Manifest:
    if not folder.exists():
        raise BundleError(f"There is no bundle at {folder}. Make one with: specdec-export MODEL -o {folder}")
    if not (folder / MANIFEST).is_file():
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. Give the folder that specdec-export wrote.")
    try:
        text = (folder / MANIFEST).read_bytes().removeprefix(b"\xef\xbb\xbf")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise BundleError(f"{folder} is not a bundle: its {MANIFEST} was not written by specdec-export.")
        if header.format_version > FORMAT_VERSION:
            raise BundleError(
                f"{folder} has bundle format {header.format_version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade specdec-export, or export the model again with this release."
            )
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, OSError) as error:
        raise BundleError(f"Cannot read {folder / MANIFEST}: {error}. {_REPAIR}") from error


def describe_file(path: Path) -> FileInfo:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
        return FileInfo(file.tell(), digest.hexdigest())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    draft = folder / f".{MANIFEST}.{uuid.uuid4().hex[:8]}"
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
        flush(draft)
        draft.replace(folder / MANIFEST)
    finally:
        draft.unlink(missing_ok=True)


def check_destination(destination: Path, force: bool) -> None:
    """Refuse a destination whose content would be lost. `force` replaces a bundle, and nothing else."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        manifest = _read_manifest(destination)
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
                flush(file)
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


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
