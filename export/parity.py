"""Hold a new bundle against the torch model, before it is allowed to exist."""

from collections.abc import Callable, Sequence
from contextlib import closing

import torch
from msgspec.structs import replace

from specdec.engines.backends.contract import Backend
from specdec.engines.backends.cpu import CpuBackend
from specdec.engines.backends.emulated import EmulatedBackend
from specdec.engines.bundle.files import Bundle
from specdec.engines.bundle.manifest import Example, Manifest
from specdec.engines.errors import BundleError, DeviceError, ExportError, InputError
from specdec.engines.threads import default_threads
from specdec.engines.verifier.contract import Verifier, apply_edits
from specdec.engines.verifier.replay import TOLERANCE, replay_examples
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.model import eager
from specdec.runtime.loop.planner import StepCosts
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.step import Loop
from specdec.runtime.options import resolve
from specdec.runtime.text.languages import any_languages
from specdec.runtime.text.sources import make_request

_CHECKED_TOKENS = 24
_EXAMPLE_TOKENS = 12


def check_bundle(checkpoint: Checkpoint, bundle: Bundle, sources: list[list[int]], for_gpu: bool) -> Manifest:
    """The bundle's manifest with examples added, if the bundle agrees with the checkpoint."""
    manifest = bundle.manifest
    slots = min(len(sources), manifest.limits.batch_size)
    openers: list[Callable[[], Backend]] = []
    if manifest.cpu_graphs:
        openers.append(lambda: CpuBackend(bundle, default_threads(), slots))
    if for_gpu or not openers:
        openers.append(lambda: EmulatedBackend(bundle, slots))
    for open_backend in openers:
        with closing(open_backend()) as backend:
            requests = decode_samples(bundle, backend, sources)
            compare_with_torch(checkpoint, bundle, requests)
            examples = manifest.examples or tuple(make_example(checkpoint, request) for request in requests[:2])
            manifest = replace(manifest, examples=examples)
            try:
                replay_examples(Bundle(bundle.path, manifest), Verifier(backend, manifest.limits))
            except BundleError as error:
                raise ExportError(f"No bundle was written. {error}".replace(str(bundle.path), "The model")) from None
    return manifest


def decode_samples(bundle: Bundle, backend: Backend, sources: Sequence[list[int]]) -> list[Request]:
    """Decode speculatively and batched, under the bundle's own rules."""
    manifest = bundle.manifest
    length = min(_CHECKED_TOKENS, manifest.limits.target_length)
    settings = {"draft_length": 4, "max_new_tokens": length, "do_sample": False}
    options = resolve(manifest, settings | any_languages(manifest))
    requests = [make_request(manifest, None, source, options) for source in sources]
    verifier = Verifier(backend, manifest.limits)
    try:
        Loop(verifier, manifest, StepCosts(verifier)).finish(requests)
    except (DeviceError, InputError) as error:
        raise ExportError(
            f"The {manifest.precision} graphs failed on a sample, so no bundle was written. {error}"
        ) from None
    return requests


def compare_with_torch(checkpoint: Checkpoint, bundle: Bundle, requests: Sequence[Request]) -> None:
    """The tokens that the bundle chose must be the torch model's best, or so near that rounding explains it."""
    precision = bundle.manifest.precision
    margins = []
    for request in requests:
        logits = eager.score(checkpoint.model, request.source, request.history[:-1])
        unit = spread(logits)
        for index, (row, token) in enumerate(zip(logits.numpy(), request.history[1:], strict=True)):
            apply_edits(row, request.rules.edits(request.history[: index + 1]))
            if request.rules.forced(index) is None:
                margins.append(float(row.max() - row[token]) / unit)
    wrong = sum(not margin <= 2 * TOLERANCE[precision] for margin in margins)
    # A sample that is far from a model's task can put it in a state where any rounding tips it over.
    if wrong > (0 if precision == "fp32" else len(margins) // 20):
        fix = "Please report this as a bug." if precision == "fp32" else "Export it with --precision fp32."
        raise ExportError(
            f"In {precision}, {wrong} of {len(margins)} sample tokens are far from the torch model's choice, "
            f"so no bundle was written. {fix}"
        )


def spread(logits: torch.Tensor) -> float:
    return max(float(logits.std(dim=-1).mean()), 1e-6)


def make_example(checkpoint: Checkpoint, request: Request) -> Example:
    history = [checkpoint.info.start_token, *request.history[1:]][: min(_EXAMPLE_TOKENS + 1, request.rules.most_tokens)]
    target = history[1:] or history  # a target limit of 1 leaves no room to feed a token
    logits = eager.score(checkpoint.model, request.source, history[: len(target)])
    chosen, best = logits[range(len(target)), target].tolist(), logits.amax(dim=-1).tolist()
    return Example(tuple(request.source), tuple(target), tuple(chosen), tuple(best), spread(logits))
