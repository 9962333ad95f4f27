"""Write the transcripts of recordings that are decoded together: each to its own file, or all in order to a stream."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from specdec.engines.storage import replacing
from specdec.runtime import Segment, SpecDecError, Transcript
from specdec.runtime.records.files import standard_input
from specdec.runtime.result import TranscriptUpdate
from specdec.runtime.speech.formats import TextFormat, as_plain_values, lines_of
from specdec.tools.jobs.ledger import Fingerprint, Ledger, fingerprint
from specdec.tools.jobs.recordings import Input
from specdec.tools.terminal import write_safely

Outcome = tuple[Input, Transcript | SpecDecError]


@dataclass(frozen=True)
class OutputFormat:
    kind: TextFormat | Literal["json"]
    max_line_width: int

    def of_segments(self, segments: Iterable[Segment], duration: float) -> Iterator[bytes]:
        assert self.kind != "json"
        return map(_encoded, lines_of(segments, self.kind, self.max_line_width, duration))

    def of_transcript(self, name: str, transcript: Transcript) -> bytes:
        if self.kind == "json":
            return _encoded(json.dumps({"file": name} | as_plain_values(transcript), ensure_ascii=False) + "\n")
        return b"".join(self.of_segments(transcript.segments, transcript.duration))


class StreamWriter:
    """Writes in input order. The first unfinished recording is written as it is decoded, and the others wait."""

    def __init__(self, inputs: Sequence[Input], output_format: OutputFormat, write: Callable[[bytes], None]) -> None:
        self.inputs = inputs
        self._format = output_format
        self._write = write
        self._waiting: defaultdict[int, deque[TranscriptUpdate]] = defaultdict(deque)

    def recordings(self) -> Iterator[str | BinaryIO]:
        return map(_audio, self.inputs)

    def write(self, updates: Iterator[TranscriptUpdate]) -> Iterator[Outcome]:
        for index, each in enumerate(self.inputs):
            yield each, self._write_one(index, updates)
            del self._waiting[index]

    def _write_one(self, index: int, updates: Iterator[TranscriptUpdate]) -> Transcript | SpecDecError:
        update = self._next_update(index, updates)

        def segments() -> Iterator[Segment]:
            nonlocal update
            yield from update.segments
            while update.outcome is None:
                update = self._next_update(index, updates)
                yield from update.segments

        if self._format.kind == "json":
            deque(segments(), maxlen=0)
            if isinstance(update.outcome, Transcript):
                self._write(self._format.of_transcript(self.inputs[index].name, update.outcome))
        elif update.segments or not isinstance(update.outcome, SpecDecError):  # an unreadable file gets no header
            for piece in self._format.of_segments(segments(), update.duration):
                self._write(piece)
        assert update.outcome is not None
        return update.outcome

    def _next_update(self, index: int, updates: Iterator[TranscriptUpdate]) -> TranscriptUpdate:
        while not self._waiting[index]:
            update = next(updates)
            self._waiting[update.index].append(update)
        return self._waiting[index].popleft()


class FileWriter:
    """Writes a recording's file as soon as the recording is complete. No file is open until then."""

    def __init__(self, inputs: dict[Path, Input], output_format: OutputFormat, ledger: Ledger | None) -> None:
        self.inputs = list(inputs.values())
        self._outputs = list(inputs)
        self._format = output_format
        self._ledger = ledger
        self._fingerprints: dict[int, Fingerprint] = {}  # of the open recordings

    def recordings(self) -> Iterator[str | BinaryIO]:
        """Take each fingerprint before its recording is read, so that a later change makes the output outdated."""
        for index, each in enumerate(self.inputs):
            if self._ledger is not None and each.status is not None:
                with suppress(OSError):  # transcribing it will report the error
                    self._fingerprints[index] = fingerprint(each.name)
            yield _audio(each)

    def write(self, updates: Iterator[TranscriptUpdate]) -> Iterator[Outcome]:
        for update in updates:
            if (outcome := update.outcome) is None:
                continue
            each, recording = self.inputs[update.index], self._fingerprints.pop(update.index, None)
            if isinstance(outcome, Transcript):
                self._save(self._outputs[update.index], self._format.of_transcript(each.name, outcome), recording)
            yield each, outcome

    def _save(self, output: Path, content: bytes, recording: Fingerprint | None) -> None:
        if is_pipe_or_device(output):
            with output.open("wb") as stream:
                write_safely(content, stream)
            return
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output.resolve()) as file:  # through a symbolic link
            file.write(content)
        if self._ledger is not None and recording is not None:
            self._ledger.add(output, content, recording)


def is_pipe_or_device(output: Path) -> bool:
    return output.exists() and not output.is_file() and not output.is_dir()


def _audio(each: Input) -> str | BinaryIO:
    return standard_input() if each.name == "-" else each.name


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
