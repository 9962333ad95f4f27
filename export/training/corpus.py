"""The verifier's outputs for the user's text, kept on disk so that memory stays small and the work can be reused."""

import json
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

import msgspec
import numpy as np

from specdec.engines.atomic import replacing
from specdec.engines.backends.contract import Array
from specdec.engines.errors import InputError
from specdec.export.drafters.batch import Pair

FORMAT_VERSION = 2
_HELD_OUT = 100  # texts of each input
_HOLD_EVERY = 10  # so that a short input keeps most of its texts for learning
_COMMIT_EVERY = 30.0  # seconds
_STATES = "states.{}.npy"


class UnusableDataError(InputError):
    """A folder's data is damaged, or was distilled for something else."""


class _Input(msgspec.Struct):
    held_out: list[int] = []  # the numbers of its pairs that are never learnt from
    finished: bool = False  # whether all its texts are distilled


class _Index(msgspec.Struct):
    identity: dict[str, str]
    format_version: int = FORMAT_VERSION
    inputs: dict[str, _Input] = {}  # by checksum
    size: int = 0  # of the whole records, in bytes
    seconds: float = 0.0  # spent distilling


class Corpus:
    """pairs.bin is int32 records: the two lengths, the source, the output. corpus.json says how much of it is whole."""

    def __init__(self, folder: Path, identity: Mapping[str, str]) -> None:
        """`identity` holds what the outputs depend on. Its keys are the words of the message if one differs."""
        self.folder = folder
        self._pairs = folder / "pairs.bin"
        self._index_path = folder / "corpus.json"
        self._index = _Index(dict(identity))
        self._offsets = array("q")
        self._sources: set[int] = set()  # their hashes
        if self._index_path.exists():
            try:
                self._index = _read_index(self._index_path)
                self._scan()
            except (ValueError, KeyError, TypeError, OSError, EOFError, msgspec.DecodeError):
                raise UnusableDataError(f"The distilled data in {folder} is damaged.") from None
        if other := [name for name, value in identity.items() if self._index.identity.get(name) != value]:
            raise UnusableDataError(f"{folder} holds data for another {other[0]}.")

    @staticmethod
    def remove(folder: Path) -> None:
        for name in ("corpus.json", "pairs.bin"):
            (folder / name).unlink(missing_ok=True)
        for file in folder.glob(_STATES.format("*")):
            file.unlink()

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Pair]:
        return self.read(range(len(self)))

    @property
    def seconds(self) -> float:
        """Spent distilling, in all the runs that added to it."""
        return self._index.seconds

    @property
    def inputs(self) -> set[str]:
        """The checksums of the files that it has texts from."""
        return set(self._index.inputs)

    def has_finished(self, checksum: str) -> bool:
        return checksum in self._index.inputs and self._index.inputs[checksum].finished

    def has_source(self, source: Sequence[int]) -> bool:
        return hash(tuple(source)) in self._sources

    def read(self, numbers: Iterable[int]) -> Iterator[Pair]:
        with self._pairs.open("rb") as file:
            for number in numbers:
                file.seek(self._offsets[number])
                yield _read_pair(file)

    def held_out(self) -> list[Pair]:
        return list(self.read(number for each in self._index.inputs.values() for number in each.held_out))

    def to_learn(self, start: int, end: int) -> list[Pair]:
        """Those of these pairs that are not held out. Data of format 1 may hold a source twice, hence by source."""
        held = {tuple(source) for source, _ in self.held_out()}
        return [pair for pair in self.read(range(start, end)) if tuple(pair[0]) not in held]

    def sample(self) -> list[Pair]:
        return self.to_learn(0, min(len(self), 1000))

    def extend(self, checksum: str, pairs: Iterable[Pair], most_held_out: int = _HELD_OUT) -> None:
        """Add pairs from the input with that checksum. The time that they take to come counts as distilling."""
        held_out = self._index.inputs.setdefault(checksum, _Input()).held_out
        with self._appending() as file:
            last_commit = monotonic()
            try:
                for source, output in pairs:
                    record = array("i", [len(source), len(output), *source, *output]).tobytes()
                    file.write(record)
                    self._offsets.append(self._index.size)
                    self._index.size += len(record)
                    self._sources.add(hash(tuple(source)))
                    if len(self) % _HOLD_EVERY == 0 and len(held_out) < most_held_out:
                        held_out.append(len(self) - 1)
                    if monotonic() - last_commit > _COMMIT_EVERY:
                        last_commit = self._commit(file, since=last_commit)
            finally:
                self._commit(file, since=last_commit)

    def save_states(self, key: int, states: Array) -> None:
        """A speech encoder's, for the pair whose source will start with `key`."""
        with replacing(self.folder / _STATES.format(key)) as file:
            np.save(file, states)

    def read_states(self, pairs: Sequence[Pair]) -> Array:
        try:
            return np.stack([np.load(self.folder / _STATES.format(source[0])) for source, _ in pairs])
        except (OSError, ValueError, EOFError):
            raise InputError(f"The distilled data in {self.folder} is damaged. Remove it, and train again.") from None

    def finish(self, checksum: str) -> None:
        self._index.inputs[checksum].finished = True
        self._write_index()

    @contextmanager
    def _appending(self) -> Iterator[BinaryIO]:
        with self._pairs.open("ab") as file:
            file.truncate(self._index.size)  # a kill may have left half a record
            yield file

    def _commit(self, file: BinaryIO, since: float) -> float:
        file.flush()
        os.fsync(file.fileno())
        now = monotonic()
        self._index.seconds += now - since
        self._write_index()
        return now

    def _write_index(self) -> None:
        with replacing(self._index_path) as file:
            file.write(msgspec.json.encode(self._index))

    def _scan(self) -> None:
        with self._pairs.open("rb") as file:
            while file.tell() < self._index.size:
                self._offsets.append(file.tell())
                source, _ = _read_pair(file)
                self._sources.add(hash(tuple(source)))
        if any(not 0 <= number < len(self) for each in self._index.inputs.values() for number in each.held_out):
            raise ValueError("a held-out pair is missing")


def _read_pair(file: BinaryIO) -> Pair:
    lengths = array("i")
    lengths.fromfile(file, 2)
    if not 0 < min(lengths) <= max(lengths) < 1 << 20:
        raise ValueError("these are no lengths")
    ids = array("i")
    ids.fromfile(file, sum(lengths))
    return ids[: lengths[0]].tolist(), ids[lengths[0] :].tolist()


def _read_index(path: Path) -> _Index:
    saved: dict[str, Any] = json.loads(path.read_bytes())
    if "format_version" not in saved:
        return _from_format_1(saved)
    if saved["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path.parent} has data format {saved['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade specdec-export, or name another folder with --data."
        )
    return msgspec.convert(saved, _Index)


def _from_format_1(saved: dict[str, Any]) -> _Index:
    """It had one input, whose first pairs were held out."""
    identity = dict(saved["identity"])
    del identity["format_version"]
    checksum = identity.pop("input")
    count, seconds, finished, size = saved["progress"]
    held_out = list(range(min(100, count // 10)))
    return _Index(identity, inputs={checksum: _Input(held_out, finished)}, size=size, seconds=seconds)
