"""Drafters that start from the verifier's latest states, and so need no encoder and no cache of their own."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from specdec.engines.backends.contract import Array, Call
from specdec.runtime.drafters.graph import GraphDrafter, read_guesses
from specdec.runtime.loop.contracts import Allowance, Draft
from specdec.runtime.loop.hypothesis import Hypothesis, NeuralState


class HeadsDrafter(GraphDrafter):
    """One pass over the state that produced the last token."""

    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, allowances: Sequence[Allowance]
    ) -> list[Draft]:
        call = self._bind(hypotheses, length)
        state_rows, offsets, extra_ids = call.host["state_rows"], call.host["offsets"], call.host["extra_ids"]
        if len(state_rows) > len(hypotheses):  # rows that only round the batch up
            state_rows.fill(0)
            extra_ids.fill(0)
        for slot, hypothesis in enumerate(hypotheses):
            state_rows[slot, 0] = hypothesis.state_row if len(hypothesis.history) > 1 else self._row_of_zeros
            extra_ids[slot] = states[slot].extra_ids
        offsets[:] = _offsets(length, offsets.shape[1])
        call.run()
        return read_guesses(call, [0] * len(hypotheses), length)

    @cached_property
    def _row_of_zeros(self) -> int:
        """Among the verifier's states: one that is never written, for before the first token."""
        return self._verifier.slots.limits.state_rows - 1

    def _bind(self, hypotheses: Sequence[Hypothesis], length: int) -> Call:
        return self._verifier.slots.bind_step("drafter", [hypothesis.position for hypothesis in hypotheses], length)


class AttachedDrafter(HeadsDrafter):
    """The same, but it is also given the last token, and attends to the verifier's caches."""

    def _bind(self, hypotheses: Sequence[Hypothesis], length: int) -> Call:
        call = self._verifier.bind_drafter([hypothesis.position for hypothesis in hypotheses], length)
        last_ids = call.host["last_ids"]
        if len(last_ids) > len(hypotheses):
            last_ids.fill(0)
        for slot, hypothesis in enumerate(hypotheses):
            last_ids[slot, 0] = hypothesis.history[-1]
        return call


@cache
def _offsets(length: int, bound_width: int) -> Array:
    """Each mask's own, and then zeros."""
    return np.pad(np.arange(length, dtype=np.int32), (0, bound_width - length))
