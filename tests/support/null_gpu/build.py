"""Build the null libraries that the CUDA provider and PyTorch need, and run functions in a process that loads them."""

import ctypes
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from cuda.bindings import runtime

HERE = Path(__file__).parent
PROVIDER = Path(find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
TORCH_CUDA = Path(find_spec("torch").origin).parent / "lib/libtorch_cuda.so"
DRIVER = "libcuda.so.1"
CUDNN = "libcudnn.so.9"
MEMORY = 24 << 30

# An RTX 4090. Each entry is a device property's name, the matching attribute's name, and the value.
_MODEL = [
    ("major", "ComputeCapabilityMajor", 8),
    ("minor", "ComputeCapabilityMinor", 9),
    ("multiProcessorCount", "MultiProcessorCount", 128),
    ("warpSize", "WarpSize", 32),
    ("maxThreadsPerBlock", "MaxThreadsPerBlock", 1024),
    ("maxThreadsPerMultiProcessor", "MaxThreadsPerMultiProcessor", 1536),
    ("maxBlocksPerMultiProcessor", "MaxBlocksPerMultiprocessor", 24),
    ("regsPerBlock", "MaxRegistersPerBlock", 65536),
    ("regsPerMultiprocessor", "MaxRegistersPerMultiprocessor", 65536),
    ("sharedMemPerBlock", "MaxSharedMemoryPerBlock", 49152),
    ("sharedMemPerBlockOptin", "MaxSharedMemoryPerBlockOptin", 101376),
    ("sharedMemPerMultiprocessor", "MaxSharedMemoryPerMultiprocessor", 102400),
    ("maxThreadsDim", "MaxBlockDim", [1024, 1024, 64]),
    ("maxGridSize", "MaxGridDim", [2**31 - 1, 65535, 65535]),
]
# What our own code calls, besides the functions that device.c defines.
_ONLY_NOTED = ["cuInit", "cuMemsetD8Async", "cuMemsetD2D8Async_v2", "cuEventRecord", "cuGraphDestroy"]


class NullGpu:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "model.h").write_text(_model_header())
        self._compile("libnull.so", HERE / "device.c", "-I.", "-ldl")
        defined = set(re.findall(r"\bnull_(\w+)\(", (HERE / "device.c").read_text()))
        needed = _needed(defined)
        for library, names in needed.items():
            self._forward(library, names, defined)
        (self.folder / "libcudnn.so").symlink_to(CUDNN)
        self.environment = {
            "LD_LIBRARY_PATH": str(self.folder),
            "LD_PRELOAD": " ".join(needed),  # or a real one that is installed would be loaded by its path
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")])),
        }

    def run(self, function, *arguments):
        """Run a top-level function in a process with the null libraries. Its arguments and result go through JSON."""
        code = "import json, runpy, sys; function = runpy.run_path(sys.argv[1])[sys.argv[2]]; "
        code += "print(json.dumps(function(*json.load(sys.stdin))))"
        done = subprocess.run(
            [sys.executable, "-P", "-c", code, function.__code__.co_filename, function.__name__],
            input=json.dumps(arguments, default=str),
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    def _forward(self, library, names, defined):
        lines = ["int note(const char*);"]
        for name in sorted(names):
            if name in defined:  # whatever its arguments are, they stay where they are
                lines.append(f'__attribute__((naked)) void {name}(void) {{ __asm__("jmp null_{name}@PLT"); }}')
            else:
                lines.append(f'int {name}(void) {{ return note("{name}"); }}')
        (self.folder / "forward.c").write_text("\n".join(lines))
        versioned = [] if library == DRIVER else ["-Wl,--default-symver"]
        self._compile(library, "forward.c", "-L.", "-lnull", "-Wl,-rpath,$ORIGIN", *versioned)

    def _compile(self, library, *arguments):
        command = ["gcc", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", library, *arguments]
        subprocess.run(command, cwd=self.folder, check=True)


def _needed(defined):
    """List, by library, the functions that the provider, a CUDA build of PyTorch or the bindings look for."""
    needed = defaultdict(set)
    callers = [PROVIDER] if PROVIDER.exists() else []
    if TORCH_CUDA.exists():
        callers += TORCH_CUDA.parent.glob("lib*.so")
    for caller in callers:
        dynamic = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", caller], text=True)
        for library in re.findall(r"Shared library: \[(libcu.*)\]", dynamic):
            needed[library] |= set()
        for name, library in re.findall(r" UND (_*cu\w+)@?(\S*)", dynamic):
            needed[library or DRIVER].add(name)
    needed[DRIVER] |= {name for name in defined if re.match("cu[A-Z]", name)} | set(_ONLY_NOTED)
    if PROVIDER.exists():  # it opens cuDNN as it runs, so those names are only strings in it
        needed[CUDNN] |= {name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())}
    return needed


def _model_header():
    """Write model.h. NVIDIA's bindings supply the structures' layouts and the attributes' numbers."""
    properties = runtime.cudaDeviceProp()
    properties.totalGlobalMem = MEMORY
    attributes = {}
    for name, attribute, value in _MODEL:
        setattr(properties, name, value)
        for suffix, each in zip("XYZ", value, strict=True) if isinstance(value, list) else [("", value)]:
            attributes[int(getattr(runtime.cudaDeviceAttr, f"cudaDevAttr{attribute}{suffix}"))] = each
    kernel = runtime.cudaFuncAttributes()
    kernel.maxThreadsPerBlock = 1024
    kernel.ptxVersion = kernel.binaryVersion = 86  # CUB wants one that was compiled, and PyTorch has no 89

    def as_bytes(name, structure, size):
        return (
            f"static const unsigned char {name}[] = {{{str(list(ctypes.string_at(structure.getPtr(), size)))[1:-1]}}};"
        )

    entries = ", ".join(f"[{number}] = {value}" for number, value in attributes.items())
    return "\n".join(
        [
            f"#define MEMORY {MEMORY}ul",
            "#define CUDA_VERSION 13000",
            f"static const int attributes[512] = {{{entries}}};",
            as_bytes("properties", properties, 1008),
            as_bytes("kernel_attributes", kernel, 72),
        ]
    )
