"""Replay a bundle's stored examples at load, so that a back end that computes wrong results never serves a request."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.building.profiles import step_widths
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Example, Manifest, Precision, SpeechInfo
from specdec.engines.errors import WrongResultError
from specdec.engines.verifier.contract import Row, Verifier
from specdec.engines.verifier.logits import BoundedEdits, Bounds, log_softmax
from specdec.engines.verifier.slots import FRAMES_PER_POSITION, Source

# How far a logit may be from the checkpoint's own, in standard deviations of the logits. A wrong graph is off by 1
# or more; docs/accuracy.md gives the errors of correct graphs.
TOLERANCE: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.4, "int8": 0.5}
_RANKING_TOLERANCE = 0.001  # of a log-probability; the ranking graph is float32 in every precision
_SILENCE = -0.7  # the usual minimum of a recording's features


def replay_examples(bundle: Bundle, verifier: Verifier) -> None:
    """Raise WrongResultError unless the verifier reproduces the logits that export stored."""
    manifest = bundle.manifest
    if not manifest.examples:
        return
    backend = verifier.slots.backend
    for error in _errors(verifier, manifest):
        if not error <= TOLERANCE[manifest.precision]:
            raise WrongResultError(
                f"{bundle.path} does not reproduce its stored examples on {backend.name}: its logits are "
                f"off by {error:.3g} standard deviations, where {manifest.precision} allows "
                f"{TOLERANCE[manifest.precision]}. Export it again, in a higher precision if this persists."
            )
    if manifest.speech is not None and not _keeps_its_bounds(verifier, manifest.speech):
        raise WrongResultError(f"On {backend.name}, {bundle.path} ignores the timestamp rules. Export it again.")
    if backend.layout.ranking is not None and not _ranks_its_logits(verifier, manifest):
        raise WrongResultError(
            f"On {backend.name}, the ranking graph of {bundle.path} disagrees with its verifier. Export it again."
        )


def _errors(verifier: Verifier, manifest: Manifest) -> Iterator[float]:
    start_token = manifest.model.start_token
    widths = step_widths(manifest.limits)  # on a GPU, each width has its own kernels
    on_gpu = verifier.slots.backend.device != "cpu"
    is_slow_to_encode = manifest.speech is not None and not on_gpu
    for example in manifest.examples[:1] if is_slow_to_encode else manifest.examples:
        source = example_source(manifest, example)
        if not (is_slow_to_encode and verifier.slots.holds(0, source)):  # as after export has decoded it
            verifier.encode([source], 0)
        for width in widths if on_gpu else widths[1:2]:
            yield from _feed(verifier, [example], start_token, width)
    if not on_gpu:  # native-cpu screens the head only in a pass that wants no ranks
        yield from _feed(verifier, [example], start_token, widths[-1], wants_ranks=False)
    if not on_gpu or len(verifier.slots) == 1:
        return
    # The layout of a GPU's caches depends on the batch size. So check two rows too, and a copy from slot to slot.
    first, last = manifest.examples[0], manifest.examples[-1]
    verifier.encode([example_source(manifest, first), example_source(manifest, last)], 0)
    yield from _feed(verifier, [first, last], start_token, widths[1])
    half = len(last.target) // 2
    verifier.slots.copy(1, 0, half)
    yield from _feed(verifier, [last], start_token, widths[1], first_position=half)


def _keeps_its_bounds(verifier: Verifier, speech: SpeechInfo) -> bool:
    """Check that bounds which allow one token give it probability 1. This uses the source that slot 0 holds."""
    only = speech.timestamps.start
    edits = BoundedEdits()
    edits.bounds = Bounds(first_text=only, end_text=only, first_timestamp=only, end_timestamp=only + 1)
    (verdict,) = verifier.verify([Row([speech.previous], 0, [edits])])
    return verdict.best == [only] and abs(verdict.best_logprobs[0]) < _RANKING_TOLERANCE


def _ranks_its_logits(verifier: Verifier, manifest: Manifest) -> bool:
    """Check the ranking graph against the verifier's logits. This uses the source that slot 0 holds."""
    (verdict,) = verifier.verify([Row(manifest.examples[0].target[:1], 0, wants_logits=True, ranking_size=1)])
    assert verdict.ranking is not None
    logprobs = log_softmax(verdict.ranking.fetch_logits()[0])
    found = verdict.ranking.logprob(0, verdict.best[0]), logprobs[verdict.ranking.top_ids[0, 0]]
    return all(abs(each - logprobs.max()) < _RANKING_TOLERANCE for each in found)


