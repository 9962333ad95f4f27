"""Write a changed manifest with a valid checksum, as a faulty export would."""

import json

from specdec.engines.bundle.files import _checksum


def write_with_checksum(folder, manifest):
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": _checksum(json.dumps(manifest).encode())}))
