"""Whether the compiled extension is here, and which of its kernels this CPU runs."""

import os

from specdec.engines.errors import DeviceError, InputError, pip_command

KERNELS_VARIABLE = "SPECDEC_KERNELS"

# Those that have been timed against ONNX Runtime on real hardware. backend="auto" takes no others.
KNOWN_FASTER = ("avx512-vnni", "avx2")


def choose_kernels() -> str:
    """The fastest that this CPU runs, unless the environment names others. Raises if there are none."""
    try:
        from specdec.engines.backends.native._native import supported_kernels
    except ImportError as error:
        raise DeviceError(
            f"The native-cpu back end was not built when specdec-export was installed ({error}). On Linux or macOS, "
            "install a C++ compiler and Python's headers (apt install g++ python3-dev). Then, in the folder of "
            f"specdec-export's source, run: {pip_command('install')} --force-reinstall --no-deps --no-cache-dir ."
        ) from None
    supported = supported_kernels()
    if not supported:
        raise DeviceError("The native-cpu back end needs a CPU with AVX2 or Arm's dot product, and this has neither.")
    named = os.environ.get(KERNELS_VARIABLE) or supported[0]
    if named not in supported:
        raise InputError(f"Bad {KERNELS_VARIABLE}={named!r}. Unset it, or name one of: {', '.join(supported)}.")
    return named
