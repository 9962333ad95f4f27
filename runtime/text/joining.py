"""Join the results for the parts of a text into one result."""

import unicodedata
from itertools import cycle
from statistics import fmean

from specdec.runtime.options import Options
from specdec.runtime.result import Alternative, Result, Sentence, Stats, add_stats
from specdec.runtime.text.sentences import SplitText
from specdec.runtime.text.stops import cut_joined


class Joiner:
    """Takes the results of a text's parts in order, and keeps only what the whole result needs.

    `split` has its spans restored. The k-th alternative of the whole joins the k-th alternative of every part. With
    `ends_at_stop`, a stop string ends the whole text. Otherwise it has ended only its own part.
    """

    def __init__(self, options: Options, split: SplitText, ends_at_stop: bool) -> None:
        self.split = split
        self.ends_at_stop = ends_at_stop
        self._options = options
        self._by_rank: list[list[Alternative]] = [[] for _ in range(options.num_return_sequences)]
        self._ranks = 1  # the most outputs that a part has had
        self._ids: dict[int, int] = {}  # so that equal ids share one int object, which saves memory in a long text
        self._stats = Stats()
        self._truncated = False
        self._unknown_tokens = 0

    @property
    def best(self) -> list[Alternative]:
        """The best output of each part so far."""
        return self._by_rank[0]

    def add(self, result: Result) -> None:
        if not self.best:
            self._stats.queue_seconds = result.stats.queue_seconds
        add_stats(self._stats, result.stats)
        self._truncated |= result.truncated
        self._unknown_tokens += result.unknown_tokens
        outputs = outputs_of(result)
        for output in outputs:
            output.token_ids = [self._ids.setdefault(token, token) for token in output.token_ids]
        self._ranks = max(self._ranks, len(outputs))
        for same_rank, output in zip(self._by_rank, cycle(outputs)):
            same_rank.append(output)

    def result(self) -> Result:
        joined = (_join(self._options, self.split, each, self.ends_at_stop) for each in self._by_rank[: self._ranks])
        best, sentences = next(joined)
        return Result(
            **vars(best),
            truncated=self._truncated,
            stats=self._stats,
            alternatives=[alternative for alternative, _ in joined],
            unknown_tokens=self._unknown_tokens,
            sentences=sentences,
        )


def outputs_of(result: Result) -> list[Alternative]:
    """List the best output and the others in one form."""
    best = Alternative(**{name: getattr(result, name) for name in Alternative.__dataclass_fields__})
    return [best, *result.alternatives]


def gap_after(split: SplitText, index: int, output: str) -> str:
    """Get what follows a sentence's output. A Chinese source has no space there, but English needs one."""
    gap = split.gaps[index + 1]
    if gap or index + 1 == len(split.sentences) or not output:
        return gap
    return "" if output[-1].isspace() or unicodedata.east_asian_width(output[-1]) in "WF" else " "


def _join(
    options: Options, split: SplitText, outputs: list[Alternative], ends_at_stop: bool
) -> tuple[Alternative, list[Sentence]]:
    pieces = [split.gaps[0]]
    start = len(pieces[0])
    sentences = []
    for index, (source, output) in enumerate(zip(split.sentences, outputs, strict=True)):
        sentences.append(Sentence(source, output.text, start, output.token_ids, output.finish_reason))
        if output.finish_reason == "stop" and ends_at_stop:
            pieces.append(output.text)
            break
        gap = gap_after(split, index, output.text)
        pieces += output.text, gap
        start += len(output.text) + len(gap)
    text = "".join(pieces)
    cut = cut_joined(text, options) if ends_at_stop else None  # a stop may also match in a gap or a span
    if cut is not None:
        text = cut
        sentences = [sentence for sentence in sentences if sentence.start <= len(text)]
        last = sentences[-1] if sentences else None
        if last is not None and len(text) < last.start + len(last.text):
            last.text = text[last.start :]
            last.finish_reason = "stop"
    reasons = {sentence.finish_reason for sentence in sentences} | (set() if cut is None else {"stop"})

    outputs = outputs[: len(sentences)]
    scores = [output.score for output in outputs if output.score is not None]
    logprobs = [each for output in outputs for each in output.logprobs or ()]
    top_logprobs = [each for output in outputs for each in output.top_logprobs or ()]
    whole = Alternative(
        text=text,
        token_ids=[token for output in outputs for token in output.token_ids],
        finish_reason="length" if "length" in reasons else "stop" if "stop" in reasons else "eos",
        score=fmean(scores) if scores else None,
        logprobs=logprobs if options.logprobs else None,
        top_logprobs=top_logprobs if options.top_logprobs else None,
        unknown_output_tokens=sum(output.unknown_output_tokens for output in outputs),
    )
    return whole, sentences
