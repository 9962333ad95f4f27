"""Replay a bundle's stored examples at load, so that a back end that computes something else never serves."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from specdec.engines.building.profiles import step_widths
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Example, Manifest, Precision, SpeechInfo
from specdec.engines.errors import WrongResultError
from specdec.engines.verifier.bounds import BoundedEdits, Bounds
from specdec.engines.verifier.contract import Row, Verifier
from specdec.engines.verifier.examples import example_source
from specdec.engines.verifier.logprobs import log_softmax

# How far a logit may be from the checkpoint's own, in standard deviations of the logits. A wrong graph is off by 1
# or more; docs/accuracy.md has what healthy ones reach.
TOLERANCE: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.4, "int8": 0.5}
_RANKING_TOLERANCE = 0.001  # of a log-probability; that graph is float32 in every precision


def replay_examples(bundle: Bundle, verifier: Verifier) -> None:
    manifest = bundle.manifest
    if not manifest.examples:
        return
    backend = verifier.slots.backend
    for error in _errors(verifier, manifest):
        if not error <= TOLERANCE[manifest.precision]:
            raise WrongResultError(
                f"{bundle.path} does not reproduce its stored examples on {backend.name}: its logits are "
                f"off by {error:.3g} standard deviations, where {manifest.precision} allows "
                f"{TOLERANCE[manifest.precision]}. Export it again, in a wider precision if this persists."
            )
    if manifest.speech is not None and not _keeps_its_bounds(verifier, manifest.speech):
        raise WrongResultError(f"On {backend.name}, {bundle.path} ignores the timestamp rules. Export it again.")
    if backend.layout.ranking is not None and not _ranks_its_logits(verifier, manifest):
        raise WrongResultError(
            f"On {backend.name}, the ranking graph of {bundle.path} disagrees with its verifier. Export it again."
        )


def _errors(verifier: Verifier, manifest: Manifest) -> Iterator[float]:
    start_token = manifest.model.start_token
    widths = step_widths(manifest.limits)  # on a GPU each has kernels of its own
    on_gpu = verifier.slots.backend.device != "cpu"
    is_slow_to_encode = manifest.speech is not None and not on_gpu
    for example in manifest.examples[:1] if is_slow_to_encode else manifest.examples:
        verifier.encode([example_source(manifest, example)], 0)
        for width in widths if on_gpu else widths[1:2]:
            yield from _feed(verifier, [example], start_token, width)
    if not on_gpu or len(verifier.slots) == 1:
        return
    # A GPU's caches are laid out by the batch size, which one row cannot show. Nor can it show that a slot moves.
    first, last = manifest.examples[0], manifest.examples[-1]
    verifier.encode([example_source(manifest, first), example_source(manifest, last)], 0)
    yield from _feed(verifier, [first, last], start_token, widths[1])
    half = len(last.target) // 2
    verifier.slots.copy(1, 0, half)
    yield from _feed(verifier, [last], start_token, widths[1], first_position=half)


def _keeps_its_bounds(verifier: Verifier, speech: SpeechInfo) -> bool:
    """With the source that slot 0 holds. The one token that is allowed must be certain."""
    only = speech.first_timestamp
    edits = BoundedEdits()
    edits.bounds = Bounds(first_text=only, end_text=only, first_timestamp=only, end_timestamp=only + 1)
    (verdict,) = verifier.verify([Row([speech.previous], 0, [edits])])
    return verdict.best == [only] and abs(verdict.best_logprobs[0]) < _RANKING_TOLERANCE


def _ranks_its_logits(verifier: Verifier, manifest: Manifest) -> bool:
    example = manifest.examples[0]
    verifier.encode([example_source(manifest, example)], 0)
    (verdict,) = verifier.verify([Row(example.target[:1], 0, wants_logits=True, enough_top=1)])
    assert verdict.ranking is not None
    logprobs = log_softmax(verdict.ranking.fetch_logits()[0])
    found = verdict.ranking.logprob(0, verdict.best[0]), logprobs[verdict.ranking.top_ids[0, 0]]
    return all(abs(each - logprobs.max()) < _RANKING_TOLERANCE for each in found)


def _feed(
    verifier: Verifier, examples: Sequence[Example], start_token: int, width: int, first_position: int = 0
) -> list[float]:
    """Feed each target, `width` tokens a step: the median error of its logits, relative to their spread."""
    errors: list[list[float]] = [[] for _ in examples]
    for position in range(first_position, max(len(each.target) for each in examples), max(width - 1, 1)):
        rows = []
        for example in examples:
            start = min(position, len(example.target) - 1)  # one that has ended repeats its last step
            rows.append(Row([start_token, *example.target][start : start + width], start, wants_ranks=True))
        for example, row, verdict, own_errors in zip(examples, rows, verifier.verify(rows), errors, strict=True):
            drafted = [score - gap for score, gap in zip(verdict.scores, verdict.gaps, strict=False)]
            for found, expected in ((verdict.scores, example.best), (drafted, example.logits)):
                pairs = zip(found, expected[row.position :], strict=False)
                own_errors += [abs(a - b) / example.spread for a, b in pairs]
    return [median(each) if math.isfinite(sum(each)) else math.inf for each in errors]
