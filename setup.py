"""Find the packages, and build the C++ extension of the native-cpu back end.

If the extension cannot be built, the install still succeeds, and ONNX Runtime runs every bundle on the CPU.
"""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# No folder is named specdec, because Python run in this checkout would import it in place of the installed package.
LAYERS = ["cli", "engines", "export", "runtime", "tools"]
PACKAGE_FOLDERS = {"specdec": "package"} | {f"specdec.{layer}": layer for layer in LAYERS}
MODULES = [file for layer in LAYERS for file in Path(layer).rglob("*.py")]
PACKAGES = sorted({"specdec"} | {".".join(["specdec", *file.parent.parts]) for file in MODULES})

CPP = Path("engines/backends/native/cpp")

# Contraction would fuse a * b + c in only some loops, so a row's result would depend on its place in the batch.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fvisibility=hidden", "-pthread"]
LINK_FLAGS = ["-pthread", "-ldl"]
if os.environ.get("SPECDEC_SANITIZE"):
    SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    FLAGS += [*SANITIZERS, "-Og", "-g1", "-fno-wrapv", "-DSPECDEC_SANITIZED"]
    FLAGS += ["-Wno-maybe-uninitialized"]  # at -Og, GCC 12 warns about its own AVX-512 header
    LINK_FLAGS += SANITIZERS

# Only these files may use newer instructions. All other code runs on any CPU, and chooses the kernels at run time.
X86 = {
    "avx2.cpp": ["-mavx2", "-mfma", "-mf16c", "-mprfchw"],
    "avx512_vnni.cpp": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mfma", "-mprfchw"],
}
# On Arm, GCC reorders instructions before it assigns registers, and then spills the sums of a matrix product.
ARM = {"arm_dot.cpp": ["-march=armv8.2-a+dotprod", "-fno-schedule-insns"]}
KERNELS = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})

if platform.system() == "Darwin":  # a universal build would compile these kernels for the other architecture too
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")


class BuildWithKernels(build_ext):
    """Compile the files in parallel, and give each kernel file its own flags. setuptools does neither."""

    def build_extension(self, extension: Extension) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], extra_postargs: list[str], **options: object) -> list[str]:
            def compile_one(source: str) -> str:
                flags = extra_postargs + KERNELS.get(Path(source).name, [])
                return compile_files([source], extra_postargs=flags, **options)[0]

            # The linker keeps the first copy of an inline function. Any CPU must run that copy, so kernels go last.
            ordered = sorted(sources, key=lambda source: Path(source).name in KERNELS)
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                return list(pool.map(compile_one, ordered))

        self.compiler.compile = compile_each
        super().build_extension(extension)


OTHER_ARCHITECTURES = (X86 | ARM).keys() - KERNELS.keys()
native = Extension(
    "specdec.engines.backends.native._native",
    sources=sorted(file.as_posix() for file in CPP.rglob("*.cpp") if file.name not in OTHER_ARCHITECTURES),
    depends=["setup.py", *sorted(file.as_posix() for file in CPP.rglob("*.h"))],
    include_dirs=[pybind11.get_include()],
    extra_compile_args=FLAGS,
    extra_link_args=LINK_FLAGS,
    language="c++",
    optional=not os.environ.get("SPECDEC_REQUIRE_NATIVE"),
)
if __name__ == "__main__":  # tests import this file to read the flags
    setup(
        packages=PACKAGES, package_dir=PACKAGE_FOLDERS, ext_modules=[native], cmdclass={"build_ext": BuildWithKernels}
    )
