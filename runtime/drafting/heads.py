"""Drafters that read the verifier's latest hidden states, and so need no encoder or KV cache of their own."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from specdec.engines.backends.contract import Array, Call
from specdec.engines.verifier.contract import ChainingVerifier
from specdec.engines.verifier.slots import fill_start
from specdec.runtime.drafting.contract import Draft, DraftLimit
from specdec.runtime.drafting.neural import NeuralDrafter, NeuralState, fill_extra_ids, read_guesses
from specdec.runtime.loop.request import Hypothesis


class _ChainedPass(NamedTuple):
    call: Call
    hypotheses: list[Hypothesis]  # in the order of their slots at that time
    length: int
    verifier: ChainingVerifier


class HeadsDrafter(NeuralDrafter):
    """Drafts in one pass, from the hidden state that produced the last token."""

    chained_pass: _ChainedPass | None = None  # the pass that followed the verifier's last, until its drafts are read
    _states: tuple[str, ...] = ("states.final",)

    def keep_states(self, hypotheses: Sequence[Hypothesis]) -> None:
        """Move each state to the first row that earlier slots cannot overwrite, however long their drafts are."""
        slots = self._verifier.slots
        old_rows = [hypothesis.state_row for hypothesis in hypotheses]
        new_rows = [hypothesis.slot * (slots.limits.draft_length + 1) for hypothesis in hypotheses]
        host = slots.bind_step("drafter", positions=[0], width=1).host
        for name in self._states:
            host[name][new_rows] = host[name][old_rows]
        for hypothesis, row in zip(hypotheses, new_rows, strict=True):
            hypothesis.state_row = row

    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, limits: Sequence[DraftLimit]
    ) -> list[Draft]:
        if self.chained_pass is not None and (drafts := self._chained_drafts(self.chained_pass, hypotheses)):
            return drafts
        call = self.bind(hypotheses, [hypothesis.position for hypothesis in hypotheses], length)
        self._fill_latest(call, hypotheses)
        call.run()
        return read_guesses(call, [0] * len(hypotheses), length)

    def _chained_drafts(self, ran: _ChainedPass, hypotheses: Sequence[Hypothesis]) -> list[Draft] | None:
        """Read a chained pass. A hypothesis that joined later gets no draft, which costs less than another pass."""
        self.chained_pass = None
        if ran.verifier.drafter_seconds is None:
            return None
        for hypothesis in hypotheses:
            if not hypothesis.policy.takes_best:
                return None
        guesses = read_guesses(ran.call, [0] * len(ran.hypotheses), ran.length)
        if hypotheses == ran.hypotheses:  # as in most steps
            return guesses
        by_hypothesis = dict(zip(ran.hypotheses, guesses, strict=True))
        missing = [hypothesis for hypothesis in hypotheses if hypothesis not in by_hypothesis]
        sat_out = any(each.neural_state.first_position < each.position for each in missing)  # of the fast lane's step
        if sat_out or len(missing) == len(hypotheses):
            return None
        return [by_hypothesis.get(hypothesis) or Draft() for hypothesis in hypotheses]

    def bind(self, hypotheses: Sequence[Hypothesis], positions: Sequence[int], length: int) -> Call:
        """Bind the drafter's graph, and fill in every input but `state_rows` and `last_ids`.

        In a chained pass, the back end copies those two from the verifier's outputs.
        """
        call = self._bind(positions, length)
        fill_extra_ids(call, [each.neural_state or self._first_state(each) for each in hypotheses])
        offsets = call.host["offsets"]
        offsets[:] = _offsets(length, offsets.shape[1])
        return call

    def _fill_latest(self, call: Call, hypotheses: Sequence[Hypothesis]) -> None:
        """Fill in the inputs that `bind` leaves out, for a pass that is not chained."""
        row_of_zeros = self._verifier.slots.limits.state_rows - 1  # never written, and read before the first token
        state_rows = [each.state_row if len(each.history) > 1 else row_of_zeros for each in hypotheses]
        fill_start(call.host["state_rows"], state_rows)

    def _bind(self, positions: Sequence[int], length: int) -> Call:
        return self._verifier.slots.bind_step("drafter", positions, length)


class AttachedDrafter(HeadsDrafter):
    """Also reads the last token, and attends to the verifier's KV caches."""

    _states = ("states.final", "states.middle")

    def _fill_latest(self, call: Call, hypotheses: Sequence[Hypothesis]) -> None:
        super()._fill_latest(call, hypotheses)
        fill_start(call.host["last_ids"], [hypothesis.history[-1] for hypothesis in hypotheses])

    def _bind(self, positions: Sequence[int], length: int) -> Call:
        return self._verifier.bind_drafter(positions, length)


class ChainedDrafter:
    """Runs a drafter from above in the verifier's own call. So a step waits only once, for the GPU or for the GIL.

    This cannot change an output: Python still decides what is accepted, and a verifier leaves the drafter out
    if it could overwrite the KV cache of an accepted token.
    """

    def __init__(self, drafter: HeadsDrafter, verifier: ChainingVerifier) -> None:
        self._drafter = drafter
        self._verifier = verifier
        self.is_cheap = verifier.slots.backend.is_gpu  # so it is worth running even if a copy will probably replace it

    @property
    def seconds(self) -> float:
        """The seconds of the last verifier call that the drafter used."""
        return self._verifier.drafter_seconds or 0.0

    def cancel(self) -> None:
        """Forget a pass that was queued in a step that was then interrupted."""
        self._verifier.chain_drafter(None)

    def queue(self, hypotheses: Sequence[Hypothesis], drafts: Sequence[list[int]], length: int) -> None:
        """Have the pass that verifies `drafts` also draft `length` tokens, for the next step."""
        self._drafter.chained_pass = None
        if length == 0:
            return
        last = self._verifier.slots.limits.target_length - 1
        # The furthest position that any hypothesis can reach bounds how much of the caches is read.
        furthest = max([len(each.history) + len(drafts[each.slot]) for each in hypotheses])
        call = self._drafter.bind(hypotheses, [min(furthest, last)] * len(hypotheses), length)
        self._verifier.chain_drafter(call, hypotheses[0].rules.end_tokens)
        self._drafter.chained_pass = _ChainedPass(call, list(hypotheses), length, self._verifier)


@cache
def _offsets(length: int, bound_width: int) -> Array:
    """Number the masks from 0, and pad with zeros."""
    return np.pad(np.arange(length, dtype=np.int32), (0, bound_width - length))
