"""Add columns of text to a Parquet file, without decoding the columns that it has.

No library writes every type back as it read it: Spark's INT96 dates wrap around, for example. So the input's pages are
copied byte for byte, the new columns' pages follow them, and the footer is written again with the new columns in it.
The field ids and numbers here are those of parquet.thrift, in Apache's parquet-format.
"""

import base64
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa

from specdec.engines.errors import InputError
from specdec.runtime.records import thrift_structs as thrift
from specdec.runtime.records.thrift_structs import Struct, binary, i32, i64, items, list_of, struct

Cells = Iterator[str | None]

_MAGIC = b"PAR1"
_ENDING_BYTES = 8  # after the footer: its length, and the magic
_PAGE_BYTES = 1 << 20
_PAGE_ROWS = 20_000
_AVRO_KEYS = b"parquet.avro.schema", b"avro.schema"

# Fields of FileMetaData
_SCHEMA = 2
_ROW_GROUPS = 4
_KEY_VALUES = 5
_COLUMN_ORDERS = 7
_ENCRYPTION = 8
# Fields of RowGroup
_CHUNKS = 1
_GROUP_SIZE = 2
_GROUP_ROWS = 3
_GROUP_STORED_SIZE = 6
# Fields of other structs
_CHILDREN = 5  # SchemaElement
_PAGE_INDEX = 4, 5, 6, 7  # ColumnChunk
# Members of enums
_BYTE_ARRAY = i32(6)  # Type
_OPTIONAL = i32(1)  # FieldRepetitionType
_UTF8 = i32(0)  # ConvertedType
_PLAIN = i32(0)  # Encoding
_RLE = i32(3)  # Encoding
_SNAPPY = i32(1)  # CompressionCodec
_DATA_PAGE = i32(0)  # PageType


def read_footer(file: BinaryIO) -> bytes:
    file.seek(-_ENDING_BYTES, os.SEEK_END)
    size = int.from_bytes(file.read(4), "little")
    file.seek(-_ENDING_BYTES - size, os.SEEK_END)
    return file.read(size)


def check_can_add(names: Sequence[str], footer: bytes, file: str) -> None:
    """Raise InputError if a tool that reads the file now could not read it with these columns."""
    metadata = thrift.decode(footer)
    if _ENCRYPTION in metadata:
        raise InputError(f"{file} has encrypted columns, so none can be added. Save it without encryption.")
    is_from_avro = any(pair[1].value in _AVRO_KEYS for pair in items(metadata, _KEY_VALUES))
    for name in names:
        if is_from_avro and not (name.isascii() and name.isidentifier()):
            raise InputError(f"{file} has an Avro schema, so --output-field may have only A-Z, a-z, 0-9 and _.")


def write_with_columns(source: BinaryIO, columns: Mapping[str, Cells], output: BinaryIO) -> None:
    """Copy `source` with the columns added. Each must have a cell for every row."""
    footer = read_footer(source)
    source.seek(0)
    shutil.copyfileobj(source, output)
    output.seek(-_ENDING_BYTES - len(footer), os.SEEK_END)
    output.truncate()

    metadata = thrift.decode(footer)
    for group in items(metadata, _ROW_GROUPS):
        for chunk in items(group, _CHUNKS):  # some readers refuse a page index that only some columns have
            for field_id in _PAGE_INDEX:
                chunk.pop(field_id, None)
        for name, cells in columns.items():
            _write_chunk(name, islice(cells, group[_GROUP_ROWS].value), group, output)
    for name in columns:
        _add_to_schemas(name, metadata)
    footer = thrift.encode(metadata)
    output.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)


