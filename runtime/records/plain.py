"""A text on each line."""

from collections.abc import Iterable, Iterator

from specdec.engines.errors import InputError
from specdec.runtime.records.characters import NOT_UNICODE, is_undecoded, split_lines
from specdec.runtime.records.record import Record, RecordWriter, make_record


class PlainLines:
    format = "text"

    def __init__(self, chunks: Iterable[str], name: str) -> None:
        self._chunks = chunks
        self._name = name

    def __iter__(self) -> Iterator[Record]:
        for number, line in enumerate(split_lines(self._chunks, self._name), 1):
            place = f"{self._name}, line {number}"
            if is_undecoded(line):
                yield Record(place, "", problem=NOT_UNICODE)
            else:
                yield make_record(place, line.rstrip("\r\n"))

    def writer(self, guard_formulas: bool) -> RecordWriter:
        raise InputError("Plain text has no fields to add one to. Leave out --output-field.")
