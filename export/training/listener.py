"""Distillation for a speech model: it transcribes windows of the user's audio, and they join the corpus."""

import logging
import random
from collections.abc import Generator, Iterator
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
from specdec.engines.errors import InputError
from specdec.engines.verifier.slots import FRAMES_A_POSITION
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.batch import Pair
from specdec.export.model import eager
from specdec.export.training.corpus import Corpus
from specdec.export.training.teacher import LONGEST_OUTPUT, REPORT_EVERY, distilling_on, teacher_slots, write_teacher
from specdec.runtime.loop.request import Request
from specdec.runtime.opening import open_batch
from specdec.runtime.options import resolve_options
from specdec.runtime.records.recordings import list_recordings
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.speech.audio import read_samples
from specdec.runtime.speech.features import HOP, SAMPLE_RATE
from specdec.runtime.speech.transcription import first_request
from specdec.runtime.speech.window import WindowSearch

log = logging.getLogger("specdec")

FEWEST_WINDOWS = 20
_HELD_OUT = 24  # windows; each keeps its source's keys and values in memory
_CPU_WINDOWS = 8  # in a batch
_GPU_WINDOWS = 32
_IN_A_ROW = 16  # recordings that stay in their order, since neighbours often continue each other
_WITHOUT_TIMESTAMPS = 5  # one window in so many
_KEYS = 1 << 30


class Recordings:
    """The input. Reading it all would take too long, so a file that turns out to be bad is skipped with a warning."""

    def __init__(self, name: str, field: str | None) -> None:
        paths = [Path(recording.text) for recording in list_recordings(name, field)]
        self.checksum = xxhash.xxh3_128_hexdigest(repr([(path.name, path.stat().st_size) for path in paths]).encode())
        runs = [paths[start : start + _IN_A_ROW] for start in range(0, len(paths), _IN_A_ROW)]
        random.Random(0).shuffle(runs)  # time may run out long before the end
        self._paths = [path for run in runs for path in run]

    def windows(self, length: int) -> Generator[Array, None, None]:
        """Of so many samples. The recordings are joined, since the encoder takes as long for padding as for speech."""
        pending = np.zeros(0, np.float32)
        for path in self._paths:
            try:
                for samples in read_samples(path):
                    pending = np.concatenate([pending, samples])
                    while len(pending) >= length:
                        yield pending[:length]
                        pending = pending[length:]
            except InputError as error:
                log.warning("Skipping a recording. %s", error)
        if len(pending):
            yield pending


class Listener:
    """What a `Teacher` is for text.

    A pair's source is the window's key, which lies above every token, and then the text before it, from which a
    drafter may take tokens. The encoder's states are stored under that key, so that training never runs the encoder.
    """

    def __init__(self, checkpoint: Checkpoint, recordings: Recordings, corpus: Corpus, stack: ExitStack) -> None:
        """`stack` owns what this opens."""
        self._checkpoint = checkpoint
        self._checksum = recordings.checksum
        self._corpus = corpus
        self._stack = stack
        self._samples = FRAMES_A_POSITION * checkpoint.source_length * HOP  # in a window
        self._windows = stack.enter_context(closing(recordings.windows(self._samples)))
        self._known = {source[0] for source, _ in corpus} if len(corpus) else set()
        self._earlier: list[int] = []
        self._batch: Batch | None = None

    @property
    def has_more(self) -> bool:
        return not self._corpus.has_finished(self._checksum)

    def open(self, device: torch.device) -> None:
        if not self.has_more:
            return
        bundle = write_teacher(self._checkpoint, "", device, self._stack)
        self._manifest = bundle.manifest
        self._device = device
        slots = min(teacher_slots(bundle, device) or _CPU_WINDOWS, _GPU_WINDOWS)
        with distilling_on(device) as name:
            batch = first_working(bundle, name, "auto", torch.get_num_threads(), slots, partial(open_batch, bundle))
        self._batch = self._stack.enter_context(closing(batch))

    def distil(self, most: int, seconds: float) -> None:
        """Add `most` new windows, or as many as `seconds` allow once the corpus holds the fewest that will do."""
        batch = self._batch
        if batch is None or not self.has_more:
            return
        corpus = self._corpus
        wanted = len(corpus) + most
        deadline = monotonic() + seconds
        ran_out = False

        def pairs() -> Iterator[Pair]:
            nonlocal ran_out
            last_report = monotonic()
            while not ran_out and (len(corpus) < FEWEST_WINDOWS or (len(corpus) < wanted and monotonic() < deadline)):
                windows = list(islice(self._windows, len(batch.verifier.slots)))
                yield from self._transcribe(batch, windows)
                ran_out = len(windows) < len(batch.verifier.slots)
                if monotonic() - last_report > REPORT_EVERY:
                    last_report = monotonic()
                    log.info("Distilled %.0f minutes of audio", self._minutes(len(corpus)))

        corpus.extend(self._checksum, pairs(), _HELD_OUT)
        if len(corpus) < FEWEST_WINDOWS:
            raise InputError(
                f"The input holds {self._minutes(len(corpus)):.1f} minutes of distinct speech, and training needs at "
                f"least {self._minutes(FEWEST_WINDOWS):.3g}; five hours are a good start. Give more recordings."
            )
        if ran_out:
            corpus.finish(self._checksum)

    def _minutes(self, windows: int) -> float:
        return windows * self._samples / SAMPLE_RATE / 60

    def _transcribe(self, batch: Batch, windows: list[Array]) -> Iterator[Pair]:
        started = []
        for samples in windows:
            key = self._checkpoint.info.vocab_size + xxhash.xxh3_64_intdigest(samples.tobytes()) % _KEYS
            if key not in self._known and (request := self._request(samples, key % _WITHOUT_TIMESTAMPS > 0)):
                self._known.add(key)
                batch.join([request])
                started.append((key, request, self._states(batch, np.asarray(request.source.inputs))))
        batch.run([])
        for key, request, states in started:
            if request.error is not None:
                raise request.error
            search = request.search
            assert isinstance(search, WindowSearch)
            if search.is_speech:
                tokens = search.outputs[0].token_ids
                self._corpus.save_states(key, states)
                yield [key, *self._earlier], (search.prompt[1:] + tokens)[:LONGEST_OUTPUT]
                self._earlier = tokens

    def _request(self, samples: Array, timestamps: bool) -> Request | None:
        """None for silence."""
        assert self._checkpoint.tokenizer is not None
        most = min(LONGEST_OUTPUT, self._manifest.limits.target_length)
        settings = resolve_options(self._manifest, {"temperature": 0, "timestamps": timestamps, "max_new_tokens": most})
        return first_request(self._manifest, self._checkpoint.tokenizer.loaded, settings, samples)

    def _states(self, batch: Batch, features: Array) -> Array:
        """Of the window that has just been encoded. Only the native encoder gives them, and otherwise torch does."""
        backend = batch.verifier.slots.backend
        length = len(features) // FRAMES_A_POSITION
        if backend.layout.speech_outputs.outputs:
            # Every binding of a graph has the same host buffers, so this one still holds the last pass's output.
            host = backend.bind("encoder", {"batch": 1, "sources_tokens": length}).host
            return host["source_states"].astype(np.float16)
        model = self._checkpoint.model.to(self._device)
        given = torch.tensor(features[None], device=self._device)
        with torch.no_grad():
            return (
                eager.encode(model, given, torch.tensor([length], device=self._device)).states[0].half().cpu().numpy()
            )
