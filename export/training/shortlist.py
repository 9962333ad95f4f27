"""Which tokens a drafter scores: the commonest of the output, and room for others from each source."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice

from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.training.corpus import Corpus

_LONGEST = 5120
_LONGEST_FOR_SPEECH = 16_000
_COVERAGE = 0.995  # of the output's tokens, at which the shortlist ends sooner
_MOST_EXTRAS = 128
_ROUND = 16  # the count of extras is a multiple of this, at which training need not pad the logits
_NOT_IN_SOURCE = 4  # times as much as a token counts that could be drafted from its source
_LISTED_BEFORE = 6  # what a token counts for having been in an earlier shortlist, which other text chose


def choose_shortlist(corpus: Corpus, earlier: Iterable[int] = ()) -> list[int]:
    counts = Counter(dict.fromkeys(earlier, _LISTED_BEFORE))
    for source, output in corpus:
        present = set(source)
        for token in output:
            counts[token] += 1 if token in present else _NOT_IN_SOURCE
    shortlist = []
    left = _COVERAGE * counts.total()
    for token, count in counts.most_common(_LONGEST):
        if left > 0:
            shortlist.append(token)
        left -= count
    return sorted(shortlist)


def choose_speech_shortlist(checkpoint: Checkpoint, corpus: Corpus, earlier: Iterable[int] = ()) -> list[int]:
    """Hours of speech hold few tokens, and a drafter that hears a word can draft it without ever having seen it.

    So the timestamps and the corpus's tokens are joined by others in the same script. Those with low ids were merged
    first, and are the commonest.
    """
    assert checkpoint.speech is not None and checkpoint.tokenizer is not None
    pieces = {token: piece for piece, token in checkpoint.tokenizer.tokens.items()}
    counts = Counter(token for _, output in corpus for token in output)
    text = range(checkpoint.info.start_token)
    script = {character for token in counts if token in text for character in pieces.get(token, "")}
    by_need = chain(
        range(checkpoint.speech.first_timestamp, checkpoint.info.vocab_size),
        (token for token, _ in counts.most_common()),
        earlier,
        (token for token in text if script.issuperset(pieces.get(token, ""))),
    )
    return sorted(list(dict.fromkeys(by_need))[:_LONGEST_FOR_SPEECH])


def count_extras(corpus: Corpus, shortlist: Iterable[int]) -> int:
    """How many places for other tokens are enough for most sources."""
    listed = set(shortlist)
    needs = sorted(len(set(source) - listed) for source, _ in islice(corpus, 2000))
    enough_for_most = needs[int(0.9 * len(needs))]
    return min(enough_for_most // _ROUND * _ROUND + _ROUND, _MOST_EXTRAS)
