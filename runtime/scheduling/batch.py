"""The running batch: which hypothesis holds which slot of the KV cache.

Row i of every pass uses slot i, so the slots in use are always the first ones. When a hypothesis leaves, the last one
moves into its slot. The first `fast_slots` of them are the fast lane, which can step alone (see batcher.py).
"""

from collections.abc import Sequence
from time import perf_counter

from specdec.engines.errors import DeviceError
from specdec.engines.verifier.contract import Verifier
from specdec.runtime.drafting.planner import Planner
from specdec.runtime.loop.request import Hypothesis, Request
from specdec.runtime.loop.step import step


class Batch:
    """Requests join and leave between steps, and each advances at its own pace."""

    def __init__(self, verifier: Verifier, planner: Planner) -> None:
        self.verifier = verifier
        self.planner = planner
        self.requests: list[Request] = []
        self.hypotheses: list[Hypothesis] = []  # by slot
        self.fast_slots = 0

    @property
    def free_slots(self) -> int:
        return len(self.verifier.slots) - len(self.hypotheses)

    def step(self) -> None:
        step(self.requests, self.hypotheses, self.planner, self.verifier)
        self.release_finished()

    def fast_requests(self) -> list[Request]:
        return [request for request in self.requests if request.search.hypotheses[0].slot < self.fast_slots]

    def step_fast_lane(self) -> None:
        """Step only the requests in the fast lane."""
        if self.planner.neural is not None:
            self.planner.neural.keep_states(self.hypotheses)
        step(self.fast_requests(), self.hypotheses[: self.fast_slots], self.planner, self.verifier)
        self.release_finished()

    def join(self, requests: Sequence[Request]) -> None:
        """Encode the requests' sources, and give each of their hypotheses a slot."""
        self._encode(requests, len(self.hypotheses))
        for request in requests:
            self._take_slot(request.search.hypotheses[0])
        for request in requests:
            first, *others = request.search.hypotheses
            for hypothesis in others:
                self._take_slot(hypothesis)
                self.verifier.slots.copy(first.slot, hypothesis.slot, position=0)
        self.requests += requests

    def join_fast_lane(self, requests: Sequence[Request]) -> None:
        """Join requests without beams to the fast lane. The hypotheses that held those slots move to the end."""
        end = self.fast_slots + len(requests)
        displaced = self.hypotheses[self.fast_slots : end]
        self.hypotheses[self.fast_slots : end] = [request.search.hypotheses[0] for request in requests]
        for hypothesis in displaced:
            self.hypotheses.append(hypothesis)
            self._move(hypothesis, len(self.hypotheses) - 1)
        for slot in range(self.fast_slots, end):
            self.hypotheses[slot].slot = slot
        self._encode(requests, self.fast_slots)
        self.fast_slots = end
        self.requests += requests

    def release_finished(self) -> None:
        """Free the slots of the requests that have ended, failed or been cancelled."""
        if finished := [request for request in self.requests if request.is_done()]:
            self.release(finished)

    def release(self, requests: Sequence[Request]) -> None:
        leaving = []
        for request in requests:
            self.requests.remove(request)
            leaving += request.search.hypotheses
            if request.search.outputs:
                self.planner.observe_end(request.search.hypotheses[0])
            if isinstance(request.error, DeviceError):  # a NaN left in a cache would reach the slot's next request
                for hypothesis in request.search.hypotheses:
                    self.verifier.slots.clear(hypothesis.slot)
        # Start from the last slot, so that no hypothesis is moved just before it leaves.
        for hypothesis in sorted(leaving, key=lambda hypothesis: hypothesis.slot, reverse=True):
            self._free_slot(hypothesis.slot)

    def run(self, requests: Sequence[Request]) -> None:
        """Decode requests without beams to their end, with no scheduler. Raise the error of any that fails."""
        waiting = list(requests)
        while waiting or self.requests:
            if joining := waiting[: self.free_slots]:
                self.join(joining)
                del waiting[: len(joining)]
            self.step()
        for request in requests:
            if request.error is not None:
                raise request.error

    def abandon(self) -> None:
        """Forget every request, without touching the caches."""
        self.requests.clear()
        self.hypotheses.clear()
        self.fast_slots = 0

    def close(self) -> None:
        self.abandon()
        self.verifier.slots.backend.close()

    def _encode(self, requests: Sequence[Request], first_slot: int) -> None:
        start = perf_counter()
        self.verifier.encode([request.source for request in requests], first_slot)
        seconds = perf_counter() - start
        for request in requests:
            request.stats.encode_seconds = seconds

    def _take_slot(self, hypothesis: Hypothesis) -> None:
        hypothesis.slot = len(self.hypotheses)
        self.hypotheses.append(hypothesis)

    def _free_slot(self, slot: int) -> None:
        if slot < self.fast_slots:  # keep the fast lane in one piece, by moving its own last hypothesis in first
            self.fast_slots -= 1
            self._move(self.hypotheses[self.fast_slots], slot)
            slot = self.fast_slots
        last = self.hypotheses.pop()
        if slot < len(self.hypotheses):
            self._move(last, slot)

    def _move(self, hypothesis: Hypothesis, slot: int) -> None:
        if hypothesis.slot != slot:
            self.verifier.slots.copy(hypothesis.slot, slot, hypothesis.position)
            hypothesis.slot = slot
            self.hypotheses[slot] = hypothesis
