"""Find each token's part of a result's text, and which parts were drafted."""

from difflib import SequenceMatcher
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
    """Split one sentence's text. A span goes to its stand-in's tokens, and tokens after `stop_before` get no text."""
    ids, text = sentence.token_ids, sentence.text
    plain, spelled_out = tokenizer.marking_unknown, tokenizer.with_special_tokens
    keeps_special_tokens = not plain.decode(ids).startswith(text) and spelled_out.decode(ids).startswith(text)
    texts = (spelled_out if keeps_special_tokens else plain).texts_by_token(ids)
    decoded = "".join(texts)
    bounds = list(accumulate(map(len, texts), initial=0))
    if not decoded.startswith(text):
        moved = [0] * (len(decoded) + 1)  # for each position in `decoded`, the position in `text`
        for _, start, end, new_start, new_end in SequenceMatcher(None, decoded, text, autojunk=False).get_opcodes():
            moved[start:end] = [min(new_start + offset, new_end) for offset in range(end - start)]
        bounds = [0, *(moved[bound] if bound < len(decoded) else len(text) for bound in bounds[1:])]
    return [text[start:end] for start, end in pairwise(bounds)]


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
