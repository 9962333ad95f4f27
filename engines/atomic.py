"""Write a file so that a reader, or a crash, finds the old content or the new and never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from specdec.engines.scratch import scratch_folder


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write to, which takes the place of `path` if the block succeeds."""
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
