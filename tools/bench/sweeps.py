"""Sweep draft length, `beta` and `tau`, and batch size over the user's own text."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import sacrebleu

from specdec.runtime.decoder import Decoder
from specdec.runtime.records.record import Record
from specdec.runtime.trace import TracedText, trace
from specdec.tools.bench.timing import TimedResults, time_in_turns

RELAXATIONS = ((1, 0.0), (2, 0.25), (2, 0.5), (3, 1.0), (5, 3.0))
_LENGTHS = (0, 1, 2, 3, 4, 6, 8, 16)
_BATCHES = (1, 4, 16, 32)
_SAMPLES = 3


@dataclass(frozen=True)
class LengthPoint:
    draft_length: int | str
    tokens_per_step: float
    ms: float  # per text
    predicted_ms: float  # by the paper's cost model
    speedup: float


@dataclass(frozen=True)
class RelaxedPoint:
    beta: int
    tau: float
    tokens_per_step: float
    speedup: float  # over plain decoding
    bleu: float | None
    bleu_against_greedy: float


@dataclass(frozen=True)
class BatchPoint:
    batch_size: int
    draft_length: int | str
    texts_per_second: float
    median_ms: float


@dataclass(frozen=True)
class Study:
    setting: str
    lengths: list[LengthPoint]
    relaxations: list[RelaxedPoint]
    batches: list[BatchPoint]
    budget: float  # the most BLEU that beta and tau may cost
    recommended: RelaxedPoint | None  # None without references
    samples: list[tuple[str, list[TracedText]]]  # sources, and their outputs by step


def study(
    open_decoder: Callable[[int | None], Decoder],
    lines: Sequence[Record],
    budget: float,
    advance: Callable[[int], object],
    **options: Any,
) -> Study:
    """Run the three sweeps. `open_decoder` takes a batch size. `advance` counts every line twice."""
    with open_decoder(1) as decoder:
        manifest = decoder.manifest
        longest = manifest.neural_drafter.block if manifest.neural_drafter else manifest.limits.draft_length
        lengths: list[int | str] = [*(n for n in _LENGTHS if n < longest), longest, "auto"]
        ways = [options | {"draft_length": length, "beta": 1} for length in lengths]
        ways += [options | {"beta": beta, "tau": tau} for beta, tau in RELAXATIONS[1:]]
        runs = time_in_turns(decoder, lines, ways, advance)
        lossless, relaxed_runs = runs[: len(lengths)], runs[len(lengths) :]
        plain, auto = lossless[0], lossless[-1]
        by_length = [_length_point(decoder, length, run, plain) for length, run in zip(lengths, lossless, strict=True)]
        setting = f"{manifest.model.name}, {manifest.precision}, {decoder.backend}, {len(lines)} texts"
        pairs = zip(lines[:_SAMPLES], auto.results, strict=False)
        samples = [(line.text, trace(decoder, result)) for line, result in pairs]
    references = [line.reference for line in lines if line.reference is not None]
    relaxed = _relaxed_points([auto, *relaxed_runs], plain, references if len(references) == len(lines) else None)

    with open_decoder(None) as decoder:
        sizes = [size for size in _BATCHES if size <= min(decoder.max_batch_size, len(lines))]
        loads = [(size, options | {"draft_length": length}) for size in sizes for length in (0, "auto")]
        batches = [asyncio.run(_under_load(decoder, [line.text for line in lines], *load)) for load in loads]
        advance(len(lines))
    return Study(setting, by_length, relaxed, batches, budget, recommend(relaxed, budget), samples)


def recommend(points: Sequence[RelaxedPoint], budget: float) -> RelaxedPoint | None:
    """Choose the fastest point within `budget` BLEU of the first point, which is lossless."""
    if points[0].bleu is None:
        return None
    return max((each for each in points if (each.bleu or 0) >= points[0].bleu - budget), key=lambda each: each.speedup)


def _length_point(decoder: Decoder, length: int | str, run: TimedResults, plain: TimedResults) -> LengthPoint:
    """Predict the time by the paper's cost model: L / Tok * (t_d + t_v) for L tokens, plus the encoder.

    t_v is the mean time of a plain step, scaled by the Decoder's own estimate for the drafts' width.
    """
    steps = run.total("steps")
    width = 1 + run.total("drafted") / steps
    plain_step = plain.total("verify_seconds") / plain.total("steps")
    verify = plain_step * decoder.step_seconds(width) / decoder.step_seconds(1)
    predicted = run.total("encode_seconds") + run.total("draft_seconds") + steps * verify
    ms, predicted_ms = (1000 * seconds / len(run.results) for seconds in (run.seconds, predicted))
    return LengthPoint(length, run.tokens_per_step, ms, predicted_ms, plain.seconds / run.seconds)


def _relaxed_points(
    runs: Sequence[TimedResults], plain: TimedResults, references: list[str] | None
) -> list[RelaxedPoint]:
    greedy = [result.text for result in plain.results]
    points = []
    for (beta, tau), run in zip(RELAXATIONS, runs, strict=True):
        texts = [result.text for result in run.results]
        bleu = None if references is None else sacrebleu.corpus_bleu(texts, [references]).score
        kept = 100.0 if texts == greedy else sacrebleu.corpus_bleu(texts, [greedy]).score
        points.append(RelaxedPoint(beta, tau, run.tokens_per_step, plain.seconds / run.seconds, bleu, kept))
    return points


async def _under_load(decoder: Decoder, texts: list[str], clients: int, options: dict[str, Any]) -> BatchPoint:
    """Measure throughput and latency. Each client sends its next text as soon as it has the previous result."""
    latencies = []
    pending = iter(texts)
    start = perf_counter()

    async def client() -> None:
        for text in pending:
            sent = perf_counter()
            await decoder.agenerate(text, **options)
            latencies.append(perf_counter() - sent)

    await asyncio.gather(*(client() for _ in range(clients)))
    return BatchPoint(clients, options["draft_length"], len(texts) / (perf_counter() - start), 1000 * median(latencies))
