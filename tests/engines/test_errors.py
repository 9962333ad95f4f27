"""The install commands that errors print."""

import importlib.metadata
import shlex
import shutil
import sys
from pathlib import Path

from specdec.engines.errors import MissingExtraError, install_command, pip_command


def test_an_install_command_lists_the_dependencies_of_extras_and_never_this_package(monkeypatch):
    declared = [
        "numpy>=1.26",
        'onnxruntime; python_version >= "3"',
        'uvicorn[standard]>=0.30; extra == "serve"',
        'pywin; sys_platform == "none" and extra == "serve"',
        'specdec-export[serve]; extra == "ray"',
        'ray>=2; extra == "ray"',
        'av; extra == "speech"',
    ]
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: declared)
    command = install_command("ray", "serve", on_another_machine=True)
    assert command == 'pip install "uvicorn[standard]>=0.30" "ray>=2"'


def test_a_missing_extra_names_its_real_dependencies():
    words = shlex.split(str(MissingExtraError("Exporting", "export")).partition("extra: ")[2])
    names = {word.partition(">=")[0] for word in words[words.index("install") + 1 :]}
    assert {"torch", "transformers"} <= names and not [name for name in names if "specdec" in name]


def test_a_checkout_that_was_never_installed_is_named_by_its_folder(monkeypatch):
    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "requires", not_installed)
    folder, _, extras = shlex.split(install_command("export", "speech"))[-1].rpartition("[")
    assert extras == "export,speech]" and (Path(folder) / "pyproject.toml").is_file()


def test_plain_pip_is_named_only_if_it_belongs_to_this_environment(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/env/bin/python")
    monkeypatch.setattr(shutil, "which", {"pip": "/env/bin/pip"}.get)
    assert pip_command("install") == "pip install"
    monkeypatch.setattr(shutil, "which", {"pip": "/usr/bin/pip"}.get)
    assert pip_command("install") == "/env/bin/python -m pip install"
    monkeypatch.setattr(shutil, "which", {"uv": "/usr/bin/uv"}.get)
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    assert pip_command("install") == "uv pip install --python /env/bin/python"
