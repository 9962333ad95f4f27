"""What is done to logits: the edits of the logits processors, a speech model's bounds, and log-probabilities."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array

# What the logits processors do at one position. Each token maps to its repetition penalty, or to BANNED.
Edits = Mapping[int, float]
BANNED = 0.0

PAST_THE_END = 2**30  # a token id beyond any vocabulary

_FEW_BANS = 8  # up to this many, a loop is faster than building arrays


class Bounds(NamedTuple):
    """The tokens that a speech model's timestamp rules allow at one position.

    There is a range of text tokens and a later range of timestamp tokens, and either may be empty. If the timestamps
    together are likelier than the best text token, the text is banned too.
    """

    first_text: int = 0
    end_text: int = PAST_THE_END
    first_timestamp: int = PAST_THE_END
    end_timestamp: int = PAST_THE_END

    def allow(self, token: int) -> bool:
        return self.first_text <= token < self.end_text or self.first_timestamp <= token < self.end_timestamp


NO_BOUNDS = Bounds()


class BoundedEdits(dict[int, float]):
    """Edits that also carry bounds. The bounds apply after the edits."""

    bounds: Bounds
    first_added_word = PAST_THE_END  # the tokens from here on count as text; only the host applies this, and no graph


def bounds_of(edits: object) -> Bounds:
    return edits.bounds if isinstance(edits, BoundedEdits) else NO_BOUNDS


def apply_edits(logits: Array, edits: Edits) -> None:
    """Edit one position's logits in place, as transformers' logits processors do."""
    _ban_and_penalize(logits, edits)
    if isinstance(edits, BoundedEdits):
        _apply_bounds(logits, edits.bounds, edits.first_added_word)


def _ban_and_penalize(logits: Array, edits: Edits) -> None:
    if len(edits) <= _FEW_BANS and all(factor == BANNED for factor in edits.values()):
        for token in edits:
            logits[token] = -math.inf
        return
    tokens = np.fromiter(edits.keys(), np.intp, len(edits))
    factors = np.fromiter(edits.values(), np.float32, len(edits))
    old = logits[tokens]
    with np.errstate(divide="ignore", invalid="ignore"):
        penalized = np.where(old < 0, old * factors, old / factors)
    logits[tokens] = np.where(factors == BANNED, -np.inf, penalized)


def _apply_bounds(logits: Array, bounds: Bounds, first_added_word: int) -> None:
    """Ban the tokens outside the bounds, in one position's logits or log-probabilities."""
    logits[: bounds.first_text] = -math.inf
    logits[bounds.end_text : bounds.first_timestamp] = -math.inf
    logits[bounds.end_timestamp : first_added_word] = -math.inf
    text = logits[bounds.first_text : bounds.end_text]
    timestamps = logits[bounds.first_timestamp : bounds.end_timestamp]
    added_words = logits[first_added_word:]
    if len(text) and len(timestamps) and log_sum_exp(timestamps) > added_words.max(initial=text.max()):
        text.fill(-math.inf)
        added_words.fill(-math.inf)


def apply_biases(logits: Array, biases: Mapping[int, float]) -> None:
    """Add to one position's logits in place. No graph does this, so a request with biases fetches its logits."""
    logits[list(biases)] += np.fromiter(biases.values(), np.float32, len(biases))


def fill_edits(tokens: Array, factors: Array, edits_by_row: Sequence[Sequence[Edits]]) -> None:
    """Write edits into the [batch, width, edits] inputs of a graph that applies them itself."""
    tokens.fill(0)
    factors.fill(1.0)
    if not any(edits_by_row):
        return
    _, width, room = tokens.shape
    cells = []
    edited: list[Edits] = []
    for row, edits_by_position in enumerate(edits_by_row):
        for cell, edits in enumerate(edits_by_position, row * width):
            if edits:
                cells.append(cell)
                edited.append(edits)
    if not edited:
        return
    counts = np.fromiter(map(len, edited), np.intp, len(edited))
    ends = counts.cumsum()
    # Each cell is padded with repeats of its last edit: a scatter that writes two values to one place may keep either.
    places = np.minimum((ends - counts)[:, None] + np.arange(room), ends[:, None] - 1)
    rows = np.array(cells)
    all_tokens = np.fromiter(chain.from_iterable(edited), np.int32)
    all_factors = np.array([factor for each in edited for factor in each.values()], np.float32)
    tokens.reshape(-1, room)[rows] = all_tokens[places]
    factors.reshape(-1, room)[rows] = all_factors[places]


