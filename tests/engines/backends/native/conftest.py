import importlib.util
import os
import sys
import tarfile
from functools import partial
from pathlib import Path

import pytest
from support import tiny

from specdec.engines.backends import native
from specdec.export import export

# The build that `dev.py sanitize` made takes the place of the usual one.
if sanitized := os.environ.get("SPECDEC_SANITIZED_EXTENSION"):
    spec = importlib.util.spec_from_file_location(f"{native.__name__}._native", sanitized)
    assert spec.name not in sys.modules
    native._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native._native)

LIMITS = {"max_source_length": 32, "max_target_length": 24, "max_batch_size": 3, "draft_lengths": [4]}


@pytest.fixture(scope="session")
def released(made_once):
    """The first release's files. Its drafters have learnt their task, and its sizes fill no whole vector."""

    def unpack(folder):
        with tarfile.open(Path(__file__).parents[3] / "release/format_1.tar.xz") as archive:
            archive.extractall(folder, filter="data")

    return made_once("native-released", unpack)


@pytest.fixture(scope="session")
def drafting(released, pair, made_once):
    """A bundle for each convention of drafter, made once."""

    def make(design, precision, path):
        model, drafter = released / "model", released / f"{design}.pt"
        if design == "autoregressive":
            model = drafter = tiny.save(tiny.make_model("bart-scaled"), "bart", path.with_name(f"{path.name}-model"))
        if design == "block":
            model, drafter = pair[:2]
        export(model, path, drafter=drafter, precision=precision, engines="none", **LIMITS)

    return lambda design, precision="int8": made_once(f"native-{design}-{precision}", partial(make, design, precision))
