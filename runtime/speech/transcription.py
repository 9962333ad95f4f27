"""The task for a recording: a request for each window, which starts where the segments of the last one ended."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import pairwise
from time import monotonic
from typing import NamedTuple

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.verifier.slots import FRAMES_PER_POSITION, Source
from specdec.runtime.loop.request import Request, closed_error
from specdec.runtime.options import Options
from specdec.runtime.result import Segment, Stats, Transcript, combined_stats
from specdec.runtime.speech.audio import Audio, read_samples
from specdec.runtime.speech.features import FRAMES_PER_SECOND, Spectrogram
from specdec.runtime.speech.window import Language, WindowPlan, WindowSearch
from specdec.runtime.text.tokenizer import Tokenizer

_MAX_CONTEXT_TEMPERATURE = 0.5  # text that was sampled at this temperature or above is not given to the next window


class Transcription:
    """Implements `Task` in calls.py. Making one reads the whole recording."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, options: Options, audio: Audio) -> None:
        assert manifest.speech is not None
        self.started = monotonic()
        self.requests: list[Request] = []  # the current window's, until its segments are taken
        self.has_more = True
        code = options.language if manifest.speech.languages else "en"
        self.language = None if code is None else Language(code)
        self._manifest = manifest
        self._speech = manifest.speech
        self._tokenizer = tokenizer
        self._options = options
        # Not a method, since a request that refers to this task would keep it alive in a cycle.
        self._text = partial(_text_without_timestamps, tokenizer, manifest.speech.no_timestamps)
        self._max_context = max(manifest.limits.target_length // 2 - 1, 1)  # tokens
        self._prompt = self._read_prompt(options.prompt)
        self._context = self._prompt  # the end of the text so far
        self._uses_context = options.condition_on_prev_tokens
        self._segments: list[Segment] = []
        self._streamed_segments = 0
        self._stats: list[Stats] = []
        self._reached_end = False
        self._frame = 0  # where the current window starts
        self._window_frames = 0  # how many frames of the recording that window holds
        window = FRAMES_PER_POSITION * manifest.limits.source_length
        self._spectrogram = Spectrogram(read_samples(audio), manifest.speech.bins, window)

    @property
    def duration(self) -> float:
        return self._spectrogram.duration

    def awaited(self) -> list[Request]:
        return self.requests

    def next_requests(self) -> list[Request]:
        self._collect_window()
        if self.requests or not self.has_more:
            return []
        while self._frame < self._spectrogram.frames and self.duration:
            window = self._spectrogram.window(self._frame)
            self._window_frames = window.frames
            if window.is_silent and self._options.no_speech_threshold is not None:
                self._frame += window.frames  # a model would invent a word for pure silence
                continue
            source = Source.of_features(window.features, self._context)
            context = self._context if self._uses_context else self._prompt
            plan = WindowPlan(self._manifest, self._options, self._text, source, self.language, context, self._frame)
            self.requests = [Request(source, partial(WindowSearch, plan), timeout=self._options.timeout)]
            return self.requests
        self._reached_end = True
        self.close()
        return []

    def result(self) -> Transcript:
        if not self._reached_end:
            raise self.requests[0].failure() if self.requests else closed_error()
        code, probability = self.language or Language("", 0.0)
        text = "".join(segment.text for segment in self._segments)
        stats = combined_stats(self._stats)
        return Transcript(text, code, probability, self.duration, self._segments.copy(), stats)

    def ready_check(self) -> Callable[[], bool]:
        requests = self.requests
        return lambda: all(request.is_done() for request in requests)

    def new_pieces(self) -> tuple[list[Segment], Transcript | None]:
        self._collect_window()
        segments = self._segments[self._streamed_segments :]
        self._streamed_segments = len(self._segments)
        return segments, None if self.has_more else self.result()

    def close(self) -> None:
        self.has_more = False
        self._spectrogram.close()

    def _collect_window(self) -> None:
        """If the current window is finished, take its segments and move on. If it has failed, stop."""
        if not self.requests or not self.requests[0].is_done():  # another thread may finish it at any moment
            return
        (request,) = self.requests
        if request.error is None and request.search.outputs:
            self.requests = []
            self._add_segments(request)
        else:
            self.close()

    def _add_segments(self, request: Request) -> None:
        search = request.search
        assert isinstance(search, WindowSearch)
        self._stats.append(request.stats)
        is_reliable = search.confidence.temperature < _MAX_CONTEXT_TEMPERATURE
        self._uses_context = self._options.condition_on_prev_tokens and is_reliable
        if not search.is_speech:
            self._frame += self._window_frames
            return

        self.language = search.language  # only from speech, since the language detected in music means nothing
        (output,) = search.outputs
        tokens = output.token_ids[:-1] if output.finish_reason == "eos" else output.token_ids
        pieces, resume_at = cut_window(tokens, self._speech.first_timestamp)
        window_end = min((self._frame + self._window_frames) / FRAMES_PER_SECOND, self.duration)
        for piece in pieces:
            start = (self._frame + piece.start) / FRAMES_PER_SECOND
            end = max(window_end, start) if piece.end is None else (self._frame + piece.end) / FRAMES_PER_SECOND
            text = self._text(piece.tokens)
            segment = Segment(start, end, text, piece.tokens, self._frame, **vars(search.confidence))
            if output.finish_reason == "length" and resume_at is None and piece is pieces[-1]:
                segment = dataclasses.replace(segment, text=text.rstrip("\ufffd"), finish_reason="length")
            self._segments.append(segment)
            self._add_to_context(piece.tokens)
        self._frame += resume_at or self._window_frames

    def _read_prompt(self, prompt: str) -> list[int]:
        """Tokenize the prompt, and keep its end if it is too long. The spelling of a special token is ordinary text."""
        if not prompt.strip():
            return []
        parts = f" {prompt.strip()}".replace("<|", "<\0|").split("\0")
        return [token for part in parts for token in self._tokenizer.encode_target(part)][-self._max_context :]

    def _add_to_context(self, tokens: list[int]) -> None:
        ends_in_two_timestamps = len(tokens) > 2 and tokens[-2] >= self._speech.first_timestamp
        self._context = [*self._context, *(tokens[:-1] if ends_in_two_timestamps else tokens)][-self._max_context :]


def _text_without_timestamps(tokenizer: Tokenizer, no_timestamps: int, tokens: Sequence[int]) -> str:
    return tokenizer.decode([token for token in tokens if token < no_timestamps])


def first_request(manifest: Manifest, tokenizer: Tokenizer, options: Options, audio: Audio) -> Request | None:
    """Make the request for a recording's first window with any sound, for a batch that runs without a Decoder."""
    with closing(Transcription(manifest, tokenizer, options, audio)) as transcription:
        return next(iter(transcription.next_requests()), None)


class Piece(NamedTuple):
    """A segment's tokens, with its times in frames from the start of the window."""

    start: int
    end: int | None  # None if it lasts as long as the window
    tokens: list[int]


class Cut(NamedTuple):
    pieces: list[Piece]
    resume_at: int | None  # the frame from which the rest of the window must be decoded again, if any


def cut_window(tokens: list[int], first_timestamp: int) -> Cut:
    """Cut a window's output between adjacent timestamps. Text after the last such pair is incomplete, and dropped."""

    def frame(token: int) -> int:
        return max(token - first_timestamp, 0) * FRAMES_PER_POSITION

    is_time = [token >= first_timestamp for token in tokens]
    ends = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
    is_whole = is_time[-2:] == [False, True]
    # Resuming at frame 0 would decode the same window for ever.
    if not ends or not (is_whole or frame(tokens[ends[-1] - 1])):
        times = [frame(token) for token in tokens if token >= first_timestamp]
        return Cut([Piece(0, times[-1] if times and times[-1] else None, tokens)] if tokens else [], None)

    if is_whole:
        ends.append(len(tokens))
    pieces = [
        Piece(frame(tokens[start]), frame(tokens[end - 1]), tokens[start:end]) for start, end in pairwise([0, *ends])
    ]
    if is_whole:
        return Cut(pieces, None)
    pieces[-1].tokens.append(tokens[ends[-1]])  # as transformers does
    return Cut(pieces, pieces[-1].end)
