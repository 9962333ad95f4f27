"""A task is the requests that one source needs, and the way that their outputs make its result."""

import copy
from collections.abc import Sequence

from specdec.runtime.loop.contracts import Output
from specdec.runtime.loop.request import Request
from specdec.runtime.options import Options
from specdec.runtime.result import Alternative, Result, Sentence, combined_stats
from specdec.runtime.text.sentences import SplitText, joint
from specdec.runtime.text.stops import StopBefore
from specdec.runtime.text.tokenizer import Tokenizer


class Task:
    """The first request gives the text. Any others are further samples."""

    def __init__(
        self,
        requests: list[Request],
        tokenizer: Tokenizer | None,
        stop: StopBefore | None = None,
        translated: str | None = None,
    ) -> None:
        """`translated` is the source, if it is a text to be translated in one piece."""
        self.requests = requests
        self.translated = translated
        self._tokenizer = tokenizer
        self._stop = stop

    def streamed_text(self, index: int, ids: Sequence[int], finished: bool) -> str:
        """What one request adds to the result's text, as far as no later token can change it."""
        return self._text(ids, finished) if index == 0 else ""

    def result(self) -> Result:
        """Call it once every request is done, or one has failed and those before it are done."""
        first, *others = self._outputs()
        request = self.requests[0]
        return Result(
            text=self._text(first.token_ids),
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

    def _alternative(self, output: Output) -> Alternative:
        ids = output.token_ids
        return Alternative(
            self._text(ids), ids, output.finish_reason, output.score, output.logprobs, output.top_logprobs
        )

    def _outputs(self) -> list[Output]:
        """If a request has failed, the rest are stopped, and its error is raised."""
        outputs = []
        for request in self.requests:
            if request.error is not None:
                for other in self.requests:
                    other.fail(request.error)
                raise copy.copy(request.error)  # the stored one's traceback would refer back to the request
            outputs += request.search.outputs
        return [each._replace(finish_reason="stop") if self._is_cut(each) else each for each in outputs]

    def _is_cut(self, output: Output) -> bool:
        return self._stop is not None and self._stop.is_in(output.token_ids)

    def _text(self, ids: Sequence[int], finished: bool = True) -> str:
        if self._tokenizer is None:
            return ""
        text = self._tokenizer.decode(ids) if finished else self._tokenizer.settled(ids)
        return text if self._stop is None else self._stop.cut(text, finished)


class SplitTask(Task):
    """A request for each sentence of a text. There may be none."""

    def __init__(
        self,
        requests: list[Request],
        tokenizer: Tokenizer | None,
        stop: StopBefore | None,
        split: SplitText,
        options: Options,
    ) -> None:
        super().__init__(requests, tokenizer, stop)
        self._split = split
        self._options = options

    def streamed_text(self, index: int, ids: Sequence[int], finished: bool) -> str:
        text = self._text(ids, finished)
        return (self._split.gaps[0] if index == 0 else "") + text + (self._gap_after(index, text) if finished else "")

    def result(self) -> Result:
        outputs = self._outputs()
        parts = [self._split.gaps[0]]
        start = len(parts[0])
        sentences = []
        for index, (source, output) in enumerate(zip(self._split.sentences, outputs, strict=True)):
            text = self._text(output.token_ids)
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
            logprobs=logprobs if self._options.logprobs else None,
            unknown_tokens=sum(request.unknown_tokens for request in self.requests),
            sentences=sentences,
            top_logprobs=top_logprobs if self._options.top_logprobs else None,
        )

    def _gap_after(self, index: int, text: str) -> str:
        gap = self._split.gaps[index + 1]
        return gap if index + 1 == len(self.requests) else joint(text, gap)
