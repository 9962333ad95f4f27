"""Set up .venv and run a task in it. This script needs nothing but Python.

python dev.py set_up           only set up
python dev.py demo             export t5-small, summarize the sample articles, and measure the gain
python dev.py test [ARGS]      run the tests; ARGS go to pytest
python dev.py lint             run ruff, mypy and clang-format
python dev.py install          install from a wheel, and from git without a compiler, and check that both work
python dev.py sanitize         run the extension's tests under AddressSanitizer and UBSan (Linux, GCC)
python dev.py build_sanitized  only build the extension that `sanitize` tests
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
NATIVE = "engines/backends/native"
SANITIZED = ROOT / "build" / "sanitized"

# torch's idle threads spin. If another process needs their core, two threads are many times slower than one.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def run(*command: str | Path, cwd: Path = ROOT, **environment: str) -> None:
    print("$", Path(command[0]).name, *command[1:], flush=True)
    if status := subprocess.run(command, cwd=cwd, env=os.environ | environment).returncode:
        sys.exit(status)


def cpp_files(folder: str) -> list[Path]:
    return sorted(file.relative_to(ROOT) for file in (ROOT / folder).rglob("*") if file.suffix in (".c", ".cpp", ".h"))


def set_up() -> None:
    """Install into .venv, unless it is up to date. pip builds the extension, so a change to the C++ installs again."""
    stamp = ROOT / ".venv" / "installed-from"
    wanted = b"".join((ROOT / file).read_bytes() for file in ("pyproject.toml", "setup.py", *cpp_files(NATIVE)))
    if not stamp.exists() or stamp.read_bytes() != wanted:
        if Path(sys.prefix).resolve() != ROOT / ".venv":  # a running Python cannot be overwritten
            venv.create(ROOT / ".venv", with_pip=True, upgrade_deps=True)  # a recent pip resolves twice as fast
        for stale in (ROOT / NATIVE).glob("_native*.so"):
            stale.unlink()
        run(BIN / "python", "-m", "pip", "install", "--quiet", "--editable", ".[dev]")
        # faster-whisper needs ONNX Runtime's CPU wheel, which would overwrite the GPU wheel. [dev] has its other needs.
        run(BIN / "python", "-m", "pip", "install", "--quiet", "--no-deps", "faster-whisper>=1.2")
        if not any((ROOT / NATIVE).glob("_native*.so")):
            print("The native-cpu back end was not built. To see why, run: .venv/bin/python setup.py build_ext")
        stamp.write_bytes(wanted)


def demo() -> None:
    bundle = "bundles/t5-small"
    articles = "examples/articles.jsonl"
    flags = "--engines", "none", "--prefix", "summarize: ", "--force"
    run(BIN / "specdec-export", "google-t5/t5-small", "-o", bundle, *flags)
    run(BIN / "specdec", "run", bundle, "-i", articles)
    run(BIN / "specdec", "bench", bundle, "-i", articles)


def test() -> None:
    two_processes = "--numprocesses=2", "--dist=worksteal"
    run(BIN / "python", "-P", "-m", "pytest", *two_processes, *sys.argv[2:], **ONE_THREAD)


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
    run(
        BIN / "clang-format", "--dry-run", "--Werror", *cpp_files(NATIVE), *cpp_files("tests"), *cpp_files("benchmarks")
    )


def build_sanitized() -> None:
    """Build in a small environment of its own, so that CI can do this while pip is still setting up .venv."""
    python = SANITIZED / "venv" / SCRIPTS / "python"
    if not python.exists():
        venv.create(SANITIZED / "venv", with_pip=True)
    run(python, "-m", "pip", "install", "--quiet", "pybind11>=3.0", "setuptools>=77")
    folders = "--build-lib", SANITIZED, "--build-temp", SANITIZED / "objects"
    run(python, "setup.py", "--quiet", "build_ext", *folders, SPECDEC_SANITIZE="1", SPECDEC_REQUIRE_NATIVE="1")


def sanitize() -> None:
    build_sanitized()
    (extension,) = (SANITIZED / "specdec" / NATIVE).glob("_native*.so")
    # Python is not built with the sanitizers, so their libraries must be preloaded. Python also leaks on purpose.
    libraries = (
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1"}
    tiny_models_only = "-m", "not hub"  # real ones take minutes here
    tests = "-m", "pytest", "--capture=sys", *tiny_models_only, f"tests/{NATIVE}", *sys.argv[2:]
    run(BIN / "python", "-P", *tests, SPECDEC_SANITIZED_EXTENSION=str(extension), **environment, **ONE_THREAD)


def install() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        python = scratch / "venv" / SCRIPTS / "python"
        pip = python, "-m", "pip"
        bundle = scratch / "bundle"
        flags = "--engines", "none", "--default", "max_new_tokens=16"
        run(BIN / "specdec-export", "google-t5/t5-small", "-o", bundle, *flags, **ONE_THREAD)
        run(BIN / "python", "-m", "build", "--quiet", "--outdir", scratch)
        venv.create(scratch / "venv", with_pip=True)
        no_compiler = {"CC": "no-compiler", "CXX": "no-compiler", "SPECDEC_REQUIRE_NATIVE": ""}
        notices = {next(scratch.glob("*.whl")): "with native-cpu", f"git+{ROOT.as_uri()}": "was not built"}
        for source, notice in notices.items():
            run(*pip, "install", "--quiet", source, cwd=scratch, **no_compiler)
            command = python.with_name("specdec"), "run", "bundle", "translate English to German: Good morning."
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            print(done.stderr + done.stdout, end="", flush=True)
            if done.returncode or notice not in done.stderr:
                sys.exit(f"Expected the command to succeed, and to print: {notice}")
            run(python, "-m", "specdec", "bench", bundle, "-i", "examples/articles.jsonl", "--limit", "1")
            run(*pip, "uninstall", "--quiet", "--yes", "specdec-export", cwd=scratch)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (set_up, demo, test, lint, install, sanitize, build_sanitized)}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036 (nothing has checked the version yet)
        sys.exit("specdec-export needs Python 3.11 or later.")
    if sys.argv[1] != "build_sanitized":
        set_up()
    tasks[sys.argv[1]]()
