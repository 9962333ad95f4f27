"""From a source and its options to requests for the loop."""

import random
import re
from functools import cached_property, partial

import numpy as np
from msgspec.structs import replace

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.engines.verifier.slots import Source
from specdec.runtime.loop.contracts import Output, Search
from specdec.runtime.loop.hypothesis import Hypothesis
from specdec.runtime.loop.pacing import Pace, Pacing
from specdec.runtime.loop.request import Request
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options
from specdec.runtime.result import Stats
from specdec.runtime.search.beams import BeamSearch
from specdec.runtime.search.greedy import GreedySearch
from specdec.runtime.search.sampling import SamplingSearch
from specdec.runtime.search.scoring import ScoringSearch
from specdec.runtime.tasks import SplitTask, Task
from specdec.runtime.text.languages import language_to_split, start_token, translates
from specdec.runtime.text.sentences import split_sentences
from specdec.runtime.text.sources import ReadSource, TextOrIds, is_blank, read_source, required
from specdec.runtime.text.stops import StopBefore, StopStrings
from specdec.runtime.text.targets import read_target, read_target_prefix
from specdec.runtime.text.tokenizer import Tokenizer

# T5's and Marian's ways to ask for a translation, which people write into the text itself.
_INSTRUCTION = re.compile(r"\s*(?:translate \w+ to \w+:|>>\w+<<) ?", re.IGNORECASE)


class RequestMaker:
    """For sources with the same options. What follows from the options alone is made once, however many there are."""

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer | None, options: Options) -> None:
        self.options = options
        self._manifest = manifest
        self._tokenizer = tokenizer
        self._writer = tokenizer.with_special_tokens if tokenizer and not options.skip_special_tokens else tokenizer
        self._stop_before = StopBefore(required(self._writer), options.stop_before) if options.stop_before else None
        self._translates = translates(manifest, options.prefix)

    def task(self, given: TextOrIds) -> Task:
        if self.options.split == "sentences":
            return self._split_task(given)
        requests = [self.request(given)]
        if self.options.do_sample:
            requests += [self._sample(requests[0], number) for number in range(1, self.options.num_return_sequences)]
        if isinstance(given, str) and (self._translates or _INSTRUCTION.match(given)):
            return Task(requests, self._writer, self._stop_before, translated=given)
        return Task(requests, self._writer, self._stop_before)

    def scoring_task(self, given: TextOrIds, target: TextOrIds) -> Task:
        read = self.read(given)
        ids = read_target(self._manifest, self._tokenizer, target, self.options)
        start = start_token(self._manifest, self.options)
        limits = self._manifest.limits
        rules = Rules(Options(max_new_tokens=len(ids)), limits.target_length)

        def search(stats: Stats) -> Search:
            hypothesis = Hypothesis(read.source, rules, Pacing(Pace.FIXED, 0, takes_best=False), history=[start])
            return ScoringSearch(hypothesis, ids, limits.draft_length + 1, stats)

        return Task([Request(read.source, search, read.truncated, read.unknown_tokens, self.options.timeout)], None)

    def request(self, given: TextOrIds) -> Request:
        """That of a blank text is finished already. Given nothing to read, a model would invent a sentence."""
        if isinstance(given, str) and is_blank(given):
            return self._finished_empty(unknown_tokens=0)
        read = self.read(given)
        return self._finished_empty(read.unknown_tokens) if read.blank else self.to_decode(read)

    def read(self, given: TextOrIds) -> ReadSource:
        return read_source(self._manifest, self._tokenizer, given, self.options)

    def to_decode(self, read: ReadSource) -> Request:
        new_search = partial(self._search, read.source, self.options)
        return Request(read.source, new_search, read.truncated, read.unknown_tokens, self.options.timeout)

    def _split_task(self, given: TextOrIds) -> Task:
        if not isinstance(given, str):
            raise InputError('Only a text can be split into sentences. With token ids, pass split="none".')
        found = _INSTRUCTION.match(given)
        instruction = found[0] if found else ""  # every sentence needs it
        split = split_sentences(given[len(instruction) :], language_to_split(self._manifest, self.options))
        requests = []
        for number, sentence in enumerate(split.sentences, 1):
            maker = self._for_later_sentences if number > 1 and self.options.target_prefix else self
            try:
                requests.append(maker.request(instruction + sentence))
            except InputError as error:
                raise InputError(f"Sentence {number}: {error}") from None
        return SplitTask(requests, self._writer, self._stop_before, split, self.options)

    @cached_property
    def _for_later_sentences(self) -> "RequestMaker":
        return RequestMaker(self._manifest, self._tokenizer, replace(self.options, target_prefix=()))

    def _sample(self, first: Request, number: int) -> Request:
        """Another for the same source. Its seed follows from the first's, and is unrelated to the next seed's."""
        if first.done:
            return self._finished_empty(first.unknown_tokens)
        options = self.options
        if options.seed is not None:
            options = replace(options, seed=random.Random(f"{options.seed} {number}").getrandbits(64))
        return Request(first.source, partial(self._search, first.source, options), timeout=options.timeout)

    def _finished_empty(self, unknown_tokens: int) -> Request:
        nothing = Source.of_tokens([])
        request = Request(nothing, partial(self._search, nothing, self.options), unknown_tokens=unknown_tokens)
        logprobs: list[float] | None = [] if self.options.logprobs else None
        request.search.outputs = [Output([], "eos", logprobs, top_logprobs=[] if self.options.top_logprobs else None)]
        return request

    @cached_property
    def _rules(self) -> Rules:
        options = self.options
        target_prefix = read_target_prefix(self._manifest, self._tokenizer, options)
        strings = StopStrings(required(self._tokenizer), options.stop_strings) if options.stop_strings else None
        # A beam that stopped early would compete with whole ones, and change the text before the stop.
        before = self._stop_before if options.num_beams == 1 else None
        stops = [each for each in (strings, before) if each is not None]
        rules = Rules(options, self._manifest.limits.target_length, target_prefix, stops)
        forced_count = rules.prompt_length + (0 if rules.forced_last is None else 1)
        if forced_count > rules.max_tokens:
            raise InputError(f"target_prefix does not fit in {rules.max_tokens} new tokens. Shorten it, or allow more.")
        return rules

    def _search(self, source: Source, options: Options, stats: Stats) -> Search:
        start = start_token(self._manifest, options)
        hypothesis = Hypothesis(source, self._rules, Pacing.of(options), history=[start])
        if options.top_logprobs:
            hypothesis.top_logprobs = []
        if options.num_beams > 1:
            return BeamSearch(hypothesis, options, stats)
        if options.do_sample:
            return SamplingSearch(hypothesis, options, stats)
        return GreedySearch(hypothesis, options, stats)


def make_request(manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options) -> Request:
    """For a loop that no Decoder runs."""
    maker = RequestMaker(manifest, tokenizer, options)
    if manifest.speech is not None:  # a window of features, decoded with no prompt
        return maker.to_decode(ReadSource(Source.of_features(np.asarray(given)), False, 0, False))
    return maker.to_decode(maker.read(given))
