"""A bundle of format 6 still opens on every back end, and gives the ids that it gave.

format_6.tar.xz is format 1's attached.pt, exported in int8 at the limits of make_format_1.py by commit ecb1b81.
"""

import json
import tarfile
from pathlib import Path

RECORDED = json.loads(Path(__file__).with_name("format_1.json").read_text())


def test_a_bundle_gives_its_ids(open_decoder, tmp_path):
    with tarfile.open(Path(__file__).with_name("format_6.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    decoder = open_decoder(tmp_path / "attached-int8")
    assert decoder.manifest.format_version == 6
    cases = [case for case in RECORDED["cases"] if case["bundle"] == "attached-int8"]
    assert len(cases) == 3
    for case in cases:
        results = decoder.generate_batch(RECORDED["sources"], **case["options"])
        assert [result.token_ids for result in results] == case["ids"]
