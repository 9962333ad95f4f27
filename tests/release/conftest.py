import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def unpack():
    """`unpack(1, folder)` or `unpack(7, folder)` unpacks the files of the release with that bundle format."""

    def unpack(release, folder):
        with tarfile.open(Path(__file__).with_name(f"format_{release}.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
        return folder

    return unpack
