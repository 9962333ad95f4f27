"""Drafters that start from the verifier's latest states, and so need no encoder and no cache of their own."""

from collections.abc import Sequence

from specdec.engines.backends.contract import Call
from specdec.engines.verifier.slots import fill_rows
from specdec.runtime.drafters.graph import GraphDrafter, Guess, read_guesses
from specdec.runtime.loop.contracts import Allowance
from specdec.runtime.loop.hypothesis import Hypothesis, NeuralState


class HeadsDrafter(GraphDrafter):
    """One pass over the state that produced the last token."""

    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, allowances: Sequence[Allowance]
    ) -> list[list[Guess]]:
        call = self._bind(hypotheses, length)
        zeros = self._verifier.slots.limits.state_rows - 1  # a row that is never written, for before the first token
        state_rows = [[hypothesis.state_row if hypothesis.position else zeros] for hypothesis in hypotheses]
        fill_rows(call.host["state_rows"], state_rows)
        fill_rows(call.host["offsets"], [range(length)] * len(hypotheses))
        fill_rows(call.host["extra_ids"], [state.extra_ids for state in states])
        call.run()
        return read_guesses(call, [0] * len(hypotheses), length)

    def _bind(self, hypotheses: Sequence[Hypothesis], length: int) -> Call:
        return self._verifier.slots.bind_step("drafter", [hypothesis.position for hypothesis in hypotheses], length)


class AttachedDrafter(HeadsDrafter):
    """The same, but it is also given the last token, and attends to the verifier's caches."""

    def _bind(self, hypotheses: Sequence[Hypothesis], length: int) -> Call:
        call = self._verifier.bind_drafter([hypothesis.position for hypothesis in hypotheses], length)
        fill_rows(call.host["last_ids"], [hypothesis.history[-1:] for hypothesis in hypotheses])
        return call
