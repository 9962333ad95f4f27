"""The tasks for text: make the requests for a source, and join their outputs into a result."""

import logging
import random
import re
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
from specdec.runtime.result import Alternative, Result, Score, Sentence, Stats, combined_stats
from specdec.runtime.search.beams import BeamSearch
from specdec.runtime.search.greedy import GreedySearch
from specdec.runtime.search.sampling import SamplingSearch
from specdec.runtime.search.scoring import ScoringSearch
from specdec.runtime.text.sentences import SplitText, has_several_sentences, joint, language_to_split, split_sentences
from specdec.runtime.text.sources import (
    ReadSource,
    TextOrIds,
    is_blank,
    read_source,
    read_target,
    read_target_prefix,
    required,
    start_token,
    translates,
)
from specdec.runtime.text.stops import StopBefore, StopStrings
from specdec.runtime.text.tokenizer import Tokenizer

log = logging.getLogger("specdec")

# How T5 and Marian are asked for a translation. People write it into the text itself.
_INSTRUCTION = re.compile(r"\s*(?:translate \w+ to \w+:|>>\w+<<) ?", re.IGNORECASE)

# A translation that is shorter than this fraction of its source has probably lost a sentence.
_SUSPICIOUS_LENGTH = 0.65
_LOST_SENTENCES = (
    "A source of several sentences gave a far shorter output. Translation models often drop all but one sentence: "
    'pass split="sentences" (--split sentences).'
)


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
        self._manifest = manifest
        self._tokenizer = tokenizer
        keeps_special_tokens = tokenizer is not None and not options.skip_special_tokens
        self._detokenizer = required(tokenizer).with_special_tokens if keeps_special_tokens else tokenizer
        self.stop_before = StopBefore(required(self._detokenizer), options.stop_before) if options.stop_before else None
        self._translates = translates(manifest, options.prefix)

    def task(self, given: TextOrIds) -> "TextTask":
        if self.options.split == "sentences":
            return self._split_task(given)
        requests = [self.request(given)]
        if self.options.do_sample:
            requests += [self._sample(requests[0], number) for number in range(1, self.options.num_return_sequences)]
        if isinstance(given, str) and (self._translates or _INSTRUCTION.match(given)):
            return TextTask(self, requests, to_translate=given)
        return TextTask(self, requests)

    def scoring_task(self, given: TextOrIds, target: TextOrIds) -> "ScoreTask":
        read = self.read(given)
        ids = read_target(self._manifest, self._tokenizer, target, self.options)
        start = start_token(self._manifest, self.options)
        limits = self._manifest.limits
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
        return read_source(self._manifest, self._tokenizer, given, self.options)

    def request_to_decode(self, read: ReadSource) -> Request:
        new_search = partial(self._search, read.source, self.options)
        return Request(read.source, new_search, read.truncated, read.unknown_tokens, self.options.timeout)

    def text(self, ids: Sequence[int], finished: bool = True) -> str:
        """Detokenize an output. Of one that is not finished, return only the text that no later token can change."""
        if self._detokenizer is None:
            return ""
        text = self._detokenizer.decode(ids) if finished else self._detokenizer.settled(ids)
        return text if self.stop_before is None else self.stop_before.cut(text, finished)

    def _split_task(self, given: TextOrIds) -> "TextTask":
        if not isinstance(given, str):
            raise InputError('Only a text can be split into sentences. With token ids, pass split="none".')
        found = _INSTRUCTION.match(given)
        instruction = found[0] if found else ""  # every sentence needs it
        split = split_sentences(given[len(instruction) :], language_to_split(self._manifest, self.options))
        requests = []
        for number, sentence in enumerate(split.sentences, 1):
            builder = self._for_later_sentences if number > 1 and self.options.target_prefix else self
            try:
                requests.append(builder.request(instruction + sentence))
            except InputError as error:
                raise InputError(f"Sentence {number}: {error}") from None
        return SplitTask(self, requests, split)

    @cached_property
    def _for_later_sentences(self) -> "TextTaskBuilder":
        return TextTaskBuilder(self._manifest, self._tokenizer, self.options.replace(target_prefix=()), self.warnings)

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
        target_prefix = read_target_prefix(self._manifest, self._tokenizer, options)
        strings = StopStrings(required(self._tokenizer), options.stop_strings) if options.stop_strings else None
        # A beam that stopped early would compete with whole ones, and change the text before the stop.
        before = self.stop_before if options.num_beams == 1 else None
        stops = [each for each in (strings, before) if each is not None]
        rules = Rules(options, self._manifest.limits.target_length, target_prefix, stops)
        forced_count = rules.prompt_length + (0 if rules.forced_last is None else 1)
        if forced_count > rules.max_tokens:
            raise InputError(f"target_prefix does not fit in {rules.max_tokens} new tokens. Shorten it, or allow more.")
        return rules

    def _search(self, source: Source, options: Options, stats: Stats) -> Search:
        start = start_token(self._manifest, options)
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

    def next_requests(self) -> list[Request]:
        requests, self._unsubmitted = self._unsubmitted, []
        return requests

    def close(self) -> None:
        pass


