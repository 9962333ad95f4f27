"""The parity check: run every graph of a new bundle on samples, and compare its choices with the torch model's."""

import logging
from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from msgspec.structs import replace

from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Example, Manifest, Precision
from specdec.engines.errors import BundleError, DeviceError, ExportError, InputError
from specdec.engines.verifier.contract import Row, Verifier
from specdec.engines.verifier.logits import apply_edits
from specdec.engines.verifier.replay import TOLERANCE, replay_examples
from specdec.engines.verifier.slots import Inputs
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.contract import Design
from specdec.export.graphs.targets.contract import Target
from specdec.export.model import eager
from specdec.export.model.transformer import Transformer
from specdec.export.write import drafter_precision
from specdec.runtime.drafting.contract import DraftLimit
from specdec.runtime.drafting.neural import NeuralDrafter
from specdec.runtime.loop.request import Hypothesis, Request
from specdec.runtime.opening import open_batch
from specdec.runtime.options import resolve_options
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.text.sources import any_languages
from specdec.runtime.text.tasks import make_request

log = logging.getLogger("specdec")

_DECODED_TOKENS = 24
_DRAFT_LENGTH = 4
_DRAFTED_STEPS = 4  # the steps whose drafts are compared. Each costs a full torch pass per sample
_EXAMPLES = 2
_EXAMPLE_TOKENS = 12

# The share of tokens that may be far from torch's choice. On a sample that is unlike its task, a model can be so unsure
# that any rounding changes its choice. A drafter cannot change the output, so it may miss more.
_ROUNDED_MISSES = 0.05
_DRAFTER_MISSES = 0.1


def check_parity(
    checkpoint: Checkpoint,
    drafter: Design | None,
    bundle: Bundle,
    targets: Sequence[Target],
    sources: list[Inputs],
) -> Manifest:
    """Raise ExportError if a target's graphs disagree with torch. Return the manifest with stored examples added."""
    manifest = bundle.manifest
    precision = manifest.precision
    slots = min(len(sources), manifest.limits.batch_size)
    for number, target in enumerate(targets, 1):
        if reason := target.why_not_here():
            message = "The %s graphs are written unchecked. A Decoder still checks the verifier when it loads. %s"
            log.warning(message, target.name, reason)
            continue
        log.info("Checking the %s graphs against the torch model (%d of %d)", target.name, number, len(targets))
        try:
            with closing(open_batch(bundle, target.open_backend(bundle, slots))) as batch:
                requests = _sample_requests(manifest, sources)
                batch.run(requests)
                decoded = [request.search.hypotheses[0] for request in requests]
                margins = [margin for each in decoded for margin in verifier_margins(checkpoint.model, each)]
                _require_near(target.name, "verifier", margins, precision, runs_in=precision)

                if not manifest.examples:
                    examples = tuple(_example(checkpoint, *numbered) for numbered in enumerate(decoded[:_EXAMPLES]))
                    manifest = replace(manifest, examples=examples)
                replay_examples(Bundle(bundle.path, manifest), batch.verifier)
                if checkpoint.speech is not None:  # the replay has left this source in the first slot
                    errors = alignment_errors(checkpoint.model, batch.verifier, decoded[:1])
                    _require_aligned(target.name, errors, precision)

                if drafter is not None:
                    margins = drafter_margins(checkpoint.model, drafter, manifest, batch, sources[:slots])
                    _require_near(
                        target.name, "drafter", margins, precision, drafter_precision(target, drafter, precision)
                    )
        except (BundleError, DeviceError, InputError) as error:
            cause = str(error).replace(str(bundle.path), "the model")
            raise ExportError(
                f"The {precision} {target.name} graphs failed on a sample, so no bundle was written. {cause}"
            ) from None
    return manifest


def _sample_requests(manifest: Manifest, sources: Sequence[Inputs]) -> list[Request]:
    """Make greedy, speculative requests that follow the bundle's own generation rules."""
    length = min(_DECODED_TOKENS, manifest.limits.target_length)
    settings: dict[str, object] = {"draft_length": _DRAFT_LENGTH, "max_new_tokens": length}
    if manifest.speech is None:  # the host applies sequence_bias and stop_strings, and no graph does
        settings |= {"do_sample": False, "sequence_bias": None, "stop_strings": None} | any_languages(manifest)
    options = resolve_options(manifest, settings)
    if manifest.speech is not None:  # the samples hold no words, so the model would stop at once
        options = options.replace(min_new_tokens=length)
    return [make_request(manifest, None, source, options) for source in sources]


def verifier_margins(model: Transformer, hypothesis: Hypothesis) -> list[float]:
    """Measure how far each chosen token's logit is below torch's best, in standard deviations of the logits."""
    history = hypothesis.history
    logits = eager.score(model, hypothesis.source.inputs, history[:-1])
    unit = eager.spread(logits)
    margins = []
    for index, (row, token) in enumerate(zip(logits.numpy(), history[1:], strict=True)):
        if hypothesis.rules.forced(index) is None:
            apply_edits(row, hypothesis.rules.edits(history[: index + 1]))
            margins.append(float(row.max() - row[token]) / unit)
    return margins


