"""Distillation: the verifier decodes the user's texts or recordings, and its outputs are added to the corpus."""

import logging
import random
import shutil
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic

import numpy as np
import torch
import xxhash

from specdec.engines.backends.choice import first_working
from specdec.engines.backends.contract import Array
from specdec.engines.backends.gpu.memory import largest_batch
from specdec.engines.bundle.files import Bundle, describe_file
from specdec.engines.errors import DeviceError, InputError
from specdec.engines.storage import scratch_folder
from specdec.engines.verifier.slots import FRAMES_PER_POSITION
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.batch import Pair
from specdec.export.exporter import choose_limits, write_bundle
from specdec.export.graphs.targets.cpu import CpuTarget
from specdec.export.graphs.targets.native import NativeTarget
from specdec.export.graphs.targets.portable import PortableTarget
from specdec.export.model import eager
from specdec.export.training.corpus import Corpus
from specdec.runtime import Decoder
from specdec.runtime.loop.request import Request
from specdec.runtime.opening import open_batch
from specdec.runtime.options import resolve_options
from specdec.runtime.records.files import Format, list_recordings, open_lines, standard_input
from specdec.runtime.speech.audio import read_samples
from specdec.runtime.speech.features import HOP, SAMPLE_RATE
from specdec.runtime.speech.transcription import first_request
from specdec.runtime.speech.window import WindowSearch

log = logging.getLogger("specdec")

_MAX_OUTPUT_TOKENS = 160  # outputs are cut here, because the cost of training grows with the square of their length
_LOG_INTERVAL = 30.0  # seconds
_GPU_BATCH_SIZE = 256  # a GPU step costs the host the same for any number of rows
_GPU_MEMORY_SHARE = 0.25  # training needs the rest

_CPU_WINDOWS = 8  # per batch
_GPU_WINDOWS = 32
_SHUFFLE_GROUP = 16  # this many recordings stay in order, because neighbours often continue each other
_NO_TIMESTAMPS_EVERY = 5  # every fifth window, on average, is transcribed without timestamps
_KEY_RANGE = 1 << 30


class Distiller(ABC):
    """Adds (source, output) pairs to a corpus. A subclass checks its input when it is made, and later decodes it.

    The verifier runs as a temporary bundle. That is several times faster than torch, and applies the same generation
    rules as the bundle that the user will export.
    """

    min_pairs: int  # training needs this many, however long they take
    max_held_out: int
    checksum: str  # identifies the input
    _stack: ExitStack  # closes whatever the distiller opens
    _is_at_end = False

    def open(self, checkpoint: Checkpoint, prefix: str, corpus: Corpus, device: torch.device) -> None:
        """Load the verifier, unless the whole input is already distilled. Its weights must still be on the CPU."""
        self._checkpoint = checkpoint
        self._corpus = corpus
        self._device = device
        if not self.has_more:
            return
        folder = self._stack.enter_context(scratch_folder())
        limits = partial(choose_limits, checkpoint, source=None, target=None, draft_lengths=[16])
        if device.type == "cpu":
            targets = [CpuTarget(), NativeTarget()]
            fastest = [target for target in targets if target.why_not_here() is None][-1:]
            write = partial(write_bundle, targets=targets, checked=fastest)
            self._load(Bundle(folder, write(checkpoint, folder, "int8", limits(batch=32), prefix)), slots=None)
            return
        manifest = write_bundle(
            checkpoint, folder, "fp16", limits(batch=_GPU_BATCH_SIZE), prefix, targets=[PortableTarget()]
        )
        free, _ = torch.cuda.mem_get_info(device)
        slots = max(largest_batch(manifest, None, _GPU_BATCH_SIZE, int(_GPU_MEMORY_SHARE * free)), 1)
        try:
            self._load(Bundle(folder, manifest), slots)
        except DeviceError as error:
            raise DeviceError(
                f"Distillation cannot run on {device}. {error} To train on the CPU, pass --device cpu."
            ) from None

    @property
    def has_more(self) -> bool:
        return not self._corpus.has_finished(self.checksum)

    def distil(self, count: int, seconds: float) -> None:
        """Add up to `count` pairs, for up to `seconds`. Neither limit applies until the corpus has `min_pairs`."""
        corpus = self._corpus
        wanted = len(corpus) + count
        deadline = monotonic() + seconds

        def is_enough(size: int) -> bool:
            return size >= self.min_pairs and (size >= wanted or monotonic() >= deadline)

        def pairs() -> Iterator[Pair]:
            last_log = monotonic()
            for source, output in self._decode(is_enough):
                yield source, output[:_MAX_OUTPUT_TOKENS]
                if monotonic() - last_log > _LOG_INTERVAL:
                    last_log = monotonic()
                    log.info("Distilled %s", self._describe(len(corpus)))

        if self.has_more and not is_enough(len(corpus)):
            corpus.extend(self.checksum, pairs(), self.max_held_out)
            if self._is_at_end:
                corpus.finish(self.checksum)

    @abstractmethod
    def _load(self, bundle: Bundle, slots: int | None) -> None:
        """Open the verifier's bundle. `slots` is the batch size that fits on the GPU, and None on a CPU."""

    @abstractmethod
    def _decode(self, is_enough: Callable[[int], bool]) -> Iterator[Pair]:
        """Yield new pairs until the corpus's size `is_enough`. Set `_is_at_end` if the input ends first."""

    @abstractmethod
    def _describe(self, pairs: int) -> str:
        """Say how much input this number of pairs is."""


