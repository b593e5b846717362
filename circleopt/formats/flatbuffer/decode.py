"""Flatbuffer bytes to records, trusting no offset."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from circleopt.errors import ModelError, warn
from circleopt.formats.flatbuffer.dialect import STRUCT_CODES, Dialect, Field, Record
from circleopt.limits import MAX_SHARING, SHARING_ALLOWANCE
from circleopt.types.blob import release_mapped_pages

_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_U16 = struct.Struct("<H").unpack_from
_SMALLEST_TABLE = 8  # with the offset that points at it
_LARGE_VECTOR = 1 << 20


class _Layout(NamedTuple):
    """Where the tables that share one vtable have their fields."""

    scalars: list[tuple[str, Any, int, dict[int, Any] | None]]
    references: list[tuple[Field, int, int]]  # with the offset of a union's tag


class Decoder:
    """A record has the fields that its table stores; byte vectors are views into `data`."""

    def __init__(self, data: memoryview, dialect: Dialect, drop_unknown_fields: bool) -> None:
        self._data = data
        self._dialect = dialect
        self._drop_unknown = drop_unknown_fields
        self._layouts: dict[tuple[str, int], _Layout] = {}
        self._dropped: set[str] = set()
        self._budget = MAX_SHARING * len(data) + SHARING_ALLOWANCE
        self._table_budget = len(data) + SHARING_ALLOWANCE // 2

    def model(self) -> Record:
        try:
            return self._table("Model", _U32(self._data, 0)[0])
        except (struct.error, IndexError):
            raise ModelError(
                f"truncated or corrupt: an offset points outside its {len(self._data)} bytes"
            ) from None

    def _table(self, table: str, position: int) -> Record:
        data = self._data
        vtable = position - _I32(data, position)[0]
        layout = self._layouts.get((table, vtable)) or self._layout(table, vtable)
        self._table_budget -= _SMALLEST_TABLE
        if self._table_budget < 0 or self._budget < 0:
            raise ModelError("it points at the same tables or vectors too many times to be read")
        record: Record = {}
        for name, unpack, offset, members in layout.scalars:
            value = unpack(data, position + offset)[0]
            if members is None:
                record[name] = value
            elif value in members:
                record[name] = members[value]
            else:
                raise ModelError(f"{table}.{name} has the unknown value {value}")
        for field, offset, tag_offset in layout.references:
            target = position + offset + _U32(data, position + offset)[0]
            if field.vector or field.kind == "string":
                record[field.name] = self._vector(field, target)
            elif field.kind != "union":
                record[field.name] = self._table(field.kind, target)
            elif tag := tag_offset and data[position + tag_offset]:
                if member := self._dialect.members(field.enum).get(tag):
                    record[field.name] = {"table": member, **self._table(member, target)}
                else:
                    self._unknown(f"{table} slot {field.slot} holds unknown table number {tag}")
        return record

    def _vector(self, field: Field, position: int) -> Any:
        data, kind = self._data, field.kind
        count = _U32(data, position)[0]
        start = position + 4
        if start + count > len(data):
            raise IndexError
        if kind == "u8":
            if count > _LARGE_VECTOR:
                release_mapped_pages()
            self._budget -= 0 if field.name == "data" else count
            return data[start : start + count]
        self._budget -= count
        if kind == "string":
            return str(data[start : start + count], "utf-8", "surrogateescape")
        values = struct.unpack_from(f"<{count}{STRUCT_CODES.get(kind, 'I')}", data, start)
        if kind in STRUCT_CODES:
            return values
        return tuple([self._table(kind, start + 4 * i + step) for i, step in enumerate(values)])

    def _layout(self, table: str, vtable: int) -> _Layout:
        if vtable < 0:
            raise IndexError
        count = max(_U16(self._data, vtable)[0] // 2 - 2, 0)
        self._budget -= count
        stored = struct.unpack_from(f"<{count}H", self._data, vtable + 4)
        offsets = {slot: offset for slot, offset in enumerate(stored) if offset}
        layout = _Layout([], [])
        for field in self._dialect.fields(table).values():
            tag_offset = offsets.pop(field.slot - 1, 0) if field.kind == "union" else 0
            if not (offset := offsets.pop(field.slot, 0)):
                continue
            if field.vector or field.kind not in STRUCT_CODES:
                layout.references.append((field, offset, tag_offset))
            else:
                unpack = struct.Struct("<" + STRUCT_CODES[field.kind]).unpack_from
                members = self._dialect.members(field.enum) if field.enum else None
                layout.scalars.append((field.name, unpack, offset, members))
        if offsets:
            self._unknown(f"table {table} has an unknown field in slot {min(offsets)}")
        self._layouts[table, vtable] = layout
        return layout

    def _unknown(self, what: str) -> None:
        if not self._drop_unknown:
            raise ModelError(
                f"{what}, so the file is corrupt or newer than our {self._dialect.title} schema; "
                "--drop-unknown-fields reads it without that field"
            )
        if what not in self._dropped:
            self._dropped.add(what)
            warn(f"{what}; dropped")
