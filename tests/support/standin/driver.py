"""The CUDA driver. Device memory is host memory, and a stream runs its work only when it is synchronized."""

import ctypes
import itertools
import threading
import time
from collections import Counter

import numpy as np
from cuda.bindings import driver as real

OK = real.CUresult.CUDA_SUCCESS
POISON = 0xFF  # NaN as a float, -1 as an id


class Violation(BaseException):
    """Not an Exception, so that no handler in the product can hide it."""


def require(condition, message):
    if not condition:
        raise Violation(message)


class Driver:
    CUresult = real.CUresult
    CUdevice_attribute = real.CUdevice_attribute
    CUstream_flags = real.CUstream_flags
    CUstreamCaptureMode = real.CUstreamCaptureMode
    CUmemorytype = real.CUmemorytype
    CUDA_MEMCPY3D = real.CUDA_MEMCPY3D

    def __init__(self):
        self.capability, self.version, self.count = (8, 9), 13000, 1
        self.calls = Counter()
        self.failures = {}  # a call's name -> how many succeed before one fails
        self.uploads, self.downloads, self.copies = [], [], []  # sizes in bytes
        self.free = 8 << 30
        self.name, self.attributes = "Stand-in GPU", {}
        self.spoiled_captures = 0  # this many more captures fail, as if another thread had synchronized the GPU
        self._events = {}  # by handle: when the stream passed it
        self._memory = {}  # address -> kind, size, and the array that holds it
        self._streams, self._graphs, self._capturing = {}, {}, {}
        self._retained, self._local, self._handles = 0, threading.local(), itertools.count(1000)

    def __getattr__(self, name):
        implementation = object.__getattribute__(self, f"_{name}")

        def call(*arguments):
            self.calls[name] += 1
            if not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtxPush")):
                self.require_context()
            self.failures[name] = self.failures.get(name, -1) - 1
            if self.failures[name] == -1 or (name == "cuMemAlloc" and arguments[0] > self.free):
                return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            result = implementation(*arguments)
            if isinstance(result, real.CUresult):
                return result, None
            return (OK,) if result is None else (OK, result)

        return call

    def forget(self):
        for record in (self.calls, self.downloads, self.uploads, self.copies):
            record.clear()

    def require_context(self):
        require(getattr(self._local, "depth", 0) > 0, "no context is current on this thread")

    def held(self):
        contexts = ["context"] * (self._retained + getattr(self._local, "depth", 0))
        return [kind for kind, *_ in self._memory.values()] + [*self._streams, *self._graphs, *self._events, *contexts]

    def allocated(self):
        return sum(size for kind, size, _ in self._memory.values() if kind == "device")

    def check_range(self, address, size, kind="device"):
        inside = any(k == kind and at <= address <= at + n - size for at, (k, n, _) in self._memory.items())
        require(inside, f"{size} bytes at {address:#x} are not {kind} memory")

    def enqueue(self, stream, work):
        require(int(stream) in self._streams, "not a stream of ours; the default stream cannot be captured")
        self._capturing.get(int(stream), self._streams[int(stream)]).append(work)

    def is_capturing(self, stream):
        return int(stream) in self._capturing

    def _cuInit(self, flags):
        pass

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return self.count

    def _cuDeviceGet(self, index):
        return real.CUdevice(index)

    def _cuDeviceGetName(self, length, device):
        return f"{self.name}\0".encode().ljust(length)

    def _cuDeviceGetAttribute(self, attribute, device):
        name = attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        return self.capability[name.endswith("MINOR")] if "CAPABILITY" in name else self.attributes.get(name, 0)

    def _cuDeviceTotalMem(self, device):
        return 8 << 30

    def _cuMemGetInfo(self):
        return self.free

    def _cuDevicePrimaryCtxRetain(self, device):
        self._retained += 1
        return real.CUcontext(1)

    def _cuDevicePrimaryCtxRelease(self, device):
        require(self._retained, "the context was released too often")
        self._retained -= 1

    def _cuCtxPushCurrent(self, context):
        require(self._retained, "the context was used after its release")
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def _cuCtxPopCurrent(self):
        self._local.depth -= 1
        return real.CUcontext(1)

    def _cuStreamCreate(self, flags):
        self._streams[handle := next(self._handles)] = []
        return real.CUstream(handle)

    def _cuStreamDestroy(self, stream):
        del self._streams[int(stream)]

    def _cuStreamSynchronize(self, stream):
        require(not self.is_capturing(stream), "synchronized during a capture")
        queue = self._streams[int(stream)]
        while queue:
            queue.pop(0)()

    def _allocate(self, kind, size):
        require(size > 0, "allocated nothing")
        block = np.full(size + 256, POISON, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self._memory[address] = kind, size, block
        return address

    def _free(self, kind, address):
        for stream in self._streams:  # as the real call does
            self._cuStreamSynchronize(stream)
        require(self._memory.pop(int(address), [None])[0] == kind, "freed what was not allocated")

    def _cuMemAlloc(self, size):
        return real.CUdeviceptr(self._allocate("device", size))

    def _cuMemHostAlloc(self, size, flags):
        return self._allocate("pinned", size)

    def _cuMemFree(self, address):
        self._free("device", address)

    def _cuMemFreeHost(self, address):
        self._free("pinned", address)

    def _cuMemsetD8Async(self, address, value, size, stream):
        self.check_range(address, size)
        self.enqueue(stream, lambda: ctypes.memset(address, value, size))

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.check_range(target, size)
        self.check_range(source, size)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def _rows(self, address, pitch, size, rows, height=0, planes=1):
        require(0 < size <= pitch and rows > 0 and planes > 0, "a row is empty, or wider than its pitch")
        require(planes == 1 or rows <= height, "a plane has more rows than its height")
        starts = [int(address) + (plane * height + row) * pitch for plane in range(planes) for row in range(rows)]
        self.check_range(starts[0], starts[-1] + size - starts[0])
        return starts

    def _cuMemsetD2D8Async(self, address, pitch, value, size, rows, stream):
        starts = self._rows(address, pitch, size, rows)
        self.enqueue(stream, lambda: [ctypes.memset(start, value, size) for start in starts])

    def _cuMemcpy3DAsync(self, copy, stream):
        require(copy.srcMemoryType == copy.dstMemoryType == real.CUmemorytype.CU_MEMORYTYPE_DEVICE, "not on the device")
        size = copy.WidthInBytes
        sources = self._rows(copy.srcDevice, copy.srcPitch, size, copy.Height, copy.srcHeight, copy.Depth)
        targets = self._rows(copy.dstDevice, copy.dstPitch, size, copy.Height, copy.dstHeight, copy.Depth)
        require(np.diff(np.sort(sources + targets)).min() >= size, "a copy overlaps itself")
        self.copies.append(size * len(sources))
        self.enqueue(stream, lambda: [ctypes.memmove(*pair, size) for pair in zip(targets, sources, strict=True)])

    def _cuEventCreate(self, flags):
        self._events[handle := next(self._handles)] = None
        return real.CUevent(handle)

    def _cuEventDestroy(self, event):
        del self._events[int(event)]

    def _cuEventRecord(self, event, stream):
        self._events[int(event)] = None
        self.enqueue(stream, lambda: self._events.update({int(event): time.perf_counter()}))

    def _cuEventElapsedTime(self, first, second):
        times = self._events[int(first)], self._events[int(second)]
        require(None not in times, "an event was read before the stream had passed it")
        return 1000 * (times[1] - times[0])

    def _cuMemcpyHtoDAsync(self, device, host, size, stream):
        self.check_range(device, size)
        self.check_range(host, size, "pinned")
        self.uploads.append(size)
        staged = None if self.is_capturing(stream) else ctypes.string_at(host, size)

        def work():
            require(staged in (None, ctypes.string_at(host, size)), "staging was overwritten before synchronization")
            ctypes.memmove(device, host, size)

        self.enqueue(stream, work)

    def _cuMemcpyDtoHAsync(self, host, device, size, stream):
        self.check_range(device, size)
        self.check_range(host, size, "pinned")
        self.downloads.append(size)
        ctypes.memset(host, POISON, size)  # what a read before synchronization gets
        self.enqueue(stream, lambda: ctypes.memmove(host, device, size))

    def _cuStreamBeginCapture(self, stream, mode):
        require(mode != real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL, "another thread could break it")
        self._capturing[int(stream)] = []

    def _cuStreamEndCapture(self, stream):
        recorded = self._capturing.pop(int(stream))
        if self.spoiled_captures:
            self.spoiled_captures -= 1
            return real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        self._graphs[handle := next(self._handles)] = recorded
        return real.CUgraph(handle)

    def _cuGraphInstantiate(self, graph, flags):
        self._graphs[handle := next(self._handles)] = list(self._graphs[int(graph)])
        return real.CUgraphExec(handle)

    def _cuGraphLaunch(self, graph, stream):
        for work in self._graphs[int(graph)]:
            self.enqueue(stream, work)

    def _cuGraphDestroy(self, graph):
        del self._graphs[int(graph)]

    _cuGraphExecDestroy = _cuGraphDestroy
