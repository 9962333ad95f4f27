"""Export writes the same weights, graphs and programs on any CPU, and with any number of threads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import tiny
from support.exporting import export_unchecked

from specdec.export.graphs import screen
from specdec.export.model.repeatable import exact_linear

# The oldest instructions in torch and in its math library, and another way to divide the work.
OTHER_CPU = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "3"}
if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
    OTHER_CPU["MKL_VML_DEBUG_CPU_TYPE"] = "3"  # on AMD, only this gives the library another version of exp
EXPORT_ALL = """
import json, sys
from support.exporting import export_unchecked
from specdec.export.graphs import screen
screen._MAX_SCORED_SHARE = 1.0
for job in json.loads(sys.argv[1]):
    export_unchecked(**job)
"""


def test_another_cpu_writes_the_same_files(lab, whisper, tmp_path, monkeypatch):
    monkeypatch.setattr(screen, "_MAX_SCORED_SHARE", 1.0)  # or a random model would get no screen
    large_head = tiny.save(tiny.make_model("bart", vocab_size=4203, d_model=96), "bart", tmp_path / "model")
    cases = {
        "bart": (large_head, "int8"),
        "whisper": (whisper.folder(), "int8"),
        "attached": (lab.drafter("bart", "attached"), "fp32"),
        "independent": (lab.drafter("t5-v1.1", "independent"), "fp16"),
    }

    def jobs(side):
        return [
            {"model": str(model), "output": str(tmp_path / side / name), "precision": precision, "engines": "none"}
            for name, (model, precision) in cases.items()
        ]

    environment = os.environ | OTHER_CPU | {"PYTHONPATH": str(Path(tiny.__file__).parents[1])}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", EXPORT_ALL, json.dumps(jobs("there"))], env=environment
    ) as other:
        for job in jobs("here"):
            export_unchecked(**job)
    assert other.returncode == 0
    assert "coded_head" in (tmp_path / "here/bart/verifier.native.json").read_text()
    files = [file.relative_to(tmp_path / "here") for file in sorted(tmp_path.glob("here/*/*"))]
    assert {file.parent.name for file in files if file.name == "weights.bin"} == cases.keys()
    assert not [
        str(file)
        for file in files
        if (tmp_path / "here" / file).read_bytes() != (tmp_path / "there" / file).read_bytes()
    ]


@pytest.mark.parametrize("width", [1, 255, 4096])
def test_an_exact_product_is_accurate_and_ignores_the_order_of_its_sums(width):
    torch.manual_seed(0)
    x = torch.randn(300, width) * 10.0 ** torch.randint(-20, 20, (300, 1))
    x[0] = 0
    weight, order = torch.randn(7, width), torch.randperm(width)
    found = exact_linear(x, weight)
    assert found.numpy().tobytes() == exact_linear(x[:, order], weight[:, order]).numpy().tobytes()
    expected = x.double() @ weight.double().T
    assert ((found - expected).norm(dim=1) <= 2e-5 * expected.norm(dim=1)).all()
