"""A job's progress. It is kept in a hidden folder beside the output, so that the job can be resumed."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from specdec.engines.bundle.manifest import FileInfo
from specdec.engines.errors import InputError
from specdec.engines.storage import replacing

FORMAT_VERSION = 1
START_AGAIN = "To start again, leave out --resume."


class Tally(msgspec.Struct, frozen=True):
    """The counts that are reported at the end. The fields' names are part of the journal's format."""

    rows: int = 0
    decoded: int = 0
    skipped: int = 0
    cut: int = 0  # inputs that were truncated
    stopped: int = 0  # outputs that reached the length limit
    with_unknown: int = 0  # inputs with characters that the model cannot read
    first_unknown: int = 0  # the first of those rows, counting from 1


class Progress(msgspec.Struct, frozen=True):
    tally: Tally
    written: FileInfo  # the start of the file that holds exactly those rows


class _Entry(msgspec.Struct, frozen=True):
    format_version: int
    identity: dict[str, str]
    progress: Progress
    finished: FileInfo | None = None  # the whole output


def identity_of(parts: dict[str, Any]) -> dict[str, str]:
    """Hash each thing that the output depends on. The keys name those things in error messages."""
    return {name: xxhash.xxh3_128_hexdigest(msgspec.json.encode(value)) for name, value in parts.items()}


class Journal:
    def __init__(self, folder: Path, identity: dict[str, str]) -> None:
        self.folder = folder
        self._file = folder / "journal.json"
        self._identity = identity

    @property
    def exists(self) -> bool:
        return self._file.exists()

    def read(self) -> tuple[Progress, FileInfo | None]:
        """Return the progress, and the output's checksum if the job has finished. Refuse another job's journal."""
        try:
            entry = msgspec.json.decode(self._file.read_bytes(), type=_Entry)
        except msgspec.DecodeError:
            entry = None
        if entry is None or entry.format_version != FORMAT_VERSION:
            raise InputError(f"Cannot resume: {self._file} is damaged, or from a later release. {START_AGAIN}")
        names = entry.identity | self._identity
        if changed := [name for name in names if entry.identity.get(name) != self._identity.get(name)]:
            raise InputError(
                f"Cannot resume, since these have changed after the job began: {', '.join(changed)}. "
                f"Put them back as they were. {START_AGAIN}"
            )
        return entry.progress, entry.finished

    def write(self, progress: Progress, finished: FileInfo | None = None) -> None:
        with replacing(self._file) as file:
            file.write(msgspec.json.encode(_Entry(FORMAT_VERSION, self._identity, progress, finished)))

    def forget(self) -> None:
        self._file.unlink(missing_ok=True)


@contextmanager
def open_journal(output: Path, identity: dict[str, str], required: bool) -> Iterator[Journal | None]:
    """Open and lock the journal. Yield None if it cannot be created and is not `required`."""
    from filelock import FileLock, Timeout

    journal = Journal(output.with_name(f".{output.name}.resume"), identity)
    try:
        journal.folder.mkdir(mode=0o700, exist_ok=True)  # it may hold rows of a private output
        (journal.folder / "lock").touch()
    except OSError as error:
        if required:
            raise InputError(
                f"Cannot keep the job's progress beside {output}: {error.strerror}. Choose another -o."
            ) from None
        yield None
        return
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a file system without locks
            try:
                held.enter_context(FileLock(journal.folder / "lock", timeout=0))
            except Timeout:
                raise InputError(f"Another job is writing {output}. Wait for it, or stop it.") from None
        try:
            yield journal
        finally:
            held.close()
            if not journal.exists:
                shutil.rmtree(journal.folder, ignore_errors=True)
