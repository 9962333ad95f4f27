"""The verifier's outputs for the user's text, kept on disk so that memory is bounded and the work can be reused."""

import json
import logging
import os
import random
from array import array
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

from specdec.engines.atomic import replacing
from specdec.engines.errors import InputError
from specdec.export.drafters.batch import Pair
from specdec.runtime import Decoder
from specdec.runtime.text.files import Format, open_lines

log = logging.getLogger("specdec")

FEWEST_TEXTS = 200
FORMAT_VERSION = 1
_LONGEST_OUTPUT = 160  # tokens of one output that are learned from; attention over anchors grows with its square
_REPORT_EVERY = 30.0  # seconds
_POOL = 1024  # pairs that are sorted by length together


def check_text(path: str, kind: Format) -> None:
    """Read the whole input, so that a bad line is found before any time is spent."""
    distinct: set[int] = set()
    with open_lines(path, kind) as lines:
        for line in lines:
            if len(distinct) < FEWEST_TEXTS and any(character.isalnum() for character in line.text):
                distinct.add(hash(line.text))
    if len(distinct) < FEWEST_TEXTS:
        raise InputError(
            f"The input holds {len(distinct)} distinct texts, and training needs at least {FEWEST_TEXTS}; "
            "20,000 sentences are a good start. Give source texts like those that the model will see, one a line."
        )


class Corpus:
    """pairs.bin is int32 records: the two lengths, the source, the output. corpus.json says how much of it is whole."""

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        self._pairs = folder / "pairs.bin"
        self._index = folder / "corpus.json"
        self._identity = json.loads(json.dumps({"format_version": FORMAT_VERSION, **identity}))
        self.count = 0
        self.seconds = 0.0  # spent distilling
        self.complete = False  # whether it holds the whole input
        self._size = 0  # of the whole records, in bytes
        if self._index.exists():
            try:
                saved = json.loads(self._index.read_bytes())
                found = saved["identity"]
                self.count, self.seconds, self.complete, self._size = saved["progress"]
                whole = self._pairs.stat().st_size >= self._size
            except (ValueError, KeyError, TypeError, OSError):
                whole = False
            if not whole:
                raise InputError(f"The distilled data in {folder} is damaged. Remove that folder.")
            if other := [name for name, value in self._identity.items() if found.get(name) != value]:
                raise InputError(f"{folder} holds data for another {other[0]}. Remove it, or name another with --data.")

    def distil(self, decoder: Decoder, path: str, kind: Format, seconds: float) -> None:
        """Decode further texts until `seconds` have been spent in all, earlier runs included."""
        began = monotonic() - self.seconds  # as if distilling had never stopped
        last_report = monotonic()
        sources: list[list[int]] = []  # being decoded

        def tokenized() -> Iterator[list[int]]:
            for line in islice((line for line in lines if line.text), self.count, None):
                if monotonic() - began > seconds and self.count + len(sources) >= FEWEST_TEXTS:
                    return
                try:
                    sources.append(decoder.tokenize(line.text, truncate=True))
                except InputError as error:
                    raise InputError(f"{line.place}: {error}") from None
                yield sources[-1]
            self.complete = True

        with open_lines(path, kind) as lines, self._pairs.open("ab") as file:
            file.truncate(self._size)  # a kill may have left half a record
            try:
                for result in decoder.generate_iter(tokenized(), do_sample=False):
                    source = sources.pop(0)
                    output = result.token_ids[:_LONGEST_OUTPUT] or source[-1:]  # a text with no tokens just ends
                    record = array("i", [len(source), len(output), *source, *output]).tobytes()
                    file.write(record)
                    self.count += 1
                    self._size += len(record)
                    if monotonic() - last_report > _REPORT_EVERY:
                        last_report = monotonic()
                        self._commit(file, last_report - began)
                        log.info(
                            "Distilled %d texts in %.1f of %.1f minutes", self.count, self.seconds / 60, seconds / 60
                        )
            finally:
                self.complete = self.complete and not sources
                self._commit(file, monotonic() - began)

    def _commit(self, file: BinaryIO, seconds: float) -> None:
        file.flush()
        os.fsync(file.fileno())
        self.seconds = seconds
        progress = [self.count, self.seconds, self.complete, self._size]
        with replacing(self._index) as index:
            index.write(json.dumps({"identity": self._identity, "progress": progress}).encode())

    def __iter__(self) -> Iterator[Pair]:
        with self._pairs.open("rb") as file:
            for _ in range(self.count):
                lengths = array("i", file.read(8))
                ids = array("i", file.read(4 * sum(lengths))).tolist()
                yield ids[: lengths[0]], ids[lengths[0] :]

    @property
    def held_out(self) -> int:
        """This many of the first pairs are never trained on."""
        return min(100, self.count // 10)

    def batches(self, tokens: int) -> Iterator[list[Pair]]:
        """The training pairs without end, in batches of like length. The order is the same in every run."""
        draw = random.Random(0)
        held = {tuple(source) for source, _ in islice(self, self.held_out)}
        if all(tuple(source) in held for source, _ in self):
            raise InputError(
                f"All {self.count} texts have the same tokens as the first {self.held_out}, which are held out, so "
                "none is left to learn from. Check that the model's vocabulary has their script, and that the prefix "
                "leaves room for them."
            )
        while True:
            pairs = (pair for pair in self if tuple(pair[0]) not in held)
            while pool := list(islice(pairs, _POOL)):
                draw.shuffle(pool)
                batches = batched(pool, tokens)
                draw.shuffle(batches)
                yield from batches


def batched(pairs: list[Pair], tokens: int) -> list[list[Pair]]:
    """Batches of about `tokens` output tokens, with little padding. A long source counts for some too."""

    def size(pair: Pair) -> int:
        return max(len(pair[1]), len(pair[0]) // 8)

    batches: list[list[Pair]] = [[]]
    for pair in sorted(pairs, key=size):
        if batches[-1] and (len(batches[-1]) + 1) * size(pair) > tokens:
            batches.append([])
        batches[-1].append(pair)
    return batches
