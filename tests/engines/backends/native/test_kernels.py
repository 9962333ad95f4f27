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


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    """Check one instruction set's kernels, and return the digest of their results."""

    @functools.cache
    def check(name, emulated=False):
        compiler, runner, flags = "c++", [], []
        runs_here = name in need_kernels() and not emulated
        if SANITIZED:
            flags += ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        if not runs_here and (SANITIZED or platform.machine() != "x86_64"):
            pytest.skip("only x86 emulates the others, and without sanitizers")
        if name == "avx2":
            symbol, flags = "kAvx2", flags + AVX2
        elif name == "avx512-vnni":
            skip_unless(runs_here or Path("/usr/include/simde").is_dir(), "needs SIMDe")
            symbol, flags = "kAvx512Vnni", flags + (AVX512 if runs_here else SIMDE)
        else:
            symbol, flags = "kArmDot", flags + ARM
            if not runs_here:
                compiler, runner = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-cpu", "neoverse-n1"]
                flags.append("-static")
        need_programs(compiler, *runner[:1])
        program = tmp_path_factory.mktemp(name) / "check"
        sources = HERE / "check_kernels.cpp", CPP / "kernels" / f"{name.replace('-', '_')}.cpp"
        common = *BUILD["FLAGS"], f"-I{CPP}", f"-DKERNELS={symbol}"
        subprocess.run([compiler, *common, *flags, *sources, "-o", program], check=True)
        done = subprocess.run([*runner, program], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return check


@pytest.mark.parametrize("kernels", [["avx2"], ["avx512-vnni"], ["avx512-vnni", "emulated"], ["arm-dot"]], ids=" ".join)
def test_kernels_match_the_reference_and_each_others_bits(digest, kernels):
    assert int(digest(*kernels), 16) == int(digest(need_kernels()[-1]), 16) != 0
