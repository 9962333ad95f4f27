"""Change a manifest as a faulty export might have written it, so that its checksum still holds."""

import json

from specdec.engines.bundle.files import _checksum


def write_with_checksum(folder, manifest):
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": _checksum(json.dumps(manifest).encode())}))
