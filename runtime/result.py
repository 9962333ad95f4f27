"""What a Decoder returns."""

from dataclasses import dataclass, field
from typing import Literal

from specdec.engines.errors import SpecDecError

FinishReason = Literal["eos", "length", "stop"]
SkipReason = Literal["damaged", "no_speech", "no_text"]
TopLogprobs = list[tuple[int, float]]  # at one position: token ids and their log-probabilities, the likeliest first


@dataclass
class Stats:
    """Counts and times for one input. A batch shares its passes, and each of its inputs counts their whole time.

    Attributes:
        steps: The number of verifier passes.
        tokens_per_step: The mean number of tokens that a step gave. Without speculation it is 1.
        tokens_by_step: The number of tokens that each step gave.
        drafted: The number of drafted tokens that were verified.
        accepted: How many of them were accepted. `accepted / drafted` is the acceptance rate.
        encode_seconds: Time in the encoder.
        draft_seconds: Time in the drafters.
        verify_seconds: Time in the verifier.
        queue_seconds: Time spent waiting for a place in the batch.
        source_tokens: The number of positions that the encoder read.
    """

    steps: int = 0
    tokens_per_step: float = 0.0
    tokens_by_step: list[int] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    encode_seconds: float = 0.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    queue_seconds: float = 0.0
    source_tokens: int = 0


@dataclass
class Alternative:
    """A beam other than the best, or a sample other than the first.

    Attributes:
        text: The decoded output.
        token_ids: Its tokens, as in a `Result`.
        finish_reason: Why it ended, as in a `Result`.
        score: The beam's sequence score, or None for a sample.
        logprobs: If asked for, each token's log-probability.
        top_logprobs: If asked for, the likeliest `(id, logprob)` pairs at each position.
        unknown_output_tokens: How many of its tokens are the unknown token.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    score: float | None
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    unknown_output_tokens: int = 0


@dataclass
class Sentence:
    """One sentence of a text that was split.

    Attributes:
        source: The sentence in the source text.
        text: Its output.
        start: The index at which `text` begins in the whole result's text.
        token_ids: The output's tokens, as in a `Result`.
        finish_reason: Why the output ended, as in a `Result`.
    """

    source: str
    text: str
    start: int
    token_ids: list[int]
    finish_reason: FinishReason


@dataclass
class Result:
    """The output of `Decoder.generate` for one source.

    Attributes:
        text: The decoded output.
        token_ids: Its tokens, without the decoder's start token and with the end token.
        finish_reason: "eos" for an end token, "stop" for a stop string, or "length" if the limit cut the output off.
        truncated: Whether the source was cut to the length limit.
        stats: Counts and times.
        logprobs: If asked for, each token's log-probability, before logits processors and temperature.
        score: The sequence score from beam search, or None.
        alternatives: The other beams or samples, if `num_return_sequences` is above 1.
        unknown_tokens: How many parts of the source the model could not read, since its vocabulary lacks them.
        sentences: Each sentence, if the text was split.
        top_logprobs: If asked for, the likeliest `(id, logprob)` pairs at each position.
        unknown_output_tokens: How many times the model wrote the unknown token. Each shows in the text as U+FFFD.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    truncated: bool
    stats: Stats
    logprobs: list[float] | None = None
    score: float | None = None
    alternatives: list[Alternative] = field(default_factory=list)
    unknown_tokens: int = 0
    sentences: list[Sentence] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] | None = None
    unknown_output_tokens: int = 0


@dataclass
class Score:
    """The output of `Decoder.score`: how likely the model finds a given target.

    Attributes:
        token_ids: The target's tokens, with the end token.
        logprobs: The log-probability of each.
        truncated: Whether the source was cut to the length limit.
        unknown_tokens: How many parts of the source the model could not read.
        stats: Counts and times.
    """

    token_ids: list[int]
    logprobs: list[float]
    truncated: bool
    unknown_tokens: int
    stats: Stats


@dataclass(frozen=True, kw_only=True)
class Confidence:
    """How sure a speech model was of one 30-second window. All segments of the window have the same values."""

    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0
    compression_ratio: float = 0.0
    temperature: float = 0.0


