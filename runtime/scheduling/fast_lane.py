"""On a CPU, a step takes as long as all its rows together, so a short request would pay for costly ones at every token.

Short requests therefore take the first slots. While the whole batch's steps are far slower than theirs would be, they
step alone for up to half the time. On a GPU more rows cost little, and there is no such lane.
"""

from collections.abc import Sequence

from specdec.runtime.loop.request import Request
from specdec.runtime.loop.step import Loop

_SHORT_CALL = 128  # source tokens
_FAR_SLOWER = 8  # times; below this, sharing a step is better for all


class FastLane:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._is_open = not loop.verifier.slots.backend.is_gpu
        self._whole_step = 0.0  # seconds, of the latest
        self._spent_since = 0.0

    def join(self, requests: Sequence[Request]) -> None:
        if short := [request for request in requests if self._is_short(request)]:
            self._loop.join_in_front(short)
        if others := [request for request in requests if request not in short]:
            self._loop.join(others)

    def has_the_next_step(self) -> bool:
        loop = self._loop
        if not 0 < loop.front < len(loop.hypotheses) or self._spent_since >= self._whole_step:
            return False
        return self._whole_step > _FAR_SLOWER * loop.planner.costs.seconds(loop.front, 1)

    def count_step(self, seconds: float, front_only: bool) -> None:
        if front_only:
            self._spent_since += seconds
        else:
            self._whole_step = seconds
            self._spent_since = 0.0

    def _is_short(self, request: Request) -> bool:
        return self._is_open and request.slots_needed == 1 and request.caller.source_tokens <= _SHORT_CALL
