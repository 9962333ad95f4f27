"""The self-test's report. It is saved after every check, so that a crash in a library loses nothing."""

from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Literal, TypeVar

import msgspec

from specdec.engines.errors import SpecDecError
from specdec.engines.storage import replacing

Status = Literal["passed", "failed", "not run"]
Made = TypeVar("Made")


class CheckError(SpecDecError):
    """A check gave a wrong result."""


class NotRunError(SpecDecError):
    """A check cannot be made here."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


class Check(msgspec.Struct):
    subject: str  # the driver, training, or a back end
    name: str
    status: Status
    detail: str
    seconds: float


class StepTime(msgspec.Struct):
    backend: str
    model: str
    batch: int
    width: int
    milliseconds: float  # the median time of a verifier call, including the host's work


class Evidence(msgspec.Struct):
    version: str
    device: str
    machine: dict[str, str]  # as `specdec doctor` describes it
    finished: bool = False
    checks: list[Check] = []
    steps: list[StepTime] = []


class Examiner:
    """Runs checks and records their results. It starts no check after `seconds`."""

    def __init__(self, evidence: Evidence, path: Path, seconds: float, show: Callable[[Check], None]) -> None:
        self.evidence = evidence
        self._path = path
        self._deadline = monotonic() + seconds
        self._show = show
        self.save()

    def check(self, subject: str, name: str, work: Callable[[], Made]) -> Made | None:
        """Run one check, and return its value if it passes. Any exception is recorded as a failure, and not raised."""
        start = monotonic()
        if start > self._deadline:
            self.note(subject, name, "not run", "Time ran out. For more time, pass --minutes.")
            return None
        try:
            made = work()
        except NotRunError as error:
            self.note(subject, name, "not run", str(error))
        except Exception as error:
            detail = str(error) if isinstance(error, SpecDecError) else repr(error)
            self.note(subject, name, "failed", detail, monotonic() - start)
        else:
            self.note(subject, name, "passed", "", monotonic() - start)
            return made
        return None

    def note(self, subject: str, name: str, status: Status, detail: str, seconds: float = 0.0) -> None:
        self.evidence.checks.append(Check(subject, name, status, detail, round(seconds, 2)))
        self._show(self.evidence.checks[-1])
        self.save()

    def save(self) -> None:
        with replacing(self._path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self.evidence)) + b"\n")