class ScoreTask(_FixedTask):
    def result(self) -> Score:
        (request,) = self.requests
        (output,) = request.outputs()
        return Score(output.token_ids, output.logprobs or [], request.truncated, request.unknown_tokens, request.stats)


class TextTask(_FixedTask):
    """One source. The first request gives the text, and any others are further samples."""

    def __init__(self, builder: TextTaskBuilder, requests: list[Request], to_translate: str | None = None) -> None:
        """`to_translate` is the source, if it is a text that is translated in one piece."""
        super().__init__(requests)
        self._builder = builder
        self._to_translate = to_translate
        # The requests all decode together, but a stream gives one request's text at a time.
        self._streaming = 0  # the index of that request
        self._seen_tokens = 0  # of that request
        self._earlier_characters = 0  # streamed for the requests before it
        self._sent_characters = 0  # streamed in all

    def result(self) -> Result:
        first, *others = self._outputs()
        request = self.requests[0]
        if _LOST_SENTENCES not in self._builder.warnings.logged and self._may_have_lost_sentences(first):
            self._builder.warnings.warn(_LOST_SENTENCES)
        return Result(
            text=self._builder.text(first.token_ids),
            token_ids=first.token_ids,
            finish_reason=first.finish_reason,
            truncated=request.truncated,
            stats=request.stats,
            logprobs=first.logprobs,
            score=first.score,
            alternatives=list(map(self._alternative, others)),
            unknown_tokens=request.unknown_tokens,
            top_logprobs=first.top_logprobs,
        )

    def ready_check(self) -> Callable[[], bool]:
        if not self.requests:
            return lambda: True
        request, seen = self.requests[self._streaming], self._seen_tokens
        return lambda: request.is_done() or len(request.search.settled_ids()) > seen

    def new_pieces(self) -> tuple[list[str], Result | None]:
        """The pieces join to the result's text."""
        request = self.requests[self._streaming] if self.requests else None
        if request is not None and not request.is_done():
            ids = request.search.settled_ids()
            self._seen_tokens = len(ids)
            return self._unsent(self._streamed_text(ids, finished=False)), None
        if request is None or request is self.requests[-1] or not request.search.outputs:
            result = self.result()
            self._earlier_characters = 0
            return self._unsent(result.text), result
        pieces = self._unsent(self._streamed_text(request.search.outputs[0].token_ids, finished=True))
        self._streaming += 1
        self._seen_tokens = 0
        self._earlier_characters = self._sent_characters
        return pieces, None

    def _streamed_text(self, ids: Sequence[int], finished: bool) -> str:
        """Get what the request that is being streamed adds to the result's text so far."""
        return self._builder.text(ids, finished) if self._streaming == 0 else ""

    def _unsent(self, text: str) -> list[str]:
        piece = text[self._sent_characters - self._earlier_characters :]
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
        text = self._builder.text(ids)
        return Alternative(text, ids, output.finish_reason, output.score, output.logprobs, output.top_logprobs)

    def _may_have_lost_sentences(self, output: Output) -> bool:
        if self._to_translate is None or output.finish_reason == "stop":
            return False
        source = self.requests[0].source
        is_short = len(output.token_ids) < _SUSPICIOUS_LENGTH * (source.encoded_length - source.copy_start)
        return is_short and has_several_sentences(self._to_translate)


class SplitTask(TextTask):
    """A text with a request for each sentence. It may have no sentence."""

    def __init__(self, builder: TextTaskBuilder, requests: list[Request], split: SplitText) -> None:
        super().__init__(builder, requests)
        self._split = split

    def result(self) -> Result:
        outputs = self._outputs()
        parts = [self._split.gaps[0]]
        start = len(parts[0])
        sentences = []
        for index, (source, output) in enumerate(zip(self._split.sentences, outputs, strict=True)):
            text = self._builder.text(output.token_ids)
            sentences.append(Sentence(source, text, start, output.token_ids, output.finish_reason))
            parts.append(text + self._gap_after(index, text))
            start += len(parts[-1])
        reasons = {output.finish_reason for output in outputs}
        logprobs = [each for output in outputs for each in output.logprobs or ()]
        top_logprobs = [each for output in outputs for each in output.top_logprobs or ()]
        return Result(
            text="".join(parts),
            token_ids=[token for output in outputs for token in output.token_ids],
            finish_reason="length" if "length" in reasons else "stop" if "stop" in reasons else "eos",
            truncated=any(request.truncated for request in self.requests),
            stats=combined_stats([request.stats for request in self.requests]),
            logprobs=logprobs if self._builder.options.logprobs else None,
            unknown_tokens=sum(request.unknown_tokens for request in self.requests),
            sentences=sentences,
            top_logprobs=top_logprobs if self._builder.options.top_logprobs else None,
        )

    def _streamed_text(self, ids: Sequence[int], finished: bool) -> str:
        text = self._builder.text(ids, finished)
        before = self._split.gaps[0] if self._streaming == 0 else ""
        return before + text + (self._gap_after(self._streaming, text) if finished else "")

    def _gap_after(self, index: int, text: str) -> str:
        gap = self._split.gaps[index + 1]
        return gap if index + 1 == len(self.requests) else joint(text, gap)
