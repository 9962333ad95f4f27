"""Make the requests that decode or score a source in one piece, and turn their outputs into a result."""

import logging
import random
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from time import monotonic

import numpy as np

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.engines.verifier.slots import Source
from specdec.runtime.loop.request import NO_DRAFTS, DraftPolicy, Hypothesis, Output, Request, Search
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options
from specdec.runtime.result import Alternative, Result, Score, Stats
from specdec.runtime.search.beams import BeamSearch
from specdec.runtime.search.greedy import GreedySearch
from specdec.runtime.search.sampling import SamplingSearch
from specdec.runtime.search.scoring import ScoringSearch
from specdec.runtime.text.sources import (
    ReadSource,
    TextOrIds,
    is_blank,
    read_source,
    read_target,
    read_target_prefix,
    required,
    start_token,
)
from specdec.runtime.text.stops import StopBefore, StopStrings
from specdec.runtime.text.tokenizer import Tokenizer

log = logging.getLogger("specdec")


class OneTimeWarnings:
    """Logs each message only once for a Decoder."""

    def __init__(self) -> None:
        self.logged: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self.logged:
            self.logged.add(message)
            log.warning(message)


class TextTaskBuilder:
    """Makes tasks for sources that have the same options. What depends only on the options is worked out once."""

    def __init__(
        self, manifest: Manifest, tokenizer: Tokenizer | None, options: Options, warnings: OneTimeWarnings
    ) -> None:
        self.options = options
        self.warnings = warnings
        self.manifest = manifest
        self.tokenizer = tokenizer
        self._detokenizer = tokenizer and (
            tokenizer.marking_unknown if options.skip_special_tokens else tokenizer.with_special_tokens
        )
        self.stop_before = StopBefore(required(self._detokenizer), options.stop_before) if options.stop_before else None

    @cached_property
    def without_target_prefix(self) -> "TextTaskBuilder":
        return self.with_options(target_prefix=())

    @cached_property
    def without_minimum_length(self) -> "TextTaskBuilder":
        return self.with_options(min_new_tokens=0)

    @cached_property
    def without_stops(self) -> "TextTaskBuilder":
        return self.with_options(stop_before=(), stop_strings=())

    def with_options(self, **changes: object) -> "TextTaskBuilder":
        return TextTaskBuilder(self.manifest, self.tokenizer, self.options.replace(**changes), self.warnings)

    def task(self, given: TextOrIds) -> "TextTask":
        """Make the task that decodes a source in one piece. splitting.py decides what the pieces are."""
        requests = [self.request(given)]
        if self.options.do_sample:
            requests += [self._sample(requests[0], number) for number in range(1, self.options.num_return_sequences)]
        return TextTask(self, requests)

    def scoring_task(self, given: TextOrIds, target: TextOrIds) -> "ScoreTask":
        read = self.read(given)
        ids = read_target(self.manifest, self.tokenizer, target, self.options)
        start = start_token(self.manifest, self.options)
        limits = self.manifest.limits
        rules = Rules(Options(max_new_tokens=len(ids)), limits.target_length)

        def search(stats: Stats) -> Search:
            hypothesis = Hypothesis(read.source, rules, NO_DRAFTS, history=[start])
            return ScoringSearch(hypothesis, ids, limits.draft_length + 1, stats)

        return ScoreTask([Request(read.source, search, read.truncated, read.unknown_tokens, self.options.timeout)])

    def request(self, given: TextOrIds) -> Request:
        """Make one request. For a blank text it is already finished, since a model would invent a sentence."""
        if isinstance(given, str) and is_blank(given):
            return self._finished_empty(unknown_tokens=0)
        read = self.read(given)
        return self._finished_empty(read.unknown_tokens) if read.blank else self.request_to_decode(read)

    def read(self, given: TextOrIds) -> ReadSource:
        return read_source(self.manifest, self.tokenizer, given, self.options)

    def request_to_decode(self, read: ReadSource) -> Request:
        new_search = partial(self._search, read.source, self.options)
        return Request(read.source, new_search, read.truncated, read.unknown_tokens, self.options.timeout)

    def text(self, ids: Sequence[int], finished: bool = True) -> str:
        """Detokenize an output. Of one that is not finished, return only the text that no later token can change."""
        if self._detokenizer is None:
            return ""
        text = self._detokenizer.decode(ids) if finished else self._detokenizer.settled(ids)
        return text if self.stop_before is None else self.stop_before.cut(text, finished)

    def _sample(self, first: Request, number: int) -> Request:
        """Make a further request for the same source. Its seed is hashed, so that seeds 1 and 2 share no sample."""
        if first.is_done():
            return self._finished_empty(first.unknown_tokens)
        options = self.options
        if options.seed is not None:
            options = options.replace(seed=random.Random(f"{options.seed} {number}").getrandbits(64))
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
        target_prefix = read_target_prefix(self.manifest, self.tokenizer, options)
        strings = StopStrings(required(self.tokenizer), options.stop_strings) if options.stop_strings else None
        # A beam that stopped early would compete with whole ones, and change the text before the stop.
        before = self.stop_before if options.num_beams == 1 else None
        stops = [each for each in (strings, before) if each is not None]
        rules = Rules(options, self.manifest.limits.target_length, target_prefix, stops)
        forced_count = rules.prompt_length + (0 if rules.forced_last is None else 1)
        if forced_count > rules.max_tokens:
            raise InputError(
                f"target_prefix does not fit in {rules.max_tokens} new tokens. Shorten it, or allow more.",
                "target_prefix",
            )
        return rules

    def _search(self, source: Source, options: Options, stats: Stats) -> Search:
        start = start_token(self.manifest, options)
        hypothesis = Hypothesis(source, self._rules, DraftPolicy.of(options), history=[start])
        if options.top_logprobs:
            hypothesis.top_logprobs = []
        if options.num_beams > 1:
            return BeamSearch(hypothesis, options, stats)
        if options.do_sample:
            return SamplingSearch(hypothesis, options, stats)
        return GreedySearch(hypothesis, options, stats)