def fill_bounds(array: Array, edits_by_row: Sequence[Sequence[Edits]]) -> None:
    """Write the edits' bounds into the [batch, width, 4] input of a speech model's graph."""
    array[:] = NO_BOUNDS
    for row, edits_by_position in enumerate(edits_by_row):
        for position, edits in enumerate(edits_by_position):
            array[row, position] = bounds_of(edits)


def log_sum_exp(values: Array) -> float:
    highest = float(values.max())
    if not math.isfinite(highest):
        return highest
    return highest + math.log(np.exp(values - highest).sum())


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def logprobs_of(logits: Array, tokens: Sequence[int]) -> list[float]:
    """Return the log-probability of one token at each position. Going row by row keeps the work in the CPU's cache."""
    logprobs = []
    for row, token in zip(logits, tokens, strict=False):
        shifted = row - row.max()
        own = shifted.item(token)
        logprobs.append(own - math.log(np.exp(shifted, out=shifted).sum()))
    return logprobs


class TopWanted(NamedTuple):
    """A beam's request for the likeliest next tokens."""

    tokens: int  # how many
    edits: Edits  # these apply to the log-probabilities, not to the logits
    renormalize: bool = False  # normalize again after the edits
    exact: bool = False  # otherwise an int8 head may estimate the unlikely tokens' share of the probability


# A token, its log-probability after the edits, and its log-probability before them.
# This is a plain tuple, since a step makes dozens.
TopToken = tuple[int, float, float]


def top_tokens(logits: Array, wanted: TopWanted, biases: Mapping[int, float] | None = None) -> list[TopToken]:
    """Return the likeliest tokens at one position, in any order. There are none if the model overflowed."""
    if not math.isfinite(logits.max()):
        return []
    logprobs = log_softmax(logits)
    scores = logprobs.copy()
    if biases:
        apply_biases(scores, biases)
    apply_edits(scores, wanted.edits)
    if wanted.renormalize and math.isfinite(scores.max()):
        scores = log_softmax(scores)
    count = min(wanted.tokens, len(scores))
    best = np.argpartition(scores, -count)[-count:]
    return list(zip(best.tolist(), scores[best].tolist(), logprobs[best].tolist(), strict=True))


def likeliest_tokens(logits: Array, count: int) -> list[tuple[int, float]]:
    """Return one position's likeliest tokens in order, each with its log-probability."""
    pairs = [(token, logprob) for token, _, logprob in top_tokens(logits, TopWanted(count, edits={}))]
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))


class Ranking(NamedTuple):
    """What a GPU sends in place of a row's logits. Index i is about the token that follows the row's token i."""

    top_ids: Array  # [tokens, top], the likeliest first
    top_scores: Array  # their logits, after the edits
    known_ids: Array  # `top_ids`, and then the best, the drafted and the forced token
    known_logprobs: Array
    fetch_logits: Callable[[], Array]  # downloads the whole logits; works only until the next pass

    def likeliest(self, index: int, count: int) -> tuple[Array, Array] | None:
        """Return tokens and their scores, sorted by id, that include the `count` likeliest and all that tie with them.

        The result is None if the ranking is too short to be sure of that.
        """
        scores = self.top_scores[index]
        if count >= len(scores) or scores[-1] == scores[count - 1] > -math.inf:
            return None
        by_id = np.argsort(self.top_ids[index])
        return self.top_ids[index, by_id], scores[by_id]

    def logprob(self, index: int, token: int) -> float:
        places = np.flatnonzero(self.known_ids[index] == token)
        if len(places):
            return float(self.known_logprobs[index, places[0]])
        return float(log_softmax(self.fetch_logits()[index])[token])
