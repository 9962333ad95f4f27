"""Where a job's rows go: to standard output, or to a file that can be resumed after a kill at any moment.

Rows are appended as they come. About once a second they are put on the disk, and then the journal says so. A job that
resumes cuts the file back to what the journal knows. gzip and Parquet cannot be cut and continued, so their rows go to
a file of their own, from which the output is made at the end.
"""

import gzip
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import BinaryIO, Protocol

import xxhash

from specdec.engines.atomic import replacing
from specdec.engines.bundle.files import describe_file
from specdec.engines.bundle.manifest import FileInfo
from specdec.engines.errors import InputError, SpecDecError
from specdec.engines.scratch import scratch_folder
from specdec.runtime.records.record import Convert, RecordWriter
from specdec.tools.jobs.journal import START_AGAIN, Journal, Progress, Tally, open_journal

log = logging.getLogger("specdec")

SECONDS_BETWEEN_SAVES = 1.0

_SURROGATE = re.compile("[\ud800-\udfff]")


class Destination(Protocol):
    @property
    def tally(self) -> Tally:
        """Of the rows that it holds."""

    @property
    def is_finished(self) -> bool:
        """Whether an earlier run has written them all."""

    def add(self, row: str, tally: Tally) -> None: ...


@contextmanager
def to_standard_output(writer: RecordWriter) -> Iterator[Destination]:
    printer = _Printer(writer)
    try:
        yield printer
    except SpecDecError:
        if printer.tally.rows:
            printer.finish()
        raise
    printer.finish()


@contextmanager
def to_file(path: Path, writer: RecordWriter, identity: dict[str, str] | None, resume: bool) -> Iterator[Destination]:
    """Without an `identity` the job cannot be resumed. After an error, the output holds the rows before it."""
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}. Make it, or choose another -o.")
    with ExitStack() as stack:
        journal = stack.enter_context(open_journal(path, identity, required=resume)) if identity else None
        convert = writer.convert or (_compress if path.suffix.lower() == ".gz" else None)
        rows = path
        if convert is not None:
            # Beside the output in any case, so that a folder that cannot be written shows now and not at the end.
            rows = (journal.folder if journal else stack.enter_context(scratch_folder(path.parent))) / "rows"
        file = _RowFile(path, rows, writer, convert, journal, stack)
        if resume:
            file.resume()
        try:
            yield file
        except BaseException as error:
            file.stop(make_output=isinstance(error, SpecDecError))
            if journal is not None and file.tally.rows and not isinstance(error, InputError):
                log.warning("Stopped after %s rows. To go on, run the same with --resume.", f"{file.tally.rows:,}")
            raise
        file.finish(remember=resume)


class _Printer:
    is_finished = False

    def __init__(self, writer: RecordWriter) -> None:
        self.tally = Tally()
        self._writer = writer

    def add(self, row: str, tally: Tally) -> None:
        self._print(row)
        self.tally = tally

    def finish(self) -> None:
        self._print(self._writer.closing)

    def _print(self, text: str) -> None:
        sys.stdout.buffer.write(_encoded(text if self.tally.rows else self._writer.opening + text))
        sys.stdout.buffer.flush()


class _RowFile:
    def __init__(
        self,
        output: Path,
        rows: Path,
        writer: RecordWriter,
        convert: Convert | None,
        journal: Journal | None,
        stack: ExitStack,
    ) -> None:
        """`rows` is the `output` itself, unless there is something to `convert`. `stack` owns what this opens."""
        self.is_finished = False
        self._output = output
        self._rows = rows
        self._writer = writer
        self._convert = convert
        self._journal = journal
        self._stack = stack
        self._file: BinaryIO | None = None
        self._checksum = xxhash.xxh3_128()
        self._progress = Progress(Tally(), FileInfo(0, self._checksum.hexdigest()))
        self._saved_at = monotonic()

    @property
    def tally(self) -> Tally:
        return self._progress.tally

    def resume(self) -> None:
        assert self._journal is not None
        if not self._journal.exists:
            if self._output.exists():
                log.warning("%s has no job to resume, so it is written again from the start.", self._output)
            return
        progress, finished = self._journal.read()
        if not (self._output if finished else self._rows).exists():
            log.warning("%s is gone, so the job starts again.", self._output)
            return
        is_intact = describe_file(self._output) == finished if finished else self._starts_with(progress.written)
        if not is_intact:
            raise InputError(f"Cannot resume, since {self._output} has changed after the job wrote it. {START_AGAIN}")
        self._progress = progress
        self.is_finished = finished is not None
        log.info("%s after %s rows", "The job has finished" if finished else "Resuming", f"{self.tally.rows:,}")

    def add(self, row: str, tally: Tally) -> None:
        self._append(row, tally)
        if monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self._save()

    def stop(self, make_output: bool) -> None:
        """Another error, such as a full disk's, must not hide the one that stopped the job."""
        if self._file is None:
            return
        with suppress(OSError, SpecDecError):
            self._save()
            if make_output:
                self._close_and_convert()

    def finish(self, remember: bool) -> None:
        """If it is to `remember`, resuming the job once more does nothing."""
        if not self.is_finished:
            self._close_and_convert()
            if self._journal is not None and remember:
                self._journal.write(self._progress, finished=describe_file(self._output))
            elif self._journal is not None:
                self._journal.forget()
        if self._convert is not None:
            self._rows.unlink(missing_ok=True)

    def _starts_with(self, written: FileInfo) -> bool:
        left = written.size
        with self._rows.open("rb") as file:
            while chunk := file.read(min(left, 1 << 18)):
                self._checksum.update(chunk)
                left -= len(chunk)
        return self._checksum.hexdigest() == written.xxh3

    def _append(self, text: str, tally: Tally) -> None:
        size = self._progress.written.size
        content = _encoded(text if size else self._writer.opening + text)
        file = self._file or self._open()
        file.write(content)
        file.flush()
        self._checksum.update(content)
        # In one assignment, so that no Ctrl-C can come between the rows and their bytes.
        self._progress = Progress(tally, FileInfo(size + len(content), self._checksum.hexdigest()))

    def _open(self) -> BinaryIO:
        """At the first row, so that an early error leaves the old output."""
        if self._journal is not None:
            self._journal.write(self._progress)
        size = self._progress.written.size
        file = self._stack.enter_context(self._rows.open("ab" if size else "wb"))
        if size:
            file.truncate(size)
        self._file = file
        return file

    def _save(self) -> None:
        if self._journal is not None and self._file is not None:
            os.fsync(self._file.fileno())
            self._journal.write(self._progress)
        self._saved_at = monotonic()

    def _close_and_convert(self) -> None:
        before_closing = self._progress
        self._append(self._writer.closing, self.tally)
        self._progress = before_closing
        if self._convert is not None:
            with replacing(self._output.resolve()) as file:  # through a symbolic link
                if self._output.exists():
                    shutil.copymode(self._output, file.name)
                self._convert(self._rows, file)


def _compress(rows: Path, output: BinaryIO) -> None:
    """With no name and no time, so that the same rows give the same bytes."""
    with rows.open("rb") as plain, gzip.GzipFile("", "wb", 6, output, mtime=0) as compressed:
        shutil.copyfileobj(plain, compressed)


def _encoded(text: str) -> bytes:
    """A bad row that is written back may hold the marks of bytes that were not text."""
    return _SURROGATE.sub("\ufffd", text).encode()
