"""Write to disk safely: replace a file atomically, work in scratch folders, and keep the user's cache.

A scratch folder is locked while its process lives. If the process is killed, the next one removes the folder.
"""

import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

_LOCK = "specdec.lock"
_STARTED = "specdec.started"  # made once the lock is taken; it stays when the work has been moved away
_SECONDS_TO_LOCK = 60  # a younger folder that has not started may be about to take its lock
_DISCARDED = "specdec-discarded"  # the label of a folder that is being removed
_NAME = re.compile(r"\.(.*)\.[0-9a-f]{8}\.partial", re.DOTALL)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block succeeds. A reader, or a crash, never finds half a file."""
    with scratch_folder(path.parent) as scratch:
        partial = scratch / path.name
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)


def sync(path: Path) -> None:
    """Wait until the file's content is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def scratch_folder(parent: Path | None = None, label: str = "specdec") -> Iterator[Path]:
    """Yield an empty folder, and remove it afterwards. It is hidden in `parent`, by default the temporary folder."""
    from filelock import FileLock  # imported here: it loads asyncio, which reading a bundle does not need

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
    """Tell whether `path` is a scratch folder. One that never took its lock must have this `label`, or be empty."""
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
    """Rename a scratch folder, then remove it. Half removed under its old name, it would seem to be starting."""
    with suppress(OSError):  # a full disk may refuse even that
        folder = folder.rename(folder.with_name(_new_name(_DISCARDED)))
    shutil.rmtree(folder, ignore_errors=True)


def _may_be_starting(folder: Path) -> bool:
    started = any(path.name != _LOCK for path in folder.iterdir())
    return not started and time.time() - folder.stat().st_mtime < _SECONDS_TO_LOCK


def cache_file(name: str) -> Path | None:
    """Return the path of `name` in the user's cache, or None if that cannot be written to.

    The cache is outside the bundle, which may be read-only. Its files only save time, so losing one is harmless.
    """
    try:
        folder = Path(os.environ.get("SPECDEC_CACHE") or platformdirs.user_cache_dir("specdec", appauthor=False))
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder / name if os.access(folder, os.W_OK) else None


def read_cache(name: str) -> bytes:
    path = cache_file(name)
    with suppress(OSError):
        return path.read_bytes() if path else b""
    return b""


def write_cache(name: str, content: bytes) -> None:
    if path := cache_file(name):
        with suppress(OSError), replacing(path) as file:  # other processes may be reading it
            file.write(content)
