"""Which waiting requests join the batch before a step, so that no call makes another wait for long.

- The request whose turn it is goes first, whatever its length. The shortest of the others follow, up to a budget.
- A call with nothing running comes before one with something, and takes a slot from a call that has many.
- While a far smaller call is running, a large one's encoding gets no more time than the steps do.
- Others overtake beams that do not fit, but only for as long as that cannot keep the beams waiting for ever.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from specdec.runtime.loop.request import Caller, Request
from specdec.runtime.scheduling.queue import RequestQueue

_FAR_SMALLER = 4  # times fewer source tokens


class Admitted(NamedTuple):
    joining: list[Request]
    evicted: list[Request]  # to make room; they start again later


class Admission:
    def __init__(self, queue: RequestQueue, slots: int, token_budget: int) -> None:
        """`token_budget` is how many source tokens may be encoded before a step, besides the first request's."""
        self._queue = queue
        self._slots = slots
        self._token_budget = token_budget
        self._owed_to_steps = 0.0  # seconds for which steps must run, to have had as long as the last encoding

    def count_encoding(self, seconds: float) -> None:
        if self._owed_to_steps <= 0:  # added up, the small calls' own encoding could shut a large call out
            self._owed_to_steps = seconds

    def count_step(self, seconds: float) -> None:
        self._owed_to_steps -= seconds

    def admit(self, running: Sequence[Request]) -> Admitted:
        """Take the joining requests out of the queue. The lock must be held."""
        admitted = Admitted([], [])
        staying = list(running)
        held: Counter[Caller] = Counter()  # slots
        for request in running:
            held[request.caller] += request.slots_needed
        free = self._slots - held.total()
        if free == 0 and len(held) == len(running):  # and no call has a request to spare
            return admitted

        line = self._line_up(held)
        allowed_call_size = self._allowed_call_size(running)
        budget = self._token_budget
        passed_over = None  # the request whose turn it is, if it cannot join
        allowed_steps = math.inf  # in steps
        while line:
            caller = line.popleft()
            request = caller.waiting[0]
            tokens = request.source.encoded_length if admitted.joining else 0  # the first is outside the budget
            may_join = (
                tokens <= budget
                and caller.source_tokens <= allowed_call_size
                and request.most_steps_left <= allowed_steps
            )
            if may_join and request.slots_needed > free and not held[caller]:
                for evicted in _to_evict(staying, held, request.slots_needed, free):
                    staying.remove(evicted)
                    admitted.evicted.append(evicted)
                    held[evicted.caller] -= evicted.slots_needed
                    free += evicted.slots_needed
            if may_join and request.slots_needed <= free:
                admitted.joining.append(self._queue.take(caller))
                request.overtook = passed_over is not None
                held[caller] += request.slots_needed
                free -= request.slots_needed
                budget -= tokens
                if caller.waiting:
                    line.append(caller)
            elif passed_over is None and not admitted.joining:
                passed_over = request
                allowed_steps = self._allowed_steps(request, running, free)
        return admitted

    def _line_up(self, held: Counter[Caller]) -> deque[Caller]:
        callers = sorted(self._queue.in_turn(), key=lambda caller: caller in held)
        others = sorted(callers[1:], key=lambda caller: (caller in held, caller.waiting[0].source.encoded_length))
        return deque([*callers[:1], *others])

    def _allowed_call_size(self, running: Sequence[Request]) -> float:
        """In source tokens, of those that may have a source encoded now."""
        if self._owed_to_steps <= 0 or not running:
            return math.inf
        return _FAR_SMALLER * min(request.caller.source_tokens for request in running)

    def _allowed_steps(self, waiting: Request, running: Sequence[Request], free: int) -> float:
        """Any request may overtake, until only overtakers are in the way. Then it must end no later than they may."""
        overtakers = [request for request in running if request.overtook]
        if not free < waiting.slots_needed <= free + sum(request.slots_needed for request in overtakers):
            return math.inf
        return max(request.most_steps_left for request in overtakers)


def _to_evict(running: Sequence[Request], held: Counter[Caller], needed: int, free: int) -> list[Request]:
    """The newest requests of the call with most slots, if it keeps as many as are `needed`; otherwise none.

    A call keeps its oldest, which is the one that a stream follows, so no text that was sent is ever taken back.
    """
    ((richest, slots),) = held.most_common(1)
    evicted = []
    for request in reversed(running):
        if request.caller is richest and free < needed:
            evicted.append(request)
            free += request.slots_needed
            slots -= request.slots_needed
    return evicted if free >= needed and slots >= needed else []
