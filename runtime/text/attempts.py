"""Decode a sentence that may lose something, check the output, and try another way if it did.

The methods that return `Attempts` are generators. Each yields the requests that must finish before it can go on, and
returns the result.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from specdec.engines.errors import InputError
from specdec.runtime.loop.request import Request
from specdec.runtime.result import Result, Stats
from specdec.runtime.text.boundaries import STOP
from specdec.runtime.text.joining import join_results, outputs_of
from specdec.runtime.text.sentences import (
    SplitText,
    cut_at,
    split_around_spans,
    split_into_clauses,
    split_where_doubtful,
)
from specdec.runtime.text.sources import required
from specdec.runtime.text.spans import Spans
from specdec.runtime.text.stand_ins import STYLES, StandIns
from specdec.runtime.text.tasks import TextTask, TextTaskBuilder

Attempts = Generator[list[Request], None, Result]

_CLAUSE_TOKENS = 100  # a sentence that must be cut is cut to this length, since models drop clauses of longer ones
_CLAUSE_CHARACTERS = 600  # a longer part is cut without counting its tokens
# A part is missing from a translation that has less than this share of the letter triples in the part's own.
_MIN_OVERLAP = 0.4


@dataclass(frozen=True)
class SentenceDecoder:
    """Decodes the sentences of one text, which it takes in their marked form."""

    builder: TextTaskBuilder
    spans: Spans
    instruction: str  # goes before every sentence
    language: str | None  # None if the text must not be split

    def for_part(self, index: int) -> "SentenceDecoder":
        """Only a text's first part starts with `target_prefix`."""
        is_same = index == 0 or not self.builder.options.target_prefix
        return self if is_same else replace(self, builder=self.builder.without_target_prefix)

    def start(self, sentence: str) -> TextTask | Attempts:
        """Get a plain task if the output needs no check, so that it can be streamed as it is decoded."""
        marked, _ = self.spans.mark_unknown(sentence)
        if marked == sentence and not self.spans.are_in(marked) and self._doubtful_parts(sentence) is None:
            task = self.builder.task(self.instruction + sentence)
            if not self._may_run_out(task.requests[0].stats):
                return task
        return self._checked(sentence)

    def fits(self, sentence: str) -> bool:
        """Check the source limit. A short sentence needs no tokenizing, since a token holds at least one byte."""
        size = len((self.builder.options.prefix + self.instruction + sentence).encode())
        return 2 * size < self.builder.manifest.truncation_length or self._count_tokens(sentence) is not None

    def clauses(self, sentence: str) -> SplitText:
        def is_short(clause: str) -> bool:
            count = self._count_tokens(clause) if len(clause) <= _CLAUSE_CHARACTERS else None
            return count is not None and count <= limit

        overhead = self._count_tokens("a")
        if overhead is None:  # the prefix alone is too long, so no cut would help
            return SplitText([sentence], ["", ""])
        limit = overhead + _CLAUSE_TOKENS
        return split_into_clauses(sentence, is_short)

    def restored(self, split: SplitText) -> SplitText:
        return SplitText(*([self.spans.restore(each) for each in texts] for texts in split))

    def _checked(self, sentence: str) -> Attempts:
        """Decode the sentence whole. If that may have lost a part, decode the parts too, and compare."""
        whole = yield from self._protected(sentence)
        if whole.finish_reason == "length" and self._may_run_out(whole.stats):
            split = self.clauses(sentence)
            if len(split.sentences) > 1:
                joined = self._join(split, (yield from self._each(split)))
                return _keep(joined, whole) if joined.finish_reason != "length" else _keep(whole, joined)
        doubtful = self._doubtful_parts(sentence)
        if doubtful is None or whole.finish_reason != "eos":
            return whole
        parts = yield from self._each(doubtful)
        joined = self._join(doubtful, parts)
        is_better = joined.finish_reason == "eos" and _lacks_a_part(whole.text, joined.text, parts)
        return _keep(joined, whole) if is_better else _keep(whole, joined)

    def _protected(self, sentence: str) -> Attempts:
        """Decode a sentence so that its spans are kept. Those at its ends need not go through the model."""
        marked, unknown = self.spans.mark_unknown(sentence)
        if not self.spans.are_in(marked):
            return (yield from self._plain(marked))
        split = cut_at(marked, [])
        results = [(yield from self._with_stand_ins(split.sentences[0]))] if split.sentences else []
        result = self._join(split, results)
        result.unknown_tokens += unknown
        return result

    def _with_stand_ins(self, sentence: str) -> Attempts:
        """Try each style of stand-in. If the model copies none, decode the text around the spans."""
        if not self.spans.are_in(sentence):
            return (yield from self._plain(sentence))
        failed: dict[str, Result] = {}  # by source, which two styles may share
        for style in STYLES:
            stand_ins = StandIns(sentence, self.spans, style)
            is_readable = not any(map(required(self.builder.tokenizer).lacks, stand_ins.spellings))
            if stand_ins.source in failed or not stand_ins.is_usable or not is_readable:
                continue
            try:
                result = yield from self._plain(stand_ins.source)
            except InputError as error:
                if error.is_too_long and style is not STYLES[0]:  # this style takes more tokens than the first
                    continue
                raise
            if (restored := _with_spans(result, stand_ins)) is not None:
                return _keep(restored, *failed.values())
            failed[stand_ins.source] = result
        split = split_around_spans(sentence)
        parts = yield from self._each(split)
        return _keep(self._join(split, list(map(_as_fragment, split.sentences, parts))), *failed.values())

    def _plain(self, source: str) -> Attempts:
        task = self.builder.task(self.instruction + source)
        yield task.requests
        return task.result()

    def _each(self, split: SplitText) -> Generator[list[Request], None, list[Result]]:
        """Decode the parts side by side."""
        running = {index: self.for_part(index)._protected(part) for index, part in enumerate(split.sentences)}
        results = {}
        while running:
            requests = []
            for index, attempts in list(running.items()):
                try:
                    requests += next(attempts)
                except StopIteration as end:
                    results[index] = end.value
                    del running[index]
            yield requests
        return [results[index] for index in sorted(results)]

    def _join(self, split: SplitText, results: Sequence[Result]) -> Result:
        return join_results(self.builder, self.restored(split), results)

    def _doubtful_parts(self, sentence: str) -> SplitText | None:
        split = None if self.language is None else split_where_doubtful(sentence, self.language)
        return split if split is not None and len(split.sentences) > 1 else None

    def _may_run_out(self, stats: Stats) -> bool:
        """Check whether a sentence is so long that its output may reach the length limit."""
        max_tokens = self.builder.options.max_tokens(self.builder.manifest.limits.target_length)
        return self.language is not None and stats.source_tokens > max(_CLAUSE_TOKENS, max_tokens // 2)

    def _count_tokens(self, sentence: str) -> int | None:
        """Count what the encoder would read, or return None if that is over the limit."""
        marked, _ = self.spans.mark_unknown(sentence)
        source = StandIns(marked, self.spans, STYLES[0]).source if self.spans.are_in(marked) else marked
        try:
            read = self.builder.read(self.instruction + source)
        except InputError as error:
            if error.is_too_long:
                return None
            raise
        return None if read.truncated else read.source.encoded_length


def _with_spans(result: Result, stand_ins: StandIns) -> Result | None:
    """Restore the spans. Of several beams or samples, those that kept them take the places of those that did not."""
    outputs = outputs_of(result)
    kept = []
    for output in outputs:
        text = stand_ins.restore(output.text, may_be_partial=output.finish_reason == "stop")
        if text is not None:
            kept.append(replace(output, text=text))
    if not kept:
        return None
    best, *others = islice(cycle(kept), len(outputs))
    return replace(result, **vars(best), alternatives=others)


def _as_fragment(source: str, result: Result) -> Result:
    """Remove the full stop that a model adds to a part of a sentence."""
    return result if STOP.match(source[-1]) else replace(result, text=result.text.removesuffix("."))


def _keep(result: Result, *discarded: Result) -> Result:
    """Add the time of the attempts that were discarded. The counts of steps and tokens stay those of `result`."""
    for other in discarded:
        result.stats.encode_seconds += other.stats.encode_seconds
        result.stats.draft_seconds += other.stats.draft_seconds
        result.stats.verify_seconds += other.stats.verify_seconds
    return result


def _lacks_a_part(whole: str, joined: str, parts: Sequence[Result]) -> bool:
    """Look for a part whose translation is not in that of the whole, which is also shorter by about that much."""
    known = _triples(whole)
    for part in parts:
        own = _triples(part.text)
        if len(joined) - len(whole) >= len(part.text) / 2 and len(own & known) < _MIN_OVERLAP * len(own):
            return True
    return False


def _triples(text: str) -> set[str]:
    lower = text.lower()
    return {lower[start : start + 3] for start in range(len(lower) - 2)}
