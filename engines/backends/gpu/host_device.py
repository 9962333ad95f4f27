"""These names live in backends.gpu.device."""

from specdec.engines.backends.gpu.device import HostDevice, host_bytes

__all__ = ["HostDevice", "host_bytes"]