def _write_chunk(name: str, cells: Cells, group: Struct, output: BinaryIO) -> None:
    """Write a row group's part of a column, and add it to the group."""
    start = output.tell()
    size = 0  # before compression
    for count, page in _pages(cells):
        stored = pa.compress(page, "snappy", asbytes=True)
        encodings = struct({1: i32(count), 2: _PLAIN, 3: _RLE, 4: _RLE})  # DataPageHeader
        header = thrift.encode({1: _DATA_PAGE, 2: i32(len(page)), 3: i32(len(stored)), 5: encodings})  # PageHeader
        output.write(header + stored)
        size += len(header) + len(page)
    stored_size = output.tell() - start
    described = {  # ColumnMetaData
        1: _BYTE_ARRAY,
        2: list_of(_PLAIN, _RLE),
        3: list_of(binary(name.encode())),
        4: _SNAPPY,
        5: group[_GROUP_ROWS],
        6: i64(size),
        7: i64(stored_size),
        9: i64(start),
    }
    items(group, _CHUNKS).append({2: i64(0), 3: struct(described)})  # ColumnChunk
    for field_id, added in ((_GROUP_SIZE, size), (_GROUP_STORED_SIZE, stored_size)):
        if field_id in group:
            group[field_id] = i64(group[field_id].value + added)


def _pages(cells: Iterable[str | None]) -> Iterator[tuple[int, bytes]]:
    """Yield each page's number of rows and its content: which rows are not null, and then their texts."""
    levels = bytearray()
    values = bytearray()

    def page() -> tuple[int, bytes]:
        return len(levels) // 2, len(levels).to_bytes(4, "little") + levels + values

    for cell in cells:
        if len(values) >= _PAGE_BYTES or len(levels) // 2 == _PAGE_ROWS:
            yield page()
            levels.clear()
            values.clear()
        levels += b"\2\0" if cell is None else b"\2\1"  # in RLE, a run of one row with this definition level
        if cell is not None:
            encoded = cell.encode()
            values += len(encoded).to_bytes(4, "little") + encoded
    yield page()


def _add_to_schemas(name: str, metadata: Struct) -> None:
    """Add a column to the file's own schema, and to the copies that some tools keep, since they trust only those."""
    elements = items(metadata, _SCHEMA)
    elements[0][_CHILDREN] = i32(elements[0][_CHILDREN].value + 1)
    is_string = struct({1: struct({})})  # LogicalType
    elements.append({1: _BYTE_ARRAY, 3: _OPTIONAL, 4: binary(name.encode()), 6: _UTF8, 10: is_string})  # SchemaElement
    items(metadata, _COLUMN_ORDERS).append({1: struct({})})  # the type's usual order, if the file lists orders
    for pair in items(metadata, _KEY_VALUES):
        if 2 in pair:
            pair[2] = binary(_with_column(pair[1].value, pair[2].value, name))


def _with_column(key: bytes, value: bytes, name: str) -> bytes:
    """Add a column to a value of the file's metadata, if that is some tool's schema. Leave a damaged schema alone."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, pa.ArrowException):
        if key in _SCHEMA_KEYS:
            return _SCHEMA_KEYS[key](value, name)
    return value


def _in_arrow(value: bytes, name: str) -> bytes:
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(value))).append(pa.field(name, pa.string()))
    if schema.metadata:  # a copy of the file's other metadata
        schema = schema.with_metadata({key: _with_column(key, each, name) for key, each in schema.metadata.items()})
    return base64.b64encode(schema.serialize())


def _in_json(field: dict[str, Any], value: bytes, name: str) -> bytes:
    schema = json.loads(value)
    schema["fields"].append({"name": name} | field)
    return json.dumps(schema).encode()


def _in_pandas(value: bytes, name: str) -> bytes:
    """Keep pandas from converting the column names to a type, such as int or tuple, that the new name does not fit."""
    described = json.loads(value)
    types = [level["pandas_type"] for level in described["column_indexes"]]
    if types in ([], ["unicode"], ["string"], ["mixed-integer"]):  # fastparquet writes the last for any names
        return value
    return json.dumps(described | {"column_indexes": []}).encode()


_SCHEMA_KEYS: dict[bytes, Callable[[bytes, str], bytes]] = {
    b"ARROW:schema": _in_arrow,
    b"org.apache.spark.sql.parquet.row.metadata": partial(
        _in_json, {"type": "string", "nullable": True, "metadata": {}}
    ),
    b"pandas": _in_pandas,
    **dict.fromkeys(_AVRO_KEYS, partial(_in_json, {"type": ["null", "string"], "default": None})),
}
