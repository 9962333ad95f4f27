"""Drafters that are graphs in the bundle. They run in the verifier's back end, over its buffers and its slots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specdec.engines.backends.contract import Call
from specdec.engines.bundle.manifest import ModelInfo, NeuralDrafterInfo
from specdec.engines.verifier.contract import Row, Verifier, fill_rows
from specdec.runtime.drafters.contract import Draft
from specdec.runtime.loop.request import Request

_FIRM = 0.1  # the least chance that is verified when timing may play no part

Guesses = list[tuple[int, float]]  # tokens, each with its chance of being right if those before it are


@dataclass(slots=True)
class _Notes:
    extra_ids: list[int]
    cached: int = 0  # positions of its own cache that hold verified tokens


class NeuralDrafter:
    def __init__(self, info: NeuralDrafterInfo, verifier: Verifier, model: ModelInfo) -> None:
        self.info = info
        self._verifier, self._filler = verifier, model.start_token
        self._vocab_size = model.vocab_size
        self._listed = frozenset(info.shortlist)
        self._has_encoder = "drafter_encoder" in verifier.backend.graphs
        self._widest = verifier.limits.draft_length + 1

    def draft(self, requests: Sequence[Request], lengths: Sequence[int]) -> list[Draft]:
        notes = [request.notes.get(self) or self._meet(request, slot) for slot, request in enumerate(requests)]
        length = min(max(lengths), self.info.block)
        if self.info.design == "autoregressive":
            guesses = self._one_by_one(requests, notes, length)
        elif self.info.design == "block":
            guesses = self._whole_output(requests, length)
        elif self.info.design == "independent":
            guesses = self._after_the_output(requests, notes, length)
        else:
            guesses = self._from_states(requests, notes, length)
        return [
            _allowed(request, guess[:most]) for request, guess, most in zip(requests, guesses, lengths, strict=True)
        ]

    def _meet(self, request: Request, slot: int) -> _Notes:
        if self._has_encoder:  # only now, so that plain decoding never pays for it
            self._verifier.encode([request.source], slot, "drafter_encoder")
        others = [
            token for token in dict.fromkeys(request.source) if token not in self._listed and token < self._vocab_size
        ]
        notes = request.notes[self] = _Notes((others + [self._filler] * self.info.extras)[: self.info.extras])
        return notes

    def _from_states(self, requests: Sequence[Request], notes: list[_Notes], length: int) -> list[Guesses]:
        rows = [Row([request.history[-1]] * length, request.position) for request in requests]
        call = self._bind(rows, notes, [range(length)] * len(rows))
        none = self._verifier.limits.state_rows - 1  # never written, so zeros
        fill_rows(call.host["state_rows"], [[request.state_row if request.position else none] for request in requests])
        if "last_ids" in call.host:
            fill_rows(call.host["last_ids"], [row.tokens[:1] for row in rows])
        return _read(call, [0] * len(rows), length)

    def _after_the_output(self, requests: Sequence[Request], notes: list[_Notes], length: int) -> list[Guesses]:
        """One pass over the tokens that the drafter has not yet seen, and then masks."""
        rows = self._unseen(requests, notes, self._widest - (length - 1))
        counts = [len(row.tokens) for row in rows]
        rows = [Row([*row.tokens, *[self._filler] * (length - 1)], row.position) for row in rows]
        call = self._bind(rows, notes, [[0] * count + [*range(1, length)] for count in counts])
        return _read(call, [count - 1 for count in counts], length)

    def _whole_output(self, requests: Sequence[Request], length: int) -> list[Guesses]:
        """One pass over all of the output and a whole block of masks, since it was trained with no fewer."""
        inputs = [request.history[1:] + [self.info.mask] * self.info.block for request in requests]
        rows = [Row([self.info.mask] * length, request.position) for request in requests]
        call = self._verifier.bind_step("drafter", rows, span=max(map(len, inputs)))
        fill_rows(call.host["draft_ids"], inputs)
        call.host["span_range"][:] = np.arange(len(call.host["span_range"]))
        return _read(call, [0] * len(rows), length)

    def _one_by_one(self, requests: Sequence[Request], notes: list[_Notes], length: int) -> list[Guesses]:
        rows, guesses = self._unseen(requests, notes, self._widest), [Guesses() for _ in requests]
        room = self._verifier.limits.target_length - 1
        for _ in range(length):
            found = _read(self._bind(rows, notes), [len(row.tokens) - 1 for row in rows], 1)
            rows = [
                Row([new[0][0]], min(row.position + len(row.tokens), room))
                for row, new in zip(rows, found, strict=True)
            ]
            for guess, new in zip(guesses, found, strict=True):
                guess += new
            paced = all(request.options.draft_length == "auto" and request.options.beta == 1 for request in requests)
            if paced and max(math.prod(chance for _, chance in guess) for guess in guesses) < 0.3:
                break  # another pass is unlikely to pay
        return guesses

    def _unseen(self, requests: Sequence[Request], notes: list[_Notes], most: int) -> list[Row]:
        """Each request's tokens that are not in the drafter's cache, after feeding all but `most` of them."""
        while True:
            starts = [min(note.cached, request.position) for request, note in zip(requests, notes, strict=True)]
            rows = [Row(request.history[at:][: self._widest], at) for request, at in zip(requests, starts, strict=True)]
            behind = any(len(request.history) - at > most for request, at in zip(requests, starts, strict=True))
            for note, row in zip(notes, rows, strict=True):
                note.cached = row.position + len(row.tokens)
            if not behind:
                return rows
            self._bind(rows, notes).run()

    def _bind(self, rows: list[Row], notes: list[_Notes], offsets: Sequence[Sequence[int]] = ()) -> Call:
        call = self._verifier.bind_step("drafter", rows)
        if "offsets" in call.host:
            fill_rows(call.host["offsets"], offsets)
            fill_rows(call.host["extra_ids"], [note.extra_ids for note in notes])
        return call


def _read(call: Call, starts: Sequence[int], length: int) -> list[Guesses]:
    """Run, and walk each row's candidates: the one drafted at a position decides which follows it."""
    call.run()
    candidates, follow, chances = call.host["candidates"], call.host["follow"], call.host["chances"]
    rows = []
    for slot, start in enumerate(starts):
        chosen, guesses = 0, Guesses()
        for index in range(start, start + length):
            chosen, chance = follow.item(slot, index, chosen), chances.item(slot, index, chosen)
            if not chance >= 0:  # it overflowed
                break
            guesses.append((candidates.item(slot, index, chosen), chance))
        rows.append(guesses or [(0, 0.0)])
    return rows


def _allowed(request: Request, guesses: Guesses) -> Draft:
    """The guesses up to the end of the output or the first that the rules ban."""
    draft, rules, history, chance = Draft(), request.rules, list(request.history), 1.0
    for token, likelihood in guesses:
        forced = rules.forced(len(history) - 1)
        if forced is None and rules.bans(history, token):
            break
        token, chance = (token, chance * likelihood) if forced is None else (forced, chance)
        history.append(token)
        draft.tokens.append(token)
        draft.chances.append(chance)
        draft.firm += chance >= _FIRM
        if token in rules.end_tokens:
            break
    return draft
