"""Apply `split` and `protect` to a text, and run the task for a text that they have taken apart."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from specdec.engines.errors import InputError
from specdec.runtime.loop.request import Request
from specdec.runtime.result import Result
from specdec.runtime.text import sentences
from specdec.runtime.text.attempts import Attempts, SentenceDecoder
from specdec.runtime.text.instructions import plan_for, source_language
from specdec.runtime.text.joining import gap_after, join_results
from specdec.runtime.text.sentences import (
    SplitText,
    seems_wrapped,
    split_further,
    split_sentences,
    too_large,
    unsplit,
    unwrapped,
)
from specdec.runtime.text.sources import TextOrIds, is_blank, required
from specdec.runtime.text.spans import Spans
from specdec.runtime.text.stops import safe_to_stream
from specdec.runtime.text.tasks import TextTask, TextTaskBuilder
from specdec.runtime.text.tokenizer import checked_text

_LINES_KEPT = (
    "A text seems to be wrapped to a width. A line break ends a sentence, so its sentences are decoded in pieces. "
    "Join the lines of each paragraph first."
)
_LINES_JOINED = "A text seems to be wrapped to a width, so the lines of each of its sentences are joined."


def text_task(builder: TextTaskBuilder, given: TextOrIds) -> "TextTask | SplitTask":
    """Make the task for a source. One that needs neither splitting nor protection is decoded exactly as it is."""
    options = builder.options
    if not isinstance(given, str):
        if options.split == "sentences":
            raise InputError('Only a text can be split into sentences. With token ids, pass split="none".')
        return builder.task(given)

    instruction, splits, protects = plan_for(builder.manifest, options, given)
    text = given[len(instruction) :]
    truncated = len(text) > sentences.MAX_CHARACTERS
    if not splits and (truncated or not protects):
        return builder.task(given)
    if truncated and not options.truncate:
        raise too_large(f"{len(text):,} characters, over the limit of {sentences.MAX_CHARACTERS:,}")
    if options.split != "sentences" and is_blank(text):
        return builder.task(given)

    spans = Spans(checked_text(text[: sentences.MAX_CHARACTERS]), required(builder.tokenizer) if protects else None)
    language = source_language(builder.manifest, options, instruction) if splits else None
    decoder = SentenceDecoder(builder, spans, instruction, language)
    split = _split(decoder)
    is_whole = options.split != "sentences" and len(split.sentences) == 1 and all(map(is_blank, split.gaps))
    if is_whole:  # the model reads even the spaces around it, as it would without splitting
        split = unsplit(split.sentences[0].join(split.gaps))
    elif options.split == "auto" and len(split.sentences) > 1:
        decoder = replace(decoder, builder=builder.without_minimum_length)  # it would pad every short sentence
    parts = [_start(decoder, split, index) for index in range(len(split.sentences))]
    if is_whole and isinstance(parts[0], TextTask) and not truncated:
        return parts[0]
    lists_sentences = options.split == "sentences" or len(parts) > 1
    return SplitTask(decoder, split, parts, lists_sentences, truncated)


def _split(decoder: SentenceDecoder) -> SplitText:
    """Split the text into sentences, and any sentence that is over the source limit into clauses."""
    text = decoder.spans.marked
    if decoder.language is None:
        return unsplit(text)
    joined = unwrapped(text) if decoder.builder.options.split == "auto" else text
    if joined != text or seems_wrapped(text):
        decoder.builder.warnings.warn(_LINES_KEPT if joined == text else _LINES_JOINED)
    split = split_sentences(joined, decoder.language)
    return split_further(split, lambda each: unsplit(each) if decoder.fits(each) else decoder.clauses(each))


def _start(decoder: SentenceDecoder, split: SplitText, index: int) -> "TextTask | _CheckedPart":
    try:
        started = decoder.for_part(index).start(split.sentences[index])
        return started if isinstance(started, TextTask) else _CheckedPart(started)
    except InputError as error:
        if len(split.sentences) == 1:
            raise
        raise InputError(f"Sentence {index + 1}: {error}") from None


class _CheckedPart:
    """A sentence whose output is checked, and may be decoded again."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self.requests: list[Request] = []  # those of the current attempt
        self.outcome: Result | None = None
        self.advance()

    def advance(self) -> None:
        """Check the current attempt, which has finished. Either start the next one, or set `outcome`."""
        try:
            self.requests = next(self._attempts)
        except StopIteration as end:
            self.requests = []
            self.outcome = end.value


