"""What a request returns."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["eos", "length", "stop"]
Likeliest = list[tuple[int, float]]  # at one position: tokens and their log-probabilities, the likeliest first


@dataclass
class Stats:
    """The seconds are those of the passes that the request took part in, which a batch shares."""

    steps: int = 0  # verifier passes
    tokens_per_step: float = 0.0
    tokens_by_step: list[int] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    encode_seconds: float = 0.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    queue_seconds: float = 0.0  # before it had a slot
    source_tokens: int = 0


@dataclass
class Alternative:
    """A result of beam search other than the best, or a sample other than the first."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    score: float | None  # beam search's
    logprobs: list[float] | None = None
    top_logprobs: list[Likeliest] | None = None


@dataclass
class Sentence:
    """One sentence of a text that was split."""

    source: str
    text: str
    start: int  # where `text` begins in the whole result's
    token_ids: list[int]
    finish_reason: FinishReason


@dataclass
class Result:
    text: str
    token_ids: list[int]  # without the decoder's start token, with the end token
    finish_reason: FinishReason
    truncated: bool  # whether the source was cut
    stats: Stats
    logprobs: list[float] | None = None  # of each token, from the model itself: before rules and temperature
    score: float | None = None  # beam search's
    alternatives: list[Alternative] = field(default_factory=list)
    unknown_tokens: int = 0  # of the source: each stands for characters that the vocabulary lacks
    sentences: list[Sentence] = field(default_factory=list)
    top_logprobs: list[Likeliest] | None = None  # one for each token, from the same source as `logprobs`


@dataclass
class Score:
    """How likely the model finds a given target."""

    token_ids: list[int]  # the target's, as a Result would hold them
    logprobs: list[float]  # one for each
    truncated: bool  # whether the source was cut
    unknown_tokens: int  # of the source
    stats: Stats

    @classmethod
    def of(cls, result: Result) -> "Score":
        return cls(result.token_ids, result.logprobs or [], result.truncated, result.unknown_tokens, result.stats)


def combined_stats(parts: list[Stats]) -> Stats:
    """Sums, as over the results of a batch. The wait is that of the first part."""
    stats = Stats(queue_seconds=parts[0].queue_seconds if parts else 0.0)
    for part in parts:
        stats.steps += part.steps
        stats.tokens_by_step += part.tokens_by_step
        stats.drafted += part.drafted
        stats.accepted += part.accepted
        stats.encode_seconds += part.encode_seconds
        stats.draft_seconds += part.draft_seconds
        stats.verify_seconds += part.verify_seconds
        stats.source_tokens += part.source_tokens
    stats.tokens_per_step = sum(stats.tokens_by_step) / max(stats.steps, 1)
    return stats