@torch.inference_mode()
def alignment_errors(model: Transformer, verifier: Verifier, hypotheses: Sequence[Hypothesis]) -> list[float]:
    """Measure the error in each alignment head's attention scores, in standard deviations of those scores."""
    width = verifier.slots.limits.draft_length + 1
    for slot, hypothesis in enumerate(hypotheses):
        if not verifier.slots.holds(slot, hypothesis.source):
            verifier.encode([hypothesis.source], slot)
    rows = [Row(hypothesis.history[:width], 0, wants_alignment=True) for hypothesis in hypotheses]
    errors = []
    for hypothesis, row, verdict in zip(hypotheses, rows, verifier.verify(rows), strict=True):
        assert verdict.alignment is not None
        source = eager.encode_one(model, hypothesis.source.inputs)
        by_layer: list[torch.Tensor] = []
        trace = eager.trace(model, source, torch.tensor([row.tokens]), cross_queries=by_layer)
        by_head = np.split(verdict.alignment.queries, len(model.alignment_heads), axis=1)
        for (layer, head), queries in zip(model.alignment_heads, by_head, strict=True):
            columns = slice(head * queries.shape[1], (head + 1) * queries.shape[1])
            expected = by_layer[layer][0, :, columns] @ trace.cross_cache[layer][0][0, :, columns].T
            found = torch.tensor(queries) @ torch.tensor(verdict.alignment.fetch_keys(layer, head))
            # Softmax ignores a shift of a whole row, and so does a standard deviation.
            errors.append(float((found - expected).std(dim=1).mean() / expected.std(dim=1).mean().clamp(min=1e-6)))
    return errors


def _require_aligned(target: str, errors: list[float], precision: Precision) -> None:
    if far := too_many_far(errors, precision, of_drafter=False):
        raise ExportError(
            f"In {precision}, {far} of the {target} verifier's {len(errors)} alignment heads are far from the torch "
            f"model's, so word times would be wrong, and no bundle was written. {_advice(precision)}"
        )


def drafter_margins(
    verifier: Transformer, design: Design, manifest: Manifest, batch: Batch, sources: Sequence[Inputs]
) -> list[float]:
    """Measure the margins from torch's best logit for the drafter graph's guesses, in the first steps of a batch."""
    graph = batch.planner.neural  # the batch's own, so the check covers a GPU's drafting right after verification
    assert isinstance(graph, NeuralDrafter)
    margins = []
    batch.join(_sample_requests(manifest, sources))
    for _ in range(_DRAFTED_STEPS):
        limits = [DraftLimit(batch.planner.room(hypothesis)) for hypothesis in batch.hypotheses]
        if not any(limit.length for limit in limits):
            break
        for hypothesis, guesses in zip(batch.hypotheses, graph.guess(batch.hypotheses, limits), strict=True):
            if guesses.tokens:
                margins += design.margins(verifier, hypothesis.source.inputs, hypothesis.history, guesses.tokens)
        batch.step()
    return margins


def too_many_far(margins: list[float], precision: Precision, of_drafter: bool) -> int:
    """Count the margins that are far from torch's choice. Return 0 if rounding can explain that many."""
    far = sum(not margin <= 2 * TOLERANCE[precision] for margin in margins)  # a NaN counts as far
    allowed_share = 0.0 if precision == "fp32" else _ROUNDED_MISSES
    if of_drafter:
        allowed_share = _DRAFTER_MISSES
    return far if far > allowed_share * len(margins) else 0


def _require_near(target: str, graph: str, margins: list[float], precision: Precision, runs_in: Precision) -> None:
    if far := too_many_far(margins, runs_in, of_drafter=graph == "drafter"):
        fix = _advice(precision)
        if graph == "drafter":
            fix += " To go without this drafter, pass --drafter copy."
        raise ExportError(
            f"In {precision}, {far} of the {target} {graph}'s {len(margins)} sample tokens are far from the torch "
            f"model's choice, so no bundle was written. {fix}"
        )


def _advice(precision: Precision) -> str:
    return "Please report this as a bug." if precision == "fp32" else "Export it with --precision fp32."


def _example(checkpoint: Checkpoint, number: int, hypothesis: Hypothesis) -> Example:
    source = hypothesis.source.inputs
    start = checkpoint.info.start_token
    length = min(_EXAMPLE_TOKENS, hypothesis.rules.max_tokens - 1)
    target = hypothesis.history[1 : length + 1] or [start]  # a target limit of 1 leaves no room to feed a token
    logits = eager.score(checkpoint.model, source, [start, *target[:-1]])
    chosen = logits[range(len(target)), target].tolist()
    best = logits.amax(dim=-1).tolist()
    stored = tuple(source) if checkpoint.speech is None else (number,)
    return Example(stored, tuple(target), tuple(chosen), tuple(best), eager.spread(logits))
