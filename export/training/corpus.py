"""The training data: a corpus of the verifier's outputs on disk, and the feed that makes batches from it."""

import json
import os
import random
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

import msgspec
import numpy as np

from specdec.engines.backends.contract import Array
from specdec.engines.errors import InputError
from specdec.engines.storage import replacing
from specdec.export.drafters.batch import Batch, Pair

FORMAT_VERSION = 2
_HOLD_OUT_EVERY = 10  # so that a short input keeps most of its pairs for training
_COMMIT_INTERVAL = 30.0  # seconds
_STATES = "states.{}.npy"

POOL_SIZE = 2048  # pairs that are sorted by length together, for batches of up to _POOL_BATCH_TOKENS
_POOL_BATCH_TOKENS = 1260
_USES_PER_BATCH = 2  # one pass of the verifier serves this many updates
_CACHED_BATCHES = 16  # which is also the number of updates between two uses of a batch
_SOURCE_TOKENS_PER_OUTPUT = 8  # this many source tokens cost about as much as one output token


class UnusableDataError(InputError):
    """A folder's data is damaged, or was distilled for something else."""


class _Input(msgspec.Struct):
    held_out: list[int] = []  # the indices of the pairs that are only used for scoring
    finished: bool = False  # whether the whole input is distilled


class _Index(msgspec.Struct):
    identity: dict[str, str]
    format_version: int = FORMAT_VERSION
    inputs: dict[str, _Input] = {}  # by checksum
    size: int = 0  # in bytes, of the complete records
    seconds: float = 0.0  # spent distilling


class Corpus:
    """(source, output) pairs on disk, which keeps memory small and lets later runs reuse them.

    pairs.bin holds int32 records: the two lengths, the source and the output. corpus.json says how much is complete.
    """

    def __init__(self, folder: Path, identity: Mapping[str, str]) -> None:
        """`identity` is everything that the outputs depend on. The error for a mismatch quotes the key."""
        self.folder = folder
        self._pairs = folder / "pairs.bin"
        self._index_path = folder / "corpus.json"
        self._index = _Index(dict(identity))
        self._offsets = array("q")
        self._source_hashes: set[int] = set()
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
        """The time that all runs together spent distilling this corpus."""
        return self._index.seconds

    @property
    def inputs(self) -> set[str]:
        """The checksums of the inputs that the pairs came from."""
        return set(self._index.inputs)

    def has_finished(self, checksum: str) -> bool:
        return checksum in self._index.inputs and self._index.inputs[checksum].finished

    def has_source(self, source: Sequence[int]) -> bool:
        return hash(tuple(source)) in self._source_hashes

    def read(self, numbers: Iterable[int]) -> Iterator[Pair]:
        with self._pairs.open("rb") as file:
            for number in numbers:
                file.seek(self._offsets[number])
                yield _read_pair(file)

    def held_out(self) -> list[Pair]:
        return list(self.read(number for each in self._index.inputs.values() for number in each.held_out))

    def training_pairs(self, start: int, end: int) -> list[Pair]:
        """Read a range of pairs, without the held-out ones. Format 1 may repeat a source, so sources are compared."""
        held = {tuple(source) for source, _ in self.held_out()}
        return [pair for pair in self.read(range(start, end)) if tuple(pair[0]) not in held]

    def sample(self) -> list[Pair]:
        return self.training_pairs(0, min(len(self), 1000))

    def extend(self, checksum: str, pairs: Iterable[Pair], max_held_out: int) -> None:
        """Add pairs from the input with this checksum. The time spent waiting for them counts as distillation."""
        held_out = self._index.inputs.setdefault(checksum, _Input()).held_out
        with self._pairs.open("ab") as file:
            file.truncate(self._index.size)  # a killed run may have left half a record
            last_commit = monotonic()
            try:
                for source, output in pairs:
                    record = array("i", [len(source), len(output), *source, *output]).tobytes()
                    file.write(record)
                    self._offsets.append(self._index.size)
                    self._index.size += len(record)
                    self._source_hashes.add(hash(tuple(source)))
                    if len(self) % _HOLD_OUT_EVERY == 0 and len(held_out) < max_held_out:
                        held_out.append(len(self) - 1)
                    if monotonic() - last_commit > _COMMIT_INTERVAL:
                        last_commit = self._commit(file, since=last_commit)
            finally:
                self._commit(file, since=last_commit)

    def save_states(self, key: int, states: Array) -> None:
        """Store a speech encoder's states for the pair whose source will start with `key`."""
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
                self._source_hashes.add(hash(tuple(source)))
        if any(not 0 <= number < len(self) for each in self._index.inputs.values() for number in each.held_out):
            raise ValueError("a held-out pair is missing")


