"""The speculative loop: draft, verify in one pass, keep what the verifier agrees with."""

from collections.abc import Sequence
from time import perf_counter

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import DeviceError, SpecDecError
from specdec.engines.verifier.contract import Row, Verdict, Verifier
from specdec.runtime.drafters.choice import open_drafter
from specdec.runtime.loop.acceptance import accept
from specdec.runtime.loop.planner import LengthPolicy, StepCosts
from specdec.runtime.loop.request import Request
from specdec.runtime.search.beams import BeamSearch
from specdec.runtime.search.sampling import log_softmax


class Loop:
    """Requests join and leave between steps, and each advances at its own pace. `active[i]` owns cache slot i."""

    def __init__(self, verifier: Verifier, manifest: Manifest, costs: StepCosts) -> None:
        self.verifier = verifier
        self.drafter = open_drafter(manifest, verifier, costs)
        self.policy = LengthPolicy(costs)
        self.active: list[Request] = []

    @property
    def free_slots(self) -> int:
        return self.verifier.backend.slots - len(self.active)

    def join(self, requests: Sequence[Request]) -> None:
        start = perf_counter()
        self.verifier.encode([request.source for request in requests], len(self.active))
        seconds = perf_counter() - start
        for request in requests:
            request.stats.encode_seconds = seconds
        first = len(self.active)
        self.active += requests
        for slot, request in enumerate(requests, first):
            if request.options.num_beams > 1:
                search = request.notes[BeamSearch] = BeamSearch(request)
                self.active[slot], *others = search.beams
                for beam in others:
                    self.verifier.move(slot, len(self.active), 0)
                    self.active.append(beam)

    def leave(self, request: Request) -> None:
        """Free a request's slot. The last request moves into it, so that no pass computes an empty row."""
        slot, last = self.active.index(request), self.active.pop()
        if last is not request:
            self.active[slot] = last
            self.verifier.move(len(self.active), slot, last.position)
        if request.parent is not None:
            request.parent.notes.clear()  # its search refers back to it

    def step(self) -> None:
        """Give every active request between one and `draft length + 1` tokens. Those that finish leave."""
        requests, start = self.active, perf_counter()
        drafts = self._draft()
        drafted = perf_counter()
        rows = [_row(request, draft) for request, draft in zip(requests, drafts, strict=True)]
        owners = dict.fromkeys(request.owner for request in requests)
        verdicts = self.verifier.verify(rows, any(owner.options.beta > 1 for owner in owners), len(owners) == 1)
        verified = perf_counter()
        self.policy.costs.observe([len(row.tokens) for row in rows], verified - drafted)

        for owner in owners:
            owner.stats.draft_seconds += drafted - start
            owner.stats.verify_seconds += verified - drafted
            if BeamSearch in owner.notes:
                self._search(owner.notes[BeamSearch], verdicts)
        for request, row, verdict in zip(requests, rows, verdicts, strict=True):
            if request.parent is None:
                _advance(request, row, verdict)
        for slot in reversed(range(len(requests))):
            request = requests[slot]
            if request.done:
                if isinstance(
                    request.owner.error, DeviceError
                ):  # NaN left in a cache would reach the slot's next request
                    self.verifier.backend.clear_slot(slot)
                self.leave(request)

    def _search(self, search: BeamSearch, verdicts: list[Verdict]) -> None:
        slots = {beam: self.active.index(beam) for beam in search.beams}
        logits = {beam: found[0] for beam, slot in slots.items() if (found := verdicts[slot].logits) is not None}
        for source, target in search.advance(logits):
            self.verifier.fork(slots[source], slots[target], source.position)

    def finish(self, requests: Sequence[Request]) -> None:
        """Decode requests without beams to their end, on a loop that nobody shares."""
        waiting = list(requests)
        while waiting or self.active:
            joining, waiting = waiting[: self.free_slots], waiting[self.free_slots :]
            if joining:
                self.join(joining)
            self.step()
        for request in requests:
            if request.error is not None:
                raise request.error

    def _draft(self) -> list[list[int]]:
        allowed = [self._most_drafted(request) for request in self.active]
        if self.drafter is None or not any(allowed):
            return [[] for _ in self.active]
        start = perf_counter()
        drafts = self.drafter.draft(self.active, allowed)
        spent = perf_counter() - start
        lengths: list[int | None] = []
        for request, draft in zip(self.active, drafts, strict=True):
            if request.options.draft_length != "auto":
                lengths.append(len(draft.tokens))
            else:  # relaxed output depends on what is drafted, so it must not follow the machine's timing
                lengths.append(min(draft.firm, len(draft.tokens)) if request.options.beta > 1 else None)
        chosen = self.policy.choose(drafts, lengths, spent)
        return [draft.tokens[:length] for draft, length in zip(drafts, chosen, strict=True)]

    def _most_drafted(self, request: Request) -> int:
        if request.parent is not None:
            return 0
        most = min(self.verifier.limits.draft_length, request.rules.most_tokens - request.position - 1)
        return most if request.options.draft_length == "auto" else min(most, request.options.draft_length)


def _row(request: Request, draft: list[int]) -> Row:
    if request.parent is not None:  # a beam's rules apply to log-probabilities, and so after the pass
        return Row(request.history[-1:], request.position, wants_logits=True)
    edits, options = request.rules.edits_along(request.history, draft), request.options
    return Row([request.history[-1], *draft], request.position, edits, options.do_sample or options.logprobs)


def _advance(request: Request, row: Row, verdict: Verdict) -> None:
    try:
        tokens = accept(request, row, verdict)
    except SpecDecError as error:
        request.fail(error.with_traceback(None))
        return
    if request.options.logprobs and verdict.logits is not None:
        request.logprobs += log_softmax(verdict.logits[: len(tokens)])[range(len(tokens)), tokens].tolist()
    request.state_row = verdict.state_row + len(tokens) - 1
    request.stats.drafted += len(row.tokens) - 1
    request.stats.accepted += len(tokens) - (tokens != row.tokens[1 : len(tokens) + 1])
    request.extend(tokens)
