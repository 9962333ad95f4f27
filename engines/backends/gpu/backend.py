"""The GPU back end. TensorRT, ONNX Runtime and PyTorch each plug into it as a `Runner`, which launches the graphs.

A call is one upload, one launch and one download. A step's calls go onto the stream together, and the host waits once.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from time import monotonic

import numpy as np

from specdec.engines.backends import buffers
from specdec.engines.backends.contract import Array, Call, Chained
from specdec.engines.backends.gpu.device import BoundGraph, Device, Runner
from specdec.engines.backends.gpu.launches import MEMORY_TO_SPARE, Launch, Launcher
from specdec.engines.backends.gpu.memory import DeviceBuffers, staged_offsets
from specdec.engines.backends.gpu.shapes import Buckets
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import ITEM_BYTES, PORTABLE_TARGET, GraphSpec
from specdec.engines.bundle.signatures import FROM_VERIFIER, Signature, cache_kind
from specdec.engines.errors import DeviceError

log = logging.getLogger("specdec")

_WARM_UP_MEMORY = 512 << 20
_WARM_UP_SECONDS = 60


@dataclass(frozen=True, slots=True)
class _GpuCall(Call):
    graph: BoundGraph
    start: Callable[["_GpuCall | None"], None]  # enqueues the call; given a verifier's call, it chains to that


class GpuBackend:
    is_gpu = True

    def __init__(self, bundle: Bundle, device: Device, open_runner: Callable[[], Runner], slots: int) -> None:
        """Take ownership of `device`. It is closed if opening the back end fails."""
        self.device = device.name
        self.slots = slots
        self.layout = bundle.portable_layout
        self.signatures: Mapping[str, Signature] = bundle.signatures(self.layout)
        self._device = device
        self._steps: dict[tuple[object, ...], _GpuCall] = {}
        self._launches: dict[tuple[object, ...], Launch] = {}
        self._fetched: Array = np.empty(0, np.uint8)  # pinned memory for logits and keys, which grows as needed
        with ExitStack() as undo:
            undo.callback(device.close)
            self.graphs: Mapping[str, GraphSpec] = bundle.checked_graphs(PORTABLE_TARGET, self.layout)
            self._axes = {name: sorted(graph.axes) for name, graph in self.graphs.items()}
            self._buckets = Buckets(self.graphs, bundle.manifest.limits, slots, bundle.manifest.neural_drafter)
            self._buffers = DeviceBuffers(self.graphs, bundle.manifest.limits, self._buckets)
            with device.current():
                self._buffers.allocate(device)
                self._drafter_events = device.new_event(), device.new_event()
                self._runner = open_runner()
            undo.pop_all()
        self.name = self._runner.name
        self._launcher = Launcher(device, self._runner)
        self._open = True
        try:
            self._reserve_memory()
        except BaseException:
            self.close()
            raise

    def _reserve_memory(self) -> None:
        """Run the largest shapes now, so that no request runs out of GPU memory later."""
        if self.device == "cpu":
            return
        largest = [self._buffers.bind(name, axes, 0) for name, axes in self._buckets.largest_shapes()]
        with self._device.current():
            self._runner.reserve(largest)
        for graph in largest:
            _run_on_blanks(self._new_call(Launch(graph, wants_capture=False), graph.axes["batch"], 0))
        self._clear_caches()

    @property
    def failed_captures(self) -> int:
        return self._device.failed_captures

    def round_up(self, axis: str, size: int) -> int:
        return self._buckets.batch_for(size) if axis == "batch" else self._buckets.fitting(axis, size)

    def bind(self, graph: str, axes: Mapping[str, int], first_slot: int = 0) -> Call:
        if "width" not in axes:
            return self._bind_encoder(graph, axes, first_slot)
        key = graph, *[axes[axis] for axis in self._axes[graph]]
        if key not in self._steps:
            self._steps[key] = self._new_call(self._launch_for(graph, axes), axes["batch"], 0)
        return self._steps[key]

    def _bind_encoder(self, graph: str, axes: Mapping[str, int], first_slot: int) -> Call:
        """Bind an encoder. Its outputs are copied into the slots afterwards, so one CUDA graph serves every slot."""
        rows = axes["batch"]
        if not self._buffers.cross_caches(self.graphs[graph].outputs):  # in FIRST_PADDED it writes the slots itself
            return self._new_call(Launch(self._buffers.bind(graph, axes, first_slot), wants_capture=False), rows, 0)
        call = self._new_call(self._launch_for(graph, axes), rows, first_slot)
        _fill_blanks(call)  # for the rows that only round the batch up
        by_row = {name: array[:rows] for name, array in call.host.items() if name != "source_range"}
        return Call({**call.host, **by_row}, call.run)

    def _launch_for(self, graph: str, axes: Mapping[str, int]) -> Launch:
        shape = self._buckets.shape_for(graph, axes)
        key = graph, *[shape[axis] for axis in self._axes[graph]]
        if key not in self._launches:
            self._launches[key] = Launch(self._buffers.bind(graph, shape, 0))
        return self._launches[key]

    def _new_call(self, launch: Launch, rows: int, first_slot: int) -> _GpuCall:
        """Make the call for a launch. For an encoder, the first `rows` rows go into the slots from `first_slot` on."""
        bound = launch.graph
        name, axes, _ = bound
        graph = self.graphs[name]
        device = self._device
        staging = self._buffers.staging[name]
        pinned = staging.pinned.ctypes.data
        offsets, end = staged_offsets(graph.tensors, axes)
        _, inputs_end = staged_offsets(graph.inputs, axes)
        read_caches = self._buffers.cross_caches(graph.inputs)
        encoded_caches = self._buffers.cross_caches(graph.outputs)
        linked = [
            (bound.tensors[tensor].address, graph.tensor(tensor).nbytes(axes), FROM_VERIFIER[tensor])
            for tensor in offsets
            if tensor in FROM_VERIFIER
        ]

        def start(verifier: _GpuCall | None) -> None:
            for cache in read_caches:
                cache.arrange(axes["batch"])
            for cache in encoded_caches:  # first, since rearranging uses the memory that will hold the outputs
                cache.make_room(first_slot + rows)
            device.upload(staging.device, pinned, inputs_end)
            if verifier is not None:
                for address, nbytes, theirs in linked:
                    device.copy(address, verifier.graph.tensors[theirs].address, nbytes)
            self._launcher.enqueue(launch)
            if end > inputs_end:
                device.download(pinned + inputs_end, staging.device + inputs_end, end - inputs_end)
            for cache in encoded_caches:
                cache.store(bound.tensors[cache.names[0]].address, axes, rows, first_slot)

        def run() -> None:
            with self._synchronized():
                start(None)

        host = {each: buffers.view(staging.pinned[at:], graph.tensor(each), axes) for each, at in offsets.items()}
        return _GpuCall(host, run, bound, start)

    def _free_memory(self) -> int:
        with self._device.current():
            return self._device.free_memory()

    @contextmanager
    def _synchronized(self) -> Iterator[None]:
        """Synchronize after the block, even if it fails: an upload must end before its staging is filled again."""
        with self._device.current():
            try:
                yield
            finally:
                self._device.synchronize()

    def run_chain(
        self, rows: int, verifier: Call, ranking: Call | None, drafter: Call | None, logits: Mapping[int, int]
    ) -> Chained:
        assert isinstance(verifier, _GpuCall)
        self._buckets.note_step(rows)
        before, after = self._drafter_events
        device = self._device
        with device.current():  # like _synchronized, but the events must be read inside the context
            try:
                verifier.start(None)
                fetched = self._download_logits(verifier, logits)
                if isinstance(ranking, _GpuCall):
                    ranking.start(verifier)
                if isinstance(drafter, _GpuCall):
                    device.record(before)
                    drafter.start(verifier)
                    device.record(after)
            finally:
                device.synchronize()
            seconds = 0.0 if drafter is None else device.seconds_between(before, after)
        return Chained({slot: each.copy() for slot, each in fetched.items()}, seconds)

    def fetch_logits(self, verifier: Call, logits: Mapping[int, int]) -> dict[int, Array]:
        assert isinstance(verifier, _GpuCall)
        with self._synchronized():
            fetched = self._download_logits(verifier, logits)
        return {slot: rows.copy() for slot, rows in fetched.items()}

    def _download_logits(self, verifier: _GpuCall, tokens_by_slot: Mapping[int, int]) -> dict[int, Array]:
        """Start the downloads. Return views of pinned memory, which hold the logits after the next synchronize."""
        if not tokens_by_slot:
            return {}
        _, (_, width, vocab_size), address = verifier.graph.tensors["logits"]
        pinned = self._pinned(sum(tokens_by_slot.values()) * vocab_size * ITEM_BYTES["float32"]).view(np.float32)
        fetched = {}
        start = 0
        for slot, tokens in tokens_by_slot.items():
            rows = fetched[slot] = pinned[start : start + tokens * vocab_size].reshape(tokens, vocab_size)
            self._device.download(rows.ctypes.data, address + slot * width * rows.strides[0], rows.nbytes)
            start += rows.size
        return fetched

    def _pinned(self, nbytes: int) -> Array:
        """Get pinned memory to download into. It is valid until the next call."""
        if nbytes > len(self._fetched):
            self._fetched = self._device.allocate_pinned(max(nbytes, 2 * len(self._fetched)))
        return self._fetched[:nbytes]

    def copy_slot(self, old: int, new: int, filled: Mapping[str, int]) -> None:
        with self._device.current():
            for block in self._buffers.caches:
                if positions := filled.get(cache_kind(block.names[0])):
                    block.copy_slot(old, new, positions)

    def source_keys(self, slot: int, layer: int, head: int, length: int) -> Array:
        spec = self.graphs["verifier"].tensor(f"cross.key.{layer}")
        (cache,) = self._buffers.cross_caches([spec])
        size = int(spec.shape[-1])
        nbytes = length * size * ITEM_BYTES[spec.dtype]
        with self._synchronized():
            keys = self._pinned(nbytes)
            self._device.download(keys.ctypes.data, cache.gather_head(spec.name, slot, head, length), nbytes)
        return buffers.as_float32(keys, spec.dtype).reshape(length, size).T

    def clear_slot(self, slot: int) -> None:
        with self._device.current():
            for block in self._buffers.caches:
                block.clear_slot(slot)

    def _clear_caches(self) -> None:
        with self._device.current():
            for block in self._buffers.caches:
                block.clear()

    @contextmanager
    def replaying_at_once(self) -> Iterator[None]:
        """Give a new shape its CUDA graph at its first run. Use this only while no request is waiting."""
        usual = self._launcher.runs_before_replay
        self._launcher.runs_before_replay = 0
        try:
            yield
        finally:
            self._launcher.runs_before_replay = usual

    def warm_up(self, edits: int) -> None:
        """Run the usual shapes with up to `edits` edits. Every slot must be free."""
        shapes = self._buckets.usual(edits)
        log.info("Warming up %d shapes", len(shapes))
        deadline = monotonic() + _WARM_UP_SECONDS
        free = self._free_memory()  # of the whole GPU, so it also falls as other processes start
        min_free = max(free - max(_WARM_UP_MEMORY, free // 4), MEMORY_TO_SPARE)
        for done, (name, axes) in enumerate(shapes):
            if monotonic() > deadline or self._free_memory() < min_free:
                log.info("To save time and memory, %d shapes for longer outputs are left cold", len(shapes) - done)
                break
            with self.replaying_at_once():
                _run_on_blanks(self.bind(name, axes))
        self._clear_caches()

    def close(self) -> None:
        if not self._open:
            return
        self._open = False
        # After a kernel's fault every call fails again. The caller has seen that error, so just free all we can.
        with suppress(DeviceError), ExitStack() as steps:
            steps.callback(self._device.close)
            steps.enter_context(self._device.current())
            steps.callback(self._runner.close)
            steps.callback(self._steps.clear)
            steps.callback(self._launches.clear)
            steps.callback(self._device.discard_graphs)
            self._device.synchronize()


def _fill_blanks(call: Call) -> None:
    """Fill in harmless inputs: token 0 at position 0, with a source of one token."""
    for name, array in call.host.items():
        array.fill(1 if name in ("source_lengths", "edit_factors") else 0)


def _run_on_blanks(call: Call) -> None:
    """Run a call on harmless inputs. This leaves meaningless values in the caches."""
    _fill_blanks(call)
    call.run()
