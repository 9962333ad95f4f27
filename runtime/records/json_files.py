"""JSON Lines and JSON arrays. A record is written back as its original text plus a field, so no value changes."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from specdec.engines.errors import InputError
from specdec.runtime.records.lines import CHUNK, MAX_LINE_LENGTH, NOT_UNICODE, has_bad_bytes, split_lines
from specdec.runtime.records.record import (
    MISSING,
    REFERENCE,
    Fields,
    Record,
    RecordWriter,
    field_value,
    list_names,
    make_record,
)
from specdec.runtime.text.sources import is_blank

log = logging.getLogger("specdec")

_EXPECTED = 'Each record must be like {"text": "..."}; for plain text, pass --format text.'
_BEFORE_A_VALUE = re.compile(r"\s*+([\[,]?)(\s*+)")


class JsonFile:
    """A record's `original` is a pair: its text in the file, and whether that is a JSON object."""

    def __init__(self, chunks: Iterator[str], name: str, fields: Fields, is_array: bool) -> None:
        self.format = "json" if is_array else "jsonl"
        self._chunks = chunks
        self._name = name
        self._fields = fields
        self._is_array = is_array
        self._unseen = dict(fields.options)  # options whose field no record has had so far

    def __iter__(self) -> Iterator[Record]:
        yield from self._array() if self._is_array else self._lines()
        for name, field in self._unseen.items():
            log.warning("No record of %s has the field %r for %s. Check --option-field.", self._name, field, name)

    def writer(self, guard_formulas: bool) -> RecordWriter:
        return _JsonWriter(self._fields, self._is_array)

    def _lines(self) -> Iterator[Record]:
        for number, ended in enumerate(split_lines(self._chunks, self._name), 1):
            place = f"{self._name}, line {number}"
            line = ended.rstrip("\r\n")
            if is_blank(line) and not has_bad_bytes(line):
                yield Record(place, "")
            elif line.strip() in ("{", "["):  # every line after it would fail too
                raise InputError(
                    f"{place}: this is JSON over several lines. Give an array of records, or a record on each line."
                )
            else:
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError) as error:
                    problem = NOT_UNICODE if has_bad_bytes(line) else f"{_not_json(error)} {_EXPECTED}"
                    yield Record(place, "", problem=problem, original=(line, False))
                else:
                    yield self._record(place, value, line)

    def _array(self) -> Iterator[Record]:
        for number, (value, written) in enumerate(_array_values(self._chunks, self._name), 1):
            place = f"{self._name}, record {number}"
            if isinstance(value, str) and not self._fields.any_named and not has_bad_bytes(written):
                yield make_record(place, value)
            else:
                yield self._record(place, value, written)

    def _record(self, place: str, value: Any, written: str) -> Record:
        fields = self._fields
        original = written, isinstance(value, dict)
        if not isinstance(value, dict):
            return Record(place, "", problem=f"this is not a JSON object. {_EXPECTED}", original=original)
        fields.check_added_are_new(value, place)
        if has_bad_bytes(written):
            return Record(place, "", problem=NOT_UNICODE, original=original)
        if not isinstance(text := field_value(value, fields.text_name), str | None):  # a null is an empty cell
            fix = f"Its fields are: {list_names(_field_names(value)) or 'none'}. Name one with --field."
            return Record(place, "", problem=f'there is no "{fields.text_name}" string. {fix}', original=original)
        cells = {name: field_value(value, field) for name, field in fields.options.items()}
        for name, cell in cells.items():
            if cell is not MISSING:
                self._unseen.pop(name, None)
        return make_record(place, text or "", value.get(REFERENCE), cells, original)


def _array_values(chunks: Iterator[str], name: str) -> Iterator[tuple[Any, str]]:
    """Yield each value with its original text and leading spaces. A streaming parser such as ijson would lose those.

    A value that does not parse may just be incomplete, so more is read, up to the end of the file or the length limit.
    """
    decoder = json.JSONDecoder()
    text = ""
    at = 0
    count = 0
    while True:
        before = _BEFORE_A_VALUE.match(text, at)
        assert before is not None
        if text.startswith("]", before.end()) and before[1] == ("" if count else "["):
            break
        try:
            if before[1] != ("," if count else "["):
                raise json.JSONDecodeError("Expecting ',' or ']'" if count else "Expecting '['", "", 0)
            value, end = decoder.raw_decode(text, before.end())
        except (ValueError, RecursionError) as error:
            text = text[at:]
            at = 0
            if len(text) > MAX_LINE_LENGTH or not (more := _read(chunks, max(len(text), CHUNK))):
                raise InputError(
                    f"{name}, record {count + 1}: {_not_json(error)} The array is damaged or cut short, or the record "
                    f"is over {MAX_LINE_LENGTH:,} characters long."
                ) from None
            text += more
            continue
        yield value, text[before.start(2) : end]
        at = end
        count += 1
    if text[before.end() + 1 :].strip() or any(chunk.strip() for chunk in chunks):
        raise InputError(f"{name} goes on after its JSON array. Give one array, or a record on each line.")


def _read(chunks: Iterator[str], size: int) -> str:
    """Read at least `size` characters, unless the file ends first."""
    parts = []
    while size > 0 and (chunk := next(chunks, "")):
        parts.append(chunk)
        size -= len(chunk)
    return "".join(parts)


def _field_names(record: dict[str, Any]) -> list[str]:
    """List a record's fields, and those of the objects directly inside it."""
    names = []
    for name, value in record.items():
        names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) and value else [name]
    return names


def _not_json(error: Exception) -> str:
    return f"this is not valid JSON ({getattr(error, 'msg', 'it is nested too deeply, or a number is too long')})."


class _JsonWriter(RecordWriter):
    def __init__(self, fields: Fields, is_array: bool) -> None:
        self.opening = "[" if is_array else ""
        self.closing = "\n]\n" if is_array else ""
        self._fields = fields
        self._is_array = is_array

    def row(self, number: int, record: Record, output: Any, error: str | None) -> str:
        if record.original is None:  # a blank line
            return "\n"
        written, is_object = record.original
        added = {self._fields.output: output} | ({} if error is None else {self._fields.error: error})
        if is_object:
            written = _with_members(written, added)
        else:  # there is no object to add to, so make one that keeps the input
            written = json.dumps(added | {f"{self._fields.output}_input": written.strip()}, ensure_ascii=False)
        if self._is_array:
            return f",{written}" if number else written
        return f"{written}\n"


def _with_members(written: str, added: dict[str | None, Any]) -> str:
    inside = written.rstrip().removesuffix("}")
    members = inside.rstrip()
    comma = "" if members.endswith("{") else ", "
    return f"{members}{comma}{json.dumps(added, ensure_ascii=False)[1:-1]}{inside[len(members) :]}}}"
