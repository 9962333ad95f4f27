"""A recording on its way through the loop: a request for each window, which starts where the one before left off."""

import copy
import dataclasses
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.verifier.slots import FRAMES_A_POSITION, Source
from specdec.runtime.loop.request import Request
from specdec.runtime.result import Stats, combined_stats
from specdec.runtime.speech.audio import Audio, read_samples
from specdec.runtime.speech.features import FRAMES_A_SECOND, Spectrogram
from specdec.runtime.speech.options import SpeechSettings
from specdec.runtime.speech.segments import cut_window
from specdec.runtime.speech.transcript import Segment, Transcript
from specdec.runtime.speech.window import Language, WindowPlan, WindowSearch
from specdec.runtime.text.tokenizer import Tokenizer

_TOO_HOT_TO_FOLLOW = 0.5  # text that was sampled at this temperature is not given to the next window


class Transcription:
    """Call `next_request` and `finish` in turn, and `close` at the end."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, settings: SpeechSettings, audio: Audio) -> None:
        """This reads the whole recording."""
        assert manifest.speech is not None
        self._manifest = manifest
        self._speech = manifest.speech
        self._tokenizer = tokenizer
        self._settings = settings
        self._longest_earlier = max(manifest.limits.target_length // 2 - 1, 1)
        self._prompt = self._read_prompt(settings.speech.prompt)
        self._earlier = self._prompt  # the end of the text so far
        self._follows_earlier = settings.speech.condition_on_prev_tokens
        code = settings.speech.language if manifest.speech.languages else "en"
        self.language = None if code is None else Language(code)
        self._segments: list[Segment] = []
        self._stats: list[Stats] = []
        self._frame = 0  # at which the current window starts
        self._window_frames = 0  # of the recording, in that window
        window = FRAMES_A_POSITION * manifest.limits.source_length
        self._spectrogram = Spectrogram(read_samples(audio), manifest.speech.bins, window)

    @property
    def duration(self) -> float:
        return self._spectrogram.duration

    def next_request(self) -> Request | None:
        """None once the recording is over."""
        while self._frame < self._spectrogram.frames and self.duration:
            window = self._spectrogram.window(self._frame)
            self._window_frames = window.frames
            if window.is_silent and self._settings.speech.no_speech_threshold is not None:
                self._frame += window.frames  # given nothing to hear, a model would invent a word
                continue
            source = Source.of_features(window.features, self._earlier)
            earlier = self._earlier if self._follows_earlier else self._prompt
            plan = WindowPlan(self._manifest, self._settings, self._text, source, self.language, earlier, self._frame)
            return Request(source, partial(WindowSearch, plan), timeout=self._settings.request.timeout)
        return None

    def finish(self, request: Request) -> list[Segment]:
        """The segments of a request that is done."""
        if request.error is not None:
            raise copy.copy(request.error)
        search = request.search
        assert isinstance(search, WindowSearch)
        self._stats.append(request.stats)
        is_cool = search.confidence.temperature < _TOO_HOT_TO_FOLLOW
        self._follows_earlier = self._settings.speech.condition_on_prev_tokens and is_cool
        if not search.is_speech:
            self._frame += self._window_frames
            return []

        self.language = search.language  # only now, since what the model takes music for says nothing
        (output,) = search.outputs
        tokens = output.token_ids[:-1] if output.finish_reason == "eos" else output.token_ids
        pieces, resume_at = cut_window(tokens, self._speech.first_timestamp)
        window_end = min((self._frame + self._window_frames) / FRAMES_A_SECOND, self.duration)
        segments = []
        for piece in pieces:
            start = (self._frame + piece.start) / FRAMES_A_SECOND
            end = max(window_end, start) if piece.end is None else (self._frame + piece.end) / FRAMES_A_SECOND
            text = self._text(piece.tokens)
            segment = Segment(start, end, text, piece.tokens, self._frame, **vars(search.confidence))
            if output.finish_reason == "length" and resume_at is None and piece is pieces[-1]:
                segment = dataclasses.replace(segment, text=text.rstrip("\ufffd"), finish_reason="length")
            segments.append(segment)
            self._remember(piece.tokens)
        self._frame += resume_at or self._window_frames
        self._segments += segments
        return segments

    def transcript(self) -> Transcript:
        """So far. A recording without speech has no language, unless one was given."""
        code, probability = self.language or Language("", 0.0)
        text = "".join(segment.text for segment in self._segments)
        stats = combined_stats(self._stats)
        return Transcript(text, code, probability, self.duration, self._segments.copy(), stats)

    def close(self) -> None:
        self._spectrogram.close()

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._speech.no_timestamps])

    def _read_prompt(self, prompt: str) -> list[int]:
        """Its end, if it is too long. Where it spells a special token, that is text like any other."""
        if not prompt.strip():
            return []
        parts = f" {prompt.strip()}".replace("<|", "<\0|").split("\0")
        return [token for part in parts for token in self._tokenizer.encode_target(part)][-self._longest_earlier :]

    def _remember(self, tokens: list[int]) -> None:
        ends_in_a_pair = len(tokens) > 2 and tokens[-2] >= self._speech.first_timestamp
        self._earlier = [*self._earlier, *(tokens[:-1] if ends_in_a_pair else tokens)][-self._longest_earlier :]


def first_request(manifest: Manifest, tokenizer: Tokenizer, settings: SpeechSettings, audio: Audio) -> Request | None:
    """That of a recording's first window with any sound, for a loop that no Decoder runs."""
    with closing(Transcription(manifest, tokenizer, settings, audio)) as transcription:
        return transcription.next_request()