class TextDistiller(Distiller):
    min_pairs = 200
    max_held_out = 100

    def __init__(
        self, name: str, text_format: Format, field: str | None, stack: ExitStack, encoding: str | None = None
    ) -> None:
        """Read the whole input once, so that a bad line is found before any time is spent on the model."""
        self._stack = stack
        if name == "-" or Path(name).is_fifo():  # a pipe can be read only once, so it is copied to disk
            with (stack.enter_context(scratch_folder()) / "input").open("wb") as copy, ExitStack() as pipe:
                shutil.copyfileobj(standard_input() if name == "-" else pipe.enter_context(Path(name).open("rb")), copy)
            name = copy.name
        distinct: set[int] = set()
        open_input = partial(open_lines, name, text_format, field, encoding)
        with open_input() as lines:
            for line in lines:
                if len(distinct) < self.min_pairs and any(character.isalnum() for character in line.text):
                    distinct.add(hash(line.text))
        if len(distinct) < self.min_pairs:
            raise InputError(
                f"The input has {len(distinct)} distinct texts, and training needs at least {self.min_pairs}. "
                "Give source texts like those that the model will see, one per line. 50,000 sentences are a good start."
            )
        self.checksum = " ".join(each for each in (describe_file(Path(name)).xxh3, field, encoding) if each is not None)
        self._lines = (line for line in stack.enter_context(open_input()) if line.text)

    def _load(self, bundle: Bundle, slots: int | None) -> None:
        decoder = Decoder(bundle.path, str(self._device), torch.get_num_threads(), max_batch_size=slots)
        self._decoder = self._stack.enter_context(decoder)

    def _decode(self, is_enough: Callable[[int], bool]) -> Iterator[Pair]:
        pending: OrderedDict[tuple[int, ...], list[int]] = OrderedDict()  # the sources that are being decoded

        def sources() -> Iterator[list[int]]:
            size = len(self._corpus)
            for line in self._lines:
                try:
                    source = self._decoder.tokenize(line.text, truncate=True)
                except InputError as error:
                    raise InputError(f"{line.place}: {error}") from None
                if not self._corpus.has_source(source) and tuple(source) not in pending:
                    pending[tuple(source)] = source
                    size += 1
                    yield source
                    if is_enough(size):
                        return
            self._is_at_end = True

        for result in self._decoder.generate_iter(sources(), do_sample=False):
            _, source = pending.popitem(last=False)
            yield source, result.token_ids or source[-1:]  # the corpus cannot store an empty output

    def _describe(self, pairs: int) -> str:
        return f"{pairs:,} texts" + (f" of the {self.min_pairs} that training needs" if pairs < self.min_pairs else "")


