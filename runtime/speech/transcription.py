"""The task for a recording: a request for each window, which starts where the segments of the last one ended.

With voice detection, windows hold only the passages that have speech.
"""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from time import monotonic

from specdec.engines.bundle.manifest import Manifest, SpeechInfo
from specdec.engines.verifier.slots import FRAMES_PER_POSITION, Source
from specdec.runtime.loop.request import Request, closed_error, timeout_error
from specdec.runtime.options import Options
from specdec.runtime.result import Segment, Skipped, SkipReason, Stats, Transcript, combined_stats
from specdec.runtime.speech.audio import Audio, Recording
from specdec.runtime.speech.detector import Detection, VoiceDetector
from specdec.runtime.speech.features import FRAMES_PER_SECOND, Spectrogram, Window
from specdec.runtime.speech.timestamps import Cut, checked_by_voice, cut_window, without_repeat, words_of
from specdec.runtime.speech.voice import Voice
from specdec.runtime.speech.window import Language, WindowPlan, WindowSearch
from specdec.runtime.text.tokenizer import Tokenizer

_MAX_CONTEXT_TEMPERATURE = 0.5  # after sampling at this temperature or above, the next window gets no earlier text
_SPEECH_FOR_LANGUAGE = 10 * FRAMES_PER_SECOND  # a word or two is too little to tell the language by
_PASSAGES_FOR_LANGUAGE = 10
_PUNCTUATION = tuple(".?!,;。？！，")  # speakers pause at these
_NEARLY_TOUCHING = 0.3  # seconds; no word fits between