def _feed(
    verifier: Verifier,
    examples: Sequence[Example],
    start_token: int,
    width: int,
    first_position: int = 0,
    wants_ranks: bool = True,
) -> list[float]:
    """Feed each example's target, `width` tokens a step. Return its median logit error, in standard deviations."""
    errors: list[list[float]] = [[] for _ in examples]
    for position in range(first_position, max(len(each.target) for each in examples), max(width - 1, 1)):
        rows = []
        for example in examples:
            start = min(position, len(example.target) - 1)  # a target that has ended repeats its last step
            rows.append(Row([start_token, *example.target][start : start + width], start, wants_ranks=wants_ranks))
        for example, row, verdict, own_errors in zip(examples, rows, verifier.verify(rows), errors, strict=True):
            drafted = [score - gap for score, gap in zip(verdict.scores, verdict.gaps, strict=False)]
            for found, expected in ((verdict.scores, example.best), (drafted, example.logits)):
                pairs = zip(found, expected[row.position :], strict=False)
                own_errors += [abs(a - b) / example.spread for a, b in pairs]
    return [median(each) if math.isfinite(sum(each)) else math.inf for each in errors]


def example_source(manifest: Manifest, example: Example) -> Source:
    """Return an example's source. A speech model's features are too large to store, so they are computed."""
    if manifest.speech is None:
        return Source.of_tokens(example.source)
    (number,) = example.source
    return Source.of_features(babble(number, manifest.limits.source_length, manifest.speech.bins))


def babble(number: int, positions: int, bins: int) -> Array:
    """Compute a window of log-mel features that look like speech: syllables with moving formants, and pauses.

    Stored examples depend on these exact values, so a change here is a change of the bundle's format.
    """
    seconds = np.arange(FRAMES_PER_POSITION * positions)[:, None] / 100
    height = np.arange(bins) / bins

    def wander(rate: float) -> Array:
        """Swing irregularly between -1 and 1, about `rate` times a second."""
        turns = 2 * np.pi * rate * (seconds + 7.3 * number)
        return np.asarray(np.sin(turns + 2 * np.sin(0.37 * turns) + np.sin(0.113 * turns)))

    def formant(centre: Array, width: float) -> Array:
        return np.asarray(np.exp(-(((height - centre) / width) ** 2)))

    vowel = 0.5 * formant(0.16 + 0.07 * wander(2.1), 0.09) + 0.4 * formant(0.45 + 0.15 * wander(1.7), 0.07)
    vowel += 0.3 * formant(0.68 + 0.04 * wander(1.3), 0.06) + 0.95 - 0.6 * height
    harmonics = 0.16 * np.cos(2 * np.pi * height / (0.05 + 0.008 * wander(0.6))) * np.exp(-3 * height)
    hiss = 0.25 + 0.65 * height
    voiced = np.clip(0.7 + 1.5 * wander(4.0), 0, 1)
    loudness = np.clip(2.5 + 3 * wander(0.3), 0, 1) * (0.8 + 0.2 * wander(2.9))
    sound = voiced * (vowel + harmonics) + (1 - voiced) * hiss * np.clip(0.4 + wander(1.1), 0, 1)
    grain = 0.08 * np.sin(1237.7 * seconds**2 * (1 + height) + 9001.3 * height**2)
    features: Array = np.maximum(_SILENCE + 0.1 + 1.1 * loudness * sound + grain, _SILENCE)
    features[len(features) // (number + 1) :] = _SILENCE  # as in a short clip
    return features.astype(np.float32)
