"""The copy drafter (Aggressive Decoding): continue the longest match of the output's end in the source."""

from collections import defaultdict
from collections.abc import Sequence

from specdec.runtime.drafters.contract import Draft
from specdec.runtime.loop.request import Request

_LONG = 8  # longer matches are no more likely to go on
_HOPELESS = 0.02  # a token this unlikely to be accepted never pays for its place in an "auto" step
_MEMORY = 500  # observations that a rate reflects

# (tokens matched, whether other places match as well and go on differently, whether the request has been copying)
Situation = tuple[int, bool, bool]


class _Tracker:
    """Where one request's output matches its source."""

    def __init__(self, request: Request) -> None:
        self.source = request.source
        self.places: dict[int, list[int]] = defaultdict(list)
        for index, token in enumerate(self.source[:-1]):
            self.places[token].append(index + 1)
        self.matches: dict[int, int] = {}  # the index that follows a match -> its length
        self.cursor = request.prefix_length  # the index to copy from
        self.situation: Situation = (0, False, True)
        self.seen = 0
        self.hit_rate = 0.5

    def guess(self) -> int | None:
        return self.source[self.cursor] if self.cursor < len(self.source) else None

    def advance(self, token: int) -> None:
        self.hit_rate += 0.15 * ((token == self.guess()) - self.hit_rate)
        self.matches = {index: self.matches.get(index - 1, 0) + 1 for index in self.places.get(token, ())}
        longest = max(self.matches.values(), default=0)
        ties = [index for index, length in self.matches.items() if length == longest]
        # Text is mostly copied in order. With no match at all, the token probably replaced the one at the cursor.
        ahead = (index for index in ties if index > self.cursor)
        self.cursor = next(ahead, ties[-1] if ties else self.cursor + 1)
        contested = len(ties) > 1 and len({self.source[index] for index in ties}) > 1
        self.situation = (min(longest, _LONG), contested, self.hit_rate > 0.35)


class CopyDrafter:
    """It learns how often each situation goes on to be right, from all output, whether it was drafted or not."""

    def __init__(self) -> None:
        self._rates: dict[Situation, float] = {}
        self._counts: dict[Situation, int] = defaultdict(lambda: 4)  # the weight of the first guess

    def draft(self, requests: Sequence[Request], lengths: Sequence[int]) -> list[Draft]:
        return [self._draft(*pair) if pair[1] else Draft() for pair in zip(requests, lengths, strict=True)]

    def _rate(self, situation: Situation) -> float:
        if situation not in self._rates:
            matched, contested, copying = situation
            self._rates[situation] = (matched + 0.3) / (matched + 1.5) * (0.5 if contested or not copying else 1.0)
        return self._rates[situation]

    def _catch_up(self, request: Request) -> _Tracker:
        tracker: _Tracker = request.notes.get(self) or request.notes.setdefault(self, _Tracker(request))
        for token in request.history[tracker.seen + 1 :]:
            if request.rules.forced(tracker.seen) is None:
                situation, rate = tracker.situation, self._rate(tracker.situation)
                self._counts[situation] = min(self._counts[situation] + 1, _MEMORY)
                self._rates[situation] += ((token == tracker.guess()) - rate) / self._counts[situation]
                tracker.advance(token)
            tracker.seen += 1
        return tracker

    def _draft(self, request: Request, length: int) -> Draft:
        tracker, rules = self._catch_up(request), request.rules
        matched, contested, copying = tracker.situation
        floor = _HOPELESS if request.options.draft_length == "auto" and request.options.beta == 1 else 0.0
        draft = Draft(firm=2 * matched)
        history, cursor, chance = list(request.history), tracker.cursor, 1.0
        while len(draft.tokens) < length and cursor < len(request.source):
            token = rules.forced(len(history) - 1)
            if token is None:
                token = request.source[cursor]
                chance *= self._rate((matched, contested, copying))
                if chance < floor or rules.bans(history, token):
                    break
                cursor, matched, contested = cursor + 1, min(matched + 1, _LONG), False
            history.append(token)
            draft.tokens.append(token)
            draft.chances.append(chance)
            if token in rules.end_tokens:
                break
        return draft
