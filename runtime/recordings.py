"""Transcribe many recordings in one call, so that their windows share a batch.

Recordings are opened one after another, until they have enough windows to fill the batch. One recording counts for at
most half of the batch, so a long one leaves room for those after it.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import count

from specdec.engines.errors import InputError, RequestTimeoutError, SpecDecError
from specdec.runtime.calls import Call
from specdec.runtime.result import Transcript, TranscriptUpdate
from specdec.runtime.scheduling.scheduler import Scheduler
from specdec.runtime.scheduling.threads import Ready
from specdec.runtime.speech.transcription import Transcription

Updates = Generator[TranscriptUpdate, None, None]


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
                task = new_task()
                with closing(task.reading()) as steps:
                    for _ in steps:
                        yield from recordings.advance()
            except (InputError, RequestTimeoutError) as error:
                yield TranscriptUpdate(index, 0.0, [], error.with_traceback(None))
                continue
            recordings.add(index, task)
            yield TranscriptUpdate(index, task.duration, [])
            yield from recordings.advance()
            while recordings.fill_the_batch():
                yield from recordings.wait()
        while recordings.tasks:
            yield from recordings.wait()
    finally:
        call.caller.cancelled = True
        for task in recordings.tasks.values():
            task.close()


class _OpenRecordings:
    def __init__(self, call: Call) -> None:
        self.tasks: dict[int, Transcription] = {}  # by index
        self._call = call
        self._windows = 1  # in the whole batch

    def add(self, index: int, task: Transcription) -> None:
        self.tasks[index] = task
        self._windows = task.batching.most

    def fill_the_batch(self) -> bool:
        return sum(map(self._share, self.tasks.values())) >= self._windows

    def wait(self) -> Iterator[TranscriptUpdate]:
        """Run steps until a window has finished, and then advance."""
        checks = [task.ready_check() for task in self.tasks.values()]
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

        spare = max(self._windows - sum(map(self._share, self.tasks.values())), 0)
        for task in self.tasks.values():
            windows = min(self._share(task) + spare, task.parallel_windows)
            spare -= windows - self._share(task)
            task.batching = task.batching._replace(most=windows)
        self._call.submit(list(self.tasks.values()))
        return iter(updates)

    def _share(self, task: Transcription) -> int:
        return min(task.parallel_windows, max(self._windows // 2, 1))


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
                    raise type(outcome)(f"Recording {update.index}: {outcome}")
                raise outcome
            if outcome is not None:
                outcomes[update.index] = outcome
    return [outcomes[index] for index in range(len(outcomes))]
