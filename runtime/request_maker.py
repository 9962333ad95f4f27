"""From what a caller gives to a request for the loop, and from a finished request to its result."""

import copy
from functools import cached_property, partial

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.engines.verifier.slots import Source
from specdec.runtime.loop.contracts import Output, Search
from specdec.runtime.loop.hypothesis import Hypothesis
from specdec.runtime.loop.pacing import Pacing
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options
from specdec.runtime.result import Alternative, Result, Stats
from specdec.runtime.search.beams import BeamSearch
from specdec.runtime.search.greedy import GreedySearch
from specdec.runtime.search.sampling import SamplingSearch
from specdec.runtime.text.languages import start_token
from specdec.runtime.text.sources import ReadSource, TextOrIds, is_blank, read_source, read_target_prefix
from specdec.runtime.text.tokenizer import Tokenizer


class RequestMaker:
    """For sources with the same options. What follows from the options alone is made once, however many there are."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer | None, options: Options) -> None:
        self.options = options
        self._manifest = manifest
        self._tokenizer = tokenizer

    def request(self, given: TextOrIds) -> Request:
        """That of a blank text is finished already. Given nothing to read, a model would invent a sentence."""
        if isinstance(given, str) and is_blank(given):
            return self._finished_empty(unknown_tokens=0)
        read = self.read(given)
        return self._finished_empty(read.unknown_tokens) if read.blank else self.to_decode(read)

    def read(self, given: TextOrIds) -> ReadSource:
        return read_source(self._manifest, self._tokenizer, given, self.options)

    def to_decode(self, read: ReadSource) -> Request:
        new_search = partial(self._search, read.source)
        return Request(read.source, new_search, read.truncated, read.unknown_tokens, self.options.timeout)

    def _finished_empty(self, unknown_tokens: int) -> Request:
        nothing = Source.of_tokens([])
        request = Request(nothing, partial(self._search, nothing), unknown_tokens=unknown_tokens)
        request.search.outputs = [Output([], "eos", [] if self.options.logprobs else None)]
        return request

    @cached_property
    def _rules(self) -> Rules:
        target_prefix = read_target_prefix(self._manifest, self._tokenizer, self.options)
        rules = Rules(self.options, self._manifest.limits.target_length, target_prefix)
        forced_count = rules.prompt_length + (0 if rules.forced_last is None else 1)
        if forced_count > rules.max_tokens:
            raise InputError(f"target_prefix does not fit in {rules.max_tokens} new tokens. Shorten it, or allow more.")
        return rules

    def _search(self, source: Source, stats: Stats) -> Search:
        options = self.options
        start = start_token(self._manifest, options)
        hypothesis = Hypothesis(source, self._rules, Pacing.of(options), history=[start])
        if options.num_beams > 1:
            return BeamSearch(hypothesis, options, stats)
        if options.do_sample:
            return SamplingSearch(hypothesis, options, stats)
        return GreedySearch(hypothesis, options, stats)


def make_request(manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options) -> Request:
    """For a loop that no Decoder runs."""
    maker = RequestMaker(manifest, tokenizer, options)
    return maker.to_decode(maker.read(given))


def result_of(request: Request, tokenizer: Tokenizer | None) -> Result:
    """Of a request that is done. If it failed, its error is raised."""

    def text(output: Output) -> str:
        return tokenizer.decode(output.token_ids) if tokenizer else ""

    if request.error is not None:
        raise copy.copy(request.error)  # the stored one's traceback would refer back to the request
    best, *others = request.search.outputs
    alternatives = []
    for other in others:
        assert other.score is not None
        alternatives.append(Alternative(text(other), other.token_ids, other.finish_reason, other.score, other.logprobs))
    return Result(
        text=text(best),
        token_ids=best.token_ids,
        finish_reason=best.finish_reason,
        truncated=request.truncated,
        stats=request.stats,
        logprobs=best.logprobs,
        score=best.score,
        alternatives=alternatives,
        unknown_tokens=request.unknown_tokens,
    )
