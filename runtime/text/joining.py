"""Join the results for the parts of a text into one result."""

import unicodedata
from collections.abc import Sequence
from statistics import fmean

from specdec.runtime.options import Options
from specdec.runtime.result import Alternative, Result, Sentence, combined_stats
from specdec.runtime.text.sentences import SplitText
from specdec.runtime.text.stops import cut_joined


def join_results(options: Options, split: SplitText, results: Sequence[Result], ends_at_stop: bool) -> Result:
    """`split` has its spans restored. The k-th alternative of the whole joins the k-th alternative of every part.

    With `ends_at_stop`, a stop string ends the whole text. Otherwise it has ended only its own part.
    """
    by_part = [outputs_of(result) for result in results]
    count = max(map(len, by_part), default=1)
    by_rank = [[outputs[rank % len(outputs)] for outputs in by_part] for rank in range(count)]
    (best, sentences), *others = (_join(options, split, outputs, ends_at_stop) for outputs in by_rank)
    return Result(
        **vars(best),
        truncated=any(result.truncated for result in results),
        stats=combined_stats([result.stats for result in results]),
        alternatives=[alternative for alternative, _ in others],
        unknown_tokens=sum(result.unknown_tokens for result in results),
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
        pieces.append(output.text + gap_after(split, index, output.text))
        start += len(pieces[-1])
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
