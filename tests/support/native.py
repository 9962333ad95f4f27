"""What the tests of the native-cpu back end need of this machine. CI has all of it, and skips nothing."""

import json
import os
import shutil

import pytest
from msgspec.structs import replace

from specdec.engines.backends.native.backend import choose_kernels
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.files import describe_file, write_manifest
from specdec.engines.errors import DeviceError


def skip_unless(present, reason):
    if not present:
        (pytest.fail if os.environ.get("SPECDEC_REQUIRE_NATIVE") else pytest.skip)(reason)


def need_programs(*names):
    for name in names:
        skip_unless(shutil.which(name), f"needs {name}")


def need_kernels():
    """Skip unless the extension runs here. Return the names of the kernels that this CPU supports."""
    try:
        choose_kernels()
    except DeviceError as error:
        skip_unless(False, str(error))
    from specdec.engines.backends.native._native import supported_kernels

    return supported_kernels()


def rewrite(folder, name, program):
    """Replace a program and update its checksum, as if export had written a wrong program."""
    manifest = Bundle.open(folder).manifest
    (folder / name).write_text(json.dumps(program))
    write_manifest(folder, replace(manifest, files=manifest.files | {name: describe_file(folder / name)}))
