"""The base of the neural drafters. Each is a graph in the bundle, which the verifier's back end runs on the same slots.

A subclass fills the inputs that engines/bundle/signatures.py declares for its design.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specdec.engines.backends.contract import Call
from specdec.engines.bundle.manifest import ModelInfo, NeuralDrafterInfo
from specdec.engines.verifier.contract import Verifier
from specdec.runtime.drafting.contract import Draft, DraftLimit
from specdec.runtime.loop.request import Hypothesis


@dataclass(slots=True)
class NeuralState:
    """What a neural drafter keeps for one hypothesis."""

    extra_ids: bytes  # as int32: the source's tokens that the drafter scores besides its shortlist
    first_position: int  # where it first drafted
    cached: int = 0  # positions of the drafter's own KV cache that hold accepted tokens


class NeuralDrafter(ABC):
    no_copies_at_length: int | None = None  # at this fixed draft length, a copy never replaces its draft
    is_autoregressive = False  # it needs a pass for each token; otherwise one pass drafts them all
    has_encoder = False  # of its own, which must run for a source before the first draft

    def __init__(self, info: NeuralDrafterInfo, verifier: Verifier, model: ModelInfo) -> None:
        self.max_length = info.block
        self._info = info
        self._verifier = verifier
        self._vocab_size = model.vocab_size
        self._filler = model.start_token  # for places in an input whose token does not matter
        self._shortlist = frozenset(info.shortlist)

    def draft(self, hypotheses: Sequence[Hypothesis], limits: Sequence[DraftLimit]) -> list[Draft]:
        drafts = self.guess(hypotheses, limits)
        for slot, hypothesis in enumerate(hypotheses):
            if not hypothesis.rules.allow_all(hypothesis.history, drafts[slot].tokens):
                drafts[slot] = _within_rules(hypothesis, drafts[slot])
        return drafts

    def encode(self, hypotheses: Sequence[Hypothesis]) -> int:
        """Prepare for the hypotheses that are new to it, and count their source tokens. `draft` also prepares."""
        new = [hypothesis for hypothesis in hypotheses if hypothesis.neural_state is None]
        for hypothesis in new:
            self._first_state(hypothesis)
        return sum(hypothesis.source.encoded_length for hypothesis in new)

    def keep_states(self, hypotheses: Sequence[Hypothesis]) -> None:  # noqa: B027
        """Protect the hidden states that it reads from a verifier pass over only the first slots. Only on a CPU."""

    def guess(self, hypotheses: Sequence[Hypothesis], limits: Sequence[DraftLimit]) -> list[Draft]:
        """Get what the graph proposes for each hypothesis, before the generation rules apply."""
        states = [hypothesis.neural_state or self._first_state(hypothesis) for hypothesis in hypotheses]
        length = max([limit.length for limit in limits])
        guesses = self._run(hypotheses, states, min(length, self.max_length), limits)
        for slot, limit in enumerate(limits):
            if limit.length < len(guesses[slot].tokens):
                del guesses[slot].tokens[limit.length :]
                del guesses[slot].probs[limit.length :]
        return guesses

    @abstractmethod
    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, limits: Sequence[DraftLimit]
    ) -> list[Draft]:
        """Guess up to `length` tokens for each hypothesis."""

    def _encode(self, hypothesis: Hypothesis) -> None:  # noqa: B027
        """Run the drafter's own encoder."""

    def _first_state(self, hypothesis: Hypothesis) -> NeuralState:
        if self.has_encoder:
            self._encode(hypothesis)
        extra_ids = np.array(self._extra_ids(hypothesis.source.copyable), np.int32).tobytes()
        state = hypothesis.neural_state = NeuralState(extra_ids, hypothesis.position)
        return state

    def _extra_ids(self, source: Sequence[int]) -> list[int]:
        """Get the source's first distinct tokens that are not in the shortlist, then the filler."""
        count = self._info.extras
        unlisted = [token for token in dict.fromkeys(source) if token not in self._shortlist]
        known = [token for token in unlisted if token < self._vocab_size]  # the source may have tokens of its own
        return (known + [self._filler] * count)[:count]


def fill_extra_ids(call: Call, states: Sequence[NeuralState]) -> None:
    """Fill the input `extra_ids`, with zeros in the rows that only pad the batch."""
    array = call.host["extra_ids"]
    array.data.cast("B")[:] = b"".join([state.extra_ids for state in states]).ljust(array.nbytes, b"\0")


def read_guesses(call: Call, starts: Sequence[int], length: int) -> list[Draft]:
    """Read each row's draft from position `starts[row]` on. Each drafted token selects the candidate after it."""
    _, width, count = call.host["candidates"].shape
    # A flat memoryview gives a number in a third of the time that an array takes. Walking all rows together with
    # NumPy is no quicker, even at batch 32.
    candidates = call.host["candidates"].ravel().data
    follow = call.host["follow"].ravel().data
    probs = call.host["chances"].ravel().data
    each_position = range(length)
    drafts = []
    for slot, start in enumerate(starts):
        tokens = []
        joint_probs = []
        prob = 1.0
        # Each position has `count` entries. In `follow` and `probs`, the candidate drafted before it selects one.
        first = selected = (slot * width + start) * count
        for _ in each_position:
            prob *= probs[selected]
            if not prob >= 0.0:  # NaN: the drafter overflowed
                break
            drafted = first + follow[selected]
            tokens.append(candidates[drafted])
            joint_probs.append(prob)
            first += count
            selected = drafted + count
        drafts.append(Draft(tokens, joint_probs) if tokens else Draft([0], [0.0]))
    return drafts


def _within_rules(hypothesis: Hypothesis, guesses: Draft) -> Draft:
    """Cut a draft at its end token, or at the first token that the rules ban. A forced token replaces its guess."""
    rules = hypothesis.rules
    history = hypothesis.history.copy()
    prob = 1.0
    previous_joint = 1.0
    draft = Draft()
    for guess, joint in zip(guesses.tokens, guesses.probs, strict=True):
        token = rules.forced(len(history) - 1)
        if token is None:
            token = guess
            prob *= joint / previous_joint if previous_joint else 0.0  # this guess's own probability
            if rules.bans(history, token):
                break
        previous_joint = joint
        history.append(token)
        draft.tokens.append(token)
        draft.probs.append(prob)
        if token in rules.end_tokens:
            break
    return draft
