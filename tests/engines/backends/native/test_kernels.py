"""Every instruction set's kernels against one plain reference, emulated where this CPU lacks the instructions."""

import functools
import os
import platform
import runpy
import subprocess
from pathlib import Path

import pytest
from support.native import need_kernels, need_programs, skip_unless

HERE = Path(__file__).parent / "cpp"
ROOT = Path(__file__).parents[4]
BUILD = runpy.run_path(str(ROOT / "setup.py"))
CPP = ROOT / BUILD["CPP"]
AVX2, AVX512, ARM = BUILD["X86"]["avx2.cpp"], BUILD["X86"]["avx512_vnni.cpp"], BUILD["ARM"]["arm_dot.cpp"]
# Optimizing SIMDe or a sanitizer's checks takes up to a minute, and the program runs for under a second without.
SIMDE = [*AVX2, "-O0", "-Wno-psabi", "-include", HERE / "simde_intrinsics.h"]
SANITIZED = bool(os.environ.get("SPECDEC_SANITIZED_EXTENSION"))


def check_kernels(name, runs_here, result):
    """Build and run the check of one instruction set's kernels, and write the digest of their results to `result`."""
    compiler, runner, flags = "c++", [], list(BUILD["FLAGS"])
    if SANITIZED:
        flags += ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    if name == "avx2":
        symbol, instructions = "kAvx2", AVX2
    elif name == "avx512-vnni":
        skip_unless(runs_here or Path("/usr/include/simde").is_dir(), "needs SIMDe")
        symbol, instructions = "kAvx512Vnni", AVX512 if runs_here else SIMDE
    else:
        symbol, instructions = "kArmDot", ARM
        if not runs_here:
            compiler, runner = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-cpu", "neoverse-n1"]
            flags.append("-static")
    need_programs(compiler, *runner[:1])
    compile_ = compiler, *flags, f"-I{CPP}"
    checker, program = f"{result}.o", f"{result}.check"
    unoptimized = "-O0", f"-DKERNELS={symbol}", "-c", HERE / "check_kernels.cpp"  # only the kernels need -O3
    subprocess.run([*compile_, *unoptimized, "-o", checker], check=True)
    kernels = CPP / "kernels" / f"{name.replace('-', '_')}.cpp"
    subprocess.run([*compile_, *instructions, checker, kernels, "-o", program], check=True)
    done = subprocess.run([*runner, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result.write_text(done.stdout)


@pytest.fixture
def digest(made_once):
    def of(name, emulated=False):
        runs_here = name in need_kernels() and not emulated
        if not runs_here and (SANITIZED or platform.machine() != "x86_64"):
            pytest.skip("only x86 emulates the others, and without sanitizers")
        return made_once(f"kernels-{name}-{runs_here}", functools.partial(check_kernels, name, runs_here)).read_text()

    return of


@pytest.mark.parametrize("kernels", [["avx2"], ["avx512-vnni"], ["avx512-vnni", "emulated"], ["arm-dot"]], ids=" ".join)
def test_kernels_match_the_reference_and_each_others_bits(digest, kernels):
    assert int(digest(*kernels), 16) == int(digest(need_kernels()[-1]), 16) != 0
