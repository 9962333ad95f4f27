"""Open a bundle, and check that its files are the ones that its manifest describes."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec
import xxhash

from specdec.engines.atomic import replacing
from specdec.engines.bundle.consistency import find_contradiction
from specdec.engines.bundle.manifest import FORMAT, FORMAT_VERSION, FileInfo, GraphSpec, Manifest
from specdec.engines.bundle.signatures import FIRST_PADDED, PADDED, Layout, Signature, graph_signatures
from specdec.engines.errors import BundleError

MANIFEST = "manifest.json"
ENGINES = "engines/"
REPAIR = "Copy the bundle again, or export it again."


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
        bundle = cls(folder, read_manifest(folder))
        for name, expected in bundle.manifest.files.items():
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

    @property
    def portable_layout(self) -> Layout:
        return PADDED if self.manifest.format_version >= 3 else FIRST_PADDED

    def signatures(self, layout: Layout) -> dict[str, Signature]:
        drafter = self.manifest.neural_drafter
        return graph_signatures(layout, drafter.design if drafter else None, self.manifest.speech is not None)

    def checked_graphs(self, target: str, layout: Layout) -> dict[str, GraphSpec]:
        """A target's graphs by name, once each has matched its signature."""
        graphs = self.manifest.graphs_for(target)
        signatures = self.signatures(layout)
        for name in sorted(graphs.keys() | signatures.keys()):
            if name not in graphs:
                problem = "is missing"
            elif name not in signatures:
                problem = "is unknown"
            elif (mismatch := signatures[name].mismatch(graphs[name])) is not None:
                problem = mismatch
            else:
                continue
            raise BundleError(
                f"The {target} {name} graph of {self.path} {problem}. If a later release wrote the bundle, upgrade "
                "specdec-export; otherwise export it again."
            )
        return graphs

    def _fault(self, name: str, state: str) -> BundleError:
        repair = REPAIR
        for built in self.manifest.engines:
            if any(engine.file == name for engine in built.engines.values()):
                target = f"--engines {built.kind} --compute-capability {','.join(built.capabilities)}"
                repair = f"Copy it again, or rebuild it with: specdec build {shlex.quote(str(self.path))} {target}"
        return BundleError(f"{self.path / name} is {state}. {repair}")


def read_manifest(folder: Path, checked: bool = True) -> Manifest:
    """Unless it is `checked`, it may have been edited, and is good only for telling which files are the bundle's."""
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
        manifest = msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, OSError) as error:
        raise BundleError(f"Cannot read {folder / MANIFEST}: {error}. {REPAIR}") from error
    for name in manifest.files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise BundleError(f"{folder / MANIFEST} names {name}, which is outside the bundle. {REPAIR}")
    if not checked:
        return manifest
    if (manifest.checksum or manifest.format_version >= 4) and manifest.checksum != _checksum(text):
        raise damaged_manifest(folder, "its checksum differs")
    if contradiction := find_contradiction(manifest):
        raise damaged_manifest(folder, contradiction)
    return manifest


def damaged_manifest(folder: Path, finding: str) -> BundleError:
    return BundleError(f"{folder / MANIFEST} was edited or is damaged: {finding}. {REPAIR}")


def _checksum(manifest: bytes) -> str:
    """Of the values, so that other spacing or line ends do not count as damage."""
    values = msgspec.json.decode(manifest)
    values.pop("checksum", None)
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(values, order="sorted"))


def describe_file(path: Path) -> FileInfo:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
        return FileInfo(file.tell(), digest.hexdigest())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    manifest = msgspec.structs.replace(manifest, checksum=_checksum(msgspec.json.encode(manifest)))
    with replacing(folder / MANIFEST) as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
