"""Find each token's part of a result's text, and which parts were drafted."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from specdec.runtime.decoder import Decoder
from specdec.runtime.result import Result, Sentence
from specdec.runtime.text.tokenizer import Tokenizer


class TracedText(NamedTuple):
    text: str
    drafted: bool


def token_texts(tokenizer: Tokenizer, result: Result) -> list[str]:
    """Split the result's text by token. The space between two sentences goes to the first one's end token."""
    whole = Sentence("", result.text, 0, result.token_ids, result.finish_reason)
    texts: list[str] = []
    end = 0
    for sentence in result.sentences or [whole]:
        if not sentence.token_ids:
            continue
        own = _texts_by_token(tokenizer, sentence)
        gap = result.text[end : sentence.start]
        if texts:
            texts[-1] += gap
        else:
            own[0] = gap + own[0]
        texts += own
        end = sentence.start + len(sentence.text)
    if texts:
        texts[-1] += result.text[end:]
    return texts


def _texts_by_token(tokenizer: Tokenizer, sentence: Sentence) -> list[str]:
    """Split one sentence's text. Tokens after the place where `stop_before` cut it get no text."""
    spelled_out = not tokenizer.decode(sentence.token_ids).startswith(sentence.text)  # skip_special_tokens was off
    texts = (tokenizer.with_special_tokens if spelled_out else tokenizer).texts_by_token(sentence.token_ids)
    bounds = accumulate(map(len, texts), initial=0)
    return [sentence.text[start:end] for start, end in pairwise(bounds)]


def trace(decoder: Decoder, result: Result) -> list[TracedText]:
    """Split the result's text into spans. Each step gives its accepted draft, and then one token from the verifier."""
    if decoder.tokenizer is None or not result.token_ids:
        return [TracedText(result.text, False)]
    texts = token_texts(decoder.tokenizer, result)
    spans = []
    start = 0
    for count in filter(None, result.stats.tokens_by_step):
        step = texts[start : start + count]
        start += count
        spans += [TracedText("".join(step[:-1]), True), TracedText("".join(step[-1:]), False)]
    return [span for span in spans if span.text]
