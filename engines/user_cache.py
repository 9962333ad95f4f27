"""Caches that only save time live outside the bundle, which may be read-only. Losing one is harmless."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from specdec.engines.atomic import replacing


def cache_file(name: str) -> Path | None:
    """Where to keep `name`, or None if there is nowhere to write."""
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
