import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path):
    """A fresh copy of the files that release d3edbca wrote."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"
