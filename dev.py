"""Set up .venv and run a task in it. Needs only Python.

python dev.py demo         export t5-small, summarize the sample articles, and measure the gain
python dev.py test [ARGS]  run the tests; ARGS go to pytest
python dev.py lint         run ruff and mypy
python dev.py install      check that a wheel and a git URL each install and run outside the checkout
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
BIN = ROOT / ".venv" / SCRIPTS


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    print("$", Path(command[0]).name, *command[1:], flush=True)
    if status := subprocess.run(command, cwd=cwd).returncode:
        sys.exit(status)


def set_up() -> None:
    stamp = ROOT / ".venv" / "installed-from.toml"
    wanted = (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != wanted:
        venv.create(ROOT / ".venv", with_pip=True)
        run(BIN / "python", "-m", "pip", "install", "--quiet", "--editable", ".[dev]")
        stamp.write_bytes(wanted)


def demo() -> None:
    bundle = "bundles/t5-small"
    articles = "examples/articles.jsonl"
    flags = "--precision", "int8", "--prefix", "summarize: ", "--force"
    run(BIN / "specdec-export", "google-t5/t5-small", "-o", bundle, *flags)
    run(BIN / "specdec", "run", bundle, "-i", articles)
    run(BIN / "specdec", "bench", bundle, "-i", articles)


def test() -> None:
    run(BIN / "python", "-P", "-m", "pytest", *sys.argv[2:])


def lint() -> None:
    links = ROOT / ".mypy_path" / "specdec"  # mypy cannot follow setuptools' mapping of folders to package names
    links.mkdir(parents=True, exist_ok=True)
    for name in ("cli", "engines", "export", "runtime", "tools", "package/__init__.py", "package/__main__.py"):
        source = ROOT / name
        link = links / source.name
        if not link.exists():
            link.symlink_to(Path("..", "..", name), target_is_directory=source.is_dir())
    run(BIN / "ruff", "check", ".")
    run(BIN / "ruff", "format", "--check", ".")
    run(BIN / "mypy", "-p", "specdec")


def install() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        python = scratch / "venv" / SCRIPTS / "python"
        pip = python, "-m", "pip"
        run(BIN / "specdec-export", "google-t5/t5-small", "-o", scratch / "bundle", "--precision", "int8")
        run(BIN / "python", "-m", "build", "--quiet", "--outdir", scratch)
        venv.create(scratch / "venv", with_pip=True)
        for source in (str(next(scratch.glob("*.whl"))), f"git+{ROOT.as_uri()}"):
            run(*pip, "install", "--quiet", source, cwd=scratch)
            run(python.with_name("specdec"), "run", "bundle", "translate English to German: Good morning.", cwd=scratch)
            run(python, "-m", "specdec", "bench", scratch / "bundle", "-i", "examples/articles.jsonl", "--limit", "1")
            run(*pip, "uninstall", "--quiet", "--yes", "specdec-export", cwd=scratch)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (demo, test, lint, install)}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036 (this file runs before anything has checked)
        sys.exit("specdec-export needs Python 3.11 or later.")
    set_up()
    tasks[sys.argv[1]]()
