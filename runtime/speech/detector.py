"""Voice activity detection: run Silero VAD, which export puts in the bundle, over a recording as it is read."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from specdec.engines.backends.contract import Array
from specdec.engines.backends.ort_session import open_session, session_options
from specdec.runtime.scheduling.process import delaying_exit
from specdec.runtime.speech.features import NO_SAMPLES

STEP = 512  # samples for each probability
_CONTEXT = 64  # earlier samples that the model reads with each step
_BLOCK = 128 * STEP  # samples in one run of the model, about four seconds
# The model misses quiet speech, so a quiet block is amplified until its loudest step has this root mean square.
_TARGET_LEVEL = 0.1
_MAX_GAIN = 100.0


class VoiceDetector:
    """The model. It always runs on one CPU core, and all of a Decoder's recordings share it."""

    def __init__(self, file: Path) -> None:
        self._session = open_session(file, file, session_options(1), ["CPUExecutionProvider"])

    def run(self, steps: Array, state: dict[str, Array]) -> Array:
        """Get the probability of speech in each row of `steps`, and update the model's recurrent `state`."""
        inputs = {"input": steps} | state
        with delaying_exit():
            probabilities, state["h"], state["c"] = self._session.run(["speech_probs", "hn", "cn"], inputs)
        return np.reshape(probabilities, -1)


class Detection:
    """The detector's pass over one recording. It runs in a thread of its own, while the next samples are decoded."""

    def __init__(self, detector: VoiceDetector) -> None:
        self._detector = detector
        self._state = {name: np.zeros((1, 1, 128), np.float32) for name in ("h", "c")}
        self._pending = np.zeros(_CONTEXT, np.float32)
        self._probabilities = [NO_SAMPLES]
        self._levels = [NO_SAMPLES]
        self._thread = ThreadPoolExecutor(1, "specdec-vad")
        self._submitted: list[Future[None]] = []

    def add(self, samples: Array) -> None:
        self._pending = np.concatenate([self._pending, samples], dtype=np.float32)
        while len(self._pending) >= _CONTEXT + _BLOCK:
            self._submitted.append(self._thread.submit(self._detect, self._pending[: _CONTEXT + _BLOCK]))
            self._pending = self._pending[_BLOCK:]
            if len(self._submitted) > 2:  # so that samples do not pile up
                self._submitted.pop(0).result()

    def finish(self) -> tuple[Array, Array]:
        """Get each step's probability of speech, and its level as a root mean square."""
        for block in self._submitted:
            block.result()
        if count := len(self._pending) - _CONTEXT:
            self._detect(np.pad(self._pending, (0, -count % STEP)))
        return np.concatenate(self._probabilities), np.concatenate(self._levels)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _detect(self, samples: Array) -> None:
        steps = sliding_window_view(samples, _CONTEXT + STEP)[::STEP]
        levels = steps[:, _CONTEXT:].std(axis=1)
        gain = np.float32(np.clip(_TARGET_LEVEL / max(levels.max(), 1e-9), 1, _MAX_GAIN))
        self._levels.append(levels)
        self._probabilities.append(self._detector.run(steps * gain, self._state))
