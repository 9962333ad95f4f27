"""Folders for unfinished work. Each is locked while its process lives, so the next can sweep up after a kill."""

import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LOCK = "specdec.lock"
_STARTED = "specdec.started"  # made after the lock is taken, and still there when the work has been moved away
_SECONDS_TO_LOCK = 60  # a younger folder that has not started may be about to take its lock
_DISCARDED = "specdec-discarded"  # the label of a folder that is being removed
_NAME = re.compile(r"\.(.*)\.[0-9a-f]{8}\.partial", re.DOTALL)


@contextmanager
def scratch_folder(parent: Path | None = None, label: str = "specdec") -> Iterator[Path]:
    """An empty folder that is removed afterwards. It is hidden in `parent`, or among the system's temporary files."""
    from filelock import FileLock  # it loads asyncio, which reading a bundle does not need

    parent = Path(tempfile.gettempdir()) if parent is None else parent
    sweep(parent, label)
    holder = parent / _new_name(label)
    holder.mkdir(mode=0o700)
    try:
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):  # a file system without locks, where nothing is swept either
                held.enter_context(FileLock(holder / _LOCK))
            (holder / _STARTED).touch()
            (holder / "work").mkdir()
            yield holder / "work"
    finally:
        _discard(holder)


def is_scratch(path: Path, label: str | None = None) -> bool:
    """One that was killed before it took its lock is known only by its `label`, or by being empty."""
    found = _NAME.fullmatch(path.name)
    if not found or path.is_symlink() or not path.is_dir():
        return False
    if found[1] in (label, _DISCARDED):
        return True
    return (path / _LOCK).exists() or (path / _STARTED).exists() or not any(path.iterdir())


def sweep(parent: Path, label: str) -> None:
    """Remove the scratch folders whose process has died."""
    from filelock import FileLock

    for folder in list(parent.glob(".*.partial")):
        with suppress(OSError, NotImplementedError):  # it is in use, or another user's
            if not is_scratch(folder, label):
                continue
            if folder.name.startswith(f".{_DISCARDED}."):
                shutil.rmtree(folder, ignore_errors=True)
            elif not _may_be_starting(folder):
                with FileLock(folder / _LOCK, timeout=0):
                    pass  # its process is gone, so no one will lock it again
                _discard(folder)


def _new_name(label: str) -> str:
    return f".{label}.{uuid.uuid4().hex[:8]}.partial"


def _discard(folder: Path) -> None:
    """Rename it first. Half removed under its own name, it would look like a folder that is starting."""
    with suppress(OSError):  # a full disk may refuse even that
        folder = folder.rename(folder.with_name(_new_name(_DISCARDED)))
    shutil.rmtree(folder, ignore_errors=True)


def _may_be_starting(folder: Path) -> bool:
    started = any(path.name != _LOCK for path in folder.iterdir())
    return not started and time.time() - folder.stat().st_mtime < _SECONDS_TO_LOCK
