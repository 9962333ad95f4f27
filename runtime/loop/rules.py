"""The generation rules: what transformers calls logits processors and stopping criteria.

Each rule is a function of the tokens so far, so it holds at every position of a draft. A rule gives *edits*, the tokens
to ban or penalize, which the back end applies. `history` starts with the decoder's start token, as in transformers.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from specdec.engines.verifier.logits import BANNED, Edits
from specdec.runtime.options import Options, token_ids
from specdec.runtime.result import FinishReason


class Rules:
    def __init__(
        self,
        options: Options,
        target_limit: int,
        target_prefix: Sequence[int] = (),
        stops: Sequence[Callable[[list[int]], bool]] = (),
    ) -> None:
        """Each of `stops` says whether a history has reached a text that ends the output."""
        self.has_stop_strings = bool(stops)
        self._stops = stops
        self.end_tokens = frozenset(token_ids(options.eos_token_id))
        self.max_tokens = options.max_tokens(target_limit)
        self.forced_last = min(token_ids(options.forced_eos_token_id), default=None)
        self._opening = (*token_ids(options.forced_bos_token_id), *target_prefix)
        self.prompt_length = len(self._opening) if target_prefix else 0  # what transformers would be given as input
        self._min_tokens = options.min_tokens
        self._ngram = options.no_repeat_ngram_size
        self._penalty = options.repetition_penalty
        self._begin_tokens = frozenset(options.begin_suppress_tokens)
        self._begin_index = len(self._opening)

        self._always_banned = dict.fromkeys(options.suppress_tokens, BANNED)
        self._bad_endings: dict[tuple[int, ...], set[int]] = {}  # the start of a bad word -> its last tokens
        self._start_lengths: dict[int, set[int]] = {}  # the last token of such a start -> the lengths of those starts
        for *start, last in options.bad_words_ids:
            if start:
                self._bad_endings.setdefault(tuple(start), set()).add(last)
                self._start_lengths.setdefault(start[-1], set()).add(len(start))
            elif last not in self.end_tokens:  # transformers never bans the end token as a word
                self._always_banned[last] = BANNED
        self._biases: dict[tuple[int, ...], dict[int, float]] = {}  # a sequence's start -> its last token -> the bias
        for (*start, last), bias in options.sequence_bias:
            self._biases.setdefault(tuple(start), {})[last] = bias
        self._bias_start_lengths = sorted(set(map(len, self._biases)))
        self.has_biases = bool(self._biases)
        self._ends_and_bans = self.end_tokens.union(self._always_banned)
        # Once the history is longer than this, the edits no longer change. Most requests get there at once.
        varies = self._ngram or self._bad_endings or self._penalty != 1.0
        self._fixed_after = math.inf if varies else max(self._min_tokens, self._begin_index + 1)

    def forced(self, index: int) -> int | None:
        """Get the token that is forced at output position `index`, if any."""
        if index == self.max_tokens - 1 and self.forced_last is not None:
            return self.forced_last
        return self._opening[index] if index < len(self._opening) else None

    def forced_along(self, position: int, count: int) -> dict[int, int] | None:
        """Get the forced tokens in `count` output positions from `position` on, by their offset from it."""
        if position >= self._begin_index and position + count < self.max_tokens:
            return None  # as for most steps
        return {index: token for index in range(count) if (token := self.forced(position + index)) is not None}

    def finish_reason(self, history: list[int]) -> FinishReason | None:
        """Get the reason why the output is over, or None if it is not."""
        at_limit = len(history) - 1 == self.max_tokens
        if at_limit and self.forced_last is not None:
            return "length"  # an end token that the limit forced is not the model's own
        if history[-1] in self.end_tokens:
            return "eos"
        if self.has_stop_strings and self._stops_at(history):
            return "stop"
        return "length" if at_limit else None

    def up_to_stop(self, history: list[int], tokens: list[int]) -> list[int]:
        """Cut new `tokens` after the first one that completes a stop string."""
        for count in range(1, len(tokens)):
            if self._stops_at(history + tokens[:count]):
                return tokens[:count]
        return tokens

    def _stops_at(self, history: list[int]) -> bool:
        return len(history) - 1 > self.prompt_length and any(stops(history) for stops in self._stops)

    def biases(self, history: list[int]) -> dict[int, float]:
        """Get what to add to the logits that follow `history`, before any edit."""
        total: dict[int, float] = {}
        for length in self._bias_start_lengths:
            if length <= len(history):
                for token, bias in self._biases.get(tuple(history[len(history) - length :]), {}).items():
                    total[token] = total.get(token, 0.0) + bias
        return total

    def edits(self, history: list[int]) -> Edits:
        """Get what to ban or penalize in the logits that follow `history`."""
        edits = dict.fromkeys(history, self._penalty) if self._penalty != 1.0 else {}
        edits.update(self._always_banned)
        for token in self._banned_here(history):
            edits[token] = BANNED
        return edits

    def edits_along(self, history: list[int], draft: Sequence[int]) -> list[Edits]:
        """Get the edits after `history` and after each drafted token, or an empty list if there can be none."""
        if len(history) > self._fixed_after:
            return [self._always_banned] * (len(draft) + 1) if self._always_banned else []
        return [self.edits([*history, *draft[:count]]) for count in range(len(draft) + 1)]

    def allow_all(self, history: list[int], draft: Sequence[int]) -> bool:
        """Check quickly that no rule forces, bans or ends any token of a draft, which is the usual case."""
        is_in_the_middle = self._fixed_after < len(history) <= self.max_tokens - len(draft)
        return is_in_the_middle and self._ends_and_bans.isdisjoint(draft)

    def bans(self, history: list[int], token: int) -> bool:
        if token in self._always_banned:
            return True
        return len(history) <= self._fixed_after and token in self._banned_here(history)

    def _banned_here(self, history: list[int]) -> Iterator[int]:
        index = len(history) - 1
        if index < self._min_tokens:
            yield from self.end_tokens
        if index == self._begin_index:
            yield from self._begin_tokens
        for length in self._start_lengths.get(history[-1], ()):
            yield from self._bad_endings.get(tuple(history[-length:]), ())
        if self._ngram:
            yield from _repeats(history, self._ngram)


def _repeats(history: list[int], size: int) -> Iterator[int]:
    """Yield the tokens that would complete an n-gram that `history` already holds."""
    if size == 1:
        yield from history
        return
    context = history[1 - size :]  # all of the n-gram but its last token
    last = history[-1]
    # It can only have occurred where its last token did. list.index finds those places far quicker than a loop.
    start = size - 2
    for _ in range(history[start:-1].count(last)):
        end = history.index(last, start) + 1
        if history[end - len(context) : end] == context:
            yield history[end]
        start = end
