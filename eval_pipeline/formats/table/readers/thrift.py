"""Reads the integers of a struct in Thrift's compact protocol, as Parquet's metadata is written."""

from typing import Any, BinaryIO

type Struct = dict[int, Any]
"""Values by field id. Strings and floats are skipped, and read as None."""

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_MAX_DEPTH = 32
_CONTAINER_COST = 8  # a dict or list takes about this many times an integer's memory
_MAX_COST = 10_000_000


class ThriftReader:
    """A cursor over `file`. All its reads share one budget, which bounds time and memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._cost = file, 0

    def read_struct(self, offset: int) -> Struct:
        """Return the struct at `offset`, and leave the file's position after it.

        Raises:
            ValueError: The struct is malformed or exceeds the budget.
            IndexError: The struct is truncated.
        """
        if offset < 0:
            raise ValueError(f"its metadata has the negative offset {offset}")
        self._file.seek(offset)
        struct: Struct = self._read_value(_STRUCT, 0)
        return struct

    def _read_value(self, kind: int, depth: int) -> Any:
        self._cost += _CONTAINER_COST if kind >= _LIST else 1
        if self._cost > _MAX_COST or depth > _MAX_DEPTH:
            raise ValueError("its metadata is too large or too deeply nested")
        if _I16 <= kind <= _I64:
            encoded = self._read_varint()
            return (encoded >> 1) ^ -(encoded & 1)
        if kind == _STRUCT:
            return self._read_fields(depth + 1)
        if kind in (_LIST, _SET):
            count, item_kind = divmod(self._read_byte(), 16)
            count = self._read_varint() if count == 15 else count
            return [self._read_value(item_kind, depth + 1) for _ in range(count)]
        if _TRUE <= kind <= _BYTE:
            return self._read_byte()
        if kind not in (_DOUBLE, _BINARY):  # Parquet has no map
            raise ValueError(f"its metadata has the unknown Thrift type {kind}")
        length = 8 if kind == _DOUBLE else self._read_varint()
        self._file.seek(self._file.tell() + length)
        return None

    def _read_fields(self, depth: int) -> Struct:
        fields, field_id = {}, 0
        while header := self._read_byte():
            delta, kind = divmod(header, 16)
            field_id = field_id + delta if delta else self._read_value(_I16, depth)
            if field_id in fields:
                raise ValueError(f"its metadata repeats field {field_id}")
            is_boolean = kind in (_TRUE, _FALSE)  # a field's header holds its boolean
            self._cost += is_boolean
            fields[field_id] = kind == _TRUE if is_boolean else self._read_value(kind, depth)
        return fields

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._read_byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("its metadata has an integer of more than 64 bits")

    def _read_byte(self) -> int:
        return self._file.read(1)[0]