@dataclass(frozen=True)
class Word:
    """A word of a `Segment`. In a script without spaces, it is as few characters as the tokens allow.

    Attributes:
        word: Its text, with the space before it and the punctuation around it. A segment's words join to its text.
        start: When it starts, in seconds.
        end: When it ends, in seconds.
        probability: The mean probability of its tokens.
    """

    word: str
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment(Confidence):
    """A stretch of speech in a `Transcript`.

    Attributes:
        start: When it starts, in seconds.
        end: When it ends, in seconds.
        text: What was said, as the model wrote it. It usually starts with a space.
        token_ids: Its tokens, timestamps included.
        seek: Where its window starts, in hundredths of a second.
        finish_reason: "length" if its window ran out of tokens, so that speech after it is lost; otherwise "eos".
        language: The spoken language's code. It differs from the transcript's only with `multilingual`.
        words: Its words, if `word_timestamps` was set, and otherwise None.
        avg_logprob: The mean log-probability of its window's tokens.
        no_speech_prob: The model's probability that its window holds no speech.
        compression_ratio: How much zlib shrinks its window's text. A high ratio means that the text repeats itself.
        temperature: The temperature at which its window was decoded.
    """

    start: float
    end: float
    text: str
    token_ids: list[int]
    seek: int = 0
    finish_reason: FinishReason = "eos"
    language: str = ""
    words: list[Word] | None = None


@dataclass(frozen=True)
class Skipped:
    """A stretch of a recording that has no text in the `Transcript`, and that may have held speech.

    Attributes:
        start: When it starts, in seconds.
        end: When it ends, in seconds.
        reason: "damaged" if the file has no usable sound there. "no_speech" if there is sound, such as music, that was
            not taken for speech. "no_text" if a voice was detected, and the model wrote nothing for it.
    """

    start: float
    end: float
    reason: SkipReason


@dataclass
class Transcript:
    """The output of `Decoder.transcribe` for one recording.

    Attributes:
        text: The segments' texts, joined.
        language: The spoken language's code, or "" if it was not given and there is no speech.
        language_probability: The probability of that language if it was detected, and 1 if it was given.
        duration: The recording's length in seconds.
        segments: The timed stretches of speech.
        stats: Counts and times, summed over the windows.
        skipped: The stretches that were damaged, or were heard and not transcribed. Silence is not listed.
    """

    text: str
    language: str
    language_probability: float
    duration: float
    segments: list[Segment]
    stats: Stats
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def token_ids(self) -> list[int]:
        """The segments' tokens, as transformers gives them: without the prompts and the end tokens."""
        return [token for segment in self.segments for token in segment.token_ids]

    @property
    def finish_reason(self) -> FinishReason:
        """Whether any segment was cut off: "length" if one was, and otherwise "eos"."""
        return "length" if any(segment.finish_reason == "length" for segment in self.segments) else "eos"

    def as_result(self) -> Result:
        """Convert it for code that counts and times the results of text and speech alike."""
        return Result(self.text, self.token_ids, self.finish_reason, truncated=False, stats=self.stats)


@dataclass(frozen=True)
class TranscriptUpdate:
    """News about one recording, from `Decoder.transcribe_batch_iter`.

    Attributes:
        index: The recording's place among the inputs.
        duration: Its length in seconds, or 0 if it could not be read.
        segments: The segments that follow those of its earlier updates.
        outcome: In its last update, the whole transcript or the error that ended it. Until then, None.
    """

    index: int
    duration: float
    segments: list[Segment]
    outcome: Transcript | SpecDecError | None = None


def combined_stats(parts: list[Stats]) -> Stats:
    """Add up the statistics of several requests. The time in the queue is the first request's."""
    stats = Stats(queue_seconds=parts[0].queue_seconds if parts else 0.0)
    for part in parts:
        add_stats(stats, part)
    return stats


def add_stats(total: Stats, part: Stats) -> None:
    tokens = round(total.tokens_per_step * total.steps) + sum(part.tokens_by_step)
    total.steps += part.steps
    total.tokens_per_step = tokens / max(total.steps, 1)
    total.tokens_by_step += part.tokens_by_step
    total.drafted += part.drafted
    total.accepted += part.accepted
    total.encode_seconds += part.encode_seconds
    total.draft_seconds += part.draft_seconds
    total.verify_seconds += part.verify_seconds
    total.source_tokens += part.source_tokens
