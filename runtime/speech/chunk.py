"""A chunk: a stretch of a recording that is decoded independently of the others.

With voice detection, a chunk starts and ends in a pause, and most chunks need one window. Without it, the whole
recording is one chunk. Within a chunk, each window starts where the segments of the last one ended.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from specdec.engines.bundle.manifest import Manifest, SpeechInfo
from specdec.engines.verifier.slots import FRAMES_PER_POSITION, Source
from specdec.runtime.loop.request import Request
from specdec.runtime.options import Options
from specdec.runtime.result import Segment, Skipped, SkipReason, Word
from specdec.runtime.speech.features import Spectrogram, Window
from specdec.runtime.speech.timestamps import Cut, Piece, checked_by_voice, cut_window, without_repeat, words_of
from specdec.runtime.speech.voice import Voice
from specdec.runtime.speech.window import Language, WindowPlan, WindowSearch
from specdec.runtime.speech.words import TimedWord, shorten_at_pauses, timed_words, usual_length
from specdec.runtime.text.tokenizer import Tokenizer

_MAX_CONTEXT_TEMPERATURE = 0.5  # after sampling at this temperature or above, the next window gets no earlier text
_PUNCTUATION = tuple(".?!,;。？！，")  # speakers pause at these


class Context:
    """The text that the model is given before a window: the caller's prompt, or the end of the transcript so far."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, options: Options) -> None:
        assert manifest.speech is not None
        self._timestamps = manifest.speech.timestamps
        self._max_length = max(manifest.limits.target_length // 2 - 1, 1)
        self._is_wanted = self._is_used = options.condition_on_prev_tokens
        # The spelling of a special token is ordinary text.
        parts = f" {options.prompt.strip()}".replace("<|", "<\0|").split("\0") if options.prompt.strip() else []
        self._prompt = [token for part in parts for token in tokenizer.encode_target(part)][-self._max_length :]
        # A drafter may copy from this, whether or not the model is given it. Chunks add to it as they finish.
        self.latest = self._prompt

    @property
    def given(self) -> list[int]:
        return self.latest if self._is_used else self._prompt

    def note_temperature(self, hottest: float) -> None:
        self._is_used = self._is_wanted and hottest < _MAX_CONTEXT_TEMPERATURE

    def add(self, tokens: list[int]) -> None:
        ends_in_two_timestamps = len(tokens) > 2 and tokens[-2] in self._timestamps
        self.latest = [*self.latest, *(tokens[:-1] if ends_in_two_timestamps else tokens)][-self._max_length :]


class Windows(NamedTuple):
    """What the windows of one recording are made from."""

    manifest: Manifest
    options: Options
    text_of: Callable[[Sequence[int]], str]
    spectrogram: Spectrogram
    voice: Voice | None
    context: Context

    @property
    def length(self) -> int:
        """The frames in a window."""
        return FRAMES_PER_POSITION * self.manifest.limits.source_length

    def request(
        self, window: Window, frames: range, language: Language | None, is_doubtful: bool = False, last_word: int = 0
    ) -> Request:
        """Make the request for a window. `WindowPlan` describes the arguments."""
        source = Source.of_features(window.features, self.context.latest)
        shared = self.manifest, self.options, self.text_of
        bans_specials = self.voice is not None  # without voice detection, the ids are to be transformers'
        plan = WindowPlan(*shared, source, language, self.context.given, frames, is_doubtful, last_word, bans_specials)
        return Request(source, partial(WindowSearch, plan), timeout=self.options.timeout)


class Chunk:
    """Hands out one request at a time, and makes segments of each request's output.

    Attributes:
        segments: Those that nobody has taken yet.
        skipped: The stretches that got no text.
        language: That of its first window with speech, once there is one.
    """

    def __init__(self, windows: Windows, frames: range, passage: range | None = None) -> None:
        assert windows.manifest.speech is not None
        self.frames = frames
        self.segments: list[Segment] = []
        self.skipped: list[Skipped] = []
        self.language: Language | None = None
        self._windows = windows
        self._speech: SpeechInfo = windows.manifest.speech
        self._voice = windows.voice
        self._passage = passage
        self._frame = frames.start  # everything before it is done
        self._window = range(0)  # the frames of the latest request
        self._resumed_at: int | None = None  # the frame within the last window from which sound is decoded again
        self._last_text = ""
        self._words_end = frames.start  # of the last word so far

    def next_request(self, language: Language | None) -> Request | None:
        """Make the request for the next window, or return None if the chunk is finished."""
        windows = self._windows
        spectrogram = windows.spectrogram
        if self._voice is not None:
            rest = range(self._frame, self.frames.stop)
            if rest != self.frames and not self._voice.holds_a_word(rest):
                return None
            frames = self._window = rest[: windows.length]
            if frames.stop == self._voice.frames:  # the recording's end is padded as it is without voice detection
                window = spectrogram.window(frames.start, self._passage)
            else:
                window = spectrogram.joined([frames], self._passage)
            last_word = self._voice.last_word(frames) - frames.start if frames == rest else 0
            return windows.request(window, frames, language, self._voice.is_doubtful(frames), last_word)

        while self._frame < self.frames.stop:
            window = spectrogram.window(self._frame)
            self._window = range(self._frame, self._frame + window.frames)
            if not window.is_silent or windows.options.no_speech_threshold is None:
                sound = range(self._frame, min(self._window.stop, spectrogram.own_frames))
                return windows.request(window, sound, language)
            self._frame = self._window.stop  # a model would invent a word for silence
        return None

    def add_window(self, search: WindowSearch) -> None:
        """Take the segments of the latest request, which has finished."""
        window = self._window
        self._frame = window.stop
        self._windows.context.note_temperature(search.hottest)
        if not search.is_speech:
            self._skip(window if self._voice is None else self._voice.fitted(window), "no_speech")
            return

        assert search.language is not None
        self.language = self.language or search.language  # the language that is detected in music means nothing
        (output,) = search.outputs
        cut = cut_window(search.tokens, self._speech.timestamps)
        pieces, resume_at = cut if self._voice is None else self._follow_voice(cut, window, self._voice)
        if resume_at is not None:
            self._frame = self._resumed_at = window.start + resume_at

        segments = []
        places = []
        for piece in pieces:
            text = self._windows.text_of(piece.tokens)
            frames = window[piece.start : piece.end]
            if self._voice is not None:
                frames = self._voice.fitted(frames, self._last_text.endswith(_PUNCTUATION), text.endswith(_PUNCTUATION))
            start, end = self._windows.spectrogram.seconds(frames)
            known: dict[str, Any] = vars(search.confidence) | {"language": search.language.code}
            segment = Segment(start, end, text, piece.tokens, window.start, **known)
            if output.finish_reason == "length" and resume_at is None and piece is pieces[-1]:
                segment = dataclasses.replace(segment, text=text.rstrip("\ufffd"), finish_reason="length")
            segments.append(segment)
            places.append(frames)
            self._last_text = segment.text
            self._windows.context.add(piece.tokens)
        if self._windows.options.word_timestamps:
            segments = self._with_words(segments, pieces, places, search)
        self.segments += segments

    def _follow_voice(self, cut: Cut, window: range, voice: Voice) -> Cut:
        """Correct a window's segments by the detected speech. Whisper can fill a whole window with quotation marks."""
        text_of = self._windows.text_of
        pieces = cut.pieces
        if pieces and window.start == self._resumed_at:
            pieces = [without_repeat(pieces[0], self._last_text, text_of), *pieces[1:]]
        pieces = [piece for piece in pieces if words_of(text_of(piece.tokens))]
        pieces, resume_at = checked_by_voice(Cut(pieces, cut.resume_at), window, voice)
        opening = window[: pieces[0].start if pieces else resume_at]  # decoding this again would give the same window
        if not pieces or voice.left_out(opening, ends_at_a_segment=True) is not None:
            self._skip(voice.fitted(opening), "no_text")
        return Cut(pieces, resume_at)

    def _with_words(
        self, segments: list[Segment], pieces: list[Piece], places: list[range], search: WindowSearch
    ) -> list[Segment]:
        """Add a window's words to its segments, and move each segment's start and end to its words."""
        offset = self._window.start
        by_segment = []
        for segment, piece in zip(segments, pieces, strict=True):
            # A repeat may have been taken out after a piece's first token, so count from its end.
            numbered = enumerate(piece.tokens, piece.stop - len(piece.tokens))
            indices = [index for index, token in numbered if index in search.times and token == search.tokens[index]]
            tokens = [search.tokens[index] for index in indices]
            times = [search.times[index] for index in indices]
            by_segment.append(timed_words(segment.text, tokens, times, self._windows.text_of) if segment.text else [])
        usual = usual_length([word for words in by_segment for word in words])

        timed = []
        before = None
        for segment, place, words in zip(segments, places, by_segment, strict=True):
            if words:
                shorten_at_pauses(words, range(place.start - offset, place.stop - offset), usual, before)
                before = words[-1]
            final = [self._in_recording(word, offset) for word in words]
            if final:
                start, end = final[0].start, final[-1].end
            else:
                start, end = self._windows.spectrogram.seconds(range(self._words_end, self._words_end))
            timed.append(dataclasses.replace(segment, start=start, end=end, words=final))
        return timed

    def _in_recording(self, word: TimedWord, offset: int) -> Word:
        """Convert a word's times to seconds of the recording. Where two windows overlap, their words must not."""
        start = max(offset + word.start, self._words_end)
        self._words_end = max(offset + word.end, start)
        return Word(word.text, *self._windows.spectrogram.seconds(range(start, self._words_end)), word.probability)

    def _skip(self, frames: range, reason: SkipReason) -> None:
        self.skipped.append(Skipped(*self._windows.spectrogram.seconds(frames), reason))
