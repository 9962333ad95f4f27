"""The queue of calls, and the choice of which requests join the batch, so that no call delays another for long.

- The request whose turn it is goes first, whatever its length. The shortest of the others follow, up to a token budget.
- A call with no running request goes before a call that has one, and may take a slot from a call that has many.
- While a far smaller call is running, a large call's encoding gets no more time than the steps do.
- Small requests may overtake a beam request that does not fit, but only as long as that cannot starve it.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from specdec.runtime.loop.request import Caller, Request

_FAR_SMALLER = 4  # a call is far smaller than another if it has this many times fewer source tokens


class RequestQueue:
    """The calls that wait for slots, in the order of their turns. The scheduler's lock guards every change."""

    def __init__(self) -> None:
        self._callers: dict[Caller, None] = {}  # an ordered set

    def __len__(self) -> int:
        """Count the calls, including finished ones that have not been dropped yet."""
        return len(self._callers)

    def __iter__(self) -> Iterator[Request]:
        return (request for caller in list(self._callers) for request in list(caller.waiting))

    def live_calls(self) -> int:
        return sum(map(_is_live, list(self._callers)))

    def waiting_callers(self) -> Iterator[Caller]:
        return (caller for caller in list(self._callers) if caller.waiting and not caller.cancelled)

    def has_other_than(self, caller: Caller | None) -> bool:
        """Check whether another call has requests waiting."""
        return any(each is not caller for each in self.waiting_callers())

    def add(self, caller: Caller, requests: Sequence[Request] = ()) -> None:
        self._callers.setdefault(caller)
        caller.waiting.extend(requests)

    def put_back(self, request: Request) -> None:
        self._callers.setdefault(request.caller)
        request.caller.waiting.appendleft(request)

    def drop_finished(self) -> None:
        for caller in list(self._callers):
            while caller.waiting and caller.waiting[0].is_done():
                caller.waiting.popleft()
            if not _is_live(caller):
                del self._callers[caller]

    def in_turn(self) -> list[Caller]:
        """Get the calls that have a request to start."""
        self.drop_finished()
        return [caller for caller in self._callers if caller.waiting]

    def take(self, caller: Caller) -> Request:
        """Take a call's first request. If the call has more, it goes to the back of the queue."""
        request = caller.waiting.popleft()
        del self._callers[caller]
        if caller.waiting:
            self._callers[caller] = None
        return request

    def clear(self) -> None:
        for caller in self._callers:
            caller.waiting.clear()
        self._callers.clear()


def _is_live(caller: Caller) -> bool:
    return not caller.cancelled and (caller.preparing or any(not request.is_done() for request in caller.waiting))


class Admitted(NamedTuple):
    joining: list[Request]
    evicted: list[Request]  # to make room; they start again later


class Admission:
    def __init__(self, queue: RequestQueue, slots: int, token_budget: int) -> None:
        """`token_budget` is how many source tokens may be encoded before a step, besides the first request's."""
        self._queue = queue
        self._slots = slots
        self._token_budget = token_budget
        self._step_debt = 0.0  # seconds that steps must still run, to match the last encoding

    def count_encoding(self, seconds: float) -> None:
        if self._step_debt <= 0:  # do not add up: small calls' encoding could then starve a large call
            self._step_debt = seconds

    def count_step(self, seconds: float) -> None:
        self._step_debt -= seconds

    def admit(self, running: Sequence[Request]) -> Admitted:
        """Take the joining requests out of the queue. The lock must be held."""
        admitted = Admitted([], [])
        staying = list(running)
        held: Counter[Caller] = Counter()  # slots
        for request in running:
            held[request.caller] += request.slots_needed
        free = self._slots - held.total()
        if free == 0 and len(held) == len(running):  # the batch is full, and no call has a request to spare
            return admitted

        line = self._line_up(held)
        allowed_call_size = self._allowed_call_size(running)
        budget = self._token_budget
        passed_over = None  # the request whose turn it is, if it cannot join
        allowed_steps = math.inf
        while line:
            caller = line.popleft()
            request = caller.waiting[0]
            tokens = request.source.encoded_length if admitted.joining else 0  # the first is outside the budget
            may_join = tokens <= budget and caller.size <= allowed_call_size and request.max_steps_left <= allowed_steps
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
        """Get the size, in source tokens, of the largest call that may have a source encoded now."""
        if self._step_debt <= 0 or not running:
            return math.inf
        return _FAR_SMALLER * min(request.caller.size for request in running)

    def _allowed_steps(self, waiting: Request, running: Sequence[Request], free: int) -> float:
        """Get the most steps that a request may need if it is to overtake `waiting`.

        There is no limit until only earlier overtakers keep `waiting` out. From then on, a new overtaker must end no
        later than they do.
        """
        overtakers = [request for request in running if request.overtook]
        if not free < waiting.slots_needed <= free + sum(request.slots_needed for request in overtakers):
            return math.inf
        return max(request.max_steps_left for request in overtakers)


def _to_evict(running: Sequence[Request], held: Counter[Caller], needed: int, free: int) -> list[Request]:
    """Choose the newest requests of the call with the most slots, provided that it keeps at least `needed` slots.

    A call keeps its oldest request, which is the one that a stream follows, so no streamed text is ever taken back.
    """
    ((largest, slots),) = held.most_common(1)
    evicted = []
    for request in reversed(running):
        if request.caller is largest and free < needed:
            evicted.append(request)
            free += request.slots_needed
            slots -= request.slots_needed
    return evicted if free >= needed and slots >= needed else []
