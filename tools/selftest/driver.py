"""Check the CUDA driver layer against NumPy. This needs only NVIDIA's bindings, and no back end."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.backends.gpu.device import Device, HostDevice
from specdec.engines.cuda import Cuda, Gpu, Grid
from specdec.engines.errors import DeviceError
from specdec.tools.selftest.report import CheckError, Examiner, expect


def check_driver(examiner: Examiner, gpu: Gpu | None) -> None:
    """Check the driver, or without a GPU, the host memory that emulation uses in its place."""

    def on_a_new_device(check: Callable[[Any], None]) -> None:
        device: Device = HostDevice() if gpu is None else Cuda(gpu)
        with closing(device), device.current():
            check(device)

    checks: dict[str, Any] = {"transfers": _transfers, "strided copies": _strided_copies, "events": _events}
    if gpu is not None:
        checks |= {"capture and replay": _capture, "running out of memory": _out_of_memory}
    for name, check in checks.items():
        examiner.check("host memory" if gpu is None else "driver", name, partial(on_a_new_device, check))


def _uploaded(device: Device, values: Array) -> int:
    pinned = device.allocate_pinned(values.nbytes)
    pinned[:] = values.ravel()
    address = device.allocate(values.nbytes)
    device.upload(address, pinned.ctypes.data, values.nbytes)
    return address


def _downloaded(device: Device, address: int, nbytes: int) -> Array:
    pinned = device.allocate_pinned(nbytes)
    device.download(pinned.ctypes.data, address, nbytes)
    device.synchronize()
    return pinned.copy()


def _random_bytes(*shape: int) -> Array:
    return np.random.default_rng(0).integers(1, 256, shape, np.uint8)


def _transfers(device: Device) -> None:
    values = _random_bytes(1000)
    larger = device.allocate(1024)
    device.copy(larger, _uploaded(device, values), 1000)
    found = _downloaded(device, larger, 1024)
    expect(np.array_equal(found[:1000], values), "Bytes changed on their way to the device and back.")
    expect(not found[1000:].any(), "New memory is not zeroed.")


def _strided_copies(device: Device) -> None:
    """Copy with row pitches that are not multiples of the driver's alignment, like those of a KV cache."""
    source = _random_bytes(3, 7, 48)
    expected = _random_bytes(3, 9, 80)
    source_address, target_address = _uploaded(device, source), _uploaded(device, expected)
    device.copy_grid(Grid(target_address + 16, 80, 9), Grid(source_address + 8, 48, 7), 24, 5, 3)
    expected[:, :5, 16:40] = source[:, :5, 8:32]
    device.copy_grid(Grid(target_address + 48, 80, 9), Grid(target_address + 16, 80, 9), 24, 9, 2)  # as a slot moves
    expected[:2, :, 48:72] = expected[:2, :, 16:40]
    device.zero_rows(target_address + 8, 80, 16, 11)
    expected.reshape(-1, 80)[:11, 8:24] = 0
    found = _downloaded(device, target_address, expected.nbytes)
    expect(np.array_equal(found, expected.ravel()), "A strided copy or fill touched the wrong bytes.")


def _events(device: Device) -> None:
    first, second = device.new_event(), device.new_event()
    device.record(first)
    _uploaded(device, _random_bytes(1 << 20))
    device.record(second)
    device.synchronize()
    expect(device.seconds_between(first, second) > 0, "No time passed between two events.")


def _capture(cuda: Cuda) -> None:
    """Check that a CUDA graph copies its buffers' current contents, and that capture lets other threads allocate."""
    sent, received = cuda.allocate_pinned(64), cuda.allocate_pinned(64)
    on_device = cuda.allocate(64)

    def allocate_elsewhere() -> None:
        with cuda.current():
            cuda.allocate_pinned(64)

    def enqueue() -> None:
        cuda.upload(on_device, sent.ctypes.data, 64)
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(allocate_elsewhere).result()
        cuda.zero(on_device, 8)
        cuda.download(received.ctypes.data, on_device, 64)

    graph = cuda.capture(enqueue)
    for value in (3, 7):
        sent[:] = value
        cuda.launch(graph)
        cuda.synchronize()
        expect(received.tolist() == [0] * 8 + [value] * 56, "A replayed graph moved the wrong bytes.")


def _out_of_memory(cuda: Cuda) -> None:
    try:
        cuda.allocate(1000 * cuda.gpu.memory)
    except DeviceError as error:
        expect("max_batch_size" in str(error), f"The error does not name the fix: {error}")
    else:
        raise CheckError("An allocation far beyond the GPU's memory succeeded.")
    _transfers(cuda)
