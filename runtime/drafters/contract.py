"""What the loop asks of a drafter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from specdec.runtime.loop.request import Request


@dataclass(slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token is accepted, with all before it
    firm: int = 0  # how many to verify when the choice may depend on nothing but the request itself


class Drafter(Protocol):
    def draft(self, requests: Sequence[Request], lengths: Sequence[int]) -> list[Draft]:
        """A draft of at most its length for each request, in slot order."""
