"""The requests that wait for slots. Calls take turns, so that a large batch does not hold up a lone request."""

from collections import deque
from collections.abc import Iterator, Sequence

from specdec.runtime.loop.request import Request


class RequestQueue:
    """Not thread-safe: the scheduler's lock guards it."""

    def __init__(self) -> None:
        self._calls: dict[object, deque[Request]] = {}  # the one whose turn is next comes first

    def __len__(self) -> int:
        """Calls, of which some may have been cancelled."""
        return len(self._calls)

    def __iter__(self) -> Iterator[Request]:
        return (request for requests in self._calls.values() for request in requests)

    def live_calls(self) -> int:
        return sum(not requests[-1].done for requests in self._calls.values())

    def add(self, call: object, requests: Sequence[Request]) -> None:
        self._calls.setdefault(call, deque()).extend(requests)

    def drop_cancelled(self) -> None:
        self._calls = {call: requests for call, requests in self._calls.items() if not requests[-1].done}

    def take(self, free_slots: int) -> list[Request]:
        """One request from each call in turn, until the next does not fit."""
        taken = []
        while self._calls:
            call, requests = next(iter(self._calls.items()))
            request = requests[0]
            if not request.done:
                if request.slots_needed > free_slots:
                    break
                free_slots -= request.slots_needed
                taken.append(request)
            requests.popleft()
            del self._calls[call]
            if requests:
                self._calls[call] = requests  # at the back
        return taken

    def clear(self) -> None:
        self._calls.clear()
