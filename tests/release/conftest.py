import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """`stored(1)` or `stored(7)` unpacks what the release with that bundle format wrote, into the working folder."""
    monkeypatch.chdir(tmp_path)

    def unpack(bundle_format):
        with tarfile.open(Path(__file__).with_name(f"format_{bundle_format}.tar.xz")) as archive:
            archive.extractall(filter="data")

    return unpack
