"""Put the parts together: a loop from a bundle and a back end, and a request from a source and its options."""

from specdec.engines.backends.contract import Backend
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.engines.verifier.choice import open_verifier
from specdec.engines.verifier.replay import replay_examples
from specdec.runtime.drafters.choice import open_copier, open_neural
from specdec.runtime.loop.contracts import Search
from specdec.runtime.loop.costs import VerifierCosts
from specdec.runtime.loop.hypothesis import Hypothesis
from specdec.runtime.loop.pacing import Pacing
from specdec.runtime.loop.planner import Planner
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.rules import Rules
from specdec.runtime.loop.step import Loop
from specdec.runtime.options import Options
from specdec.runtime.result import Stats
from specdec.runtime.search.beams import BeamSearch
from specdec.runtime.search.greedy import GreedySearch
from specdec.runtime.search.sampling import SamplingSearch
from specdec.runtime.text.languages import start_token
from specdec.runtime.text.sources import TextOrIds, read_source, read_target_prefix
from specdec.runtime.text.tokenizer import Tokenizer


def open_loop(bundle: Bundle, backend: Backend) -> Loop:
    """A loop that has reproduced the bundle's examples. It owns the back end, which is closed if this fails."""
    manifest = bundle.manifest
    try:
        verifier = open_verifier(backend, manifest.limits)
        replay_examples(bundle, verifier)
        costs = VerifierCosts.measure(verifier)
        planner = Planner(costs, manifest.limits.draft_length, open_copier(manifest), open_neural(manifest, verifier))
    except BaseException:
        backend.close()
        raise
    return Loop(verifier, planner)


def make_request(manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options) -> Request:
    source, truncated = read_source(manifest, tokenizer, given, options)
    start = start_token(manifest, options.target_lang, options.forced_bos_token_id)
    rules = Rules(options, manifest.limits.target_length, read_target_prefix(manifest, tokenizer, options))
    forced_count = rules.prompt_length + (0 if rules.forced_last is None else 1)
    if forced_count > rules.max_tokens:
        raise InputError(f"target_prefix does not fit in {rules.max_tokens} new tokens. Shorten it, or allow more.")

    hypothesis = Hypothesis(source, rules, Pacing.of(options), history=[start])
    stats = Stats(source_tokens=source.encoded_length)
    return Request(source, truncated, _search(hypothesis, options, stats), stats, options.timeout)


def _search(hypothesis: Hypothesis, options: Options, stats: Stats) -> Search:
    if options.num_beams > 1:
        return BeamSearch(hypothesis, options, stats)
    if options.do_sample:
        return SamplingSearch(hypothesis, options, stats)
    return GreedySearch(hypothesis, options, stats)
