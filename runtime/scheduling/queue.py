"""The calls that wait for slots, in the order of their turns. admission.py decides who gets one."""

from collections.abc import Iterator, Sequence

from specdec.runtime.loop.request import Caller, Request


class RequestQueue:
    """The scheduler's lock guards every change."""

    def __init__(self) -> None:
        self._callers: dict[Caller, None] = {}  # an ordered set

    def __len__(self) -> int:
        """Calls, of which some may be over."""
        return len(self._callers)

    def __iter__(self) -> Iterator[Request]:
        return (request for caller in list(self._callers) for request in list(caller.waiting))

    def live_calls(self) -> int:
        return sum(map(_is_live, list(self._callers)))

    def has_other_than(self, caller: Caller | None) -> bool:
        """Whether another call has requests waiting."""
        return any(each is not caller and each.waiting and not each.has_left for each in list(self._callers))

    def add(self, caller: Caller, requests: Sequence[Request] = ()) -> None:
        self._callers.setdefault(caller)
        caller.waiting.extend(requests)

    def put_back(self, request: Request) -> None:
        self._callers.setdefault(request.caller)
        request.caller.waiting.appendleft(request)

    def drop_finished(self) -> None:
        for caller in list(self._callers):
            while caller.waiting and caller.waiting[0].done:
                caller.waiting.popleft()
            if not _is_live(caller):
                del self._callers[caller]

    def in_turn(self) -> list[Caller]:
        """Those with a request to start."""
        self.drop_finished()
        return [caller for caller in self._callers if caller.waiting]

    def take(self, caller: Caller) -> Request:
        """Its first request. If it has more, it goes to the back."""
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
    return not caller.has_left and (caller.preparing or any(not request.done for request in caller.waiting))
