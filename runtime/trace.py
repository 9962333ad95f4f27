"""Which parts of an output were drafted, and which the verifier supplied."""

from typing import NamedTuple

from specdec.runtime.decoder import Decoder
from specdec.runtime.result import Result


class TracedText(NamedTuple):
    text: str
    drafted: bool


def trace(decoder: Decoder, result: Result) -> list[TracedText]:
    """Spans that join to the text. Each step gives its accepted draft, and then one token of the verifier's."""
    texts = decoder.tokenizer.texts_by_token(result.token_ids) if decoder.tokenizer else []
    spans = []
    start = 0
    for count in filter(None, result.stats.tokens_by_step):
        step = texts[start : start + count]
        start += count
        spans += [TracedText("".join(step[:-1]), True), TracedText("".join(step[-1:]), False)]
    return [span for span in spans if span.text]
