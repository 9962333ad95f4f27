"""Files that are replaced whole, and where caches go."""

import sys

import pytest

from specdec.engines.storage import read_cache, replacing, write_cache


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"old")]
    with replacing(path) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"new")]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG is Linux's")
def test_caches_go_to_the_users_folder_and_losing_them_is_harmless(tmp_path, monkeypatch):
    monkeypatch.delenv("SPECDEC_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_cache("kernels", b"compiled")
    assert (tmp_path / "specdec/kernels").read_bytes() == read_cache("kernels") == b"compiled"
    monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path / "specdec/kernels/below a file"))
    write_cache("kernels", b"lost")
    assert read_cache("kernels") == b""