class SpeechDistiller(Distiller):
    """Makes one pair from each window of audio.

    The pair's source is a key for the window, followed by the previous window's tokens, which a drafter may reuse. Keys
    are larger than every token id. The encoder's states are stored under the key, so training never runs the encoder.
    """

    min_pairs = 20
    max_held_out = 24  # each keeps its cross-attention keys and values in memory

    def __init__(self, name: str, field: str | None, stack: ExitStack, encoding: str | None = None) -> None:
        """List the recordings. Reading them all would take too long, so a bad one is skipped later, with a warning."""
        self._stack = stack
        paths = [Path(recording.text) for recording in list_recordings(name, field, encoding)]
        self.checksum = xxhash.xxh3_128_hexdigest(repr([(path.name, path.stat().st_size) for path in paths]).encode())
        groups = [paths[start : start + _SHUFFLE_GROUP] for start in range(0, len(paths), _SHUFFLE_GROUP)]
        random.Random(0).shuffle(groups)  # time may run out long before the input ends
        self._paths = [path for group in groups for path in group]
        self._previous_tokens: list[int] = []

    def _load(self, bundle: Bundle, slots: int | None) -> None:
        self._manifest = bundle.manifest
        self._window_samples = FRAMES_PER_POSITION * self._checkpoint.source_length * HOP
        self._windows = self._stack.enter_context(closing(self._read_windows()))
        self._keys = {source[0] for source, _ in self._corpus} if len(self._corpus) else set()
        slots = min(slots or _CPU_WINDOWS, _GPU_WINDOWS)
        threads = torch.get_num_threads()
        batch = first_working(bundle, str(self._device), "auto", threads, slots, partial(open_batch, bundle))
        self._batch = self._stack.enter_context(closing(batch))

    def _read_windows(self) -> Generator[Array, None, None]:
        """Join the recordings and cut them into full windows, since padding costs the encoder as much as speech."""
        pending = np.zeros(0, np.float32)
        for path in self._paths:
            try:
                for samples in read_samples(path):
                    pending = np.concatenate([pending, samples])
                    while len(pending) >= self._window_samples:
                        yield pending[: self._window_samples]
                        pending = pending[self._window_samples :]
            except InputError as error:
                log.warning("Skipping a recording. %s", error)
        if len(pending):
            yield pending

    def _decode(self, is_enough: Callable[[int], bool]) -> Iterator[Pair]:
        slots = len(self._batch.verifier.slots)
        while not self._is_at_end and not is_enough(len(self._corpus)):
            windows = list(islice(self._windows, slots))
            yield from self._transcribe(windows)
            self._is_at_end = len(windows) < slots
        if len(self._corpus) < self.min_pairs:
            raise InputError(
                f"The input has {self._describe(len(self._corpus))}, and training needs at least "
                f"{self._describe(self.min_pairs)}. Give more recordings. Five hours are a good start."
            )

    def _describe(self, pairs: int) -> str:
        return f"{pairs * self._window_samples / SAMPLE_RATE / 60:.1f} minutes of distinct speech"

    def _transcribe(self, windows: list[Array]) -> Iterator[Pair]:
        started = []
        for samples in windows:
            key = self._checkpoint.info.vocab_size + xxhash.xxh3_64_intdigest(samples.tobytes()) % _KEY_RANGE
            if key not in self._keys and (request := self._request(samples, key % _NO_TIMESTAMPS_EVERY > 0)):
                self._keys.add(key)
                self._batch.join([request])
                started.append((key, request, self._encoder_states(np.asarray(request.source.inputs))))
        self._batch.run([])
        for key, request, states in started:
            if request.error is not None:
                raise request.error
            search = request.search
            assert isinstance(search, WindowSearch)
            if search.is_speech:
                tokens = search.outputs[0].token_ids
                self._corpus.save_states(key, states)
                yield [key, *self._previous_tokens], search.prompt[1:] + tokens
                self._previous_tokens = tokens

    def _request(self, samples: Array, timestamps: bool) -> Request | None:
        """Make the request for a window, or return None if the window is silent."""
        assert self._checkpoint.tokenizer is not None
        limit = min(_MAX_OUTPUT_TOKENS, self._manifest.limits.target_length)
        options = resolve_options(self._manifest, {"temperature": 0, "timestamps": timestamps, "max_new_tokens": limit})
        return first_request(self._manifest, self._checkpoint.tokenizer.loaded, options, samples)

    def _encoder_states(self, features: Array) -> Array:
        """Get the states of the window that has just joined the batch. Only the native encoder outputs them."""
        backend = self._batch.verifier.slots.backend
        length = len(features) // FRAMES_PER_POSITION
        if backend.layout.speech_outputs.outputs:
            # All bindings of a graph share their host buffers, so this one still holds the last pass's output.
            host = backend.bind("encoder", {"batch": 1, "sources_tokens": length}).host
            return host["source_states"].astype(np.float16)
        inputs = torch.tensor(features[None], device=self._device)
        lengths = torch.tensor([length], device=self._device)
        with torch.no_grad():
            return eager.encode(self._checkpoint.model.to(self._device), inputs, lengths).states[0].half().cpu().numpy()
