"""Read and write Thrift structs without their definitions, so that fields which we do not know are kept."""

from typing import Any, NamedTuple

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TType
from thrift.transport.TTransport import TMemoryBuffer


class Typed(NamedTuple):
    """A field's value. That of a struct is a `Struct`, and that of a list is a `Typed` list of values."""

    kind: int  # a TType
    value: Any


Struct = dict[int, Typed]  # by field id

# The protocol has a read and a write method for each of these.
_SCALARS = {
    TType.BOOL: "Bool",
    TType.BYTE: "Byte",
    TType.I16: "I16",
    TType.I32: "I32",
    TType.I64: "I64",
    TType.DOUBLE: "Double",
    TType.STRING: "Binary",
}


def i32(number: int) -> Typed:
    return Typed(TType.I32, number)


def i64(number: int) -> Typed:
    return Typed(TType.I64, number)


def binary(content: bytes) -> Typed:
    return Typed(TType.STRING, content)


def struct(fields: Struct) -> Typed:
    return Typed(TType.STRUCT, fields)


def list_of(*values: Typed) -> Typed:
    return Typed(TType.LIST, Typed(values[0].kind, [each.value for each in values]))


def items(fields: Struct, field_id: int) -> list[Any]:
    """Get the list in a field, to read or change it. If the field is not set, get a new empty list."""
    found: list[Any] = fields[field_id].value.value if field_id in fields else []
    return found


def decode(content: bytes) -> Struct:
    protocol = TCompactProtocol(TMemoryBuffer(content), string_length_limit=len(content))
    fields: Struct = _read(protocol, TType.STRUCT)
    return fields


def encode(fields: Struct) -> bytes:
    buffer = TMemoryBuffer()
    _write(TCompactProtocol(buffer), TType.STRUCT, fields)
    return bytes(buffer.getvalue())


def _read(protocol: Any, kind: int) -> Any:
    if kind == TType.STRUCT:
        fields = {}
        protocol.readStructBegin()
        while (header := protocol.readFieldBegin())[1] != TType.STOP:
            _, field_kind, field_id = header
            fields[field_id] = Typed(field_kind, _read(protocol, field_kind))
            protocol.readFieldEnd()
        protocol.readStructEnd()
        return fields
    if kind == TType.LIST:
        item_kind, count = protocol.readListBegin()
        values = [_read(protocol, item_kind) for _ in range(count)]
        protocol.readListEnd()
        return Typed(item_kind, values)
    return getattr(protocol, f"read{_SCALARS[kind]}")()


def _write(protocol: Any, kind: int, value: Any) -> None:
    if kind == TType.STRUCT:
        protocol.writeStructBegin(None)
        for field_id, field in sorted(value.items()):
            protocol.writeFieldBegin(None, field.kind, field_id)
            _write(protocol, *field)
            protocol.writeFieldEnd()
        protocol.writeFieldStop()
        protocol.writeStructEnd()
    elif kind == TType.LIST:
        protocol.writeListBegin(value.kind, len(value.value))
        for item in value.value:
            _write(protocol, value.kind, item)
        protocol.writeListEnd()
    else:
        getattr(protocol, f"write{_SCALARS[kind]}")(value)
