"""Time several ways of decoding in this process, on the same inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

from specdec.engines.bundle.manifest import Manifest
from specdec.runtime.decoder import Decoder
from specdec.runtime.records.decoding import decode_lines
from specdec.runtime.records.record import Record
from specdec.runtime.result import Result

Item = TypeVar("Item")


@dataclass
class TimedResults:
    seconds: float = 0.0
    results: list[Result] = field(default_factory=list)

    def total(self, statistic: str) -> Any:
        return sum(getattr(result.stats, statistic) for result in self.results)

    @property
    def tokens(self) -> int:
        return sum(len(result.token_ids) for result in self.results)

    @property
    def tokens_per_step(self) -> float:
        return float(self.tokens / max(self.total("steps"), 1))

    def figures(self, batched: bool) -> dict[str, float | None]:
        """Sum up all the results. Batched inputs share their passes, so their time is not split into phases."""
        phases = {name: self.total(name) for name in ("encode_seconds", "draft_seconds", "verify_seconds")}
        phases["other_seconds"] = self.seconds - sum(phases.values())  # the tokenizer and the loop itself
        acceptance = self.total("accepted") / self.total("drafted") if self.total("drafted") else None
        totals = {"seconds": self.seconds, "tokens": self.tokens, "tokens_per_step": self.tokens_per_step}
        return totals | {"acceptance": acceptance} | (dict.fromkeys(phases) if batched else phases)


def rotated(items: list[Item], turn: int) -> list[Item]:
    """Order the items for one turn, so that each goes first equally often."""
    first = turn % len(items)
    return items[first:] + items[:first]


def time_in_turns(
    decoder: Decoder,
    lines: Sequence[Record],
    ways: Sequence[Mapping[str, Any]],
    advance: Callable[[int], object],
    batch_size: int | None = None,
) -> list[TimedResults]:
    """Time each set of options in `ways`. They take turns, so that drift in the machine's speed affects all alike.

    `batch_size` is needed if the Decoder has more slots than that, to make room for beams.
    """
    size = batch_size or (1 if decoder.max_batch_size == 1 else 2 * decoder.max_batch_size)
    _decode(decoder, lines[: batch_size or decoder.max_batch_size], ways[-1])  # warm up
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
    if decoder.manifest.speech is None:
        return list(filter(None, decode_lines(decoder, lines, **options)))
    results = []
    for outcome in decoder.transcribe_batch([line.text for line in lines], return_exceptions=True, **options):
        if isinstance(outcome, Exception):  # raised here, since its index in this group would mislead
            raise outcome
        results.append(outcome.as_result())
    return results


def with_beams(options: dict[str, Any], beams: int) -> dict[str, Any]:
    """Leave speculation's own options out, so that beams can be timed beside relaxed acceptance too."""
    others = {name: value for name, value in options.items() if name not in ("tau", "copy_only")}
    return others | {"num_beams": beams, "draft_length": 0, "beta": 1}


def without_beams(manifest: Manifest, options: dict[str, Any]) -> dict[str, Any]:
    greedy = {name: value for name, value in options.items() if name not in ("length_penalty", "early_stopping")}
    return greedy | {"num_beams": 1} | ({} if manifest.speech else {"num_return_sequences": 1})


def ways_to_compare(manifest: Manifest, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Get the options for each way of decoding, by name. A neural drafter has to beat the copy drafter."""
    ways = {"plain": options | {"draft_length": 0}}
    if manifest.neural_drafter is not None and manifest.copies and not options.get("copy_only"):
        ways["copying"] = options | {"copy_only": True}
    return ways | {"speculative": options}