def _read_pair(file: BinaryIO) -> Pair:
    lengths = array("i")
    lengths.fromfile(file, 2)
    if not 0 < min(lengths) <= max(lengths) < 1 << 20:
        raise ValueError("a record has impossible lengths")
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
    """Format 1 had a single input, whose first pairs were held out."""
    identity = dict(saved["identity"])
    del identity["format_version"]
    checksum = identity.pop("input")
    count, seconds, finished, size = saved["progress"]
    held_out = list(range(min(100, count // 10)))
    return _Index(identity, inputs={checksum: _Input(held_out, finished)}, size=size, seconds=seconds)


class FeedPosition(msgspec.Struct):
    """Where a feed is in the corpus. Saved runs store these fields."""

    fresh: int = 0  # the index of the first pair that has not been in a pool
    repeat: int = 0  # the index of the next pair to repeat when no pair is fresh
    pool: tuple[int, int] = (0, 0)  # the current pool's range of indices
    pools: int = 0  # the number of pools so far
    step: int = 0  # the number of updates in the current pool
    texts: int = 0  # the number of pairs in all pools so far, including repeats


@dataclass
class Feed:
    """An endless series of batches, made from new pairs whenever there are any. The order depends only on the corpus.

    The feed moves `position` from pool to pool. The caller increments `position.step` after each update.
    """

    corpus: Corpus
    position: FeedPosition
    tokens: int  # output tokens per batch
    trace: Callable[[Sequence[Pair]], Batch]  # runs the verifier
    distil: Callable[[], None]  # may add pairs to the corpus

    def __iter__(self) -> Iterator[Batch]:
        position = self.position
        while True:
            draw = random.Random(position.pools)
            pairs = self.corpus.training_pairs(*position.pool)
            draw.shuffle(pairs)
            batches = batched(pairs, self.tokens)
            draw.shuffle(batches)
            order: list[int] = []
            for first in range(0, len(batches), _CACHED_BATCHES):
                order += [*range(first, min(first + _CACHED_BATCHES, len(batches)))] * _USES_PER_BATCH

            kept: dict[int, Batch] = {}
            for number in order[position.step :]:
                if number not in kept:
                    kept.pop(number - _CACHED_BATCHES, None)
                    kept[number] = self.trace(batches[number])
                yield kept[number]
            self._next_pool()

    def _next_pool(self) -> None:
        position = self.position
        if position.fresh >= len(self.corpus):
            self.distil()
        size = len(self.corpus)
        if position.fresh < size:
            start = position.fresh
            end = position.fresh = min(start + pool_size(self.tokens), size)
        else:
            start = position.repeat if position.repeat < size else 0
            end = position.repeat = min(start + pool_size(self.tokens), size)
        position.pool = start, end
        position.pools += 1
        position.step = 0
        position.texts += end - start


def pool_size(tokens: int) -> int:
    """Grow the pool with the batch, or each batch would hold outputs of very different lengths."""
    return POOL_SIZE * max(tokens // _POOL_BATCH_TOKENS, 1)


def padded_length(length: int, tokens: int) -> int:
    """Round `length` up to a divisor of `tokens`, so that all full batches have the same size.

    In bfloat16 a CPU compiles a kernel for each new matrix size, which takes several times as long as the product.
    """
    return next(each for each in count(length) if tokens % each == 0 or each > tokens)


def batched(pairs: Sequence[Pair], tokens: int) -> list[list[Pair]]:
    """Group pairs of similar length into batches of `tokens` padded output tokens. A long source counts as well."""

    def size(pair: Pair) -> int:
        source, output = pair
        return padded_length(max(len(output), len(source) // _SOURCE_TOKENS_PER_OUTPUT), tokens)

    left = sorted(pairs, key=lambda pair: (size(pair), len(pair[0])))
    batches = []
    while left:
        rows = max(tokens // size(left[-1]), 1)
        batches.append(left[-rows:])
        del left[-rows:]
    return batches
