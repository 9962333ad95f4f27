"""The SpecDec authors' own drafter, which caches only the source and reads the whole output at every step."""

from collections.abc import Sequence

from specdec.engines.bundle.manifest import ModelInfo, NeuralDrafterInfo
from specdec.engines.verifier.contract import Verifier
from specdec.engines.verifier.padded import bind_with_id_positions, encode_padded
from specdec.engines.verifier.slots import fill_range, fill_rows
from specdec.runtime.drafters.graph import GraphDrafter, read_guesses
from specdec.runtime.loop.contracts import Allowance, Draft
from specdec.runtime.loop.hypothesis import Hypothesis, NeuralState


class BlockDrafter(GraphDrafter):
    has_encoder = True

    def __init__(self, info: NeuralDrafterInfo, verifier: Verifier, model: ModelInfo) -> None:
        super().__init__(info, verifier, model)
        self.no_copies_at_length = info.block  # that is the authors' method, which never copies

    def _encode(self, hypothesis: Hypothesis) -> None:
        encode_padded(self._verifier.slots, "drafter_encoder", [hypothesis.source], hypothesis.slot)

    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, allowances: Sequence[Allowance]
    ) -> list[Draft]:
        masks = [self._info.mask] * self._info.block  # a whole block, since it was trained with no fewer
        inputs = [hypothesis.history[1:] + masks for hypothesis in hypotheses]
        positions = [hypothesis.position for hypothesis in hypotheses]
        call = bind_with_id_positions(self._verifier.slots, "drafter", positions, length, span=max(map(len, inputs)))
        fill_rows(call.host["draft_ids"], inputs)
        fill_range(call.host["span_range"])
        call.run()
        return read_guesses(call, [0] * len(hypotheses), length)
