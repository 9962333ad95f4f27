"""The copy drafter (Aggressive Decoding): continue the longest match of the output's end in the source."""

from collections import defaultdict
from collections.abc import Sequence

from specdec.engines.verifier.slots import Source
from specdec.runtime.loop.contracts import Allowance, Draft
from specdec.runtime.loop.hypothesis import CopyState, Hypothesis, Situation

_LONG_MATCH = 8  # longer matches are no more likely to go on
_HIT_RATE_STEP = 0.15  # how far each token moves a hypothesis's hit rate
_COPYING = 0.35  # the hit rate above which an output counts as following its source
_PRIOR_WEIGHT = 4  # observations that a situation's first guess counts as
_MEMORY = 500  # observations that a situation's rate reflects


class CopyDrafter:
    """It learns how often each situation goes on to be right, from all output, whether it was drafted or not."""

    def __init__(self) -> None:
        self._rates: dict[Situation, float] = {}
        self._counts: dict[Situation, int] = defaultdict(lambda: _PRIOR_WEIGHT)

    def draft(self, hypotheses: Sequence[Hypothesis], allowances: Sequence[Allowance]) -> list[Draft]:
        return [
            self._draft(hypothesis, allowance) if allowance.length else Draft()
            for hypothesis, allowance in zip(hypotheses, allowances, strict=True)
        ]

    def _draft(self, hypothesis: Hypothesis, allowance: Allowance) -> Draft:
        state = self._catch_up(hypothesis)
        source = hypothesis.source.copyable
        rules = hypothesis.rules
        history = list(hypothesis.history)
        cursor = state.cursor
        situation = state.situation
        chance = 1.0
        draft = Draft(matched=situation.matched)
        while len(draft.tokens) < allowance.length and cursor < len(source):
            token = rules.forced(len(history) - 1)
            if token is None:
                token = source[cursor]
                chance *= self._rate(situation)
                if chance < allowance.least_chance or rules.bans(history, token):
                    break
                cursor += 1
                # If this token is right, the match is one longer and no other place competes.
                situation = Situation(min(situation.matched + 1, _LONG_MATCH), False, situation.copying)
            history.append(token)
            draft.tokens.append(token)
            draft.chances.append(chance)
            if token in rules.end_tokens:
                break
        return draft

    def _catch_up(self, hypothesis: Hypothesis) -> CopyState:
        """Follow the tokens that were output since the last draft, and learn from each."""
        if hypothesis.copy_state is None:
            hypothesis.copy_state = _first_state(hypothesis.source)
        state = hypothesis.copy_state
        source = hypothesis.source.copyable
        for token in hypothesis.history[state.seen + 1 :]:
            if hypothesis.rules.forced(state.seen) is None:
                hit = state.cursor < len(source) and token == source[state.cursor]
                self._learn(state.situation, hit)
                state.hit_rate += _HIT_RATE_STEP * (hit - state.hit_rate)
                _follow(state, source, token)
            state.seen += 1
        return state

    def _rate(self, situation: Situation) -> float:
        if situation not in self._rates:  # a first guess, which rises with the match's length
            doubtful = situation.contested or not situation.copying
            self._rates[situation] = (situation.matched + 0.3) / (situation.matched + 1.5) * (0.5 if doubtful else 1.0)
        return self._rates[situation]

    def _learn(self, situation: Situation, hit: bool) -> None:
        rate = self._rate(situation)
        self._counts[situation] = min(self._counts[situation] + 1, _MEMORY)
        self._rates[situation] = rate + (hit - rate) / self._counts[situation]


def _first_state(source: Source) -> CopyState:
    followers = defaultdict(list)
    for index, token in enumerate(source.copyable[:-1]):
        followers[token].append(index + 1)
    return CopyState(followers, source.copy_start, Situation(matched=0, contested=False, copying=True))


def _follow(state: CopyState, source: Sequence[int], token: int) -> None:
    """Move the cursor to the end of the longest match, now that `token` has been output."""
    state.matches = {index: state.matches.get(index - 1, 0) + 1 for index in state.followers.get(token, ())}
    longest = max(state.matches.values(), default=0)
    ties = [index for index, length in state.matches.items() if length == longest]
    if ties:  # text is mostly copied in order
        state.cursor = next((index for index in ties if index > state.cursor), ties[-1])
    else:  # the token probably replaced the one at the cursor
        state.cursor += 1
    contested = len(ties) > 1 and len({source[index] for index in ties}) > 1
    state.situation = Situation(min(longest, _LONG_MATCH), contested, state.hit_rate > _COPYING)