def make_request(manifest: Manifest, tokenizer: Tokenizer | None, given: TextOrIds, options: Options) -> Request:
    """Make a request for a batch that runs without a Decoder. For a speech model, `given` is a window of features."""
    builder = TextTaskBuilder(manifest, tokenizer, options, OneTimeWarnings())
    if manifest.speech is not None:
        return builder.request_to_decode(ReadSource(Source.of_features(np.asarray(given)), False, 0, False))
    return builder.request_to_decode(builder.read(given))


class _FixedTask:
    """A task whose requests are all known from the start."""

    has_more = False

    def __init__(self, requests: list[Request]) -> None:
        self.started = monotonic()
        self.requests = requests
        self._unsubmitted = requests

    def next_requests(self, room: int) -> list[Request]:
        requests, self._unsubmitted = self._unsubmitted, []
        return requests

    def more_requests_check(self) -> Callable[[], bool]:
        return lambda: True

    def close(self) -> None:
        pass


class ScoreTask(_FixedTask):
    def result(self) -> Score:
        (request,) = self.requests
        (output,) = request.outputs()
        return Score(output.token_ids, output.logprobs or [], request.truncated, request.unknown_tokens, request.stats)


class TextTask(_FixedTask):
    """One source in one piece. The first request gives the text, and any others are further samples."""

    def __init__(self, builder: TextTaskBuilder, requests: list[Request]) -> None:
        super().__init__(requests)
        self._builder = builder
        self._seen_tokens = 0  # by a stream
        self._sent_characters = 0

    def result(self) -> Result:
        best, *others = map(self._alternative, self._outputs())
        request = self.requests[0]
        return Result(
            **vars(best),
            truncated=request.truncated,
            stats=request.stats,
            alternatives=others,
            unknown_tokens=request.unknown_tokens,
        )

    def ready_check(self) -> Callable[[], bool]:
        requests, seen = self.requests, self._seen_tokens
        first = requests[0]
        return lambda: _are_over(requests) or len(first.search.settled_ids()) > seen

    def new_pieces(self) -> tuple[list[str], Result | None]:
        """The pieces join to the result's text."""
        if _are_over(self.requests):
            result = self.result()
            return self._unsent(result.text), result
        ids = self.requests[0].search.settled_ids()
        self._seen_tokens = len(ids)
        return self._unsent(self._builder.text(ids, finished=False)), None

    def _unsent(self, text: str) -> list[str]:
        piece = text[self._sent_characters :]
        self._sent_characters += len(piece)
        return [piece] if piece else []

    def _outputs(self) -> list[Output]:
        """Get every request's outputs. If one has failed, stop the others and raise its error."""
        outputs = []
        for request in self.requests:
            if request.error is not None:
                for other in self.requests:
                    other.fail(request.error)
            outputs += request.outputs()
        if (stop := self._builder.stop_before) is None:
            return outputs
        return [each._replace(finish_reason="stop") if stop.is_in(each.token_ids) else each for each in outputs]

    def _alternative(self, output: Output) -> Alternative:
        ids = output.token_ids
        tokenizer = self._builder.tokenizer
        return Alternative(
            text=self._builder.text(ids),
            token_ids=ids,
            finish_reason=output.finish_reason,
            score=output.score,
            logprobs=output.logprobs,
            top_logprobs=output.top_logprobs,
            unknown_output_tokens=0 if tokenizer is None else tokenizer.count_unknown_output(ids),
        )


def _are_over(requests: list[Request]) -> bool:
    """Check whether all the requests are done, or the first has failed."""
    return requests[0].error is not None or all(request.is_done() for request in requests)
