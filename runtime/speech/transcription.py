"""The task for a recording: read it, decode its chunks together, and give their segments in order.

A chunk's text is the same at any batch size, because chunks run together only while they are independent. They run one
at a time until the language is known, and with `condition_on_prev_tokens`.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from time import monotonic
from typing import NamedTuple

from specdec.engines.bundle.manifest import Manifest, SpeechInfo
from specdec.engines.verifier.slots import FRAMES_PER_POSITION
from specdec.runtime.loop.request import Request, closed_error, timeout_error
from specdec.runtime.options import Options
from specdec.runtime.result import Segment, Skipped, Stats, Transcript, combined_stats
from specdec.runtime.speech.audio import Audio, Recording
from specdec.runtime.speech.chunk import Chunk, Context, Windows
from specdec.runtime.speech.detector import Detection, VoiceDetector
from specdec.runtime.speech.features import FRAMES_PER_SECOND, Spectrogram
from specdec.runtime.speech.voice import Voice
from specdec.runtime.speech.window import Language, WindowSearch
from specdec.runtime.text.tokenizer import Tokenizer

_SPEECH_FOR_LANGUAGE = 10 * FRAMES_PER_SECOND  # a word or two is too little to tell the language by
_PASSAGES_FOR_LANGUAGE = 10
_NEARLY_TOUCHING = 0.3  # seconds; no word fits between


class Batching(NamedTuple):
    """How many of a recording's windows are decoded together."""

    max_windows: int = 1  # recordings.py changes this as it shares the batch among recordings
    per_encoding: int = 1  # new windows wait until there is room for this many, so that they share the encoder's pass
    starts_alone: bool = False  # the first window runs alone, so that a stream's first text comes soon


