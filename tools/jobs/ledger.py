"""A record of the files that `specdec transcribe` has written, and of what each was made from, so that it can resume.

The ledger is JSON Lines. A line with a job's identity is followed by a line for each output of that job. A line is
appended after its output is in place, so a kill at any moment loses only that output's work.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from specdec.engines.bundle.files import describe_file
from specdec.engines.bundle.manifest import FileInfo
from specdec.engines.errors import InputError
from specdec.engines.storage import replacing
from specdec.tools.jobs.journal import changed_error, locking, progress_folder, unreadable_error

log = logging.getLogger("specdec")

FORMAT_VERSION = 1


class Fingerprint(msgspec.Struct, frozen=True):
    """Identifies a recording."""

    name: str
    content: FileInfo
    status: tuple[int, ...]  # while this is the same, the content need not be read again


class _Job(msgspec.Struct, frozen=True, tag="job"):
    format_version: int
    identity: dict[str, str]


class _Output(msgspec.Struct, frozen=True, tag="output"):
    name: str  # relative to the outputs' folder
    content: FileInfo
    recording: Fingerprint


class _Entry(NamedTuple):
    job: _Job
    output: _Output


_LINE = msgspec.json.Decoder(_Job | _Output)


def fingerprint(recording: str) -> Fingerprint:
    status = _status(recording)  # first, so that a change during the reading shows
    return Fingerprint(_as_unicode(recording), describe_file(Path(recording)), status)


class Ledger:
    def __init__(self, file: Path, identity: dict[str, str], outputs_name_recordings: bool) -> None:
        self._file = file
        self._depth = len(file.parent.parent.parts)
        self._job = _Job(FORMAT_VERSION, identity)
        self._outputs_name_recordings = outputs_name_recordings

    def restart(self, outputs: list[Path]) -> None:
        """Forget these outputs. Those of other jobs in the same folder are still known."""
        try:
            entries = self._read()
        except InputError:
            entries = {}
        for output in outputs:
            entries.pop(self._name(output), None)
        self._rewrite(entries)

    def resume(self, recordings: Mapping[Path, str]) -> set[Path]:
        """Take each output's recording, and return the outputs that are complete. Refuse those of other settings."""
        entries = self._read()
        complete: set[Path] = set()
        unknown, outdated, edited = [], [], []
        for output, recording in recordings.items():
            name = self._name(output)
            entry = entries.pop(name, None)
            if not output.is_file():
                continue
            if entry is None:
                unknown.append(output)
                continue
            self._require_same_job(entry.job)
            if (current := self._if_same(entry.output.recording, recording)) is None:
                outdated.append(output)
                continue
            entries[name] = _Entry(entry.job, _Output(name, entry.output.content, current))
            complete.add(output)
            if describe_file(output) != entry.output.content:
                edited.append(output)
        _warn("Outputs that have changed after the job wrote them, and that are kept", edited)
        _warn("Outputs that the job has no record of, and that are written again", unknown)
        _warn("Outputs whose recording has changed, and that are written again", outdated)
        self._rewrite(entries)
        return complete

    def add(self, output: Path, content: bytes, recording: Fingerprint) -> None:
        line = _Output(self._name(output), FileInfo(len(content), xxhash.xxh3_128_hexdigest(content)), recording)
        if not self._file.exists():
            self._rewrite({line.name: _Entry(self._job, line)})
            return
        with self._file.open("ab") as file:
            file.write(_encoded(line))

    def _name(self, output: Path) -> str:
        return _as_unicode("/".join(output.parts[self._depth :]))

    def _require_same_job(self, job: _Job) -> None:
        then, now = job.identity, self._job.identity
        if then != now:
            raise changed_error([name for name in then | now if then.get(name) != now.get(name)])

    def _if_same(self, known: Fingerprint, recording: str) -> Fingerprint | None:
        """Return the recording's fingerprint if it is the known one. It may have been copied or moved."""
        if self._outputs_name_recordings and known.name != _as_unicode(recording):
            return None
        try:
            current = known if _status(recording) == known.status else fingerprint(recording)
        except OSError:  # transcribing it will report the error
            return None
        return current if current.content == known.content else None

    def _read(self) -> dict[str, _Entry]:
        entries, job = {}, None
        content = self._file.read_bytes() if self._file.exists() else b""
        for text in content.split(b"\n")[:-1]:  # a kill may have cut off the last line
            try:
                line = _LINE.decode(text)
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise unreadable_error(self._file) from None
            if isinstance(line, _Job) and line.format_version == FORMAT_VERSION:
                job = line
            elif isinstance(line, _Output) and job is not None:
                entries[line.name] = _Entry(job, line)
            else:
                raise unreadable_error(self._file)
        return entries

    def _rewrite(self, entries: dict[str, _Entry]) -> None:
        """Write the whole ledger, so that this job's outputs can be appended to it."""
        if not entries:
            self._file.unlink(missing_ok=True)
            return
        with replacing(self._file) as file:
            last_job = None
            for job, output in entries.values():
                if job != last_job:
                    file.write(_encoded(job))
                file.write(_encoded(output))
                last_job = job
            file.write(_encoded(self._job))


@contextmanager
def open_ledger(
    output: Path, is_folder: bool, kind: str, identity: dict[str, str], required: bool
) -> Iterator[Ledger | None]:
    """Open and lock the ledger of a file, or of a folder's files in one format.

    Yield None if it is not `required`, and cannot be created or belongs to another job that is running.
    """
    file = progress_folder(output / kind if is_folder else output) / "ledger.jsonl"
    with ExitStack() as stack:
        try:
            is_usable = stack.enter_context(locking(file, output, required))
        except InputError:
            if required:
                raise
            log.warning("Another job is writing to %s too, so this one keeps no record for --resume.", output)
            is_usable = False
        yield Ledger(file, identity, outputs_name_recordings=kind == "json") if is_usable else None


def _status(recording: str) -> tuple[int, ...]:
    status = Path(recording).stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino % 2**63


def _as_unicode(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, since JSON cannot hold them."""
    return name.encode(errors="backslashreplace").decode()


def _encoded(line: _Job | _Output) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def _warn(heading: str, outputs: list[Path]) -> None:
    if outputs:
        log.warning("%s: %d (%s%s)", heading, len(outputs), outputs[0], " and others" if len(outputs) > 1 else "")
