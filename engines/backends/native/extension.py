"""These names live in backends.native.backend."""

from specdec.engines.backends.native.backend import KERNELS_VARIABLE, KNOWN_FASTER, choose_kernels

__all__ = ["KERNELS_VARIABLE", "KNOWN_FASTER", "choose_kernels"]
