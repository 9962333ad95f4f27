"""Transcribe many recordings in one call, so that their windows share a batch.

Recordings are opened one after another, until they have enough windows to fill the batch. One recording counts for at
most half of the batch, so a long one leaves room for those after it. With a timeout only one is open at a time, since
the others would use up its time.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from math import inf
from time import monotonic

from specdec.engines.errors import InputError, RequestTimeoutError, SpecDecError
from specdec.runtime.calls import Call
from specdec.runtime.result import Transcript, TranscriptUpdate
from specdec.runtime.scheduling.scheduler import Scheduler
from specdec.runtime.scheduling.threads import Ready
from specdec.runtime.speech.transcription import Transcription

Updates = Generator[TranscriptUpdate, None, None]

_TURN_SECONDS = 0.2  # on a CPU, reading a long recording takes turns of this length with decoding the open ones


def transcribe_together(scheduler: Scheduler, inputs: Iterator[Callable[[], Transcription]]) -> Updates:
    # A GPU goes on decoding while this thread reads the next recording and computes its features.
    call = Call(scheduler, is_async=scheduler.on_gpu)
    recordings = _OpenRecordings(call)
    try:
        scheduler.reserve(call.caller)
        for index in count():
            try:  # reading the next input may fail too
                if (new_task := next(inputs, None)) is None:
                    break
                scheduler.require_open()
                task = new_task()
                yield from recordings.read(task)
            except (InputError, RequestTimeoutError) as error:
                yield TranscriptUpdate(index, 0.0, [], error.with_traceback(None))
                continue
            recordings.add(index, task)
            yield TranscriptUpdate(index, task.duration, [])
            yield from recordings.advance()
            while recordings.is_full():
                yield from recordings.wait()
        while recordings.tasks:
            yield from recordings.wait()
    finally:
        call.caller.cancelled = True
        for task in recordings.tasks.values():
            task.close()
        call.close()


class _OpenRecordings:
    def __init__(self, call: Call) -> None:
        self.tasks: dict[int, Transcription] = {}  # by index
        self._call = call
        self._batch_size = 1  # in windows

    def read(self, task: Transcription) -> Iterator[TranscriptUpdate]:
        """Read a new recording, and meanwhile go on with the open ones."""
        turn_ends = monotonic() + _TURN_SECONDS
        with closing(task.reading()) as steps:
            for _ in steps:
                yield from self.advance()
                if monotonic() > turn_ends and not self._call.scheduler.on_gpu:
                    until = monotonic() + _TURN_SECONDS
                    while self.tasks and monotonic() < until:
                        yield from self.wait(until)
                    turn_ends = monotonic() + _TURN_SECONDS

    def add(self, index: int, task: Transcription) -> None:
        self.tasks[index] = task
        self._batch_size = task.batching.max_windows

    def is_full(self) -> bool:
        if any(task.timeout is not None for task in self.tasks.values()):
            return True
        return sum(map(self._share, self.tasks.values())) >= self._batch_size

    def wait(self, until: float = inf) -> Iterator[TranscriptUpdate]:
        """Run steps until a window has finished or the time has come, and then advance."""
        checks = [lambda: monotonic() > until, *(task.ready_check() for task in self.tasks.values())]
        self._call.scheduler.run_until(partial(_any_holds, checks), self._call.caller)
        return self.advance()

    def advance(self) -> Iterator[TranscriptUpdate]:
        """Take the segments of the finished windows, and submit new windows in their place."""
        updates = []
        for index, task in list(self.tasks.items()):
            outcome: Transcript | SpecDecError | None
            try:
                segments, outcome = task.new_pieces()
            except SpecDecError as error:
                segments, outcome = [], error.with_traceback(None)  # a traceback would keep the requests alive
            if outcome is not None:
                self._call.submit([self.tasks.pop(index)])  # so that the call forgets it
            if segments or outcome is not None:
                updates.append(TranscriptUpdate(index, task.duration, segments, outcome))

        spare = max(self._batch_size - sum(map(self._share, self.tasks.values())), 0)
        for task in self.tasks.values():
            windows = min(self._share(task) + spare, task.parallel_windows)
            spare -= windows - self._share(task)
            task.batching = task.batching._replace(max_windows=windows)
        self._call.submit(list(self.tasks.values()))
        return iter(updates)

    def _share(self, task: Transcription) -> int:
        return min(task.parallel_windows, max(self._batch_size // 2, 1))


def _any_holds(checks: list[Ready]) -> bool:
    return any(check() for check in checks)


def collect_outcomes(updates: Updates, return_exceptions: bool) -> list[Transcript | SpecDecError]:
    """Get the recordings' outcomes in order. Unless `return_exceptions` is set, raise the first error at once."""
    outcomes = {}
    with closing(updates):
        for update in updates:
            outcome = update.outcome
            if isinstance(outcome, SpecDecError) and not return_exceptions:
                if isinstance(outcome, InputError | RequestTimeoutError):
                    raise outcome.prefixed(f"Recording {update.index}")
                raise outcome
            if outcome is not None:
                outcomes[update.index] = outcome
    return [outcomes[index] for index in range(len(outcomes))]
