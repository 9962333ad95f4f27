"""Parquet, a batch of rows at a time. The output has the input's columns, followed by the added ones."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from specdec.engines.errors import InputError, MissingExtraError
from specdec.runtime.records.record import Convert, Fields, Record, RecordWriter, field_value, make_record

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ModuleNotFoundError as error:
    raise MissingExtraError("Reading Parquet", "parquet") from error

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 16  # per column; without a buffer, Arrow reads a row group's whole column
_GROUP_BYTES = 2 << 20  # the size of a row group in the output


class ParquetTable:
    format = "parquet"

    def __init__(self, file: BinaryIO, name: str, fields: Fields) -> None:
        self._name = name
        self._fields = fields
        with self._reading():
            self._file = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            self._schema = self._file.schema_arrow
        columns = [inner for field in self._schema for inner in field.flatten()]
        names = [column.name for column in columns]
        self._text, self._options, self._reference = fields.find_columns(names, name)
        if not _holds_text(kind := columns[names.index(self._text)].type):
            raise InputError(f"Column {self._text!r} of {name} holds {kind}, and not text. Name another with --field.")
        self._columns = [each for each in names if each in (self._text, self._reference, *self._options.values())]
        fields.check_added_are_new(self._schema.names, name)

    def __iter__(self) -> Iterator[Record]:
        number = 0
        for batch in self._batches(self._columns):
            with self._reading():
                rows = batch.to_pylist()
            for row in rows:
                number += 1
                text = field_value(row, self._text)  # a null is an empty cell
                cells = {option: field_value(row, column) for option, column in self._options.items()}
                place = f"{self._name}, row {number}"
                yield make_record(place, text if isinstance(text, str) else "", row.get(self._reference), cells)

    def writer(self, guard_formulas: bool) -> RecordWriter:
        return _ParquetWriter(self._write)

    def _write(self, rows: Path, output: BinaryIO) -> None:
        """Write the input's rows with the outputs in `rows` added. Stop where the outputs end."""
        schema = self._schema
        for name in self._fields.added:
            schema = schema.append(pa.field(name, pa.string()))
        group: list[Any] = []
        group_bytes = 0
        with rows.open("rb") as lines, pq.ParquetWriter(output, schema) as writer:
            for batch in self._batches(columns=None):
                if not (outputs := [json.loads(line) for line in islice(lines, len(batch))]):
                    break
                added = [pa.array(values, pa.string()) for values in zip(*outputs, strict=True)]
                columns = [*batch.slice(0, len(outputs)).columns, *added[: len(self._fields.added)]]
                group.append(pa.RecordBatch.from_arrays(columns, schema=schema))
                group_bytes += group[-1].nbytes
                if group_bytes >= _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group = []
                    group_bytes = 0
            if group:
                writer.write_table(pa.Table.from_batches(group))

    def _batches(self, columns: list[str] | None) -> Iterator[Any]:
        with self._reading():
            for group in range(self._file.num_row_groups):  # a batch with nested dictionaries cannot span groups
                yield from self._file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot read {self._name} as Parquet ({error!s:.200}). If it is damaged or cut short, copy it again."
            ) from None


def _holds_text(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        return _holds_text(kind.value_type)
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


class _ParquetWriter:
    """Writes only the added cells, as JSON Lines. `convert` later joins them to the input's rows."""

    opening = ""
    closing = ""

    def __init__(self, convert: Convert) -> None:
        self.convert = convert

    def row(self, number: int, record: Record, output: Any, error: str | None) -> str:
        cell = json.dumps(output, ensure_ascii=False) if isinstance(output, dict) else output
        return json.dumps([cell, error], ensure_ascii=False) + "\n"
