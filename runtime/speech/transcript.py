"""What a transcription returns."""

from dataclasses import dataclass

from specdec.runtime.result import FinishReason, Result, Stats


@dataclass(frozen=True, kw_only=True)
class Confidence:
    """Of the output for one window, and so the same for all its segments."""

    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0
    compression_ratio: float = 0.0  # by zlib, of the text; a high one means that it repeats itself
    temperature: float = 0.0  # of the attempt that was kept


@dataclass(frozen=True)
class Segment(Confidence):
    start: float  # in seconds
    end: float
    text: str  # as the model wrote it, which is mostly with a space first
    token_ids: list[int]  # its timestamps too
    seek: int = 0  # where its window starts, in hundredths of a second
    finish_reason: FinishReason = "eos"  # "length" if the limit on tokens cut it off, so that speech after it is lost


@dataclass
class Transcript:
    text: str  # that of the segments, joined
    language: str  # its code
    language_probability: float  # 1 unless it was detected
    duration: float  # of the recording, in seconds
    segments: list[Segment]
    stats: Stats  # summed over its windows

    @property
    def token_ids(self) -> list[int]:
        """As transformers gives them: without the prompts and the end tokens."""
        return [token for segment in self.segments for token in segment.token_ids]

    @property
    def finish_reason(self) -> FinishReason:
        return "length" if any(segment.finish_reason == "length" for segment in self.segments) else "eos"

    def as_result(self) -> Result:
        """For what counts and times the results of any model."""
        return Result(self.text, self.token_ids, self.finish_reason, truncated=False, stats=self.stats)