class SplitTask:
    """A text in parts, which all decode together. It implements `StreamedTask` in calls.py, and may have no part."""

    def __init__(
        self,
        decoder: SentenceDecoder,
        split: SplitText,
        parts: list[TextTask | _CheckedPart],
        lists_sentences: bool,
        truncated: bool,
    ) -> None:
        self.started = monotonic()
        self.requests = [request for part in parts for request in part.requests]
        self._options = decoder.builder.options
        self._ends_at_stop = self._options.split != "sentences"
        self._split = decoder.restored(split)
        self._parts = parts
        self._lists_sentences = lists_sentences
        self._truncated = truncated
        self._submitted = 0  # of `requests`
        self._unchecked = deque(part for part in parts if isinstance(part, _CheckedPart) and part.outcome is None)
        self.has_more = bool(self._unchecked)
        self._error: BaseException | None = None
        self._streaming = 0  # the part whose text a stream gives next
        self._sent_characters = 0
        self._held = self._split.gaps[0]  # text that is not sent yet, since a stop may start in it
        self._has_stopped = False

    def more_requests_check(self) -> Callable[[], bool]:
        requests = self._awaited()
        return lambda: all(request.is_done() for request in requests)

    def _awaited(self) -> list[Request]:
        return self._unchecked[0].requests if self._unchecked else []

    def next_requests(self) -> list[Request]:
        while self._unchecked and all(request.is_done() for request in self._awaited()):
            self._advance(self._unchecked.popleft())
        self.has_more = bool(self._unchecked)
        new = self.requests[self._submitted :]
        self._submitted = len(self.requests)
        return new

    def _advance(self, part: _CheckedPart) -> None:
        failed = next((request for request in part.requests if not request.search.outputs), None)
        if failed is not None:
            self._fail(failed.failure())
            return
        try:
            part.advance()
        except InputError as error:
            self._fail(error)
            return
        self.requests += part.requests
        if part.outcome is None:
            self._unchecked.append(part)

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self._unchecked.clear()
        for request in self.requests:
            request.fail(error)

    def result(self) -> Result:
        error = self._error or next((request.error for request in self.requests if request.error is not None), None)
        if error is not None:
            self._fail(error)
            raise copy.copy(error)  # a traceback on the stored one would keep this task alive
        result = join_results(self._options, self._split, list(map(_result_of, self._parts)), self._ends_at_stop)
        result.truncated |= self._truncated
        if not self._lists_sentences:
            result.sentences = []
        return result

    def close(self) -> None:
        pass

    def ready_check(self) -> Callable[[], bool]:
        part = self._parts[self._streaming] if self._streaming < len(self._parts) and not self._error else None
        if isinstance(part, TextTask):
            return part.ready_check()
        requests = self._awaited() if part is not None and part.outcome is None else []
        return lambda: all(request.is_done() for request in requests)

    def new_pieces(self) -> tuple[list[str], Result | None]:
        """The pieces join to the result's text. A checked sentence comes in one piece."""
        if self._error is not None or self._streaming == len(self._parts):
            result = self.result()
            rest = result.text[self._sent_characters :]
            return [rest] if rest else [], result
        part = self._parts[self._streaming]
        if isinstance(part, TextTask):
            pieces, finished = part.new_pieces()
        else:
            pieces, finished = [part.outcome.text] if part.outcome else [], part.outcome
        text = "".join(pieces)
        ends_here = finished is not None and finished.finish_reason == "stop" and self._ends_at_stop
        if finished is not None:
            text += "" if ends_here else gap_after(self._split, self._streaming, finished.text)
            self._streaming += 1
        piece = "" if self._has_stopped else self._release(text)
        self._has_stopped |= ends_here
        return [piece] if piece else [], None

    def _release(self, text: str) -> str:
        """Add a text to the stream, and get what can be sent now."""
        self._held += text
        piece = safe_to_stream(self._held, self._options) if self._ends_at_stop else self._held
        self._held = self._held[len(piece) :]
        self._sent_characters += len(piece)
        return piece


def _result_of(part: TextTask | _CheckedPart) -> Result:
    if isinstance(part, TextTask):
        return part.result()
    assert part.outcome is not None
    return part.outcome
