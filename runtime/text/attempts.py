"""Decode a sentence that may lose something, check the output, and try another way if it did.

The methods that return `Attempts` are generators. Each yields the requests that must finish before it can go on, and
returns the result.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from specdec.engines.errors import InputError
from specdec.runtime.loop.request import Request
from specdec.runtime.result import Result
from specdec.runtime.text.boundaries import STOP
from specdec.runtime.text.joining import Joiner, outputs_of
from specdec.runtime.text.sentences import (
    SplitText,
    cut_at,
    split_around_spans,
    split_further,
    split_into_clauses,
    split_where_doubtful,
    unsplit,
)
from specdec.runtime.text.sources import max_characters, required
from specdec.runtime.text.spans import ANY_MARK, BARE_NAME, Spans
from specdec.runtime.text.stand_ins import STYLES, StandIns
from specdec.runtime.text.tasks import TextTask, TextTaskBuilder

Attempts = Generator[list[Request], None, Result]

_CLAUSE_TOKENS = 100  # models drop clauses of a longer sentence, so it is checked, and may be cut to this length
_CLAUSE_CHARACTERS = 600  # a longer part is cut without counting its tokens
# A part is missing from a translation that has less than this share of the letter triples in the part's own.
_MIN_OVERLAP = 0.4
_MIN_LENGTH = 0.85  # a long sentence has lost a clause if its translation has less than this share of its parts' length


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
        if marked == sentence and not self.spans.are_in(marked) and len(self._at_doubts(sentence).sentences) < 2:
            task = self.builder.task(self.instruction + sentence)
            if not self._is_long(task.requests[0].stats.source_tokens):
                return task
        return self._decode_and_compare(sentence)

    def fits(self, sentence: str) -> bool:
        """Check the source limit.

        A short sentence needs no tokenizing. A token holds at least one byte, and twice the bytes leave room for the
        special tokens and the stand-ins.
        """
        size = len((self.builder.options.prefix + self.instruction + sentence).encode())
        return 2 * size < self.builder.manifest.truncation_length or self._count_tokens(sentence) is not None

    def clauses(self, sentence: str) -> SplitText:
        def is_short(clause: str) -> bool:
            count = self._count_tokens(clause) if len(clause) <= _CLAUSE_CHARACTERS else None
            return count is not None and count <= limit

        overhead = self._count_tokens("a")
        if overhead is None:  # the prefix alone is too long, so no cut would help
            return unsplit(sentence)
        limit = overhead + _CLAUSE_TOKENS
        return split_into_clauses(sentence, is_short)

    def restored(self, split: SplitText) -> SplitText:
        return SplitText(*([self.spans.restore(each) for each in texts] for texts in split))

    def _decode_and_compare(self, sentence: str) -> Attempts:
        """Decode the sentence whole. If that may have lost a part, decode the parts too, and compare."""
        whole = yield from self._decode_protected(sentence)
        is_long = self._is_long(whole.stats.source_tokens)
        split = split_further(self._at_doubts(sentence), self.clauses) if is_long else self._at_doubts(sentence)
        ran_out = whole.finish_reason == "length"
        if len(split.sentences) < 2 or whole.finish_reason == "stop" or (ran_out and not is_long):
            return whole
        parts = yield from self._decode_parts(split)
        joined = self._join(split, parts)
        is_short = is_long and len(whole.text) < _MIN_LENGTH * len(joined.text)
        is_lacking = ran_out or is_short or _lacks_a_part(whole.text, joined.text, parts)
        return _keep(joined, whole) if is_lacking and joined.finish_reason != "length" else _keep(whole, joined)

    def _decode_protected(self, sentence: str) -> Attempts:
        """Decode a sentence so that its spans are kept."""
        marked, unknown = self.spans.mark_unknown(sentence)
        if not self.spans.are_in(marked):
            return (yield from self._decode_as_is(marked))
        split = cut_at(marked, [])  # this moves the symbols and tags at both ends into the gaps
        unstopped = replace(self, builder=self.builder.without_stops)  # stops apply once the spans are back
        results = [(yield from unstopped._decode_with_stand_ins(split.sentences[0]))] if split.sentences else []
        result = self._join(split, results)
        result.unknown_tokens += unknown
        return result

    def _decode_with_stand_ins(self, sentence: str) -> Attempts:
        """Try each style of stand-in. If the model copies none, decode the text around the spans."""
        if not self.spans.are_in(sentence):
            return (yield from self._decode_as_is(sentence))
        failed: dict[str, Result] = {}  # by source, which two styles may share
        names = sorted(map(self.spans.restore, ANY_MARK.findall(sentence)))
        if all(map(BARE_NAME.fullmatch, names)):  # "Amazon.com" is usually copied, so it needs no stand-in
            source = self.spans.restore(sentence)
            result = yield from self._decode_as_is(source)
            if all(sorted(BARE_NAME.findall(output.text)) == names for output in outputs_of(result)):
                return result
            failed[source] = result
        for style in STYLES:
            stand_ins = StandIns(sentence, self.spans, style)
            is_readable = not any(map(required(self.builder.tokenizer).lacks, stand_ins.spellings))
            if stand_ins.source in failed or not stand_ins.is_usable or not is_readable:
                continue
            try:
                result = yield from self._with_prefix_for(stand_ins)._decode_as_is(stand_ins.source)
            except InputError as error:
                if error.is_too_long and style is not STYLES[0]:  # this style takes more tokens than the first
                    continue
                raise
            if (restored := _with_spans(result, stand_ins)) is not None:
                return _keep(restored, *failed.values())
            failed[stand_ins.source] = result
        split = split_around_spans(sentence)
        parts = yield from self._decode_parts(split)
        return _keep(self._join(split, list(map(_as_fragment, split.sentences, parts))), *failed.values())

    def _with_prefix_for(self, stand_ins: StandIns) -> "SentenceDecoder":
        prefix = self.builder.options.target_prefix
        if not isinstance(prefix, str):
            return self
        return replace(self, builder=self.builder.with_options(target_prefix=stand_ins.hide(prefix)))

    def _decode_as_is(self, source: str) -> Attempts:
        task = self.builder.task(self.instruction + source)
        yield task.requests
        return task.result()

    def _decode_parts(self, split: SplitText) -> Generator[list[Request], None, list[Result]]:
        """Decode the parts side by side."""
        running = {index: self.for_part(index)._decode_protected(part) for index, part in enumerate(split.sentences)}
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
        joiner = Joiner(self.builder.options, self.restored(split), ends_at_stop=True)
        for result in results:
            joiner.add(result)
        return joiner.result()

    def _at_doubts(self, sentence: str) -> SplitText:
        return unsplit(sentence) if self.language is None else split_where_doubtful(sentence, self.language)

    def _is_long(self, source_tokens: int) -> bool:
        return self.language is not None and source_tokens > _CLAUSE_TOKENS

    def _count_tokens(self, sentence: str) -> int | None:
        """Count what the encoder would read, or return None if that is over the limit."""
        if len(sentence) > max_characters(self.builder.manifest.limits.source_length):
            return None  # before it gets stand-ins, which take far more memory than its text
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
        text = stand_ins.restore(output.text)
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
