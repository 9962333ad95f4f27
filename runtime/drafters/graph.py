"""What all neural drafters share. Each is a graph in the bundle, run by the verifier's back end over the same slots.

A subclass is one calling convention: it fills the inputs that engines/bundle/signatures.py declares for it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from specdec.engines.backends.contract import Call
from specdec.engines.bundle.manifest import ModelInfo, NeuralDrafterInfo
from specdec.engines.verifier.contract import Verifier
from specdec.runtime.loop.contracts import Allowance, Draft
from specdec.runtime.loop.hypothesis import Hypothesis, NeuralState


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if the guesses before it are


class GraphDrafter(ABC):
    no_copies_at_length: int | None = None

    def __init__(self, info: NeuralDrafterInfo, verifier: Verifier, model: ModelInfo) -> None:
        self.longest = info.block
        self._info = info
        self._verifier = verifier
        self._vocab_size = model.vocab_size
        self._filler = model.start_token  # for places in an input whose token does not matter
        self._shortlist = frozenset(info.shortlist)

    def draft(self, hypotheses: Sequence[Hypothesis], allowances: Sequence[Allowance]) -> list[Draft]:
        return [
            _within_rules(hypothesis, guesses)
            for hypothesis, guesses in zip(hypotheses, self.guess(hypotheses, allowances), strict=True)
        ]

    def guess(self, hypotheses: Sequence[Hypothesis], allowances: Sequence[Allowance]) -> list[list[Guess]]:
        """What the graph itself proposes for each hypothesis, before the rules have their say."""
        states = [self._state(hypothesis) for hypothesis in hypotheses]
        length = min(max(allowance.length for allowance in allowances), self.longest)
        rows = self._run(hypotheses, states, length, allowances)
        return [guesses[: allowance.length] for guesses, allowance in zip(rows, allowances, strict=True)]

    @abstractmethod
    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, allowances: Sequence[Allowance]
    ) -> list[list[Guess]]:
        """Up to `length` guesses for each hypothesis."""

    def _encode(self, hypothesis: Hypothesis) -> None:  # noqa: B027
        """Run the drafter's own encoder, if it has one."""

    def _state(self, hypothesis: Hypothesis) -> NeuralState:
        if hypothesis.neural_state is None:
            self._encode(hypothesis)
            hypothesis.neural_state = NeuralState(self._extra_ids(hypothesis.source.copyable))
        return hypothesis.neural_state

    def _extra_ids(self, source: Sequence[int]) -> list[int]:
        """The source's first distinct tokens that are not in the shortlist, then the filler."""
        count = self._info.extras
        unlisted = [token for token in dict.fromkeys(source) if token not in self._shortlist]
        known = [token for token in unlisted if token < self._vocab_size]  # the source may have tokens of its own
        return (known + [self._filler] * count)[:count]


def read_guesses(call: Call, starts: Sequence[int], length: int) -> list[list[Guess]]:
    """Walk each row's candidates from its start: the one that is drafted at a position decides which follows it."""
    candidates, follow, chances = call.host["candidates"], call.host["follow"], call.host["chances"]
    rows = []
    for slot, start in enumerate(starts):
        guesses = []
        previous = 0
        for index in range(start, start + length):
            chance = chances.item(slot, index, previous)
            if not chance >= 0:  # NaN: the drafter overflowed
                break
            chosen = follow.item(slot, index, previous)
            guesses.append(Guess(candidates.item(slot, index, chosen), chance))
            previous = chosen
        rows.append(guesses or [Guess(token=0, chance=0.0)])
    return rows


def _within_rules(hypothesis: Hypothesis, guesses: list[Guess]) -> Draft:
    """The guesses up to the end of the output or the first that the rules ban. A forced token replaces its guess."""
    rules = hypothesis.rules
    history = list(hypothesis.history)
    chance = 1.0
    draft = Draft()
    for guess in guesses:
        token = rules.forced(len(history) - 1)
        if token is None:
            token = guess.token
            chance *= guess.chance
            if rules.bans(history, token):
                break
        history.append(token)
        draft.tokens.append(token)
        draft.chances.append(chance)
        if token in rules.end_tokens:
            break
    return draft
