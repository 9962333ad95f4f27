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
_SECONDS_TO_LOCK = 60  # a younger folder with no work in it may be about to take its lock
_NAME = re.compile(r"\.(.*)\.[0-9a-f]{8}\.partial", re.DOTALL)


@contextmanager
def scratch_folder(parent: Path | None = None, label: str = "specdec") -> Iterator[Path]:
    """An empty folder that is removed afterwards. It is hidden in `parent`, or among the system's temporary files."""
    from filelock import FileLock  # it loads asyncio, which reading a bundle does not need

    parent = Path(tempfile.gettempdir()) if parent is None else parent
    _sweep(parent, label)
    holder = parent / f".{label}.{uuid.uuid4().hex[:8]}.partial"
    holder.mkdir(mode=0o700)
    try:
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):  # a file system without locks, where nothing is swept either
                held.enter_context(FileLock(holder / _LOCK))
            (holder / "work").mkdir()
            yield holder / "work"
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def is_scratch(path: Path, label: str | None = None) -> bool:
    """One that was killed before it took its lock is known only by its `label`, or by being empty."""
    found = _NAME.fullmatch(path.name)
    if not found or path.is_symlink() or not path.is_dir():
        return False
    return found[1] == label or (path / _LOCK).exists() or not any(path.iterdir())


def _sweep(parent: Path, label: str) -> None:
    """Remove the scratch folders whose process has died."""
    from filelock import FileLock

    for folder in list(parent.glob(".*.partial")):
        with suppress(OSError, NotImplementedError):  # it is in use, or another user's
            if is_scratch(folder, label) and not _may_be_starting(folder):
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder, ignore_errors=True)


def _may_be_starting(folder: Path) -> bool:
    has_work = any(path.name != _LOCK for path in folder.iterdir())
    return not has_work and time.time() - folder.stat().st_mtime < _SECONDS_TO_LOCK
