"""Drafters that are whole models, with an encoder that is their own or is shared with the verifier."""

from collections.abc import Sequence

from specdec.engines.backends.contract import Call
from specdec.engines.bundle.manifest import ModelInfo, NeuralDrafterInfo
from specdec.engines.verifier.contract import Row, Verifier
from specdec.engines.verifier.padded import bind_with_id_positions, encode_padded
from specdec.engines.verifier.slots import fill_range, fill_rows
from specdec.runtime.drafting.contract import Draft, DraftLimit
from specdec.runtime.drafting.neural import NeuralDrafter, NeuralState, fill_extra_ids, read_guesses
from specdec.runtime.loop.request import Hypothesis


class _CachedDrafter(NeuralDrafter):
    """Has its own KV cache, which must catch up on the tokens from steps in which it did not run."""

    def __init__(self, info: NeuralDrafterInfo, verifier: Verifier, model: ModelInfo) -> None:
        super().__init__(info, verifier, model)
        self.has_encoder = not info.shares_encoder

    def _encode(self, hypothesis: Hypothesis) -> None:
        self._verifier.encode([hypothesis.source], hypothesis.slot, "drafter_encoder")

    def _bind(self, rows: Sequence[Row], states: list[NeuralState]) -> Call:
        call = self._verifier.bind_drafter([row.position for row in rows], max(len(row.tokens) for row in rows))
        fill_rows(call.host["ids"], [row.tokens for row in rows])
        return call

    def _catch_up(self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], reserved: int) -> list[Row]:
        """Feed the tokens that the cache lacks, until the rest fit in one pass beside `reserved` other positions.

        Return the remaining tokens, which the caller must feed. They include each hypothesis's last token.
        """
        widest = self._verifier.slots.limits.draft_length + 1
        while True:
            rows = []
            fits = True
            for hypothesis, state in zip(hypotheses, states, strict=True):
                start = min(state.cached, hypothesis.position)
                unseen = hypothesis.history[start:]
                rows.append(Row(unseen[:widest], start))
                state.cached = start + len(rows[-1].tokens)
                if len(unseen) + reserved > widest:
                    fits = False
            if fits:
                return rows
            self._bind(rows, states).run()


class IndependentDrafter(_CachedDrafter):
    """Drafts in one pass, over the new tokens and then masks. The last token gives the first guess."""

    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, limits: Sequence[DraftLimit]
    ) -> list[Draft]:
        masks = length - 1
        unseen = self._catch_up(hypotheses, states, reserved=masks)
        call = self._bind([Row([*row.tokens, *[self._filler] * masks], row.position) for row in unseen], states)
        fill_rows(call.host["offsets"], [[0] * len(row.tokens) + list(range(1, length)) for row in unseen])
        call.run()
        return read_guesses(call, [len(row.tokens) - 1 for row in unseen], length)

    def _bind(self, rows: Sequence[Row], states: list[NeuralState]) -> Call:
        call = super()._bind(rows, states)
        call.host["offsets"].fill(0)  # which marks a real token
        fill_extra_ids(call, states)
        return call


class AutoregressiveDrafter(_CachedDrafter):
    """A smaller model with the same vocabulary. It needs a pass for each drafted token."""

    is_autoregressive = True

    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, limits: Sequence[DraftLimit]
    ) -> list[Draft]:
        last_position = self._verifier.slots.limits.target_length - 1
        rows = self._catch_up(hypotheses, states, reserved=0)
        drafts: list[Draft] = [Draft() for _ in hypotheses]
        for _ in range(length):
            call = self._bind(rows, states)
            call.run()
            for slot, guess in enumerate(read_guesses(call, [len(row.tokens) - 1 for row in rows], 1)):
                draft = drafts[slot]
                draft.tokens += guess.tokens
                draft.probs.append(guess.probs[0] * (draft.probs[-1] if draft.probs else 1.0))
                next_position = rows[slot].position + len(rows[slot].tokens)
                rows[slot] = Row(guess.tokens, min(next_position, last_position))
            if not any(map(_wants_more, drafts, limits)):
                break
        return drafts


def _wants_more(draft: Draft, limit: DraftLimit) -> bool:
    probs = limit.calibration.corrected(draft.probs) if limit.calibration else draft.probs
    return len(draft.tokens) < limit.length and probs[-1] >= limit.min_prob


class BlockDrafter(NeuralDrafter):
    """The SpecDec authors' own drafter. It caches only the source, and reads the whole output at every step."""

    has_encoder = True

    def __init__(self, info: NeuralDrafterInfo, verifier: Verifier, model: ModelInfo) -> None:
        super().__init__(info, verifier, model)
        self.no_copies_at_length = info.block  # that is the authors' method, which never copies

    def _encode(self, hypothesis: Hypothesis) -> None:
        encode_padded(self._verifier.slots, "drafter_encoder", [hypothesis.source], hypothesis.slot)

    def _run(
        self, hypotheses: Sequence[Hypothesis], states: list[NeuralState], length: int, limits: Sequence[DraftLimit]
    ) -> list[Draft]:
        masks = [self._info.mask] * self._info.block  # a whole block, since it was trained with no fewer
        inputs = [hypothesis.history[1:] + masks for hypothesis in hypotheses]
        positions = [hypothesis.position for hypothesis in hypotheses]
        call = bind_with_id_positions(self._verifier.slots, "drafter", positions, length, span=max(map(len, inputs)))
        fill_rows(call.host["draft_ids"], inputs)
        fill_range(call.host["span_range"])
        call.run()
        return read_guesses(call, [0] * len(hypotheses), length)
