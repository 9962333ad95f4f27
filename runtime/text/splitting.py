"""Apply `split` and `protect` to a text, and run the task for a text that they have taken apart."""

import copy
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from specdec.engines.errors import InputError
from specdec.runtime.loop.request import Request
from specdec.runtime.result import Result
from specdec.runtime.text import sentences
from specdec.runtime.text.attempts import Attempts, SentenceDecoder
from specdec.runtime.text.instructions import plan_for, source_language
from specdec.runtime.text.joining import Joiner, gap_after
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
            raise InputError('Only a text can be split into sentences. With token ids, pass split="none".', "split")
        return builder.task(given)

    instruction, splits, protects = plan_for(builder.manifest, options, given)
    text = given[len(instruction) :]
    truncated = len(text) > sentences.MAX_CHARACTERS
    if not splits and (truncated or not protects):
        return builder.task(given)
    if truncated and not options.truncate:
        size = f"{len(text):,} characters, over the limit of {sentences.MAX_CHARACTERS:,}"
        raise too_large(size, "context_length_exceeded")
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
    for sentence in split.sentences[1:]:  # so that a text with too many spans is refused now
        spans.mark_unknown(sentence)
    first = _start(decoder, split, 0) if split.sentences else None  # this checks the options against the model
    if is_whole and isinstance(first, TextTask) and not truncated:
        return first
    return SplitTask(decoder, split, first, truncated)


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


def _start(decoder: SentenceDecoder, split: SplitText, index: int) -> "_Part":
    try:
        started = decoder.for_part(index).start(split.sentences[index])
        return started if isinstance(started, TextTask) else _CheckedPart(started)
    except InputError as error:
        if len(split.sentences) == 1:
            raise
        raise error.prefixed(f"Sentence {index + 1}") from None


class _CheckedPart:
    """A sentence whose output is checked, and may be decoded again."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self.requests: list[Request] = []  # those of the current attempt
        self._result: Result | None = None
        self.advance()

    def advance(self) -> Result | None:
        """Check the current attempt, which has finished. Return the result, or start the next attempt."""
        try:
            if self._result is None:  # a sentence of only symbols has its result with no attempt
                self.requests = next(self._attempts)
        except StopIteration as end:
            self.requests = []
            self._result = end.value
        return self._result


_Part = TextTask | _CheckedPart


class SplitTask:
    """A text in parts, which decode together. It implements `StreamedTask` in calls.py, and may have no part.

    A part's requests are made when the call has room for them, and are dropped once they have finished.
    """

    def __init__(self, decoder: SentenceDecoder, split: SplitText, first: _Part | None, truncated: bool) -> None:
        self.started = monotonic()
        self._decoder = decoder
        self._options = options = decoder.builder.options
        self._split = split
        self._truncated = truncated
        self._joiner = Joiner(options, decoder.restored(split), ends_at_stop=options.split != "sentences")
        self._running: dict[int, _Part] = {} if first is None else {0: first}  # by index, in order
        self._finished: dict[int, Result] = {}  # results that cannot be joined until an earlier part has finished
        self._next_part = len(self._running)
        self._unsubmitted = self.requests
        self._left_room = False  # it stopped starting parts before it had made as many requests as were wanted
        self._error: BaseException | None = None
        self._streaming = 0  # the part whose text a stream gives next
        self._streamed_of_part = 0  # characters
        self._sent_characters = 0
        self._held = self._joiner.split.gaps[0]  # text that is not sent yet, since a stop may start in it
        self._has_stopped = False

    @property
    def requests(self) -> list[Request]:
        return [request for part in self._running.values() for request in part.requests]

    @property
    def has_more(self) -> bool:
        return self._error is None and len(self._joiner.best) < len(self._split.sentences)

    def more_requests_check(self) -> Callable[[], bool]:
        first = next(iter(self._running.values()), None)
        requests = [] if first is None or self._unsubmitted or self._left_room else first.requests
        return lambda: all(request.is_done() for request in requests)

    def next_requests(self, room: int) -> list[Request]:
        self._advance(room)
        requests, self._unsubmitted = self._unsubmitted, []
        self._left_room = self._has_unstarted() and len(requests) < room
        return requests

    def _advance(self, room: int) -> None:
        """Go on with the parts whose requests have finished. Then start new parts, and at least one if none runs."""
        try:
            for index, part in list(self._running.items()):
                if self._error is None and all(request.is_done() for request in part.requests):
                    self._collect(index, part)
            for _ in range(max(room, 1)):  # a part may need no request, and still takes time
                if not self._has_unstarted() or (self._running and len(self._unsubmitted) >= room):
                    break
                part = self._running[self._next_part] = _start(self._decoder, self._split, self._next_part)
                self._next_part += 1
                self._unsubmitted += part.requests
        except InputError as error:
            self._fail(error.with_traceback(None))

    def _has_unstarted(self) -> bool:
        return self._error is None and self._next_part < len(self._split.sentences)

    def _collect(self, index: int, part: _Part) -> None:
        if failed := next((request for request in part.requests if not request.search.outputs), None):
            self._fail(failed.failure())
            return
        result = part.result() if isinstance(part, TextTask) else part.advance()
        if result is None:
            self._unsubmitted += part.requests
            return
        del self._running[index]
        self._finished[index] = result
        while len(self._joiner.best) in self._finished:
            self._joiner.add(self._finished.pop(len(self._joiner.best)))

    def _fail(self, error: BaseException) -> None:
        self._error = error
        for request in self.requests:
            request.fail(error)
        self._running.clear()
        self._unsubmitted = []

    def result(self) -> Result:
        if self._error is not None:
            raise copy.copy(self._error)  # a traceback on the stored one would keep this task alive
        result = self._joiner.result()
        result.truncated |= self._truncated
        if self._options.split != "sentences" and len(self._split.sentences) < 2:
            result.sentences = []
        return result

    def close(self) -> None:
        pass

    def ready_check(self) -> Callable[[], bool]:
        part = self._running.get(self._streaming)
        if part is None or self._unsubmitted or self._left_room:
            return lambda: True
        return part.ready_check() if isinstance(part, TextTask) else self.more_requests_check()

    def new_pieces(self) -> tuple[list[str], Result | None]:
        """The pieces join to the result's text. A checked sentence comes in one piece."""
        self._advance(room=0)
        if self._streaming < len(self._joiner.best):
            return self._rest_of_part(), None
        if not self.has_more:
            result = self.result()
            rest = result.text[self._sent_characters :]
            return [rest] if rest else [], result
        part = self._running[self._streaming]
        text = "".join(part.new_pieces()[0]) if isinstance(part, TextTask) else ""
        self._streamed_of_part += len(text)
        return self._release(text), None

    def _rest_of_part(self) -> list[str]:
        """Finish streaming a part that has been joined."""
        output = self._joiner.best[self._streaming]
        ends_here = output.finish_reason == "stop" and self._joiner.ends_at_stop
        gap = "" if ends_here else gap_after(self._joiner.split, self._streaming, output.text)
        pieces = self._release(output.text[self._streamed_of_part :] + gap)
        self._has_stopped |= ends_here
        self._streaming += 1
        self._streamed_of_part = 0
        return pieces

    def _release(self, text: str) -> list[str]:
        """Add a text to the stream, and get the piece that can be sent now, if there is one."""
        if self._has_stopped:
            return []
        self._held += text
        piece = safe_to_stream(self._held, self._options) if self._joiner.ends_at_stop else self._held
        self._held = self._held[len(piece) :]
        self._sent_characters += len(piece)
        return [piece] if piece else []
