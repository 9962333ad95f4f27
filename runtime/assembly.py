"""Put the parts together: a loop from a bundle and a back end."""

from functools import partial
from typing import cast

from specdec.engines.backends.contract import Backend, PaddedBackend
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Manifest
from specdec.engines.verifier.choice import open_verifier
from specdec.engines.verifier.contract import Verifier
from specdec.engines.verifier.examples import example_source
from specdec.engines.verifier.replay import replay_examples
from specdec.runtime.drafters.choice import open_behind, open_copier, open_neural
from specdec.runtime.loop.costs import VerifierCosts
from specdec.runtime.loop.hypothesis import Hypothesis
from specdec.runtime.loop.pacing import Pace, Pacing
from specdec.runtime.loop.planner import Planner
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.rules import Rules
from specdec.runtime.loop.step import Loop
from specdec.runtime.options import Options
from specdec.runtime.resolve import resolve_options
from specdec.runtime.search.greedy import GreedySearch


def open_loop(bundle: Bundle, backend: Backend, warm_up: bool = False) -> Loop:
    """A loop that has reproduced the bundle's examples. It owns the back end, which is closed if this fails."""
    manifest = bundle.manifest
    try:
        verifier = open_verifier(backend, manifest.limits)
        if not backend.is_gpu:
            replay_examples(bundle, verifier)
            return _new_loop(manifest, verifier)
        gpu = cast(PaddedBackend, backend)
        with gpu.replaying_at_once():  # so that the checks and the planner's first timings are of CUDA graphs
            replay_examples(bundle, verifier)
            _try_drafter(manifest, verifier)
            if warm_up and backend.device != "cpu":
                gpu.warm_up(_usual_edits(manifest))
            return _new_loop(manifest, verifier)
    except BaseException:
        backend.close()
        raise


def _new_loop(manifest: Manifest, verifier: Verifier) -> Loop:
    costs = VerifierCosts.measure(verifier)
    neural = open_neural(manifest, verifier)
    behind = open_behind(neural, verifier)
    return Loop(verifier, Planner(costs, manifest.limits.draft_length, open_copier(manifest), neural, behind))


def _usual_edits(manifest: Manifest) -> int:
    """At one position, under the bundle's own rules."""
    options = resolve_options(manifest, {})
    penalized = 0 if options.repetition_penalty == 1 else manifest.limits.target_length
    return 1 + len(options.suppress_tokens) + len(options.bad_words_ids) + penalized


def _try_drafter(manifest: Manifest, verifier: Verifier) -> None:
    """A few steps at each draft length, so that a neural drafter which cannot run here fails now, and in no request."""
    if manifest.neural_drafter is None or not manifest.examples:
        return
    loop = _new_loop(manifest, verifier)  # of its own, so that no planner learns from these cold steps
    loop.planner.copier = None
    for length in manifest.limits.draft_lengths:
        tokens = min(length + 3, manifest.limits.target_length)
        hypothesis = Hypothesis(
            example_source(manifest, manifest.examples[0]),
            Rules(Options(max_new_tokens=tokens), manifest.limits.target_length),
            Pacing(Pace.FIXED, length),
            history=[manifest.model.start_token],
        )
        loop.run([Request(hypothesis.source, partial(GreedySearch, hypothesis, Options()))])