class Transcription:
    """Implements `Task` in calls.py. The recording must be read, with `read` or `reading`, before anything else."""

    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        detector: VoiceDetector | None,
        options: Options,
        batching: Batching,
        audio: Audio,
    ) -> None:
        assert manifest.speech is not None
        self.started = monotonic()
        self.requests: list[Request] = []  # one for each window that is being decoded
        self.has_more = True
        self.timeout = options.timeout
        self.batching = batching
        code = options.language if manifest.speech.languages else "en"
        self.language = None if code is None or options.multilingual else Language(code)
        self._detector = detector if options.vad_filter else None
        self._options = options
        self._recording: Recording | None = Recording(audio, options.audio_track)
        self._spectrogram = Spectrogram(manifest.speech.bins, FRAMES_PER_POSITION * manifest.limits.source_length)
        # Not a method, since a request that refers to this task would keep it alive in a cycle.
        text_of = partial(_text_without_timestamps, tokenizer, manifest.speech)
        context = Context(manifest, tokenizer, options)
        self._windows = Windows(manifest, options, text_of, self._spectrogram, None, context)

        self._waiting: deque[Chunk] = deque()  # not started
        self._begun: deque[Chunk] = deque()  # in order; their segments are not all taken yet
        self._running: dict[Request, Chunk | None] = {}  # None for a request that only detects the language
        self._unsubmitted: list[Request] = []
        self._detecting: Request | None = None  # a window with so much speech that its language holds for all
        self._segments: list[Segment] = []
        self._streamed_segments = 0
        self._skipped: list[Skipped] = []
        self._stats: list[Stats] = []
        self._failed: Request | None = None
        self._reached_end = False

    @property
    def duration(self) -> float:
        return self._spectrogram.duration

    @property
    def parallel_windows(self) -> int:
        """How many windows it could decode together, if the batch had room for all."""
        return 1 if self._options.condition_on_prev_tokens else max(len(self._waiting) + len(self._running), 1)

    def read(self) -> "Transcription":
        with closing(self.reading()) as steps:
            for _ in steps:
                pass
        return self

    def reading(self) -> Generator[bool, None, None]:
        """Read the whole recording in short steps, between which the caller may stop or do other work.

        Before each step, yield whether it may block on the caller's file.
        """
        recording, self._recording = self._recording, None  # the caller's samples are not kept
        assert recording is not None
        timeout = self.timeout
        with ExitStack() as reading, ExitStack() as on_failure:
            on_failure.callback(self.close)
            yield recording.may_block
            detection = self._detector and reading.enter_context(closing(Detection(self._detector)))
            for samples in reading.enter_context(closing(recording.samples())):
                if timeout is not None and monotonic() > self.started + timeout:
                    raise timeout_error(timeout)
                if detection:
                    detection.add(samples)
                self._spectrogram.add(samples)
                yield recording.may_block
            self._spectrogram.finish()
            self._skipped += recording.damaged
            if detection:
                self._add_chunks(Voice(*detection.finish(), self._spectrogram.own_frames))
            elif self.duration:
                self._waiting.append(Chunk(self._windows, range(self._spectrogram.frames)))
            on_failure.pop_all()

    def ready_check(self) -> Callable[[], bool]:
        """Get a check for whether a window has finished, or there may be a request to hand out."""
        if not self._running or self._unsubmitted or self._has_room():
            return lambda: True
        requests = self.requests
        detecting = self._detecting
        return lambda: any(request.is_done() for request in requests) or _language_of(detecting) is not None

    more_requests_check = ready_check  # a finished window may give both new segments and new requests

    def next_requests(self, room: int = 0) -> list[Request]:
        """`batching` limits the windows, whatever the `room`."""
        self._collect_windows()
        if self._has_room():
            while self._waiting and len(self._running) < self._max_windows():
                self._start_chunk()
            self._collect_windows()  # a chunk of silence is finished at once
        requests, self._unsubmitted = self._unsubmitted, []
        return requests

    def result(self) -> Transcript:
        if not self._reached_end:
            raise closed_error() if self._failed is None else self._failed.failure()
        code, probability = self.language or Language("", 0.0)
        text = "".join(segment.text for segment in self._segments)
        stats = combined_stats(self._stats)
        skipped = _merged(self._skipped)
        return Transcript(text, code, probability, self.duration, self._segments.copy(), stats, skipped)

    def new_pieces(self) -> tuple[list[Segment], Transcript | None]:
        self._collect_windows()
        segments = self._segments[self._streamed_segments :]
        self._streamed_segments = len(self._segments)
        if self.has_more or (segments and not self._reached_end):  # a failure is raised after the segments before it
            return segments, None
        return segments, self.result()

    def close(self) -> None:
        self.has_more = False
        for request in self.requests:  # the call may go on with other recordings
            request.fail(closed_error())
        self._spectrogram.close()

    def _add_chunks(self, voice: Voice) -> None:
        self._windows = windows = self._windows._replace(voice=voice)
        for passage in voice.passages:
            self._waiting += (Chunk(windows, frames, passage) for frames in voice.chunks(passage, windows.length))
        self._skipped += (Skipped(*self._spectrogram.seconds(sound), "no_speech") for sound in voice.other_sounds())

    @property
    def _awaits_language(self) -> bool:
        return self.language is None and not self._options.multilingual

    def _max_windows(self) -> int:
        if self._awaits_language or self._options.condition_on_prev_tokens:
            return 1
        return 1 if self.batching.starts_alone and not self._stats else self.batching.max_windows

    def _has_room(self) -> bool:
        """Check whether to start more chunks now."""
        if not self.has_more or not self._waiting:
            return False
        enough = min(self.batching.per_encoding, len(self._waiting), max(self._max_windows() // 2, 1))
        return self._max_windows() - len(self._running) >= enough

    def _start_chunk(self) -> None:
        windows = self._windows
        first_window = self._waiting[0].frames[: windows.length]
        voice = windows.voice if self._awaits_language else None
        if voice and (speech := _speech_for_language(voice, first_window)):
            options = self._options.replace(max_new_tokens=1, num_beams=1, temperature=0, word_timestamps=False)
            window = self._spectrogram.joined(speech)
            self._hand_out(windows._replace(options=options).request(window, range(window.frames), None), None)
            return
        chunk = self._waiting.popleft()
        self._begun.append(chunk)
        self._continue(chunk)
        if voice and voice.speech_in(first_window) >= _SPEECH_FOR_LANGUAGE and not voice.is_doubtful(first_window):
            self._detecting = self.requests[-1]

    def _continue(self, chunk: Chunk) -> None:
        if (request := chunk.next_request(None if self._options.multilingual else self.language)) is not None:
            self._hand_out(request, chunk)

    def _hand_out(self, request: Request, chunk: Chunk | None) -> None:
        self._running[request] = chunk
        self.requests = list(self._running)
        self._unsubmitted.append(request)

    def _collect_windows(self) -> None:
        """Take the output of each finished window, and go on with its chunk. If one has failed, stop."""
        if not self.has_more:
            return
        # Another thread may finish a request at any moment, so each is asked only once.
        finished = [request for request in self._running if request.is_done()]
        if language := _language_of(self._detecting):
            self.language, self._detecting = language, None
        for request in finished:
            if request.error is not None or not request.search.outputs:
                self._failed = self._failed or request
                continue
            chunk = self._running.pop(request)
            self._stats.append(request.stats)
            if chunk is None:
                self.language = _language_of(request)
                continue
            assert isinstance(request.search, WindowSearch)
            chunk.add_window(request.search)
            if self._awaits_language:
                self.language = chunk.language
            self._continue(chunk)
        self.requests = list(self._running)
        self._take_segments()
        self._reached_end = not self._waiting and not self._running
        if self._reached_end or self._failed:
            self._unsubmitted = []
            self.close()

    def _take_segments(self) -> None:
        """Add to the transcript the segments that no unfinished chunk comes before."""
        while self._begun:
            chunk = self._begun[0]
            self.language = self.language or chunk.language
            self._segments += chunk.segments
            chunk.segments = []
            if chunk in self._running.values():
                return
            self._skipped += self._begun.popleft().skipped


def _language_of(request: Request | None) -> Language | None:
    """Get a window's language, which is known after its first step."""
    return request.search.language if request and isinstance(request.search, WindowSearch) else None


def _speech_for_language(voice: Voice, window: range) -> list[range]:
    """Get the passages to detect the language in, if a window has too little speech for that and more follows."""
    if voice.speech_in(window) >= _SPEECH_FOR_LANGUAGE:
        return []
    sure = [passage for passage in voice.passages if not voice.is_doubtful(passage)]
    if not sure or sure[-1].start < window.stop:
        return []
    return sorted(sure[:_PASSAGES_FOR_LANGUAGE], key=len, reverse=True)  # a window's first words count the most


def _merged(stretches: list[Skipped]) -> list[Skipped]:
    """Put stretches in order, and join those that have the same reason and nearly touch."""
    merged: list[Skipped] = []
    for stretch in sorted(stretches, key=lambda each: each.start):
        if merged and merged[-1].reason == stretch.reason and stretch.start - merged[-1].end < _NEARLY_TOUCHING:
            merged[-1] = dataclasses.replace(merged[-1], end=max(merged[-1].end, stretch.end))
        elif stretch.start < stretch.end:
            merged.append(stretch)
    return merged


def _text_without_timestamps(tokenizer: Tokenizer, speech: SpeechInfo, tokens: Sequence[int]) -> str:
    times = range(speech.no_timestamps, speech.timestamps.stop)
    return tokenizer.decode([token for token in tokens if token not in times])


def first_request(manifest: Manifest, tokenizer: Tokenizer, options: Options, audio: Audio) -> Request | None:
    """Make the request for a recording's first window with any sound, for a batch that runs without a Decoder."""
    with closing(Transcription(manifest, tokenizer, None, options, Batching(), audio).read()) as transcription:
        requests = transcription.next_requests()
        transcription.requests = []  # or closing would cancel it
        return next(iter(requests), None)