class Transcription:
    """Implements `Task` in calls.py. The recording must be read, with `read` or `reading`, before anything else."""

    def __init__(
        self, manifest: Manifest, tokenizer: Tokenizer, detector: VoiceDetector | None, options: Options, audio: Audio
    ) -> None:
        assert manifest.speech is not None
        self.started = monotonic()
        self.requests: list[Request] = []  # the current window's, until its segments are taken
        self.has_more = True
        code = options.language if manifest.speech.languages else "en"
        self.language = None if code is None else Language(code)
        self._manifest = manifest
        self._speech = manifest.speech
        self._tokenizer = tokenizer
        self._detector = detector if options.vad_filter else None
        self._options = options
        # Not a method, since a request that refers to this task would keep it alive in a cycle.
        self._text = partial(_text_without_timestamps, tokenizer, manifest.speech)
        self._max_context = max(manifest.limits.target_length // 2 - 1, 1)  # tokens
        self._prompt = self._read_prompt(options.prompt)
        self._context = self._prompt  # the end of the text so far
        self._uses_context = options.condition_on_prev_tokens
        self._segments: list[Segment] = []
        self._streamed_segments = 0
        self._skipped: list[Skipped] = []
        self._stats: list[Stats] = []
        self._reached_end = False
        self._frame = 0  # everything before it is done
        self._window = range(0)  # the current request's frames
        self._only_detects_language = False  # the current request has no window, and its text is not used
        self._resumed_at: int | None = None  # the frame within the last window from which sound is decoded again
        self._window_length = FRAMES_PER_POSITION * manifest.limits.source_length
        self._recording: Recording | None = Recording(audio, options.audio_track)
        self._spectrogram = Spectrogram(manifest.speech.bins, self._window_length)
        self._voice: Voice | None = None

    @property
    def duration(self) -> float:
        return self._spectrogram.duration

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
        timeout = self._options.timeout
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
                self._voice = Voice(*detection.finish(), self._spectrogram.own_frames)
                for sound in self._voice.other_sounds():
                    self._skip(sound, "no_speech")
            on_failure.pop_all()

    def awaited(self) -> list[Request]:
        return self.requests

    def next_requests(self) -> list[Request]:
        self._collect_window()
        if self.requests or not self.has_more:
            return []
        request = self._next_window() if self._voice is None else self._next_window_with_speech(self._voice)
        if request is None:
            self._reached_end = True
            self.close()
        else:
            self.requests = [request]
        return self.requests

    def result(self) -> Transcript:
        if not self._reached_end:
            raise self.requests[0].failure() if self.requests else closed_error()
        code, probability = self.language or Language("", 0.0)
        text = "".join(segment.text for segment in self._segments)
        stats = combined_stats(self._stats)
        skipped = _merged(self._skipped)
        return Transcript(text, code, probability, self.duration, self._segments.copy(), stats, skipped)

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

    def _next_window(self) -> Request | None:
        while self._frame < self._spectrogram.frames and self.duration:
            window = self._spectrogram.window(self._frame)
            self._window = range(self._frame, self._frame + window.frames)
            if not window.is_silent or self._options.no_speech_threshold is None:
                return self._request(window, self._options)
            self._frame = self._window.stop  # a model would invent a word for silence
        return None

    def _next_window_with_speech(self, voice: Voice) -> Request | None:
        if (passage := voice.next_passage(self._frame)) is None:
            return None
        frames = range(max(self._frame, passage.start), passage.stop)[: self._window_length]
        if frames.stop < passage.stop and not self._options.timestamps:  # a word at the edge would be lost
            frames = range(frames.start, voice.last_pause(frames))
        if self.language is None and (speech := _speech_for_language(voice, frames)):
            self._only_detects_language = True
            options = self._options.replace(max_new_tokens=1, num_beams=1, temperature=0)
            return self._request(self._spectrogram.joined(speech), options)

        self._frame = frames.start
        self._window = frames
        if frames.stop == voice.frames:  # the recording's end is padded as it is without voice detection
            window = self._spectrogram.window(frames.start, passage)
        else:
            window = self._spectrogram.joined([frames], passage)
        return self._request(window, self._options, voice.is_doubtful(frames))

    def _request(self, window: Window, options: Options, is_doubtful: bool = False) -> Request:
        source = Source.of_features(window.features, self._context)
        context = self._context if self._uses_context else self._prompt
        plan = WindowPlan(self._manifest, options, self._text, source, self.language, context, self._frame, is_doubtful)
        return Request(source, partial(WindowSearch, plan), timeout=options.timeout)

    def _collect_window(self) -> None:
        """If the current window is finished, take its segments and move on. If it has failed, stop."""
        if not self.requests or not self.requests[0].is_done():  # another thread may finish it at any moment
            return
        (request,) = self.requests
        if request.error is not None or not request.search.outputs:
            self.close()
            return
        self.requests = []
        self._stats.append(request.stats)
        assert isinstance(request.search, WindowSearch)
        if self._only_detects_language:
            self._only_detects_language = False
            self.language = request.search.language
        else:
            self._add_segments(request.search, self._window)

    def _add_segments(self, search: WindowSearch, window: range) -> None:
        self._frame = window.stop
        self._uses_context = self._options.condition_on_prev_tokens and search.hottest < _MAX_CONTEXT_TEMPERATURE
        if not search.is_speech:
            self._skip(window if self._voice is None else self._voice.fitted(window), "no_speech")
            return

        self.language = search.language  # only from speech, since the language detected in music means nothing
        (output,) = search.outputs
        tokens = output.token_ids[:-1] if output.finish_reason == "eos" else output.token_ids
        cut = cut_window(tokens, self._speech.timestamps)
        pieces, resume_at = cut if self._voice is None else self._follow_voice(cut, window, self._voice)
        if resume_at is not None:
            self._frame = self._resumed_at = window.start + resume_at
        for piece in pieces:
            text = self._text(piece.tokens)
            frames = window[piece.start : piece.end]
            if self._voice is not None:
                before = self._segments[-1].text if self._segments else ""
                frames = self._voice.fitted(frames, before.endswith(_PUNCTUATION), text.endswith(_PUNCTUATION))
            start, end = self._seconds(frames)
            segment = Segment(start, end, text, piece.tokens, window.start, **vars(search.confidence))
            if output.finish_reason == "length" and resume_at is None and piece is pieces[-1]:
                segment = dataclasses.replace(segment, text=text.rstrip("\ufffd"), finish_reason="length")
            self._segments.append(segment)
            self._add_to_context(piece.tokens)

    def _follow_voice(self, cut: Cut, window: range, voice: Voice) -> Cut:
        """Correct a window's segments by the detected speech. Whisper can fill a whole window with quotation marks."""
        pieces = cut.pieces
        if pieces and self._segments and window.start == self._resumed_at:
            pieces = [without_repeat(pieces[0], self._segments[-1].text, self._text), *pieces[1:]]
        pieces = [piece for piece in pieces if words_of(self._text(piece.tokens))]
        pieces, resume_at = checked_by_voice(Cut(pieces, cut.resume_at), window, voice)
        opening = window[: pieces[0].start if pieces else resume_at]  # decoding this again would give the same window
        if not pieces or voice.left_out(opening, ends_at_a_segment=True) is not None:
            self._skip(voice.fitted(opening), "no_text")
        return Cut(pieces, resume_at)

    def _skip(self, frames: range, reason: SkipReason) -> None:
        start, end = self._seconds(frames)
        self._skipped.append(Skipped(start, end, reason))

    def _seconds(self, frames: range) -> tuple[float, float]:
        """Convert frames to a start and an end within the recording. A short recording's frames include padding."""
        start = min(frames.start / FRAMES_PER_SECOND, self.duration)
        return start, max(min(frames.stop / FRAMES_PER_SECOND, self.duration), start)

    def _read_prompt(self, prompt: str) -> list[int]:
        """Tokenize the prompt, and keep its end if it is too long. The spelling of a special token is ordinary text."""
        if not prompt.strip():
            return []
        parts = f" {prompt.strip()}".replace("<|", "<\0|").split("\0")
        return [token for part in parts for token in self._tokenizer.encode_target(part)][-self._max_context :]

    def _add_to_context(self, tokens: list[int]) -> None:
        ends_in_two_timestamps = len(tokens) > 2 and tokens[-2] in self._speech.timestamps
        self._context = [*self._context, *(tokens[:-1] if ends_in_two_timestamps else tokens)][-self._max_context :]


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
    with closing(Transcription(manifest, tokenizer, None, options, audio).read()) as transcription:
        return next(iter(transcription.next_requests()), None)
