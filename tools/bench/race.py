"""Time plain decoding, copying and a neural drafter on the user's own text."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

from specdec.engines.bundle.manifest import Manifest
from specdec.runtime.decoder import Decoder
from specdec.runtime.records.decoding import decode_lines
from specdec.runtime.records.record import Record
from specdec.runtime.result import Result

Item = TypeVar("Item")


@dataclass(frozen=True)
class Totals:
    """Over all the texts. The parts are None when texts are batched, because they then share their passes."""

    seconds: float
    tokens: int
    tokens_per_step: float
    acceptance: float | None
    encode_seconds: float | None
    draft_seconds: float | None
    verify_seconds: float | None
    other_seconds: float | None  # the tokenizer and the loop itself

    @classmethod
    def of(cls, seconds: float, results: Sequence[Result], batched: bool) -> "Totals":
        def total(name: str) -> Any:
            return sum(getattr(result.stats, name) for result in results)

        tokens = sum(len(result.token_ids) for result in results)
        encode = draft = verify = other = None
        if not batched:
            encode, draft, verify = total("encode_seconds"), total("draft_seconds"), total("verify_seconds")
            other = seconds - encode - draft - verify
        acceptance = total("accepted") / total("drafted") if total("drafted") else None
        return cls(seconds, tokens, tokens / max(total("steps"), 1), acceptance, encode, draft, verify, other)

    @property
    def decode_seconds(self) -> float | None:
        return None if self.encode_seconds is None else self.seconds - self.encode_seconds


@dataclass(frozen=True)
class Report:
    device: str
    backend: str
    precision: str
    batch_size: int
    texts: int
    same_output: int  # texts whose ids are the same, plain and speculative
    plain: Totals
    speculative: Totals
    speedup: float
    decode_speedup: float | None  # without the encoder, which speculation cannot speed up
    copying: Totals | None = None  # if the bundle has a neural drafter: with the copy drafter alone


@dataclass
class TimedResults:
    seconds: float = 0.0
    results: list[Result] = field(default_factory=list)


def rotated(items: list[Item], turn: int) -> list[Item]:
    """The order for one turn, such that each item goes first as often as any other."""
    first = turn % len(items)
    return items[first:] + items[:first]


def race(
    decoder: Decoder, lines: Sequence[Record], ways: Sequence[Mapping[str, Any]], advance: Callable[[int], object]
) -> list[TimedResults]:
    """The ways take turns, and turns at going first, so that drift in the machine's speed falls on all."""
    size = 1 if decoder.max_batch_size == 1 else 2 * decoder.max_batch_size
    _decode(decoder, lines[: decoder.max_batch_size], ways[-1])  # warm up
    runs = [(way, TimedResults()) for way in ways]
    for turn, first in enumerate(range(0, len(lines), size)):
        group = lines[first : first + size]
        for way, run in rotated(runs, turn):
            start = perf_counter()
            run.results += _decode(decoder, group, way)
            run.seconds += perf_counter() - start
        advance(len(group))
    return [run for _, run in runs]


def _decode(decoder: Decoder, lines: Sequence[Record], options: Mapping[str, Any]) -> list[Result]:
    """For a speech model, each line's text is a recording's path."""
    if decoder.manifest.speech is None:
        return list(filter(None, decode_lines(decoder, lines, **options)))
    with ThreadPoolExecutor(decoder.max_batch_size) as pool:
        each = pool.map if decoder.max_batch_size > 1 else map
        return list(each(lambda line: decoder.transcribe(line.text, **options).as_result(), lines))


def ways_to_compare(manifest: Manifest, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each one's options, by its name. A neural drafter has to beat copying, which is free."""
    ways = {"plain": options | {"draft_length": 0}}
    if manifest.neural_drafter is not None and manifest.copies and not options.get("copy_only"):
        ways["copying"] = options | {"copy_only": True}
    return ways | {"speculative": options}


def bench(decoder: Decoder, lines: Sequence[Record], advance: Callable[[int], object], **options: Any) -> Report:
    runs = race(decoder, lines, list(ways_to_compare(decoder.manifest, options).values()), advance)
    plain, *copying, speculative = (Totals.of(run.seconds, run.results, decoder.max_batch_size > 1) for run in runs)
    before, after = plain.decode_seconds, speculative.decode_seconds
    return Report(
        device=decoder.device,
        backend=decoder.backend,
        precision=decoder.manifest.precision,
        batch_size=decoder.max_batch_size,
        texts=len(lines),
        same_output=sum(a.token_ids == b.token_ids for a, b in zip(runs[0].results, runs[-1].results, strict=True)),
        plain=plain,
        speculative=speculative,
        speedup=plain.seconds / speculative.seconds,
        decode_speedup=before / after if before and after else None,
        copying=copying[0] if copying else None,
    )
