"""The layering, and what an install without extras can do."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from specdec import runtime
from specdec.engines.errors import install_command

ROOT = Path(__file__).parent.parent
LAYERS = ["engines", "runtime", "export", "tools", "cli"]
EXTRAS = ["torch", "transformers", "onnx", "polygraphy", "fastapi", "matplotlib", "sacrebleu", "sacremoses"]
WITHOUT_EXTRAS = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}));"


def sources():
    return [file.relative_to(ROOT) for layer in LAYERS for file in (ROOT / layer).rglob("*.py")]


def nodes(file):
    return ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8")))


def imports(file):
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_file(name):
    """The file that holds `specdec.a.b.c`, which may be a module, a package or a name in either."""
    parts = name.split(".")[1:]
    while parts:
        for file in (Path(*parts).with_suffix(".py"), Path(*parts, "__init__.py")):
            if (ROOT / file).is_file():
                return file
        parts.pop()
    return None


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_one_way_and_only_export_tools_and_its_own_back_end_import_torch(layer):
    forbidden = [f"specdec.{above}" for above in LAYERS[LAYERS.index(layer) + 1 :]]
    forbidden += [] if layer in ("export", "tools") else ["transformers"]
    for file in (file for file in sources() if file.parts[0] == layer):
        may_use_torch = layer in ("export", "tools") or file.parent == Path("engines/backends/gpu/pytorch")
        refused = tuple(forbidden if may_use_torch else [*forbidden, "torch"])
        assert not [name for name in imports(file) if name.startswith(refused)], file


def test_no_two_folders_or_files_import_each_other_however_indirectly():
    order = graphlib.TopologicalSorter()
    for file in sources():
        for other in filter(None, (imported_file(name) for name in imports(file) if name.startswith("specdec."))):
            if other != file:
                apart = next(
                    depth for depth, (a, b) in enumerate(zip(file.parts, other.parts, strict=False), 1) if a != b
                )
                order.add(Path(*file.parts[:apart]), Path(*other.parts[:apart]))
    ordered = list(order.static_order())  # raises at a circle, and names it
    assert ordered.index(Path("runtime/loop")) < ordered.index(Path("runtime/search"))


def test_the_loop_knows_no_back_end_drafter_search_or_scheduler():
    loop = {file for file in sources() if file.parts[:2] == ("runtime", "loop")}
    imported = {imported_file(name) for file in loop for name in imports(file) if name.startswith("specdec.")}
    assert {file.as_posix() for file in imported - loop} == {
        "engines/errors.py",
        "engines/verifier/contract.py",
        "engines/verifier/logits.py",
        "engines/verifier/slots.py",
        "runtime/options/__init__.py",
        "runtime/result.py",
    }


def test_every_public_class_documents_its_members_for_help():
    for name in runtime.__all__:
        public = getattr(runtime, name)
        assert public.__doc__ and not public.__doc__.startswith(f"{name}("), name  # a dataclass makes that one up
        fields = getattr(public, "__annotations__", [])
        assert [field for field in fields if f" {field}: " not in public.__doc__] == [], name
        methods = inspect.getmembers(public, lambda each: inspect.isfunction(each) or isinstance(each, property))
        assert [key for key, method in methods if not key.startswith("_") and not method.__doc__] == [], name


def test_import_specdec_loads_the_runtime_only_when_it_is_used(tmp_path):
    code = """
import sys, specdec
assert "specdec.runtime" not in sys.modules and "numpy" not in sys.modules
assert {"Decoder", "runtime"} <= set(dir(specdec)) and not hasattr(specdec, "Encoder")
assert specdec.Decoder is specdec.runtime.Decoder and "torch" not in sys.modules
print(specdec.__version__)
"""
    for command in (["-c", code], ["-m", "specdec", "--version"]):
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True, cwd=tmp_path)
        assert (done.stdout.strip(), done.stderr) == (version("specdec-export"), "")


def test_no_test_imports_another():
    tests = [file.relative_to(ROOT) for file in (ROOT / "tests").rglob("*.py")]
    assert not [(file, name) for file in tests for name in imports(file) if re.search(r"(^|\.)test_", name)]


def without_extras(entry, *arguments):
    code = f"{WITHOUT_EXTRAS} from specdec.cli.main import {entry}; sys.exit({entry}())"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, encoding="utf-8")


def test_the_runtime_needs_no_extra(zoo):
    done = without_extras("main", "run", zoo.bundle("t5-v1.1"), "Some text.", "--max-new-tokens", 5)
    assert done.stdout == zoo.decoder("t5-v1.1").generate("Some text.", max_new_tokens=5).text + "\n"


def test_a_missing_extra_prints_the_line_that_installs_it(zoo, tmp_path):
    exporting = without_extras("export_main", zoo.folder("t5"), "-o", tmp_path / "bundle")
    verifying = without_extras("main", "verify", zoo.bundle("t5"), "--against", zoo.folder("t5"), "-i", "-")
    serving = without_extras("main", "serve", zoo.bundle("t5"))
    for done, extra in ((exporting, "export"), (verifying, "export"), (serving, "serve")):
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert f"needs the {extra} extra: {install_command(extra)}" in done.stderr
