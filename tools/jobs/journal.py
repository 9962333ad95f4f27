"""A job's progress. It is kept in a hidden folder beside the output, so that the job can be resumed."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from specdec.engines.bundle.manifest import FileInfo
from specdec.engines.errors import InputError
from specdec.engines.storage import replacing

FORMAT_VERSION = 2
START_AGAIN = "To start again, leave out --resume."


class Tally(msgspec.Struct, frozen=True):
    """The counts that are reported at the end. The fields' names are part of the journal's format."""

    rows: int = 0
    decoded: int = 0
    skipped: int = 0
    cut: int = 0  # inputs that were truncated
    stopped: int = 0  # outputs that reached the length limit
    with_unknown: int = 0  # inputs with characters that the model cannot read
    with_unknown_output: int = 0  # outputs with the unknown token
    places: dict[str, tuple[str, ...]] = {}  # the first rows of each of those four counts, such as "line 7"


class Progress(msgspec.Struct, frozen=True):
    tally: Tally
    written: FileInfo  # the start of the file that holds exactly those rows


class _Entry(msgspec.Struct, frozen=True):
    format_version: int
    identity: dict[str, str]
    progress: Progress
    finished: FileInfo | None = None  # the whole output


class Stored(NamedTuple):
    progress: Progress
    finished: FileInfo | None  # the whole output, if the job has finished
    begins_to_skip: bool  # the job ran with --on-error stop, and now has --on-error skip


def identity_of(parts: dict[str, Any]) -> dict[str, str]:
    """Hash each thing that the output depends on. The keys name those things in error messages."""
    return {name: xxhash.xxh3_128_hexdigest(msgspec.json.encode(value)) for name, value in parts.items()}


def changed_error(names: list[str]) -> InputError:
    return InputError(
        f"Cannot resume, since these have changed after the job began: {', '.join(names)}. "
        f"Put them back as they were. {START_AGAIN}"
    )


def unreadable_error(file: Path) -> InputError:
    return InputError(f"Cannot resume: {file} is damaged, or from a later release. {START_AGAIN}")


def _flags_that_may_be_added(entry: _Entry) -> set[str]:
    """List the flags that a job may gain when it is resumed."""
    # A job that stopped at a source over the limit has cut none of its earlier rows.
    flags = {"--truncate"} if entry.progress.tally.skipped == 0 and entry.finished is None else set()
    # Version 1 does not record that these were off, because that was the default.
    return flags | ({"--split", "--protect"} if entry.format_version == 1 else set())


def _skips(identity: dict[str, str]) -> bool:
    return identity.items() >= identity_of({"--on-error": "skip"}).items()


def _from_version_1(progress: Progress, content: bytes) -> Progress:
    """Version 1 names only one row: the first with characters that the model cannot read."""
    first = msgspec.json.decode(content)["progress"]["tally"].get("first_unknown")
    places: dict[str, tuple[str, ...]] = {"with_unknown": (f"input {first}",)} if first else {}
    return replace(progress, tally=replace(progress.tally, places=places))


class Journal:
    def __init__(self, file: Path, identity: dict[str, str]) -> None:
        self.folder = file.parent
        self._file = file
        self._identity = identity

    @property
    def exists(self) -> bool:
        return self._file.exists()

    def read(self) -> Stored:
        """Read the journal, and refuse that of another job."""
        content = self._file.read_bytes()
        try:
            entry = msgspec.json.decode(content, type=_Entry)
        except msgspec.DecodeError:
            entry = None
        if entry is None or entry.format_version not in (1, FORMAT_VERSION):
            raise unreadable_error(self._file)
        names = entry.identity | self._identity
        begins_to_skip = entry.finished is None and _skips(self._identity) and not _skips(entry.identity)
        may_differ = (_flags_that_may_be_added(entry) - entry.identity.keys()) | {"--timeout"}
        if begins_to_skip:
            may_differ.add("--on-error")
        if changed := [
            name for name in names if entry.identity.get(name) != self._identity.get(name) and name not in may_differ
        ]:
            raise changed_error(changed)
        progress = _from_version_1(entry.progress, content) if entry.format_version == 1 else entry.progress
        return Stored(progress, entry.finished, begins_to_skip)

    def write(self, progress: Progress, finished: FileInfo | None = None) -> None:
        with replacing(self._file) as file:
            file.write(msgspec.json.encode(_Entry(FORMAT_VERSION, self._identity, progress, finished)))

    def forget(self) -> None:
        self._file.unlink(missing_ok=True)


@contextmanager
def open_journal(output: Path, identity: dict[str, str], required: bool) -> Iterator[Journal | None]:
    """Open and lock the journal. Yield None if it cannot be created and is not `required`."""
    file = progress_folder(output) / "journal.json"
    with locking(file, output, required) as is_usable:
        yield Journal(file, identity) if is_usable else None


def progress_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.resume")


@contextmanager
def locking(file: Path, output: Path, required: bool) -> Iterator[bool]:
    """Create and lock the folder of a job's progress `file`. Yield False if that fails and it is not `required`.

    Afterwards the folder is removed, unless it holds the file.
    """
    from filelock import FileLock, Timeout

    folder = file.parent
    try:
        folder.mkdir(mode=0o700, exist_ok=True)  # it may hold rows of a private output
        (folder / "lock").touch()
    except OSError as error:
        if required:
            raise InputError(
                f"Cannot keep the job's progress beside {output}: {error.strerror}. Choose another -o."
            ) from None
        yield False
        return
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a file system without locks
            try:
                held.enter_context(FileLock(folder / "lock", timeout=0))
            except Timeout:
                raise InputError(f"Another job is writing {output}. Wait for it, or stop it.") from None
        try:
            yield True
        finally:
            held.close()
            if not file.exists():
                shutil.rmtree(folder, ignore_errors=True)
