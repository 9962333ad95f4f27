"""Check a back end against the bundle's examples, time it, and open a batch on it with the bundle's drafters."""

from functools import partial
from typing import cast

from specdec.engines.backends.contract import Backend, PaddedBackend
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Convention, Manifest
from specdec.engines.verifier import open_verifier
from specdec.engines.verifier.contract import ChainingVerifier, Verifier
from specdec.engines.verifier.replay import example_source, replay_examples
from specdec.runtime.drafting.copy import CopyDrafter
from specdec.runtime.drafting.costs import VerifierCosts
from specdec.runtime.drafting.heads import AttachedDrafter, ChainedDrafter, HeadsDrafter
from specdec.runtime.drafting.neural import NeuralDrafter
from specdec.runtime.drafting.planner import Planner
from specdec.runtime.drafting.standalone import AutoregressiveDrafter, BlockDrafter, IndependentDrafter
from specdec.runtime.loop.request import DraftPolicy, Hypothesis, Request
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options, resolve_options
from specdec.runtime.scheduling.batch import Batch
from specdec.runtime.search.greedy import GreedySearch

NEURAL_DRAFTERS: dict[Convention, type[NeuralDrafter]] = {
    "attached": AttachedDrafter,
    "heads": HeadsDrafter,
    "independent": IndependentDrafter,
    "autoregressive": AutoregressiveDrafter,
    "block": BlockDrafter,
}


def open_batch(bundle: Bundle, backend: Backend, warm_up: bool = False) -> Batch:
    """Open an empty batch, once the back end has reproduced the bundle's examples. A failure closes the back end."""
    manifest = bundle.manifest
    try:
        verifier = open_verifier(backend, manifest.limits)
        if not backend.is_gpu:
            replay_examples(bundle, verifier)
            return _new_batch(manifest, verifier)
        gpu = cast(PaddedBackend, backend)
        with gpu.replaying_at_once():  # so that the checks and the planner's first timings use CUDA graphs
            replay_examples(bundle, verifier)
            _try_drafter(manifest, verifier)
            if warm_up and backend.device != "cpu":
                gpu.warm_up(_usual_edits(manifest))
            return _new_batch(manifest, verifier)
    except BaseException:
        backend.close()
        raise


def _new_batch(manifest: Manifest, verifier: Verifier) -> Batch:
    costs = VerifierCosts.measure(verifier)
    copier = CopyDrafter() if manifest.copies else None
    info = manifest.neural_drafter
    neural = None if info is None else NEURAL_DRAFTERS[info.design](info, verifier, manifest.model)
    chained = None
    if isinstance(neural, HeadsDrafter) and isinstance(verifier, ChainingVerifier):
        chained = ChainedDrafter(neural, verifier)
    return Batch(verifier, Planner(costs, manifest.limits.draft_length, copier, neural, chained))


def _usual_edits(manifest: Manifest) -> int:
    """Count the tokens that the bundle's own rules may ban or penalize at one position."""
    options = resolve_options(manifest, {})
    penalized = 0 if options.repetition_penalty == 1 else manifest.limits.target_length
    return 1 + len(options.suppress_tokens) + len(options.bad_words_ids) + penalized


def _try_drafter(manifest: Manifest, verifier: Verifier) -> None:
    """Run a few steps at each draft length, so that a neural drafter that cannot run here fails at load."""
    if manifest.neural_drafter is None or not manifest.examples:
        return
    batch = _new_batch(manifest, verifier)  # a separate one, so that the real planner does not learn from cold steps
    batch.planner.copier = None
    for length in manifest.limits.draft_lengths:
        tokens = min(length + 3, manifest.limits.target_length)
        hypothesis = Hypothesis(
            example_source(manifest, manifest.examples[0]),
            Rules(Options(max_new_tokens=tokens), manifest.limits.target_length),
            DraftPolicy(max_length=length),
            history=[manifest.model.start_token],
        )
        batch.run([Request(hypothesis.source, partial(GreedySearch, hypothesis, Options()))])
