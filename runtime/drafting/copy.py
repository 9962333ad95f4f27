"""The copy drafter (Aggressive Decoding): find the end of the output in the source, and copy what follows it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product

from specdec.engines.verifier.slots import Source
from specdec.runtime.drafting.contract import NO_DRAFT, Draft, DraftLimit
from specdec.runtime.loop.request import Hypothesis

_LONG_MATCH = 8  # longer matches are no more likely to go on
_HIT_RATE_STEP = 0.15  # how far each token moves a hypothesis's hit rate
_COPYING = 0.35  # the hit rate above which an output counts as following its source
_PRIOR_WEIGHT = 4  # a situation's first guess counts as this many observations
_MEMORY = 500  # observations that a situation's rate covers

# What the probability of a copied token depends on: how many of the output's last tokens match the source, whether
# another match continues differently, and whether the output has lately followed the source.
_Situation = tuple[int, bool, bool]


@dataclass(slots=True)
class _CopyState:
    """Where one hypothesis's output matches its source."""

    followers: dict[int, list[int]]  # a token -> the indices in the source that follow it
    pairs: set[tuple[int, int]]  # neighbouring tokens in the source
    cursor: int  # the index to copy from
    situation: _Situation
    matches: dict[int, int] = field(default_factory=dict)  # the index that follows a match -> the match's length
    hit_rate: float = 0.5  # how often the token at the cursor was right lately
    seen: int = 0  # output tokens that this state accounts for


@dataclass(slots=True)
class _HitRate:
    rate: float  # how often the token at the cursor was right in this situation
    count: int = _PRIOR_WEIGHT


def _first_guess(matched: int, contested: bool, copying: bool) -> _HitRate:
    doubtful = contested or not copying
    return _HitRate((matched + 0.3) / (matched + 1.5) * (0.5 if doubtful else 1.0))


class CopyDrafter:
    """Learns the acceptance rate of each situation from all output, whether it was drafted or not."""

    def __init__(self) -> None:
        situations = product(range(_LONG_MATCH + 1), (False, True), (False, True))
        self._known: dict[_Situation, _HitRate] = {situation: _first_guess(*situation) for situation in situations}

    def draft(self, hypotheses: Sequence[Hypothesis], limits: Sequence[DraftLimit]) -> list[Draft]:
        return list(map(self._draft, hypotheses, limits))

    def _draft(self, hypothesis: Hypothesis, limit: DraftLimit) -> Draft:
        if not limit.length:
            return NO_DRAFT
        if (state := hypothesis.copy_state) is None:
            state = hypothesis.copy_state = _first_state(hypothesis.source)
        # A match that has just ended is followed one step further, so that its end is learnt from too.
        if limit.only_matches and state.situation[0] < 2 and tuple(hypothesis.history[-2:]) not in state.pairs:
            return NO_DRAFT
        self._catch_up(hypothesis, state)
        source = hypothesis.source.copyable
        rules = hypothesis.rules
        history = hypothesis.history.copy()
        cursor = state.cursor
        matched, contested, copying = state.situation
        prob = 1.0
        draft = Draft([], [], matched)
        while len(draft.tokens) < limit.length and cursor < len(source):
            token = rules.forced(len(history) - 1)
            if token is None:
                token = source[cursor]
                prob *= self._known[matched, contested, copying].rate
                if prob < limit.min_prob or rules.bans(history, token):
                    break
                cursor += 1
                # If this token is right, the match is one longer and no other place competes.
                matched = min(matched + 1, _LONG_MATCH)
                contested = False
            history.append(token)
            draft.tokens.append(token)
            draft.probs.append(prob)
            if token in rules.end_tokens:
                break
        return draft

    def _catch_up(self, hypothesis: Hypothesis, state: _CopyState) -> None:
        """Follow the tokens that were output since the last draft, and learn from each."""
        source = hypothesis.source.copyable
        for token in hypothesis.history[state.seen + 1 :]:
            if hypothesis.rules.forced(state.seen) is None:
                hit = state.cursor < len(source) and token == source[state.cursor]
                known = self._known[state.situation]
                if known.count < _MEMORY:
                    known.count += 1
                known.rate += (hit - known.rate) / known.count
                state.hit_rate += _HIT_RATE_STEP * (hit - state.hit_rate)
                _follow(state, source, token)
            state.seen += 1


def _first_state(source: Source) -> _CopyState:
    followers = defaultdict(list)
    for index, token in enumerate(source.copyable[:-1]):
        followers[token].append(index + 1)
    matched, contested, copying = 0, False, True
    return _CopyState(followers, set(pairwise(source.copyable)), source.copy_start, (matched, contested, copying))


def _follow(state: _CopyState, source: Sequence[int], token: int) -> None:
    """Move the cursor to the end of the longest match, now that `token` has been output."""
    matches = {}
    longest = 0
    ties = []
    for index in state.followers.get(token, ()):
        length = matches[index] = state.matches.get(index - 1, 0) + 1
        if length > longest:
            longest = length
            ties = [index]
        elif length == longest:
            ties.append(index)
    state.matches = matches

    contested = False
    if not ties:  # the token probably replaced the one at the cursor
        state.cursor += 1
    elif len(ties) == 1:
        state.cursor = ties[0]
    else:  # text is mostly copied in order
        state.cursor = next((index for index in ties if index > state.cursor), ties[-1])
        contested = len({source[index] for index in ties}) > 1
    state.situation = longest if longest < _LONG_MATCH else _LONG_MATCH, contested, state.hit_rate > _COPYING
