"""Align a window's tokens with its sound, by the cross-attention of the alignment heads. The method is OpenAI's.

The text is fed to the decoder once more, without timestamps. Each head's attention is normalized over the tokens and
smoothed over time. Dynamic time warping then finds the best path through the mean of the heads.
"""

import math
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.bundle.manifest import Manifest
from specdec.engines.verifier.contract import Row, Verdict
from specdec.engines.verifier.logits import NO_BOUNDS, BoundedEdits, Bounds
from specdec.engines.verifier.slots import FRAMES_PER_POSITION
from specdec.runtime.loop.step import overflow_error

_MEDIAN_REACH = 3  # positions on each side
# BLAS computes a product of this many queries and keys on one thread. Its other threads would go on spinning
# afterwards, on the cores that the next step needs.
_QUERIES_AT_ONCE = 16
_KEYS_AT_ONCE = 250


class TimedToken(NamedTuple):
    """A token of text. Its times are in frames from the start of the window."""

    start: int
    end: int
    probability: float


def aligning_rows(
    manifest: Manifest, instruction: list[int], text: list[int], end_token: int, frames: int
) -> Generator[Row, Verdict, list[TimedToken]]:
    """Yield the rows that feed the text, and return a time for each of its tokens.

    `instruction` is the prompt that asks for no timestamps, and the first `frames` of the window hold sound.
    """
    speech = manifest.speech
    assert speech is not None
    tokens = [*instruction, *text, end_token][: manifest.limits.target_length + 1]
    only_text = BoundedEdits()
    has_added_words = manifest.model.vocab_size > speech.timestamps.stop
    only_text.bounds = NO_BOUNDS if has_added_words else Bounds(0, end_token, end_token, end_token)

    # A verdict scores the tokens that follow within its row, so each row starts at the last token of the one before.
    stride = manifest.limits.draft_length
    queries = []
    logprobs = [0.0]
    for position in range(0, len(tokens) - 1, stride):
        fed = tokens[position : position + stride + 1]
        verdict = yield Row(fed, position, [only_text] * len(fed), wants_ranks=True, wants_alignment=True)
        assert verdict.alignment is not None
        queries.append(verdict.alignment.queries[1 if position else 0 :])
        logprobs += [best - gap for best, gap in zip(verdict.best_logprobs, verdict.gaps, strict=False)]

    assert verdict.alignment is not None
    positions = max(frames // FRAMES_PER_POSITION, 1)
    keys = (verdict.alignment.fetch_keys(layer, head)[:, :positions] for layer, head in speech.alignment_heads)
    by_head = np.split(np.concatenate(queries), len(speech.alignment_heads), axis=1)
    attention = mean_attention(by_head, keys)
    if not np.isfinite(attention).all():
        raise overflow_error()
    # A token's attention is on the sound of the token that it predicts. The last token of the text predicts the end.
    starts = warp(attention[len(instruction) - 1 :][: len(text) + 1])
    edges = [FRAMES_PER_POSITION * start for start in starts]
    probabilities = map(math.exp, logprobs[len(instruction) :])
    return list(map(TimedToken, edges, edges[1:], probabilities))


def mean_attention(queries: Sequence[Array], keys: Iterable[Array]) -> Array:
    """Get [tokens, positions] from each head's queries, [tokens, size], and keys, [size, positions]."""
    total: Array = np.zeros((1, 1), np.float32)
    for own_queries, own_keys in zip(queries, keys, strict=True):
        weights = _product(own_queries * np.float32(len(own_keys) ** -0.5), own_keys)
        weights -= weights.max(axis=1, keepdims=True)
        np.exp(weights, out=weights)
        weights /= weights.sum(axis=1, keepdims=True)
        weights -= weights.mean(axis=0)
        weights /= np.sqrt(np.square(weights).mean(axis=0)).clip(min=1e-30)
        for first in range(0, len(weights), _QUERIES_AT_ONCE):  # so that the work stays in the CPU's cache
            rows = weights[first : first + _QUERIES_AT_ONCE]
            rows[:] = median_of_seven(rows)
        total = total + weights
    return total / len(queries)


def _product(queries: Array, keys: Array) -> Array:
    scores = np.empty((len(queries), keys.shape[1]), np.float32)
    for key in range(0, keys.shape[1], _KEYS_AT_ONCE):
        columns = slice(key, key + _KEYS_AT_ONCE)
        for query in range(0, len(queries), _QUERIES_AT_ONCE):
            rows = slice(query, query + _QUERIES_AT_ONCE)
            np.matmul(queries[rows], keys[:, columns], out=scores[rows, columns])
    return scores


def median_of_seven(rows: Array) -> Array:
    """Apply a median filter along each row, mirrored at its ends. `np.median` would take twenty times as long."""
    if rows.shape[1] <= _MEDIAN_REACH:
        return rows
    x = np.concatenate([rows[:, _MEDIAN_REACH:0:-1], rows, rows[:, -2 : -2 - _MEDIAN_REACH : -1]], axis=1)
    # Sort every three neighbours. A filter covers one such triple, then its centre, and then another triple.
    low, high = np.minimum(x[:, :-2], x[:, 2:]), np.maximum(x[:, :-2], x[:, 2:])
    between = x[:, 1:-1]
    ordered = np.minimum(low, between), np.minimum(np.maximum(low, between), high), np.maximum(high, between)
    # Pair one triple in ascending order with the other in descending order. The lesser values are the lowest three.
    pairs = [(left[:, :-4], right[:, 4:]) for left, right in zip(ordered, reversed(ordered), strict=True)]
    lesser = [np.minimum(*pair) for pair in pairs]
    greater = [np.maximum(*pair) for pair in pairs]
    third = np.maximum(np.maximum(lesser[0], lesser[1]), lesser[2])
    fourth = np.minimum(np.minimum(greater[0], greater[1]), greater[2])
    median: Array = np.minimum(np.maximum(rows, third), fourth)
    return median


def warp(gains: Array) -> list[int]:
    """Dynamic time warping: get the column at which the path with the highest total gain enters each row.

    The path leads from the first cell to the last, and each move is right, down, or both.
    """
    rows, columns = gains.shape
    sums = np.zeros((rows, columns + 1))  # of the gains left of each column
    np.cumsum(gains, axis=1, out=sums[:, 1:])
    totals = np.full((rows, columns + 1), -np.inf)  # of the best path to each cell; column 0 is before the first
    totals[0, 1:] = sums[0, 1:]
    entries = np.zeros((rows, columns))  # the total for entering at a column, less that row's sum up to there
    for row in range(1, rows):
        entries[row] = np.maximum(totals[row - 1, :-1], totals[row - 1, 1:]) - sums[row, :-1]
        totals[row, 1:] = np.maximum.accumulate(entries[row]) + sums[row, 1:]

    starts = [0] * rows
    column = columns - 1
    for row in range(rows - 1, 0, -1):
        column = starts[row] = int(entries[row, : column + 1].argmax())
        if totals[row - 1, column] > totals[row - 1, column + 1]:  # it came diagonally
            column -= 1
    return starts
